"""A verb's help fits on a screen, its examples are valid, and every flag can be found."""

import importlib
import shlex

import pytest

from lerobot_like.config.merge import preset_names
from lerobot_like.scripts.cli import VERBS
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.utils.settings import build
from tests.helpers import read_json, run_here
from tests.released import FIXTURES
from tests.released.write_fixtures import config_class

HIDDEN = ("--policy.rename_map", "--policy.resize_inputs", "--policy.normalization_eps", "--recorded_env")


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def help_of(verb, *words):
        assert run_here(verb, "--help", *words) == 0
        return capsys.readouterr().out

    return help_of


@pytest.mark.parametrize("verb", VERBS)
def test_the_help_fits_on_a_screen_and_has_two_valid_examples(verb, help_of):
    lines = help_of(verb).splitlines()
    assert len(lines) <= 40
    examples = [line.partition("|")[0] for line in lines if line.startswith(f"  lerobot-like {verb}")]
    assert len(examples) == len(importlib.import_module(f"lerobot_like.scripts.{verb}").USAGE.examples) >= 2
    for example in examples:
        flags = parse_flags(shlex.split(example)[2:])
        assert flags.pop("preset", "quickstart") in preset_names()
        build(config_class(verb), flags)


@pytest.mark.parametrize("verb", VERBS)
def test_every_released_flag_is_in_the_full_help(verb, help_of):
    short, full = help_of(verb), help_of(verb, "all")
    released = [entry.split()[-1] for entry in read_json(FIXTURES / "flags.json") if entry.startswith(f"{verb} ")]
    for flag in (flag for flag in released if not flag.startswith(HIDDEN)):
        assert f"  {flag}=" in full
        assert f"  {flag}=" in short or "--help all" in " ".join(short.split())


def test_every_section_that_the_help_names_can_be_shown(help_of):
    words = " ".join(help_of("train").split()).rpartition("a section: ")[2].removesuffix(".").split(", ")
    assert {"run", "policy", "dataset", "backend"} <= set(words)
    shown = {word: help_of("train", word) for word in words}
    assert all("Examples" not in text for text in shown.values())
    assert "--backend.zero_stage" in shown["backend"] and "--steps" not in shown["backend"]


@pytest.mark.parametrize("word", ["micro_batch", "--micro_batch_size"])
def test_a_word_that_names_no_section_finds_flags(word, help_of):
    flags = [line.split()[0] for line in help_of("train", word).splitlines() if line.startswith("  --")]
    assert flags == ["--micro_batch_size=null"]
