"""A field's type decides how its value is read: in flags, lists, maps, YAML, JSON and Python alike."""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lerobot_like
from lerobot_like import InputError
from lerobot_like.config.load import resolve_train
from lerobot_like.config.train import TrainConfig
from lerobot_like.runs.folder import default_output_dir
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.scripts.common.python_api import _arguments
from lerobot_like.utils.flag_text import FlagText, dump_yaml, load_yaml
from lerobot_like.utils.settings import build, setting, to_dict
from tests.helpers import TINY_ACT, read_json, run_here

NAMES = ["2026_01_15", "007", "010", "1.10", "12:30", "no", "true", "True", "2026-01-15", "1e3", "0x1F", "7", ".5", "="]
NAMES += ["данные", "実験١٢", "𠮷🤖"]
GYM = ["--env.type=gym", "--env.task=Pendulum-v1"]


def config_of(*flags):
    return resolve_train(parse_flags(flags))[0]


def config_in(path, text):
    path.write_text(text, encoding="utf-8")
    return config_of(f"--config_path={path}")


@pytest.mark.parametrize("name", NAMES)
def test_a_name_stays_as_typed(name, tmp_path):
    flags = [f"--job_name={name}", f"--output_dir={name}", f"--dataset.root=[{name},b]"]
    text = f"job_name: {name}\noutput_dir: {name}\ndataset:\n  root:\n  - {name}\n  - b\nrename_map:\n  {name}: {name}"
    python = {"job_name": name, "output_dir": name, "dataset": {"root": [name, "b"]}, "rename_map": {name: name}}
    for config in (
        config_of(*flags, f"--rename_map={{{name}: {name}}}"),
        config_in(tmp_path / "run.yaml", text),
        config_in(tmp_path / "run.json", json.dumps(python)),
        config_of(*_arguments(python, "")),
    ):
        assert (config.job_name, config.output_dir) == (name, Path(name))
        assert (config.dataset.root, config.rename_map) == ([name, "b"], {name: name})
        assert type(config.job_name) is type(config.dataset.root[0]) is str


def test_a_number_is_decimal_wherever_it_stands(tmp_path):
    text = "seed: 010\nsteps: '1_000'\noptimizer.lr: 1e-4\noptimizer: {betas: [9e-1, .5]}\ndataset: {resize: [010, 08]}"
    config = config_in(tmp_path / "run.yaml", text)
    assert (config.seed, config.steps, config.dataset.resize) == (10, 1000, (10, 8))
    assert (config.optimizer.lr, config.optimizer.betas) == (1e-4, (0.9, 0.5))
    config = config_in(tmp_path / "run.json", '{"job_name": 1.10, "optimizer": {"lr": 0.10}}')
    assert (config.job_name, config.optimizer.lr) == ("1.10", 0.1)
    with pytest.raises(InputError, match="--steps=1:30 is not valid: it takes an integer"):
        config_of("--steps=1:30")


def test_a_value_of_no_type_is_what_it_looks_like_unless_it_is_quoted():
    kwargs = config_of(
        *GYM, "--env.kwargs={g: 1e-3, n: [010], day: 2026-01-15, id: '007'}", "--env.kwargs.on"
    ).env.kwargs
    assert kwargs == {"g": 0.001, "n": [10], "day": "2026-01-15", "id": "007", "on": True}


def test_null_unsets_a_field_unless_it_is_quoted_or_in_a_list(tmp_path):
    assert config_of("--job_name=null").job_name is config_in(tmp_path / "a.yaml", "job_name: None").job_name is None
    assert config_in(tmp_path / "a.yaml", "job_name: 'null'").job_name == "null"
    assert config_of("--dataset.cameras=[null,~]").dataset.cameras == ["null", "~"]


def test_a_folder_may_start_with_a_bracket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "[lab] picks", "[2026]", "[a] b [c]":
        Path(name).mkdir()
        for root in f"--dataset.root={name}", f"--dataset.root=['{name}']":
            assert config_of(root).dataset.locations() == [tmp_path / name]
    assert config_of("--dataset.root=[2027]").dataset.root == ["2027"]
    Path("2026").mkdir()
    with pytest.raises(InputError, match=r"Write \./\[2026\] or 2026"):
        config_of("--dataset.root=[2026]")


