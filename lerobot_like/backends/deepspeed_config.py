"""DeepSpeed's config, derived from our flags and merged with the user's file. This module imports no torch."""

import difflib
from typing import Any

from lerobot_like.backends.config import BackendConfig
from lerobot_like.errors import InputError
from lerobot_like.utils.files import read_json

OFFLOAD_RULE = "The optimizer state is offloaded in every stage, and the parameters with it in stage 3 only"

# Keys for what the Updater does itself, each with its flag. The user's file must leave them "auto" or disabled.
_RESERVED_KEYS = {
    "train_batch_size": "--batch_size",
    "train_micro_batch_size_per_gpu": "--micro_batch_size",
    "gradient_accumulation_steps": "--micro_batch_size",
    "optimizer": "--optimizer.*",
    "scheduler": "--scheduler.*",
    **dict.fromkeys(("fp16", "bf16", "bfloat16", "amp", "torch_autocast"), "--precision"),
}
_FLAG_OF_DERIVED_KEY = {
    "gradient_clipping": "--optimizer.grad_clip_norm",
    "stage": "--backend.zero_stage",
    "device": f"--backend.offload. {OFFLOAD_RULE}",
}


def derive(config: BackendConfig, grad_clip_norm: float | None) -> dict[str, Any]:
    """Return the config for `deepspeed.initialize`. A conflict between the user's file and a flag is an InputError."""
    derived = {
        "zero_optimization": {
            "stage": config.zero_stage,
            "offload_optimizer": {"device": "cpu" if config.offload else "none"},
            "offload_param": {"device": "cpu" if config.offload and config.zero_stage == 3 else "none"},
            "stage3_param_persistence_threshold": 0,  # A persistent parameter would miss what `update()` writes.
        },
        "gradient_clipping": grad_clip_norm or 0.0,  # DeepSpeed's default is 1.0.
        "train_micro_batch_size_per_gpu": 1,  # Required, but used only for DeepSpeed's throughput figures.
        "managed_gradient_accumulation": False,  # The Updater decides when to step.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # With torch's optimizer, every backend does the same arithmetic.
    }
    path = config.deepspeed_config
    if path is None:
        return derived
    user = read_json(path)
    for name in _RESERVED_KEYS.keys() & user.keys():
        value = user.pop(name)
        if isinstance(value, dict):
            value = value.get("enabled", True)
        if value not in ("auto", False):
            raise InputError(f"{path} sets {name}, which {_RESERVED_KEYS[name]} decides. Remove it from the file.")
    for name in user.keys() - derived.keys():
        if guess := difflib.get_close_matches(name, derived, n=1, cutoff=0.85):  # DeepSpeed ignores unknown keys.
            raise InputError(f"{path} sets {name}, which is unknown. Did you mean {guess[0]}?")
    merged = _merge(derived, user, f"{path} sets ")
    if config.zero_stage == 1 and merged["zero_optimization"].get("overlap_comm"):
        raise InputError(f"{path} sets overlap_comm, which needs --backend.zero_stage=2 or 3.")
    return merged


def _merge(derived: dict[str, Any], user: dict[str, Any], error_prefix: str) -> dict[str, Any]:
    merged = dict(derived)
    for name, value in user.items():
        if isinstance(value, dict) and isinstance(derived.get(name, {}), dict):
            merged[name] = _merge(derived.get(name, {}), value, f"{error_prefix}{name}.")
        elif value != "auto" and merged.setdefault(name, value) != value:
            flag = _FLAG_OF_DERIVED_KEY.get(name)
            fix = f"Make it agree with {flag}" if flag else "Remove it from the file"
            raise InputError(f"{error_prefix}{name} to {value}, but this run has {derived[name]}. {fix}.")
    return merged
