import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.scripts.flags import parse_flags
from lerobot_like.settings import build, to_dict
from lerobot_like.training.config import EvalConfig, SchedulerConfig, TrainConfig
from lerobot_like.training.layers import merge, preset_names
from lerobot_like.training.sources import resolve_train
from tests.helpers import run_apart


def config_of(*flags):
    return resolve_train(parse_flags(flags))[0]


def test_a_flag_overrides_a_file_which_overrides_a_preset(tmp_path):
    path = tmp_path / "my run.yaml"
    path.write_bytes("\ufeffsteps: 7\r\nseed: 3\r\noptimizer:\r\n  lr: 1e-4\r\ndeterministic: True\r\n".encode())
    config = config_of("--seed=5", "--preset=quickstart", "--config_path", str(path), "--seed", "6")
    assert (config.steps, config.seed, config.optimizer.lr, config.deterministic) == (7, 6, 1e-4, True)
    assert config.policy.vision_backbone == "light"


def test_values_are_read_by_their_fields_type():
    config = config_of("--job_name=007", "--seed=010", "--wandb.project=a: b", "--dataset.episodes=[2, 0]", "--compile")
    assert (config.job_name, config.seed, config.wandb.project) == ("007", 10, "a: b")
    assert (config.dataset.episodes, config.compile) == ([2, 0], True)
    assert config_of("--preset=quickstart", "--env=null").env is None
    modes = config_of("--policy.normalization_mapping.STATE=MIN_MAX").policy.normalization_mapping
    assert (modes["STATE"], modes["ACTION"]) == ("MIN_MAX", "MEAN_STD")


def test_a_group_of_another_type_starts_afresh():
    assert merge({"env": {"type": "a", "x": 1}}, {"env": {"type": "b"}}) == {"env": {"type": "b"}}
    assert merge({"env": {"type": "a", "x": 1}}, {"env": {"type": "a"}}) == {"env": {"type": "a", "x": 1}}


@pytest.mark.parametrize("preset", preset_names())
def test_a_preset_survives_json(preset):
    config = config_of(f"--preset={preset}")
    assert build(TrainConfig, json.loads(json.dumps(to_dict(config)))) == config


FLAGS = ["steps", "resume", "job_name", "env", "env.type", "policy", "policy.type", "policy.dropout", "output_dir"]
FLAGS += ["policy.input_features", "optimizer.betas", "dataset.episodes", "eval.seen_seeds", "precision", "steps.x"]
VALUES = st.text() | st.text("[]{},:-.0123456789e truenl!&*'\"") | st.sampled_from(["2026-13-45", ".nan", "~nobody/x"])


@given(st.lists(st.tuples(st.sampled_from(FLAGS), VALUES), max_size=3))
def test_any_text_gives_a_config_or_an_input_error(pairs):
    try:
        config = build(TrainConfig, parse_flags([f"--{flag}={value}" for flag, value in pairs]))
    except InputError as error:
        assert "--" in str(error)
    else:
        assert build(TrainConfig, json.loads(json.dumps(to_dict(config)))) == config


@given(st.lists(st.tuples(st.integers(900, 1200), st.integers(0, 60)), max_size=4), st.integers(1, 80))
def test_default_evaluation_seeds_avoid_every_recording(spans, n_episodes):
    seen = [(first, first + length) for first, length in spans]
    seeds = EvalConfig(n_episodes=n_episodes, seen_seeds=seen).seeds()
    assert len(seeds) == n_episodes
    assert not any(low <= seed <= high for seed in seeds for low, high in seen)


def test_the_schedule_warms_up_and_then_follows_a_cosine():
    schedule = SchedulerConfig("cosine", num_warmup_steps=2)
    scales = [schedule.lr_scale(step, steps=6) for step in range(1, 7)]
    assert scales == pytest.approx([0.5, 1, 1, 0.853553, 0.5, 0.146447], abs=1e-6)


def test_help_and_flag_errors_import_nothing_heavy():
    script = """
import sys
from lerobot_like.scripts.cli import main
for verb in "train", "eval", "record":
    assert main([verb, "--help"]) == 0 and main([verb, "--no_such_flag=1"]) == 2
assert not {"torch", "numpy", "av", "gymnasium"} & sys.modules.keys()
"""
    assert "--policy.chunk_size=100" in run_apart([sys.executable, "-c", script]).stdout
