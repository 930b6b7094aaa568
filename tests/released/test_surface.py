"""The flags and Python names of the release. Later ones may add to them, and may take nothing away."""

import dataclasses
import importlib
import importlib.metadata
import inspect
import operator

import pytest

from lerobot_like.scripts.cli import VERBS
from lerobot_like.utils import plugins
from tests.helpers import read_json, run_here
from tests.released import FIXTURES
from tests.released.flags import flag_table
from tests.released.write_fixtures import config_class

RELEASED_VERBS = ["train", "eval", "record", "inspect", "convert", "export", "report", "presets", "doctor"]
RELEASED_PRESETS = """act-aloha-insertion act-aloha-insertion-small act-aloha-transfer-cube diffusion-pusht
diffusion-pusht-small quickstart tdmpc-pendulum tdmpc-pusht tdmpc-pusht-offline-small"""
EXPORTS = {
    "lerobot_like": "InputError RunError evaluate export load_dataset load_policy make_env train",
    "lerobot_like.backends": "BackendConfig DeviceEnv OptimizerConfig UpdateRule Updater make_updater open_devices",
    "lerobot_like.envs": "AlohaConfig EnvConfig GymConfig PushTConfig make_env",
    "lerobot_like.extend": "ACTION ENV_STATE REWARD STATE EnvConfig Feature Outcome Policy PolicyConfig Reader Recipe "
    "Simulator open_store pad_key setting valid_steps_key",
    "lerobot_like.policies": "ACTConfig DiffusionConfig PolicyConfig TDMPCConfig",
}
# Each callable's first parameters, in order. None is an attribute or a property.
SIGNATURES = {
    "train": "output_dir flags",
    "evaluate": "policy_path output_dir flags",
    "export": "policy_path output_dir flags",
    "load_dataset": "path_or_repo_id episodes cache",
    "load_policy": "path device",
    "make_env": "type settings",
    "backends.open_devices": "config device",
    "backends.make_updater": "model devices rule state",
    "backends.BackendConfig": "type timeout_s hybrid activation_checkpointing zero_stage offload deepspeed_config "
    "shard sync_every",
    "backends.OptimizerConfig": "type lr weight_decay grad_clip_norm betas eps momentum",
    "backends.UpdateRule": "optimizer lr_multipliers precision micro_batch_size compile seed ema_decay cuda_graphs",
    "backends.Updater.step": "self batch lr_scale",
    **dict.fromkeys(("backends.Updater.weights", "backends.Updater.state", "backends.DeviceEnv.barrier"), "self"),
    **dict.fromkeys(("backends.DeviceEnv.mean", "backends.DeviceEnv.max"), "self values"),
    **dict.fromkeys(("backends.DeviceEnv.gather", "backends.DeviceEnv.broadcast"), "self value"),
    "backends.DeviceEnv.deal": "self items",
    "backends.DeviceEnv.collect": "self results",
    "backends.DeviceEnv.place": "self model",
    "backends.DeviceEnv.to_host": "self tensors",
    "backends.DeviceEnv.is_main": None,
    "extend.setting": "default help limits",
    "extend.Feature": "type shape",
    "extend.Outcome": "reward success terminated truncated",
    "extend.Recipe": "lr weight_decay grad_clip_norm lr_multipliers betas eps decay num_warmup_steps",
    **dict.fromkeys(("extend.pad_key", "extend.valid_steps_key"), "key"),
    "extend.open_store": "location",
    **{f"extend.PolicyConfig.{name}": "self" for name in ("windows", "recipe", "make", "steps_per_plan")},
    "extend.PolicyConfig.draw_noise": "self generator batch_size",
    "extend.PolicyConfig.can_read": "self key feature",
    "extend.PolicyConfig.features": None,
    "extend.Policy": "config",
    "extend.Policy.forward": "self batch",
    "extend.Policy.reset": "self seeds",
    **dict.fromkeys(("extend.Policy.select_action", "extend.Policy.normalized_inputs"), "self observation"),
    "extend.Policy.needs_observation": None,
    **dict.fromkeys(("extend.EnvConfig.features", "extend.EnvConfig.make"), "self"),
    **dict.fromkeys(("extend.EnvConfig.fps", "extend.EnvConfig.has_expert", "extend.Simulator.instruction")),
    "extend.Simulator": "config",
    "extend.Simulator.start": "self seed",
    "extend.Simulator.advance": "self action",
    **{f"extend.Simulator.{name}": "self" for name in ("observe", "video_frame", "expert", "places")},
    "extend.Reader": "store",
    "extend.Reader.cameras": "self episodes",
    **dict.fromkeys(("extend.Reader.length", "extend.Reader.read_columns"), "self episode"),
    "extend.Reader.read_frames": "self key episode rows",
    "extend.Reader.files": "self episode cameras",
}
IS_NO_TIGHTER = {"at_least": operator.le, "above": operator.le, "at_most": operator.ge, "below": operator.ge}


@pytest.mark.parametrize("module", EXPORTS)
def test_every_name_is_still_exported(module):
    imported = importlib.import_module(module)
    assert set(EXPORTS[module].split()) <= set(imported.__all__)
    assert all(getattr(imported, name) is not None for name in imported.__all__)


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_documented_member_keeps_its_parameters(name):
    importlib.import_module("lerobot_like.backends"), importlib.import_module("lerobot_like.extend")
    member = operator.attrgetter(name)(importlib.import_module("lerobot_like"))
    if SIGNATURES[name] is None:
        assert not callable(member)
        return
    released, parameters = SIGNATURES[name].split(), list(inspect.signature(member).parameters.values())
    assert [parameter.name for parameter in parameters[: len(released)]] == released
    assert all(added.default is not added.empty for added in parameters[len(released) :])


@pytest.mark.parametrize("name", ["backends.BackendConfig", "backends.OptimizerConfig", "extend.PolicyConfig"])
def test_public_configs_can_still_be_assigned_to_and_subclassed(name):
    module, _, member = name.partition(".")
    base = getattr(importlib.import_module(f"lerobot_like.{module}"), member)
    subclass = dataclasses.make_dataclass("Subclass", [("width", int, 1)], bases=(base,))  # Fails on a frozen base.
    assert dataclasses.fields(subclass)[-1].name == "width"


def test_every_flag_keeps_its_default_its_choices_and_its_range():
    assert set(RELEASED_VERBS) <= set(VERBS)
    now = {f"{verb} {flag}": entry for verb in VERBS for flag, entry in flag_table(config_class(verb)).items()}
    for flag, released in read_json(FIXTURES / "flags.json").items():
        assert now[flag]["default"] == released["default"], flag
        assert set(released["choices"]) <= set(now[flag]["choices"]), flag
        for limit, value in now[flag]["limits"].items():
            assert IS_NO_TIGHTER[limit](value, released["limits"][limit]), flag


@pytest.mark.parametrize("preset", RELEASED_PRESETS.split())
def test_every_preset_is_still_there(preset):
    assert run_here("train", f"--preset={preset}", "--print_config") == 0


def test_the_entry_points_keep_their_names():
    groups = plugins.POLICIES, plugins.ENVS, plugins.DATASETS
    assert groups == ("lerobot_like.policies", "lerobot_like.envs", "lerobot_like.datasets")
    (program,) = {each.value for each in importlib.metadata.entry_points(group="console_scripts", name="lerobot-like")}
    assert program == "lerobot_like.scripts.cli:main"
