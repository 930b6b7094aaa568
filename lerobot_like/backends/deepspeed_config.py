"""DeepSpeed's config: derived from ours, with whatever a user's own file adds. Imports no torch."""

import difflib
from typing import Any

from lerobot_like.backends.config import BackendConfig
from lerobot_like.errors import InputError
from lerobot_like.files import read_json

OFFLOAD_RULE = "Offloading takes the optimizer, and the parameters with it in stage 3 and only there"

# What the Updater does itself, and the flag for it. A user's file may only leave these "auto" or disabled.
_OURS = {
    "train_batch_size": "--batch_size",
    "train_micro_batch_size_per_gpu": "--micro_batch_size",
    "gradient_accumulation_steps": "--micro_batch_size",
    "optimizer": "--optimizer.*",
    "scheduler": "--scheduler.*",
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "amp", "torch_autocast"), "--precision"),
}
_FLAGS = {
    "gradient_clipping": "--optimizer.grad_clip_norm",
    "stage": "--backend.zero_stage",
    "device": f"--backend.offload. {OFFLOAD_RULE}",
}


def derive(config: BackendConfig, grad_clip_norm: float | None) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": config.zero_stage}
    zero["offload_optimizer"] = {"device": "cpu" if config.offload else "none"}
    zero["offload_param"] = {"device": "cpu" if config.offload and config.zero_stage == 3 else "none"}
    zero["stage3_param_persistence_threshold"] = 0  # A tensor kept whole would miss what `update()` writes.
    derived = {
        "zero_optimization": zero,
        "gradient_clipping": grad_clip_norm or 0.0,  # DeepSpeed clips at 1.0 unless told otherwise.
        "train_micro_batch_size_per_gpu": 1,  # Required, but used only in its own throughput figures.
        "managed_gradient_accumulation": False,  # The Updater says when a step is due.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # torch's own, so that every backend does the same arithmetic.
    }
    if config.deepspeed_config is None:
        return derived
    theirs = read_json(config.deepspeed_config)
    for name in _OURS.keys() & theirs.keys():
        value = theirs.pop(name)
        if (value.get("enabled", True) if isinstance(value, dict) else value) not in ("auto", False):
            raise InputError(f"{config.deepspeed_config} sets {name}, which {_OURS[name]} decides. Remove it there.")
    for name in theirs.keys() - derived.keys():
        if guess := difflib.get_close_matches(name, derived, n=1, cutoff=0.85):  # DeepSpeed ignores unknown keys.
            raise InputError(f"{config.deepspeed_config} sets {name}, which is unknown. Did you mean {guess[0]}?")
    merged = _merged(derived, theirs, f"{config.deepspeed_config} sets ")
    if config.zero_stage == 1 and merged["zero_optimization"].get("overlap_comm"):
        raise InputError(f"{config.deepspeed_config} sets overlap_comm, which needs --backend.zero_stage=2 or 3.")
    return merged


def _merged(ours: dict[str, Any], theirs: dict[str, Any], where: str) -> dict[str, Any]:
    merged = dict(ours)
    for name, value in theirs.items():
        if isinstance(value, dict) and isinstance(ours.get(name, {}), dict):
            merged[name] = _merged(ours.get(name, {}), value, f"{where}{name}.")
        elif value != "auto" and merged.setdefault(name, value) != value:
            fix = f"Make it agree with {_FLAGS[name]}" if name in _FLAGS else "Remove it there"
            raise InputError(f"{where}{name} to {value}, but this run has {ours[name]}. {fix}.")
    return merged
