"""The flags of `train`. Imports no torch."""

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from lerobot_like.backends.config import BackendConfig, OptimizerConfig, Precision
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.errors import InputError
from lerobot_like.features import MAX_IMAGE_SIDE
from lerobot_like.policies import ACTConfig, PolicyConfig
from lerobot_like.policies.config import Decay
from lerobot_like.runs.loggers.base import LoggerConfig
from lerobot_like.runs.loggers.tensorboard import TensorBoardConfig
from lerobot_like.runs.loggers.wandb import WandbConfig
from lerobot_like.utils.settings import MAX_SEED, remembered, setting, sparse_setting

FIRST_EVAL_SEED = 1000  # LeRobot's.
FIRST_RECORDED_SEED = 2_000_000_000  # Far from any seed that people pick for evaluation.
ONLINE_SEEDS = range(3_000_000_000, 4_000_000_000)

RENAME_HELP = "Rename keys for the policy, as in '{state: observation.state}'. The policy remembers it."
PROCESSES_HELP = "How many local processes to start. Under a launcher, its number is used."
SIM_WORKERS_HELP = "Simulator workers per rank; 0 is none. By default one for each core, where they pay off and fit."


@dataclass(frozen=True)
class SchedulerConfig:
    """The learning rate's schedule."""

    type: Decay | None = setting(None, "What the learning rate does after warm-up. By default the policy's.")
    num_warmup_steps: int | None = setting(None, "Steps of linear warm-up. By default the policy's.", at_least=0)
    num_decay_steps: int | None = setting(None, "The step where the rate reaches zero. By default --steps.", at_least=1)

    def lr_scale(self, step: int, steps: int) -> float:
        """Return the multiple of the base learning rate at `step`, which counts from 1."""
        warmup = self.num_warmup_steps or 0
        if step <= warmup:
            return step / warmup
        progress = min(1, (step - 1 - warmup) / max(1, (self.num_decay_steps or steps) - warmup))
        return {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1.0 - progress}.get(self.type or "", 1.0)


@dataclass(frozen=True)
class EmaConfig:
    """An exponential moving average (EMA) of the weights."""

    decay: float | None = setting(
        None,
        "Evaluate and save an EMA of the weights, with this decay per step.",
        at_least=0,
        below=1,
    )


@dataclass(frozen=True)
class OnlineConfig:
    """Learning from the policy's own episodes, for TD-MPC."""

    enable: bool | None = setting(None, "Learn from the policy's own episodes. By default, if there is no dataset.")
    offline_steps: int = setting(0, "Steps on the dataset alone, before the first episodes.", at_least=0)
    steps_between_rollouts: int = setting(50, "Optimizer steps between rounds of collected episodes.", at_least=1)
    n_episodes: int = setting(1, "Episodes collected in each round.", at_least=1, at_most=10**6)
    batch_size: int = setting(1, "Episodes per forward pass. The processes share the batches.", at_least=1)
    n_random_episodes: int = setting(
        10, "With no dataset, start with this many random episodes.", at_least=1, at_most=10**6
    )
    action_noise: float = setting(0.0, "The exploration noise's deviation. 1 is half the actions' range.", at_least=0)
    capacity: int = setting(
        100_000, "Frames in the replay buffer. The oldest episodes are evicted.", at_least=2, at_most=10**10
    )
    replay_share: float = setting(
        0.5, "The replay buffer's share of each batch, if there is a dataset too.", above=0, at_most=1
    )


