from dataclasses import dataclass
from typing import Literal

from lerobot_like.errors import InputError, require_extra
from lerobot_like.settings import setting

Precision = Literal["fp32", "tf32", "bf16", "fp16"]


@dataclass
class BackendConfig:
    type: Literal["auto", "single", "ddp"] = setting("auto", "auto is ddp on several processes, else single.")
    timeout_s: float = setting(1800.0, "How long a process waits for the others.", above=0, at_most=10**7)

    def resolve(self, n_processes: int) -> str:
        """The backend that will run, or an InputError if it cannot."""
        if self.type == "single" and n_processes > 1:
            raise InputError(f"--backend.type=single cannot run on {n_processes} processes. Use ddp or auto.")
        if self.type == "ddp" or n_processes > 1:
            require_extra("accelerate", "accelerate", "ddp, which runs several processes,")
            return "ddp"
        return "single"


@dataclass
class OptimizerConfig:
    type: Literal["adamw", "sgd"] = setting("adamw", "The optimizer.")
    lr: float | None = setting(None, "By default the policy's. The backbone's rate scales with it.", at_least=0)
    weight_decay: float | None = setting(None, "By default the policy's.", at_least=0)
    grad_clip_norm: float | None = setting(None, "By default the policy's. 0 is off.", at_least=0)
    betas: tuple[float, float] | None = setting(None, "AdamW's. By default the policy's.", at_least=0, below=1)
    eps: float | None = setting(None, "AdamW's. By default the policy's.", above=0)
    momentum: float = setting(0.0, "SGD's momentum.", at_least=0, below=1)
