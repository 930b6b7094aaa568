import json
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.config.load import resolve_train
from lerobot_like.config.merge import merge, preset_names
from lerobot_like.config.train import EvalConfig, SchedulerConfig, TrainConfig
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.utils.settings import build, choices_of, fields_of, group_of, to_dict
from tests.helpers import run_apart, run_here


def config_of(*flags):
    return resolve_train(parse_flags(flags))[0]


def test_a_flag_overrides_a_file_which_overrides_a_preset(tmp_path):
    path = tmp_path / "my run.yaml"
    path.write_bytes("\ufeffsteps: 7\r\nseed: 3\r\noptimizer:\r\n  lr: 1e-4\r\ndeterministic: True\r\n".encode())
    config = config_of("--seed=5", "--preset=quickstart", "--config_path", str(path), "--seed", "6")
    assert (config.steps, config.seed, config.optimizer.lr, config.deterministic) == (7, 6, 1e-4, True)
    assert config.policy.vision_backbone == "spatial_softmax"


def test_values_are_read_by_their_fields_type():
    config = config_of("--job_name=007", "--seed=010", "--wandb.project=a: b", "--dataset.episodes=[2, 0]", "--compile")
    assert (config.job_name, config.seed, config.wandb.project) == ("007", 10, "a: b")
    assert (config.dataset.episodes, config.compile) == ([2, 0], True)
    assert config_of("--preset=quickstart", "--env=null").env is None
    modes = config_of("--policy.normalization_mapping.STATE=MIN_MAX").policy.normalization_mapping
    assert (modes["STATE"], modes["ACTION"]) == ("MIN_MAX", "MEAN_STD")


def test_a_group_of_another_type_replaces_the_one_below():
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


@pytest.mark.slow
def test_help_and_flag_errors_import_nothing_heavy():
    script = """
import sys
from lerobot_like.scripts.cli import VERBS, main
for verb in VERBS:
    assert main([verb, "--help"]) == 0 and main([verb, "--no_such_flag=1"]) == 2
assert not {"torch", "numpy", "av", "gymnasium"} & sys.modules.keys()
"""
    assert "--policy.chunk_size=100" in run_apart([sys.executable, "-c", script]).stdout


def test_help_can_be_narrowed_to_a_section(capsys):
    assert run_here("train", "--help", "--policy.type=tdmpc") == 0
    printed = capsys.readouterr().out
    assert "--policy.n_elites=50" in printed and "chunk_size" not in printed and "--steps" not in printed


def test_every_preset_is_listed_and_its_printed_config_gives_the_same_recipe(tmp_path, capsys):
    assert run_here("presets") == 0
    assert capsys.readouterr().out.splitlines()[0] == preset_names()[0]
    for preset in preset_names():
        assert run_here("train", f"--preset={preset}", "--print_config") == 0
        (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
        expected = config_of(f"--preset={preset}")
        expected = replace(expected, optimizer=expected.full_optimizer(), scheduler=expected.full_scheduler())
        assert config_of(f"--config_path={tmp_path}/printed.yaml") == expected


def test_a_home_folder_and_spaces_in_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "my data").mkdir()
    (tmp_path / "my run.json").write_bytes('\ufeff{"output_dir": "~/my run"}\r\n'.encode())
    config = config_of("--config_path", "~/my run.json", "--dataset.root=~/my data")
    assert (config.output_dir, config.dataset.locations()) == (tmp_path / "my run", [tmp_path / "my data"])


def numeric_flags(kind, flags=(), prefix=""):
    for name, variant in (choices_of(kind) or {None: kind}).items():
        chosen = [*flags, *[f"--{prefix}type={name}"] * bool(name)]
        for field, hint in fields_of(variant) if variant.__module__.startswith("lerobot_like") else []:
            if group := group_of(hint):
                yield from numeric_flags(group, chosen, f"{prefix}{field.name}.")
            elif hint in (int, float, int | None, float | None):
                yield chosen, f"--{prefix}{field.name}", hint in (int, int | None)


def assert_out_of_range(others, flag, value):
    with pytest.raises(InputError, match=f"{flag}=.* is out of range"):
        build(TrainConfig, parse_flags([*others, f"{flag}={value}"]))


@pytest.mark.parametrize("absurd", ["-100000", "1" + "0" * 40])
def test_no_number_is_negative_or_overflows(absurd):
    found = list(numeric_flags(TrainConfig))
    assert len(found) > 100
    for others, flag, _ in found:
        assert_out_of_range(others, flag, absurd)


# These are compared with a counter, or cut down to what there is. Nothing of their size is ever allocated.
UNBOUNDED = """steps micro_batch_size seed log_freq save_freq keep_last eval_freq eval_steps max_eval_samples
dataset.buffer_size env.episode_length recorded_env.episode_length record.n_episodes eval.batch_size eval.n_videos
eval.max_episode_steps scheduler.num_warmup_steps scheduler.num_decay_steps online.offline_steps
online.steps_between_rollouts online.batch_size backend.sync_every record.max_episode_steps"""


def test_every_size_has_an_upper_limit_of_its_own():
    for others, flag, is_integer in numeric_flags(TrainConfig):
        if is_integer and flag.removeprefix("--") not in UNBOUNDED.split():
            assert_out_of_range(others, flag, 10**12)  # Far below the limit on all numbers.
