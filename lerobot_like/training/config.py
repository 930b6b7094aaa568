"""The flags of `train`, `eval` and `record`. Imports no torch."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from lerobot_like.backends.config import BackendConfig, OptimizerConfig, Precision
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.policies import ACTConfig, PolicyConfig
from lerobot_like.policies.config import Decay
from lerobot_like.settings import MAX_SEED, remembered, setting

FIRST_EVAL_SEED = 1000  # LeRobot's.
FIRST_RECORDED_SEED = 2_000_000_000  # Far from any seed that people pick for evaluation.
ONLINE_SEEDS = range(3_000_000_000, 4_000_000_000)

_RENAME_HELP = "Give keys the policy's names, as in '{state: observation.state}'. The policy remembers it."
_PROCESSES_HELP = "How many local processes to start. Under a launcher, its number is used."


@dataclass
class SchedulerConfig:
    """The learning rate's schedule."""

    type: Decay | None = setting(None, "What the learning rate does after warm-up. By default the policy's.")
    num_warmup_steps: int | None = setting(None, "Steps over which it rises. By default the policy's.", at_least=0)
    num_decay_steps: int | None = setting(None, "The step where it reaches zero. By default --steps.", at_least=1)

    def lr_scale(self, step: int, steps: int) -> float:
        """The multiple of the base rate at `step`, which counts from 1."""
        warmup = self.num_warmup_steps or 0
        if step <= warmup:
            return step / warmup
        done = min(1, (step - 1 - warmup) / max(1, (self.num_decay_steps or steps) - warmup))
        return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1.0 - done}.get(self.type or "", 1.0)


@dataclass
class EmaConfig:
    """A moving average of the weights."""

    decay: float | None = setting(
        None,
        "Evaluate and save a moving average of the weights, which keeps this share at each step.",
        at_least=0,
        below=1,
    )


@dataclass
class OnlineConfig:
    """Learning from the policy's own episodes, for TD-MPC."""

    enable: bool | None = setting(None, "Learn from the policy's own episodes. By default, if there is no dataset.")
    offline_steps: int = setting(0, "Steps on the dataset alone, before the first episodes.", at_least=0)
    steps_between_rollouts: int = setting(50, "Optimizer updates between rounds of episodes.", at_least=1)
    n_episodes: int = setting(1, "Episodes in a round.", at_least=1, at_most=10**6)
    batch_size: int = setting(1, "Episodes per forward pass. Whole batches are dealt to the processes.", at_least=1)
    n_random_episodes: int = setting(
        10, "With no dataset, the first round has this many random ones.", at_least=1, at_most=10**6
    )
    action_noise: float = setting(0.0, "Added to actions, to explore. 1 is half their range.", at_least=0)
    capacity: int = setting(
        100_000, "Frames in the replay buffer. The oldest episodes drop out.", at_least=2, at_most=10**10
    )
    replay_share: float = setting(0.5, "Of each batch; the rest is the dataset's, if any.", above=0, at_most=1)


@dataclass
class EvalConfig:
    """Evaluation in the simulator."""

    n_episodes: int = setting(50, "How many episodes to run.", at_least=1, at_most=10**7)
    batch_size: int = setting(5, "Episodes per forward pass. Whole batches are dealt to the processes.", at_least=1)
    n_videos: int | None = setting(None, "How many to film. By default 2, where there is OpenGL.", at_least=0)
    seed: int | None = setting(
        None,
        f"The first episode's. By default {FIRST_EVAL_SEED}, or the next that is unseen.",
        at_least=0,
        at_most=MAX_SEED,
    )
    max_episode_steps: int | None = setting(None, "End each episode after so many steps, at the latest.", at_least=1)
    seen_seeds: list[tuple[int, int]] = setting(
        [], "First and last seeds of the episodes trained on. Filled in for you."
    )

    def seeds(self, flag: str = "--eval.seed") -> range:
        """The episodes' seeds, none of which the policy has seen."""
        first = FIRST_EVAL_SEED if self.seed is None else self.seed
        for low, high in sorted(self.seen_seeds):
            if first <= high and low < first + self.n_episodes:
                if self.seed is not None:
                    raise InputError(
                        f"the evaluation seeds {first} to {first + self.n_episodes - 1} overlap the seeds of the "
                        f"episodes trained on, {low} to {high}. Use {flag}={high + 1}."
                    )
                first = high + 1
        if first + self.n_episodes - 1 > MAX_SEED:
            raise InputError(f"the evaluation seeds would pass {MAX_SEED}, the largest there is. Lower {flag}.")
        return range(first, first + self.n_episodes)