@dataclass(frozen=True)
class EvalConfig:
    """Evaluation in the simulator."""

    n_episodes: int = setting(50, "How many episodes to run, for each task.", at_least=1, at_most=10**7)
    batch_size: int = setting(5, "Episodes per forward pass. The processes share the batches.", at_least=1)
    n_videos: int | None = setting(None, "How many videos to record. By default 2, where there is OpenGL.", at_least=0)
    seed: int | None = setting(
        None,
        f"The first episode's seed. By default {FIRST_EVAL_SEED}, or the next that was not trained on.",
        at_least=0,
        at_most=MAX_SEED,
    )
    max_episode_steps: int | None = setting(None, "End each episode after at most this many steps.", at_least=1)
    seen_seeds: list[tuple[int, int]] = setting(
        [], "First and last seeds of the episodes trained on. Filled in for you."
    )
    replay_failures: bool = setting(True, "Replay failed episodes for the videos. Otherwise they show the first ones.")
    image_shift: int = setting(
        0, "Move each episode's images by up to this many pixels each way.", at_least=0, at_most=MAX_IMAGE_SIDE
    )
    brightness: float = setting(0.0, "Change each episode's brightness by up to this share.", at_least=0, at_most=1)
    state_noise: float = setting(
        0.0, "Add noise to the state, as a share of each dimension's deviation.", at_least=0, at_most=100
    )
    action_delay: int = setting(0, "Actions reach the simulator this many steps late.", at_least=0, at_most=10_000)
    inference_delay: int = setting(
        0, "The simulator goes on for this many steps while each chunk is computed.", at_least=0, at_most=10_000
    )
    real_time_chunking: bool = setting(
        True,
        "With inference_delay, fit each chunk to the actions executed meanwhile: flow and Diffusion inpaint it, and "
        "ACT blends it. false switches from one chunk to the next.",
    )
    instruction: str | None = sparse_setting(None, "Say this to the policy instead of each task's own sentence.")
    instructions: dict[str, str] | None = sparse_setting(None, "The same for single tasks, as in '{TASK: TEXT}'.")

    def __post_init__(self) -> None:
        texts = {f"instructions.{task}": text for task, text in (self.instructions or {}).items()}
        for name, text in {"instruction": self.instruction, **texts}.items():
            if text is not None and not text.strip():
                raise InputError(f"--eval.{name} is an empty sentence. Say what the policy should do, or drop it.")

    @property
    def perturbed_fields(self) -> list[str]:
        names = "image_shift", "brightness", "state_noise", "action_delay", "inference_delay"
        return [name for name in names if getattr(self, name)]

    def max_steps(self, env: EnvConfig) -> int:
        return min(env.time_limit, self.max_episode_steps or env.time_limit)

    def seeds(self, flag: str = "--eval.seed") -> range:
        """Return the episodes' seeds, none of which the policy has seen."""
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


@dataclass(frozen=True)
class DemonstrationsConfig:
    """The demonstrations that are recorded when no dataset is given."""

    n_episodes: int = setting(50, "How many successful episodes to record, for each task.", at_least=1)
    seed: int = setting(
        FIRST_RECORDED_SEED, "The first attempt's seed. Each further one adds 1.", at_least=0, at_most=MAX_SEED
    )
    action_noise: float = sparse_setting(
        0.0, "Disturb the executed actions by noise of this deviation. The expert's own are saved.", at_least=0
    )
    max_episode_steps: int | None = sparse_setting(
        None, "End each demonstration after at most this many steps, as when the expert then only waits.", at_least=1
    )


