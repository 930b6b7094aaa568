"""Translate the environment variables of `accelerate launch` into our flags. An unsupported value is an error."""

import os
from pathlib import Path
from typing import Any

from lerobot_like.backends import deepspeed_config
from lerobot_like.errors import InputError
from lerobot_like.utils.console import log
from lerobot_like.utils.files import read_json

_OFF = ("false", "no", "none", "0", "")

# For each variable: its supported values with the flags that each sets, and the advice for any other value.
Rules = dict[str, tuple[dict[str, dict[str, Any]], str]]


def _accept(*values: str) -> dict[str, dict[str, Any]]:
    """Return values that are supported and set no flag."""
    return {value: {} for value in values}


_GENERAL: Rules = {
    "ACCELERATE_MIXED_PRECISION": (
        {"no": {}, "bf16": {"precision": "bf16"}, "fp16": {"precision": "fp16"}},
        "Use bf16 or fp16",
    ),
    "ACCELERATE_USE_FSDP": (_accept(*_OFF) | {"true": {"backend.type": "fsdp"}}, "Use true or false"),
    "ACCELERATE_USE_DEEPSPEED": (_accept(*_OFF) | {"true": {"backend.type": "deepspeed"}}, "Use true or false"),
    "ACCELERATE_USE_MEGATRON_LM": (_accept(*_OFF), "Launch without Megatron-LM"),
    "ACCELERATE_USE_PARALLELISM_CONFIG": (_accept(*_OFF), "Launch without a parallelism config"),
    "ACCELERATE_DYNAMO_BACKEND": (_accept(*_OFF), "Use --compile=true instead"),
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": (_accept("1", "auto", "none"), "Use --micro_batch_size instead"),
    "XLA_USE_BF16": (_accept(*_OFF), "Use --precision=bf16 instead"),
    "XLA_DOWNCAST_BF16": (_accept(*_OFF), "Use --precision=bf16 instead"),
}
_SHARDING_STRATEGIES = {
    **_accept("full_shard", "1", "true", "none"),
    "hybrid_shard": {"backend.hybrid": True},
    "4": {"backend.hybrid": True},
}
_FSDP: Rules = {
    "FSDP_SHARDING_STRATEGY": (_SHARDING_STRATEGIES, "Use FULL_SHARD or HYBRID_SHARD"),
    "FSDP_RESHARD_AFTER_FORWARD": (_SHARDING_STRATEGIES, "Use true"),
    "FSDP_ACTIVATION_CHECKPOINTING": (
        _accept(*_OFF) | {"true": {"backend.activation_checkpointing": True}},
        "Use true or false",
    ),
    "FSDP_OFFLOAD_PARAMS": (_accept(*_OFF), "To offload, use DeepSpeed"),
    "FSDP_ACTIVATION_CHECKPOINTING_OFFLOAD": (_accept(*_OFF), "Launch without it"),
    "FSDP_AUTO_WRAP_POLICY": (_accept("none", "transformer_based_wrap"), "Leave it out: sharding is by block"),
    "FSDP_TRANSFORMER_CLS_TO_WRAP": (_accept(*_OFF), "Leave it out: blocks are found automatically"),
    "FSDP_IGNORED_MODULES": (_accept(*_OFF), "Leave it out: every module is sharded"),
}
_OFFLOAD = _accept(*_OFF) | {"cpu": {"backend.offload": True}}
_DEEPSPEED: Rules = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": (
        _accept("none") | {stage: {"backend.zero_stage": int(stage)} for stage in "123"},
        "Use stage 1, 2 or 3",
    ),
    "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": (_OFFLOAD, "Use cpu or none"),
    "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": (_OFFLOAD, "Use cpu or none"),
    "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL": (_accept(*_OFF), "Checkpoints are always in fp32"),
    "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES": (_accept(*_OFF), "Launch without it"),
}


def launcher_flags() -> dict[str, Any]:
    """Return the flags that the launcher's variables stand for, by dotted name."""
    flags = _apply(_GENERAL)
    if flags.get("backend.type") == "fsdp":
        flags |= {"backend.hybrid": False} | _apply(_FSDP)
        wants_full_state_dict = os.environ.get("FSDP_STATE_DICT_TYPE", "FULL_STATE_DICT").startswith("F")
        if os.environ.get("FSDP_VERSION") == "1" or not wants_full_state_dict:
            log.warning("fsdp is always torch's fully_shard (FSDP 2) here, and checkpoints always hold full tensors.")
    if flags.get("backend.type") == "deepspeed":
        flags |= _apply(_DEEPSPEED) | _deepspeed_clipping_and_file()
        if flags.get("backend.offload"):
            _check_offload(is_stage_3=flags.get("backend.zero_stage") == 3)
    return flags


def _apply(rules: Rules) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for variable, (supported, advice) in rules.items():
        value = os.environ.get(variable)
        if value is None:
            continue
        if value.lower() not in supported:
            raise InputError(f"the launcher sets {variable}={value}, which is not supported. {advice}.")
        flags |= supported[value.lower()]
    return flags


def _deepspeed_clipping_and_file() -> dict[str, Any]:
    flags: dict[str, Any] = {}
    max_norm = os.environ.get("ACCELERATE_GRADIENT_CLIPPING", "none")
    if max_norm.lower() not in ("none", "auto"):
        flags["optimizer.grad_clip_norm"] = max_norm
    path = os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")
    if path.lower() != "none":
        flags["backend.deepspeed_config"] = path
        zero = read_json(Path(path)).get("zero_optimization")
        if isinstance(zero, dict) and zero.get("stage", "auto") != "auto":
            flags["backend.zero_stage"] = zero["stage"]
    return flags


def _check_offload(is_stage_3: bool) -> None:
    offloads_optimizer = os.environ.get("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE") == "cpu"
    offloads_parameters = os.environ.get("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE") == "cpu"
    if not offloads_optimizer or offloads_parameters != is_stage_3:
        raise InputError(f"the launcher's offload settings are not supported. {deepspeed_config.OFFLOAD_RULE}.")
