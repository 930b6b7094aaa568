from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from lerobot_like.errors import InputError, require_extra
from lerobot_like.settings import setting, to_dict

Precision = Literal["fp32", "tf32", "bf16", "fp16"]

# The backend that each option is for.
_OWNERS = {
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
    """How the work is spread over processes and devices."""

    type: Literal["auto", "single", "ddp", "fsdp", "deepspeed", "xla", "local_sgd"] = setting(
        "auto", "auto is ddp on several processes, else single."
    )
    timeout_s: float = setting(
        1800.0, "The job ends when a process makes no progress for so long.", above=0, at_most=10**7
    )
    hybrid: bool | None = setting(None, "fsdp: shard within each host only. By default, if each has several ranks.")
    activation_checkpointing: bool = setting(False, "fsdp: recompute each block's activations, to save memory.")
    zero_stage: int = setting(2, "deepspeed: shard 1 moments, 2 gradients too, 3 weights too.", at_least=1, at_most=3)
    offload: bool = setting(False, "deepspeed: keep what is sharded in the host's memory.")
    deepspeed_config: Path | None = setting(None, "deepspeed: a JSON file that adds to the derived config.")
    shard: bool = setting(False, "xla: shard the weights and moments over the devices, also when evaluating.")
    sync_every: int = setting(10, "local_sgd: steps between averagings of the weights.", at_least=1)

    def resolve(self, n_processes: int) -> str:
        """The backend that will run, or an InputError if it cannot."""
        backend = self.type if self.type != "auto" else "ddp" if n_processes > 1 else "single"
        if backend == "single" and n_processes > 1:
            raise InputError(f"--backend.type=single cannot run on {n_processes} processes. Use ddp or auto.")
        if backend == "xla" and n_processes > 1:
            raise InputError(
                "with --backend.type=xla, one process drives all of a host's devices. Start one on each host, "
                "with --num_processes=1 and no launcher."
            )
        for name, owner in _OWNERS.items():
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
    def steps_in_a_round(self) -> int:
        """Ranks agree on the weights only after multiples of this."""
        return self.sync_every if self.type == "local_sgd" else 1

    def own_options(self) -> dict[str, Any]:
        return {name: value for name, value in to_dict(self).items() if self.type == _OWNERS.get(name)}


@dataclass
class OptimizerConfig:
    """The optimizer. What is not set comes from the policy's recipe."""

    type: Literal["adamw", "sgd"] = setting("adamw", "The optimizer.")
    lr: float | None = setting(None, "By default the policy's. The backbone's rate scales with it.", at_least=0)
    weight_decay: float | None = setting(None, "By default the policy's.", at_least=0)
    grad_clip_norm: float | None = setting(None, "By default the policy's. 0 is off.", at_least=0)
    betas: tuple[float, float] | None = setting(None, "AdamW's. By default the policy's.", at_least=0, below=1)
    eps: float | None = setting(None, "AdamW's. By default the policy's.", above=0)
    momentum: float = setting(0.0, "SGD's momentum.", at_least=0, below=1)
