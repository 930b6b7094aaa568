"""What `accelerate launch` asks for through the environment, as our flags. Each is honoured or refused."""

import os
from pathlib import Path
from typing import Any

from lerobot_like import console
from lerobot_like.backends import deepspeed_config
from lerobot_like.errors import InputError
from lerobot_like.files import read_json

_OFF = ("false", "no", "none", "0", "")

# For each variable, the values that it may have and the flags that they stand for; and what to do about any other.
Rules = dict[str, tuple[dict[str, dict[str, Any]], str]]


def _only(*values: str) -> dict[str, dict[str, Any]]:
    return {value: {} for value in values}


_GENERAL: Rules = {
    "ACCELERATE_MIXED_PRECISION": (
        {"no": {}, "bf16": {"precision": "bf16"}, "fp16": {"precision": "fp16"}},
        "Use bf16 or fp16",
    ),
    "ACCELERATE_USE_FSDP": (_only(*_OFF) | {"true": {"backend.type": "fsdp"}}, "Use true or false"),
    "ACCELERATE_USE_DEEPSPEED": (_only(*_OFF) | {"true": {"backend.type": "deepspeed"}}, "Use true or false"),
    "ACCELERATE_USE_MEGATRON_LM": (_only(*_OFF), "Launch without Megatron-LM"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": (_only(*_OFF), "Launch without a parallelism config"),
    "ACCELERATE_DYNAMO_BACKEND": (_only(*_OFF), "Use --compile=true instead"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (_only("1", "auto", "none"), "Use --micro_batch_size instead"),
    "XLA_USE_BF16": (_only(*_OFF), "Use --precision=bf16 instead"),
    "XLA_DOWNCAST_BF16": (_only(*_OFF), "Use --precision=bf16 instead"),
}
_STRATEGIES = _only("full_shard", "1", "true", "none") | {
    key: {"backend.hybrid": True} for key in ("hybrid_shard", "4")
}
_FSDP: Rules = {
    "FSDP_SHARDING_STRATEGY": (_STRATEGIES, "Use FULL_SHARD or HYBRID_SHARD"),
    "FSDP_RESHARD_AFTER_FORWARD": (_STRATEGIES, "Use true"),
    "FSDP_ACTIVATION_CHECKPOINTING": (
        _only(*_OFF) | {"true": {"backend.activation_checkpointing": True}},
        "Use true or false",
    ),
    "FSDP_OFFLOAD_PARAMS": (_only(*_OFF), "To offload, use DeepSpeed"),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": (_only(*_OFF), "Launch without it"),
    "FSDP_AUTO_WRAP_POLICY": (_only("none", "transformer_based_wrap"), "Leave it out: sharding is by block"),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": (_only(*_OFF), "Leave it out: blocks are found for you"),
    "FSDP_IGNORED_MODULES": (_only(*_OFF), "Leave it out: every module is sharded"),
}
_OFFLOAD = _only(*_OFF) | {"cpu": {"backend.offload": True}}
_DEEPSPEED: Rules = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": (
        _only("none") | {stage: {"backend.zero_stage": int(stage)} for stage in "123"},
        "Use stage 1, 2 or 3",
    ),
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": (_OFFLOAD, "Use cpu or none"),
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": (_OFFLOAD, "Use cpu or none"),
    "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL": (_only(*_OFF), "Checkpoints are always in fp32"),
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": (_only(*_OFF), "Launch without it"),
}


def launcher_flags() -> dict[str, Any]:
    flags = _apply(_GENERAL)
    if flags.get("backend.type") == "fsdp":
        flags |= {"backend.hybrid": False} | _apply(_FSDP)
        if os.environ.get("FSDP_VERSION") == "1" or os.environ.get("FSDP_STATE_DICT_TYPE", "F")[0] != "F":
            console.warn("fsdp is always torch's fully_shard (FSDP 2) here, and checkpoints always hold whole tensors.")
    if flags.get("backend.type") == "deepspeed":
        flags |= _apply(_DEEPSPEED) | _deepspeed_numbers()
        places = [os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE") for part in ("OPTIMIZER", "PARAM")]
        is_stage_3 = flags.get("backend.zero_stage") == 3
        if flags.get("backend.offload") and [place == "cpu" for place in places] != [True, is_stage_3]:
            raise InputError(f"the launcher's offload settings are not supported. {deepspeed_config.OFFLOAD_RULE}.")
    return flags


def _apply(rules: Rules) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for variable, (allowed, fix) in rules.items():
        if (value := os.environ.get(variable)) is not None:
            if value.lower() not in allowed:
                raise InputError(f"the launcher sets {variable}={value}, which is not supported. {fix}.")
            flags |= allowed[value.lower()]
    return flags


def _deepspeed_numbers() -> dict[str, Any]:
    flags: dict[str, Any] = {}
    if (limit := os.environ.get("ACCELERATE_GRADIENT_CLIPPING", "none")).lower() not in ("none", "auto"):
        flags["optimizer.grad_clip_norm"] = limit
    if (file := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")).lower() != "none":
        flags["backend.deepspeed_config"] = file
        zero = read_json(Path(file)).get("zero_optimization")
        if isinstance(zero, dict) and zero.get("stage", "auto") != "auto":
            flags["backend.zero_stage"] = zero["stage"]
    return flags