@pytest.mark.parametrize("ending", ["", "="])
@pytest.mark.parametrize(
    "flag", ["output_dir", "job_name", "dataset.root", "policy.path", "policy.type", "config_path", "preset"]
)
def test_a_name_cannot_be_left_out(flag, ending):
    with pytest.raises(InputError, match=f"--{flag} has no value"):
        config_of(f"--{flag}{ending}", "--steps=1")


def test_a_key_that_a_file_repeats_is_warned_of(tmp_path, capsys):
    assert config_in(tmp_path / "run.yaml", "steps: 1\nseed: 2\nsteps: 3").steps == 3
    assert "sets steps again in line 3" in capsys.readouterr().err


@dataclass
class Mixed:
    ranges: list[int | str] = setting([], "", at_least=0)
    columns: dict[str, str | list[str]] = setting({}, "")
    grid: dict[str, list[FlagText]] = setting({}, "")


def test_unions_and_values_that_are_meant_for_other_flags():
    grid = "--grid={seed: [010], job_name: [1.10], dataset.root: [[007, 'a, b']], env.kwargs: [{g: 1e-3, id: '1'}]}"
    mixed = build(Mixed, parse_flags(["--ranges=[0-9,012,1.10]", '--columns={1: [010, "a[0:6]"], b: c}', grid]))
    assert (mixed.ranges, mixed.columns) == (["0-9", 12, "1.10"], {"1": ["010", "a[0:6]"], "b": "c"})
    config = config_of(*GYM, *(f"--{flag}={value}" for flag, (value,) in mixed.grid.items()))
    assert (config.seed, config.job_name, config.dataset.root) == (10, "1.10", ["007", "a, b"])
    assert config.env.kwargs == {"g": 0.001, "id": "1"}


TEXT = st.sampled_from([*NAMES, "null", "None", "~", "08", "<<", "a\x85b", "caf\udce9", "[a] b", " a: #b "])
TEXT |= st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1)
ANYTHING = TEXT | st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False, width=32)


@settings(max_examples=40)
@given(TEXT, st.lists(TEXT, max_size=2), st.dictionaries(TEXT, ANYTHING | st.lists(ANYTHING, max_size=2), max_size=2))
@example("None", ["null", "𠮷"], {"id": "007", "g": 1e-5, "e": "1e3", "list": "[a]"})
@pytest.mark.slow
def test_python_values_survive_flags_printing_and_a_checkpoint(name, names, kwargs):
    values = {"dataset": {"cameras": names}, "env": {"type": "gym", "task": "Pendulum-v1", "kwargs": kwargs}}
    values["job_name"] = name
    config = build(TrainConfig, parse_flags(list(_arguments(values, ""))))
    assert (config.job_name, config.dataset.cameras, repr(config.env.kwargs)) == (name, names, repr(kwargs))
    plain = {key: to_dict(config)[key] for key in values}
    assert build(TrainConfig, json.loads(json.dumps(plain))) == config
    for allow_unicode in True, False:
        printed = dump_yaml(plain, allow_unicode).encode().decode()
        assert build(TrainConfig, load_yaml(printed, "")) == config and yaml.safe_load(printed) == plain


def test_a_printed_config_is_yaml_alone(tmp_path, capsys):
    theirs = {"use_policy_training_preset": True, "job_name": "1e3"}
    theirs["policy"] = {"type": "act", "input_features": {}, "normalization_mapping": {}}
    (tmp_path / "train_config.json").write_text(json.dumps(theirs))
    assert run_here("train", f"--config_path={tmp_path}/train_config.json", "--print_config") == 0
    printed = capsys.readouterr()
    assert "is LeRobot's" in printed.err and config_in(tmp_path / "printed.yaml", printed.out).job_name == "1e3"


@pytest.mark.parametrize("name", ["प्रयोग", "実験" * 60])
def test_a_default_folder_is_named_in_any_alphabet(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = default_output_dir("train", name)
    folder.mkdir(parents=True)
    assert name[:50] in folder.name


@pytest.mark.slow
def test_a_run_trains_and_resumes_in_folders_with_odd_names(toy_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("[実験]").symlink_to(toy_data)
    run = lerobot_like.train("[𠮷] 010", dataset={"root": "[実験]"}, policy=TINY_ACT, steps=1, job_name="None")
    assert run_here("train", "--resume", "--output_dir", "[𠮷] 010", "--steps=2") == 0
    saved = read_json(run / "checkpoints/000002/pretrained_model/train_config.json")
    assert saved["job_name"] == "None" and Path(saved["dataset"]["root"]).samefile(toy_data)
