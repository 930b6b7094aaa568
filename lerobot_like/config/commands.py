"""The flags of `eval`, `record`, `inspect`, `convert`, `export`, `report` and `doctor`. Imports no torch."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from lerobot_like.backends.config import BackendConfig
from lerobot_like.config.train import (
    PROCESSES_HELP,
    RENAME_HELP,
    SIM_WORKERS_HELP,
    DemonstrationsConfig,
    EvalConfig,
    rename_inputs,
)
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.envs import EnvConfig
from lerobot_like.policies import ACTConfig, PolicyConfig
from lerobot_like.utils.settings import MAX_SEED, setting


@dataclass(frozen=True)
class EvalCommandConfig:
    """Evaluate a checkpoint in the simulator that it remembers, or with --dataset.root against recorded actions."""

    seed: int | None = setting(None, "The same as --eval.seed.", at_least=0, at_most=MAX_SEED)
    output_dir: Path | None = setting(None, "For the results, videos and report. By default under outputs/eval.")
    ladder: bool = setting(False, "Also try each perturbation that applies at three strengths, and plot the scores.")
    num_processes: int = setting(1, PROCESSES_HELP, at_least=1, at_most=256)
    num_sim_workers: int | None = setting(None, SIM_WORKERS_HELP, at_least=0, at_most=1024)
    rename_map: dict[str, str] = setting({}, RENAME_HELP)

    policy: PolicyConfig = field(default_factory=ACTConfig)
    env: EnvConfig | None = None
    dataset: DatasetConfig = field(default_factory=DatasetConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    backend: BackendConfig = field(default_factory=BackendConfig)

    def __post_init__(self) -> None:
        rename_inputs(self, self.rename_map or self.policy.rename_map)
        if self.seed is not None:
            object.__setattr__(self, "eval", dataclasses.replace(self.eval, seed=self.seed))


@dataclass(frozen=True)
class RecordConfig(DemonstrationsConfig):
    """Record a scripted expert's demonstrations as a LeRobot v3.0 dataset."""

    output_dir: Path | None = setting(None, "The dataset's folder. By default a new one under outputs/record.")
    num_processes: int = setting(1, PROCESSES_HELP, at_least=1, at_most=256)
    num_sim_workers: int | None = setting(None, SIM_WORKERS_HELP, at_least=0, at_most=1024)

    env: EnvConfig | None = None
    backend: BackendConfig = field(default_factory=BackendConfig)


@dataclass(frozen=True)
class InspectConfig:
    """Describe a dataset, and read all of it to find what is wrong with it."""

    output_dir: Path | None = setting(None, "By default a new folder under outputs.")
    rename_map: dict[str, str] = setting({}, "Rename keys, as in '{state: observation.state}'.")

    dataset: DatasetConfig = field(default_factory=DatasetConfig)


@dataclass(frozen=True)
class ConvertConfig(InspectConfig):
    """Write any readable dataset as LeRobot v3.0."""

    lossless: bool = setting(False, "Keep images as PNG in the tables, not as H.264 videos.")


@dataclass(frozen=True)
class ExportConfig:
    """Write a policy as a checkpoint that LeRobot 0.7.1 loads, or as one ONNX graph."""

    output_dir: Path | None = setting(None, "The new folder. By default under outputs/export.")
    format: Literal["lerobot", "onnx"] = setting("lerobot", "onnx runs with onnxruntime and NumPy alone.")
    rename_map: dict[str, str] | None = setting(None, "From the robot's keys to the policy's. By default as trained.")

    policy: PolicyConfig = field(default_factory=ACTConfig)

    def __post_init__(self) -> None:
        if self.rename_map is not None:
            rename_inputs(self, self.rename_map)


@dataclass(frozen=True)
class ReportConfig:
    """Write one HTML page about one run or several. It works offline."""

    runs: str | list[str] | None = setting(None, "Runs, evaluations, or folders of them, as [FIRST,SECOND].")
    output: Path | None = setting(None, "The page's file. By default a new one under outputs/report.")


@dataclass(frozen=True)
class DoctorConfig:
    """Say what this machine can run. With a flag, also check that a short run on that backend matches one process."""

    num_processes: int = setting(1, "How many local processes to try.", at_least=1, at_most=256)
    backend: BackendConfig = field(default_factory=BackendConfig)
