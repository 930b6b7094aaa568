"""Every field of every version of LeRobot is accepted, or refused as LeRobot's."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest

from lerobot_like import InputError
from lerobot_like.config.commands import EvalCommandConfig
from lerobot_like.config.compat import lerobot
from lerobot_like.config.load import resolve_train
from lerobot_like.config.merge import merge, nested
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.utils.settings import build


class Field(NamedTuple):
    owner: str
    flag: str
    default: str
    first: str
    last: str

    def as_flags(self):
        value = json.loads(self.default) if self.default.startswith('"') else self.default
        return [*([f"--{self.owner}"] if "=" in self.owner else []), f"--{self.flag}={value}"]


LINES = Path(__file__).with_name("lerobot_fields.tsv").read_text().splitlines()
FIELDS = [Field(*line.split("\t")) for line in LINES if not line.startswith("#")]
VERSIONS = sorted({field.first for field in FIELDS})
NULL_BY_DEFAULT = ("peft.", "env.server.")  # A saved file has null in place of these groups.
SHARED = ["policy.type=act", "policy.type=diffusion", "policy.type=tdmpc", "env.type=aloha", "env.type=pusht"]


def config_of(*flags):
    return resolve_train(parse_flags(flags))[0]


def saved_config(version, *types):
    """Return a train_config.json with every field that this version has."""
    fields = [field for field in FIELDS if field.first <= version <= field.last and field.owner in ("-", *types)]
    fields = [
        field for field in fields if not field.flag.endswith(".type") and not field.flag.startswith(NULL_BY_DEFAULT)
    ]
    chosen = [nested(*each.split("=")) for each in types]
    return merge(*chosen, *(nested(field.flag, json.loads(field.default)) for field in fields))


@pytest.fixture
def from_file(tmp_path):
    def from_file(values, *flags):
        (tmp_path / "train_config.json").write_text(json.dumps(values))
        return config_of(f"--config_path={tmp_path}/train_config.json", *flags)

    return from_file


@pytest.mark.parametrize("version", VERSIONS)
def test_a_saved_config_with_every_default_is_accepted(version, from_file):
    for policy, env in zip(SHARED[:3], ["env.type=aloha", "env.type=pusht", "env.type=pusht"], strict=True):
        saved = saved_config(version, policy, env, "optimizer.type=adam", "scheduler.type=diffuser")
        config = from_file(saved | {"steps": 7, "use_policy_training_preset": policy.endswith("act")})
        assert (config.steps, config.ema.decay, config.dataset.repo_id) == (7, None, "team/cube")


@pytest.mark.slow
def test_every_flag_is_accepted_or_refused_as_lerobots():
    refused = set()
    for field in (field for field in FIELDS if field.owner != "eval"):
        try:
            config_of(*field.as_flags())
        except InputError as error:
            assert str(error).startswith("LeRobot's --"), (field, error)
            refused.add(field)
    assert not [field for field in refused if field.owner in SHARED and not field.flag.startswith(NULL_BY_DEFAULT)]
    assert {"peft.r", "scheduler.peak_lr", "optimizer.optimizer_groups", "env.type"} <= {each.flag for each in refused}


def test_every_flag_of_eval_is_accepted():
    flags = [
        flag for field in FIELDS if field.owner == "eval" or field.flag.startswith("eval.") for flag in field.as_flags()
    ]
    assert build(EvalCommandConfig, lerobot.translate(parse_flags(flags), is_training=False)).eval.seed == 1000


@pytest.mark.parametrize(
    ("flags", "decay"),
    [
        ("--ema.enable=true --ema.decay=0.99 --ema.power=0.75 --ema.use_for_eval=true", 0.99),
        ("--ema.enable=false --ema.decay=0.99 --ema.update_after_step=5", None),
        ("--ema=null", None),
    ],
)
def test_the_switch_of_the_ema_is_obeyed(flags, decay, from_file):
    assert from_file({"ema": {"decay": 0.5}}, *flags.split()).ema.decay == decay


@pytest.mark.parametrize(
    ("values", "advice"),
    [
        ({"ema": {"enable": True, "decay": None, "power": 0.75}}, "--ema.decay=0.999"),
        ({"ema": {"type": "power", "sigma_rel": 0.1}}, "--ema.decay=0.999"),
        ({"scheduler": {"type": "cosine_decay_with_warmup", "peak_lr": 0.1}}, "--scheduler.type=constant"),
        ({"scheduler": {"type": "diffuser", "name": "polynomial"}}, "--scheduler.type=constant"),
        ({"optimizer": {"type": "multi_adam", "optimizer_groups": {}}}, "--optimizer.type=adamw"),
        ({"env": {"type": "libero", "camera_name": "agentview_image"}}, "--env=null"),
    ],
)
def test_the_advice_of_a_refusal_works(values, advice, from_file):
    with pytest.raises(InputError, match=f"LeRobot's .* not supported here.*{advice}"):
        from_file(values)
    assert from_file(values, advice) == config_of(advice)


@pytest.mark.parametrize(
    "values", [{"policy": {"type": "smolvla"}}, {"dataset_repo_id": "a/b", "policy": {"name": "act"}}]
)
def test_other_policies_and_the_first_format_are_refused_as_lerobots(values, from_file):
    with pytest.raises(InputError, match=r"LeRobot's .* not supported here\. .*(act|--policy.type)"):
        from_file(values)