@dataclass(frozen=True)
class TrainConfig:
    """Train a policy, and evaluate it as it learns."""

    # In --help, the heading of each section of flags, by its first.
    HEADINGS: ClassVar[dict[str, str]] = {
        "steps": "The run",
        "log_freq": "Logs, saves and evaluations",
        "num_processes": "Hardware and speed",
        "rename_map": "Fitting the data to the policy",
    }

    steps: int = setting(100_000, "Optimizer steps.", at_least=1)
    batch_size: int = setting(8, "The global batch, with at least one sample per process.", at_least=1, at_most=2**24)
    micro_batch_size: int | None = setting(None, "The most samples in one forward pass.", at_least=1)
    seed: int = setting(1000, "Decides the initial weights, the samples' order and all noise.", at_least=0)
    output_dir: Path | None = setting(None, "The run's folder. By default a new one under outputs/train.")
    job_name: str | None = setting(None, "The run's name, in its default folder and in wandb.")
    resume: bool | Literal["auto"] = setting(
        False, "Resume from a checkpoint. auto starts from scratch if there is none."
    )
    log_freq: int = setting(200, "Steps between lines of metrics. 0 is off.", at_least=0)
    save_freq: int = setting(20_000, "Steps between checkpoints. 0 is off. The last step is always saved.", at_least=0)
    save_every_s: float | None = setting(
        None, "Also save when this many seconds have passed since the last save.", above=0
    )
    keep_last: int = setting(0, "Keep only this many of the newest checkpoints, and the best. 0 keeps all.", at_least=0)
    keep_best: Literal["auto", "eval", "val_loss", "action_error", "none"] = setting(
        "auto", "Which score picks checkpoints/best. auto is eval where there is one, else val_loss."
    )
    eval_freq: int = setting(20_000, "Steps between evaluations, with one at the end. 0 is off.", at_least=0)
    eval_steps: int | None = setting(
        None, "Steps between validations on held-out episodes. By default at each save. 0 is off.", at_least=0
    )
    max_eval_samples: int = setting(256, "The most held-out samples that a validation reads.", at_least=1)
    num_processes: int = setting(1, PROCESSES_HELP, at_least=1, at_most=256)
    num_sim_workers: int | None = setting(None, SIM_WORKERS_HELP, at_least=0, at_most=1024)
    num_workers: int | None = setting(
        None, "Loader workers per rank. By default 0 on a CPU, else up to 4.", at_least=0, at_most=256
    )
    precision: Precision = setting("fp32", "The precision of the computation. Weights stay in fp32.")
    deterministic: bool = setting(False, "Use only deterministic GPU kernels. A CPU needs no such flag.")
    compile: bool = setting(False, "Run the loss through torch.compile.")
    cuda_graphs: bool = setting(False, "With --compile, replay each step's kernels as CUDA graphs.")
    profile: bool = setting(False, "Write a trace of a few steps to profile/ in the run's folder.")
    rename_map: dict[str, str] = setting({}, RENAME_HELP)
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
    tensorboard: TensorBoardConfig = field(default_factory=TensorBoardConfig)
    # Where the dataset was recorded, if `record` made it. A checkpoint remembers it; it is not a flag.
    recorded_env: EnvConfig | None = remembered(None)

    def __post_init__(self) -> None:
        rename_inputs(self, self.rename_map or self.policy.rename_map)

    @property
    def has_dataset(self) -> bool:
        """Whether one is given, or will be recorded."""
        env = self.recorded_env or self.env
        return self.dataset.is_given or (env is not None and env.has_expert)

    @property
    def is_online(self) -> bool:
        return not self.has_dataset if self.online.enable is None else self.online.enable

    def full_optimizer(self) -> OptimizerConfig:
        """Return the optimizer, with the policy's recipe wherever no flag is set."""
        recipe = self.policy.recipe()
        unset = [name for name, value in vars(self.optimizer).items() if value is None]
        return dataclasses.replace(self.optimizer, **{name: getattr(recipe, name) for name in unset})

    def full_scheduler(self) -> SchedulerConfig:
        """Return the schedule, with the policy's recipe wherever no flag is set."""
        recipe, asked = self.policy.recipe(), self.scheduler
        warmup = recipe.num_warmup_steps if asked.num_warmup_steps is None else asked.num_warmup_steps
        return SchedulerConfig(asked.type or recipe.decay, warmup, asked.num_decay_steps)

    @property
    def evaluates(self) -> bool:
        return self.env is not None and self.eval_freq > 0

    @property
    def validates(self) -> bool:
        return self.dataset.holds_out and self.eval_steps != 0

    @property
    def best_by(self) -> str:
        if self.keep_best == "auto":
            return "eval" if self.evaluates else "val_loss" if self.validates else "none"
        return self.keep_best

    def enabled_loggers(self) -> list[LoggerConfig]:
        return [group for group in vars(self).values() if isinstance(group, LoggerConfig) and group.enable]


def rename_inputs(config: Any, rename_map: dict[str, str]) -> None:
    """Give --rename_map to the policy, which remembers it. Only for `__post_init__`."""
    if rename_map != config.policy.rename_map:
        object.__setattr__(config, "policy", dataclasses.replace(config.policy, rename_map=rename_map))
