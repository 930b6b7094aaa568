"""The `--backend.*` and `--optimizer.*` flags. This module imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lerobot_like.errors import InputError, require_extra
from lerobot_like.utils.settings import setting, to_dict

Precision = Literal["fp32", "tf32", "bf16", "fp16"]

_BACKEND_OF_OPTION = {
    "hybrid": "fsdp",
    "activation_checkpointing": "fsdp",
    "zero_stage": "deepspeed",
    "offload": "deepspeed",
    "deepspeed_config": "deepspeed",
    "shard": "xla",
    "sync_every": "local_sgd",
}


@dataclass
class BackendConfig:
    """How the work is distributed over processes and devices."""

    type: Literal["auto", "single", "ddp", "fsdp", "deepspeed", "xla", "local_sgd"] = setting(
        "auto", "auto is ddp on several processes, else single."
    )
    timeout_s: float = setting(
        1800.0, "The job fails if a process makes no progress for this many seconds.", above=0, at_most=10**7
    )
    hybrid: bool | None = setting(
        None, "fsdp: shard within each host and replicate across hosts. By default, if each host has several ranks."
    )
    activation_checkpointing: bool = setting(False, "fsdp: recompute each block's activations, to save memory.")
    zero_stage: int = setting(
        2, "deepspeed: 1 shards the optimizer state, 2 also the gradients, 3 also the weights.", at_least=1, at_most=3
    )
    offload: bool = setting(False, "deepspeed: keep the optimizer state, and in stage 3 the weights, in CPU memory.")
    deepspeed_config: Path | None = setting(None, "deepspeed: a JSON file that is merged into the derived config.")
    shard: bool = setting(False, "xla: shard the weights and optimizer state over the devices, also in evaluation.")
    sync_every: int = setting(10, "local_sgd: average the weights every this many steps.", at_least=1)
    connect_timeout_s: float = setting(
        120.0, "The job fails if its first all-reduce takes more seconds than this.", above=0, at_most=10**7
    )

    def resolve(self, n_processes: int) -> str:
        """Return the name of the backend that will run, or raise an InputError if it cannot."""
        backend = self.type
        if backend == "auto":
            backend = "ddp" if n_processes > 1 else "single"
        if backend == "single" and n_processes > 1:
            raise InputError(f"--backend.type=single cannot run on {n_processes} processes. Use ddp or auto.")
        if backend == "xla" and n_processes > 1:
            raise InputError(
                "with --backend.type=xla, one process drives all of a host's devices. Start one on each host, "
                "with --num_processes=1 and no launcher."
            )
        for name, owner in _BACKEND_OF_OPTION.items():
            if backend != owner and getattr(self, name) != getattr(BackendConfig, name):
                raise InputError(f"--backend.{name} is for --backend.type={owner}, not {backend}. Drop one of them.")
        if backend == "ddp":
            require_extra("accelerate", "accelerate", "ddp, which runs several processes,")
        if backend in ("deepspeed", "xla"):
            require_extra(backend, "torch_xla" if backend == "xla" else backend, f"--backend.type={backend}")
        return backend

    def check_supports(self, precision: Precision, compile: bool) -> None:
        if self.type in ("deepspeed", "xla") and precision == "fp16":
            raise InputError(f"--backend.type={self.type} has no loss scaling for --precision=fp16. Use bf16.")
        if self.type in ("deepspeed", "xla") and compile:
            reason = "XLA compiles every step already" if self.type == "xla" else "DeepSpeed's hooks break the graph"
            raise InputError(f"--compile does not work with --backend.type={self.type}: {reason}. Drop it.")

    @property
    def sync_period(self) -> int:
        """All ranks hold the same weights only after a multiple of this many steps."""
        return self.sync_every if self.type == "local_sgd" else 1

    def own_options(self) -> dict[str, Any]:
        """Return the options that apply to this backend type."""
        return {name: value for name, value in to_dict(self).items() if self.type == _BACKEND_OF_OPTION.get(name)}


@dataclass
class OptimizerConfig:
    """The optimizer. Values that are not set come from the policy's recipe."""

    type: Literal["adamw", "sgd"] = setting("adamw", "The optimizer.")
    lr: float | None = setting(
        None, "The learning rate. By default the policy's. The backbone's rate scales with it.", at_least=0
    )
    weight_decay: float | None = setting(None, "By default the policy's.", at_least=0)
    grad_clip_norm: float | None = setting(
        None, "The maximum gradient norm. By default the policy's. 0 turns clipping off.", at_least=0
    )
    betas: tuple[float, float] | None = setting(None, "AdamW's betas. By default the policy's.", at_least=0, below=1)
    eps: float | None = setting(None, "AdamW's epsilon. By default the policy's.", above=0)
    momentum: float = setting(0.0, "SGD's momentum.", at_least=0, below=1)
