"""The flags of `train`, `eval` and `record`. Imports no torch."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lerobot_like.backends.config import BackendConfig, OptimizerConfig, Precision
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.policies import ACTConfig, PolicyConfig
from lerobot_like.settings import MAX_SEED, setting

FIRST_EVAL_SEED = 1000  # LeRobot's.
FIRST_RECORDED_SEED = 2_000_000_000  # Far from any seed that people pick for evaluation.

_PROCESSES_HELP = "How many local processes to start. Under a launcher, its number is used."


@dataclass
class SchedulerConfig:
    type: Literal["constant", "cosine"] = setting("constant", "What the learning rate does after warm-up.")
    num_warmup_steps: int = setting(0, "Steps over which it rises in a straight line.", at_least=0)
    num_decay_steps: int | None = setting(None, "The step where the cosine ends. By default --steps.", at_least=1)

    def lr_scale(self, step: int, steps: int) -> float:
        """The multiple of the base rate at `step`, which counts from 1."""
        if step <= self.num_warmup_steps:
            return step / self.num_warmup_steps
        if self.type == "constant":
            return 1.0
        length = max(1, (self.num_decay_steps or steps) - self.num_warmup_steps)
        return (1 + math.cos(math.pi * min(1, (step - 1 - self.num_warmup_steps) / length))) / 2


@dataclass
class EvalConfig:
    n_episodes: int = setting(50, "How many episodes to run.", at_least=1)
    batch_size: int = setting(5, "Episodes per forward pass. Whole batches are dealt to the processes.", at_least=1)
    n_videos: int | None = setting(None, "How many to film. By default 2, where there is OpenGL.", at_least=0)
    seed: int | None = setting(
        None,
        f"The first episode's. By default {FIRST_EVAL_SEED}, or the next that is unseen.",
        at_least=0,
        at_most=MAX_SEED,
    )
    seen_seeds: list[tuple[int, int]] = setting(
        [], "First and last seeds of the recordings trained on. Filled in for you."
    )

    def seeds(self, flag: str = "--eval.seed") -> range:
        """The episodes' seeds, none of which the policy has seen."""
        first = FIRST_EVAL_SEED if self.seed is None else self.seed
        for low, high in sorted(self.seen_seeds):
            if first <= high and low < first + self.n_episodes:
                if self.seed is not None:
                    raise InputError(
                        f"the evaluation seeds {first} to {first + self.n_episodes - 1} overlap the seeds of the "
                        f"recorded demonstrations, {low} to {high}. Use {flag}={high + 1}."
                    )
                first = high + 1
        if first + self.n_episodes - 1 > MAX_SEED:
            raise InputError(f"the evaluation seeds would pass {MAX_SEED}, the largest there is. Lower {flag}.")
        return range(first, first + self.n_episodes)


@dataclass
class DemonstrationsConfig:
    n_episodes: int = setting(50, "How many successful episodes to record.", at_least=1)
    seed: int = setting(FIRST_RECORDED_SEED, "The first attempt's seed; then +1 each.", at_least=0, at_most=MAX_SEED)


@dataclass
class WandbConfig:
    enable: bool = setting(False, "Send the config, curves and videos to Weights & Biases.")
    project: str = setting("lerobot_like", "The project there.")
    entity: str | None = setting(None, "The user or team.")
    mode: Literal["online", "offline", "disabled"] | None = setting(None, "By default wandb's own setting.")
    notes: str | None = setting(None, "A description of the run.")


@dataclass
class TrainConfig:
    """Train a policy, and evaluate it as it learns."""

    steps: int = setting(100_000, "Optimizer updates.", at_least=1)
    batch_size: int = setting(8, "The global batch, which the processes split among them.", at_least=1)
    micro_batch_size: int | None = setting(None, "The most samples in one forward pass.", at_least=1)
    seed: int = setting(1000, "Decides the initial weights, the samples' order and all noise.", at_least=0)
    output_dir: Path | None = setting(None, "The run's folder. By default a new one under outputs/train.")
    job_name: str | None = setting(None, "The run's name, in its default folder and in wandb.")
    resume: bool | Literal["auto"] = setting(False, "Go on from a checkpoint. auto starts anew if there is none.")
    log_freq: int = setting(200, "Steps between lines of metrics. 0 is off.", at_least=0)
    save_freq: int = setting(20_000, "Steps between checkpoints. 0 is off. The last step is always saved.", at_least=0)
    eval_freq: int = setting(20_000, "Steps between evaluations, with one at the end. 0 is off.", at_least=0)
    num_processes: int = setting(1, _PROCESSES_HELP, at_least=1, at_most=256)
    num_workers: int | None = setting(
        None, "Loader processes per rank. By default 0 on a CPU, else up to 4.", at_least=0, at_most=256
    )
    precision: Precision = setting("fp32", "The arithmetic. Weights stay in fp32.")
    deterministic: bool = setting(False, "Use only repeatable GPU kernels. A CPU needs no such flag.")
    compile: bool = setting(False, "Run the loss through torch.compile.")

    policy: PolicyConfig = field(default_factory=ACTConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    env: EnvConfig | None = None
    record: DemonstrationsConfig = field(default_factory=DemonstrationsConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    # Where the dataset was recorded, if `record` made it. A checkpoint remembers it; it is not a flag.
    recorded_env: EnvConfig | None = field(default=None, metadata={"hidden": True})

    @property
    def evaluates(self) -> bool:
        return self.env is not None and self.eval_freq > 0

    def logs_at(self, step: int) -> bool:
        return _is_due(step, self.log_freq)

    def saves_at(self, step: int) -> bool:
        return _is_due(step, self.save_freq) or step == self.steps

    def evaluates_at(self, step: int) -> bool:
        return self.evaluates and (_is_due(step, self.eval_freq) or step == self.steps)


@dataclass
class ScoreConfig:
    """Score a checkpoint in simulation. It remembers its environment, so --policy.path is enough."""

    seed: int | None = setting(None, "The same as --eval.seed.", at_least=0, at_most=MAX_SEED)
    output_dir: Path | None = setting(None, "For eval_info.json and the videos. By default under outputs/eval.")
    num_processes: int = setting(1, _PROCESSES_HELP, at_least=1, at_most=256)

    policy: PolicyConfig = field(default_factory=ACTConfig)
    env: EnvConfig | None = None
    eval: EvalConfig = field(default_factory=EvalConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)

    def __post_init__(self) -> None:
        if self.seed is not None:
            self.eval.seed = self.seed


@dataclass
class RecordConfig(DemonstrationsConfig):
    """Record a scripted expert's demonstrations as a LeRobot v3.0 dataset."""

    output_dir: Path | None = setting(None, "The dataset's folder. By default a new one under outputs/record.")
    num_processes: int = setting(1, _PROCESSES_HELP, at_least=1, at_most=256)

    env: EnvConfig | None = None
    backend: BackendConfig = field(default_factory=BackendConfig)


def _is_due(step: int, frequency: int) -> bool:
    return frequency > 0 and step % frequency == 0
