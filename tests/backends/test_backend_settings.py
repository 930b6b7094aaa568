"""A backend's options and a launcher's settings are applied or refused before anything starts."""

import json

import pytest

from lerobot_like import InputError
from lerobot_like.backends import BackendConfig, deepspeed_config
from lerobot_like.backends.blocks import find_blocks
from lerobot_like.config.compat.accelerate import launcher_flags
from lerobot_like.config.load import resolve_train
from lerobot_like.scripts.common.flags import parse_flags
from tests.helpers import refusal, tiny_policy, toy_flags, train_toy

FSDP = {"ACCELERATE_USE_FSDP": "true"}
DEEPSPEED = {"ACCELERATE_USE_DEEPSPEED": "true"}


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ("--backend.zero_stage=3", {}, "is for --backend.type=deepspeed"),
        ("--backend.type=fsdp --backend.shard=true", {}, "is for --backend.type=xla"),
        ("--backend.type=deepspeed --backend.zero_stage=4", {}, "at most 3"),
        ("--backend.type=deepspeed --precision=fp16", {}, "Use bf16"),
        ("--backend.type=deepspeed --compile=true", {}, "--compile"),
        ("--backend.type=deepspeed --backend.deepspeed_config=absent.json", {}, "absent.json"),
        ("--backend.type=xla --num_processes=2", {}, "one process drives"),
        ("--backend.type=xla", {}, "lerobot_like[xla]"),
        ("--backend.type=local_sgd --backend.sync_every=4 --save_freq=10", {}, "Use 8 or 12"),
        ("--backend.type=local_sgd --env.type=pusht --eval_freq=15", {}, "--eval_freq=15"),
        ("--backend.type=ddp", FSDP, "the launcher asks for fsdp"),
        ("", FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, "FSDP_OFFLOAD_PARAMS"),
        ("", FSDP | {"FSDP_SHARDING_STRATEGY": "NO_SHARD"}, "FSDP_SHARDING_STRATEGY"),
        ("", DEEPSPEED | {"ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "nvme"}, "nvme"),
        ("--optimizer.grad_clip_norm=3", DEEPSPEED | {"ACCELERATE_GRADIENT_CLIPPING": "1.0"}, "grad_clip_norm=3"),
        ("", DEEPSPEED | {"ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE": "cpu"}, "in stage 3 only"),
        ("--backend.hybrid=true", FSDP | {"FSDP_SHARDING_STRATEGY": "FULL_SHARD"}, "--backend.hybrid"),
        ("--precision=fp32", {"ACCELERATE_MIXED_PRECISION": "bf16"}, "the launcher asks for bf16"),
        ("", {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}, "--micro_batch_size"),
    ],
)
def test_an_unsupported_or_conflicting_setting_is_refused(
    toy_data, tmp_path, capsys, monkeypatch, flags, variables, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert message in refusal(capsys, "train", *toy_flags(toy_data, tmp_path / "run", *flags.split()))
    assert not (tmp_path / "run").exists()


def test_a_launchers_settings_become_flags_also_on_a_resume(toy_data, tmp_path, monkeypatch):
    run = train_toy(toy_data, tmp_path, "--steps=1")
    variables = DEEPSPEED | {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "1", "ACCELERATE_MIXED_PRECISION": "bf16"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config, _ = resolve_train(parse_flags(["--resume=true", f"--output_dir={run}"]))
    assert (config.backend, config.precision) == (BackendConfig("deepspeed", zero_stage=1), "bf16")


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (FSDP | {"FSDP_SHARDING_STRATEGY": "HYBRID_SHARD"}, {"backend.hybrid": True}),
        (FSDP | {"FSDP_RESHARD_AFTER_FORWARD": "4"}, {"backend.hybrid": True}),
        (FSDP | {"FSDP_SHARDING_STRATEGY": "FULL_SHARD"}, {"backend.hybrid": False}),
        (FSDP | {"FSDP_ACTIVATION_CHECKPOINTING": "true"}, {"backend.activation_checkpointing": True}),
        (DEEPSPEED | {"ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"}, {"backend.offload": True}),
    ],
)
def test_each_supported_launcher_option_sets_its_flag(monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert expected.items() <= launcher_flags().items()


def derive_with(tmp_path, user_config):
    (tmp_path / "deepspeed.json").write_text(json.dumps(user_config))
    return deepspeed_config.derive(BackendConfig("deepspeed", deepspeed_config=tmp_path / "deepspeed.json"), 10.0)


def test_a_users_deepspeed_config_is_merged_into_the_derived_one(tmp_path):
    user_config = {
        "zero_optimization": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": "auto"},
        "gradient_clipping": "auto",
    }
    config = derive_with(tmp_path, user_config | {"bf16": {"enabled": "auto"}, "train_batch_size": "auto"})
    assert (config["zero_optimization"]["overlap_comm"], config["gradient_clipping"]) == (True, 10.0)
    assert "auto" not in json.dumps(config)


@pytest.mark.parametrize(
    ("user_config", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "zero_optimization.stage to 3.*--backend.zero_stage"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}, "--backend.offload"),
        ({"gradient_clipping": 1}, "--optimizer.grad_clip_norm"),
        ({"bf16": {"enabled": True}}, "--precision"),
        ({"optimizer": {"type": "Lamb"}}, "--optimizer"),
        ({"zero_optimisation": {}}, "Did you mean zero_optimization"),
        ({"train_batch_size": 64}, "--batch_size"),
    ],
)
def test_a_deepspeed_config_that_conflicts_with_a_flag_is_an_error(tmp_path, user_config, message):
    with pytest.raises(InputError, match=message):
        derive_with(tmp_path, user_config)


def test_blocks_are_the_repeated_units():
    policy = tiny_policy("act", {"observation.image": [3, 32, 32]}, vision_backbone="resnet18")
    expected = [*8 * ["BasicBlock"], "EncoderLayer", "DecoderLayer", "EncoderLayer"]
    assert [type(block).__name__ for block in find_blocks(policy)] == expected