@dataclass
class DemonstrationsConfig:
    """The demonstrations that are recorded when no dataset is given."""

    n_episodes: int = setting(50, "How many successful episodes to record.", at_least=1)
    seed: int = setting(FIRST_RECORDED_SEED, "The first attempt's seed; then +1 each.", at_least=0, at_most=MAX_SEED)


@dataclass
class WandbConfig:
    """Weights & Biases."""

    enable: bool = setting(False, "Send the config, curves and videos to Weights & Biases.")
    project: str = setting("lerobot_like", "The project there.")
    entity: str | None = setting(None, "The user or team.")
    mode: Literal["online", "offline", "disabled"] | None = setting(None, "By default wandb's own setting.")
    notes: str | None = setting(None, "A description of the run.")


@dataclass
class TrainConfig:
    """Train a policy, and evaluate it as it learns."""

    # In --help, the heading of each section of flags, by its first.
    HEADINGS: ClassVar[dict[str, str]] = {
        "steps": "The run",
        "log_freq": "Logs, saves and evaluations",
        "num_processes": "Hardware and speed",
        "rename_map": "Fitting the data to the policy",
    }

    steps: int = setting(100_000, "Optimizer updates.", at_least=1)
    batch_size: int = setting(8, "The global batch, which the processes split among them.", at_least=1, at_most=2**24)
    micro_batch_size: int | None = setting(None, "The most samples in one forward pass.", at_least=1)
    seed: int = setting(1000, "Decides the initial weights, the samples' order and all noise.", at_least=0)
    output_dir: Path | None = setting(None, "The run's folder. By default a new one under outputs/train.")
    job_name: str | None = setting(None, "The run's name, in its default folder and in wandb.")
    resume: bool | Literal["auto"] = setting(False, "Go on from a checkpoint. auto starts anew if there is none.")
    log_freq: int = setting(200, "Steps between lines of metrics. 0 is off.", at_least=0)
    save_freq: int = setting(20_000, "Steps between checkpoints. 0 is off. The last step is always saved.", at_least=0)
    keep_last: int = setting(0, "Keep only so many of the newest checkpoints, and the best. 0 keeps all.", at_least=0)
    keep_best: Literal["auto", "eval", "val_loss", "none"] = setting(
        "auto", "With --keep_last, what makes a checkpoint the best. auto is eval where there is one, else val_loss."
    )
    eval_freq: int = setting(20_000, "Steps between evaluations, with one at the end. 0 is off.", at_least=0)
    eval_steps: int | None = setting(
        None, "Steps between validations on --dataset.eval_split. By default at each save. 0 is off.", at_least=0
    )
    max_eval_samples: int = setting(256, "The most held-out samples that a validation reads.", at_least=1)
    num_processes: int = setting(1, _PROCESSES_HELP, at_least=1, at_most=256)
    num_workers: int | None = setting(
        None, "Loader processes per rank. By default 0 on a CPU, else up to 4.", at_least=0, at_most=256
    )
    precision: Precision = setting("fp32", "The arithmetic. Weights stay in fp32.")
    deterministic: bool = setting(False, "Use only repeatable GPU kernels. A CPU needs no such flag.")
    compile: bool = setting(False, "Run the loss through torch.compile.")
    cuda_graphs: bool = setting(False, "With --compile, replay each step's kernels as CUDA graphs.")
    profile: bool = setting(False, "Write a trace of a few steps to profile/ in the run's folder.")
    rename_map: dict[str, str] = setting({}, _RENAME_HELP)
    keep_stats: bool = setting(False, "With --policy.path, keep its statistics instead of taking the dataset's.")

    policy: PolicyConfig = field(default_factory=ACTConfig)
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    env: EnvConfig | None = None
    record: DemonstrationsConfig = field(default_factory=DemonstrationsConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    scheduler: SchedulerConfig = field(default_factory=SchedulerConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    online: OnlineConfig = field(default_factory=OnlineConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    # Where the dataset was recorded, if `record` made it. A checkpoint remembers it; it is not a flag.
    recorded_env: EnvConfig | None = remembered(None)

    def __post_init__(self) -> None:
        self.policy.rename_map = self.rename_map or self.policy.rename_map

    @property
    def has_dataset(self) -> bool:
        """Given, or to be recorded."""
        env = self.recorded_env or self.env
        return self.dataset.is_given or (env is not None and env.has_expert)

    @property
    def is_online(self) -> bool:
        return not self.has_dataset if self.online.enable is None else self.online.enable

    def full_optimizer(self) -> OptimizerConfig:
        """With the policy's recipe wherever no flag is set."""
        recipe = self.policy.recipe()
        unset = [name for name, value in vars(self.optimizer).items() if value is None]
        return dataclasses.replace(self.optimizer, **{name: getattr(recipe, name) for name in unset})

    def schedule(self) -> SchedulerConfig:
        """Likewise."""
        recipe, asked = self.policy.recipe(), self.scheduler
        warmup = recipe.num_warmup_steps if asked.num_warmup_steps is None else asked.num_warmup_steps
        return SchedulerConfig(asked.type or recipe.decay, warmup, asked.num_decay_steps)

    @property
    def evaluates(self) -> bool:
        return self.env is not None and self.eval_freq > 0

    @property
    def validates(self) -> bool:
        return self.dataset.eval_split > 0 and self.eval_steps != 0

    @property
    def best_by(self) -> str:
        if self.keep_last and self.keep_best == "auto":
            return "eval" if self.evaluates else "val_loss" if self.validates else "none"
        return self.keep_best if self.keep_last else "none"

    def logs_at(self, step: int) -> bool:
        return _is_due(step, self.log_freq) or self.validates_at(step)

    def validates_at(self, step: int) -> bool:
        return self.validates and (_is_due(step, self.eval_steps or self.save_freq) or step == self.steps)

    def saves_at(self, step: int) -> bool:
        may_be_best = {"eval": self.evaluates_at, "val_loss": self.validates_at}.get(self.best_by, lambda step: False)
        return _is_due(step, self.save_freq) or step == self.steps or may_be_best(step)

    def evaluates_at(self, step: int) -> bool:
        return self.evaluates and (_is_due(step, self.eval_freq) or step == self.steps)


@dataclass
class ScoreConfig:
    """Score a checkpoint in simulation. It remembers its environment, so --policy.path is enough."""

    seed: int | None = setting(None, "The same as --eval.seed.", at_least=0, at_most=MAX_SEED)
    output_dir: Path | None = setting(None, "For eval_info.json and the videos. By default under outputs/eval.")
    num_processes: int = setting(1, _PROCESSES_HELP, at_least=1, at_most=256)
    rename_map: dict[str, str] = setting({}, _RENAME_HELP)

    policy: PolicyConfig = field(default_factory=ACTConfig)
    env: EnvConfig | None = None
    eval: EvalConfig = field(default_factory=EvalConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)

    def __post_init__(self) -> None:
        self.policy.rename_map = self.rename_map or self.policy.rename_map
        if self.seed is not None:
            self.eval.seed = self.seed


@dataclass
class RecordConfig(DemonstrationsConfig):
    """Record a scripted expert's demonstrations as a LeRobot v3.0 dataset."""

    output_dir: Path | None = setting(None, "The dataset's folder. By default a new one under outputs/record.")
    num_processes: int = setting(1, _PROCESSES_HELP, at_least=1, at_most=256)

    env: EnvConfig | None = None
    backend: BackendConfig = field(default_factory=BackendConfig)


@dataclass
class InspectConfig:
    """Describe a dataset, and read all of it to find what is wrong with it."""

    output_dir: Path | None = setting(None, "By default a new folder under outputs.")
    rename_map: dict[str, str] = setting({}, "Give keys other names, as in '{state: observation.state}'.")

    dataset: DatasetConfig = field(default_factory=DatasetConfig)


@dataclass
class ConvertConfig(InspectConfig):
    """Write any readable dataset as LeRobot v3.0."""

    lossless: bool = setting(False, "Keep pictures as PNG in the tables, not as H.264 videos.")


@dataclass
class ExportConfig:
    """Write a policy as a checkpoint that LeRobot 0.7.1 loads."""

    output_dir: Path | None = setting(None, "The new pretrained_model folder. By default under outputs/export.")
    rename_map: dict[str, str] | None = setting(None, "From the robot's keys to the policy's. By default as trained.")

    policy: PolicyConfig = field(default_factory=ACTConfig)

    def __post_init__(self) -> None:
        if self.rename_map is not None:
            self.policy.rename_map = self.rename_map


@dataclass
class ReportConfig:
    """Write one HTML page about one run or several. It works offline."""

    runs: str | list[str] | None = setting(None, "The folders of runs or of evaluations, as [FIRST,SECOND].")
    output: Path | None = setting(None, "The page's file. By default a new one under outputs/report.")


@dataclass
class DoctorConfig:
    """Say what this machine can run. With a flag, also check that a short run so spread matches one process."""

    num_processes: int = setting(1, "How many local processes to try.", at_least=1, at_most=256)
    backend: BackendConfig = field(default_factory=BackendConfig)


def _is_due(step: int, frequency: int) -> bool:
    return frequency > 0 and step % frequency == 0
