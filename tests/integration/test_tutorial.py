"""The commands in the tutorial and in the README."""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.helpers import ALOHA, REPOSITORY, SHORT_EVAL, TINY, logged, read_json, run_apart, run_here

RUNS = Path("outputs/tutorial")


def blocks(file, language):
    return re.findall(rf"```{language}\n(.*?)```", (REPOSITORY / file).read_text(), re.DOTALL)


def run_blocks(chosen, folder):
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return [run_apart(["bash", "-ec", block], cwd=folder, PATH=path, CUDA_VISIBLE_DEVICES="") for block in chosen]


@pytest.mark.tutorial
def test_the_tutorial_runs_as_written_and_every_launcher_gives_the_same_losses(tmp_path):
    tutorial = blocks("examples/multi_gpu.md", "bash")
    done, runs = run_blocks(tutorial, tmp_path), tmp_path / RUNS
    assert re.search(r"yes  ddp on 2 processes \(cpu, cpu\) ends within", done[0].stdout)
    assert [
        each.stderr for block, each in zip(tutorial, done, strict=True) if "torchrun" not in block and each.stderr
    ] == []
    expected = dict(logged(runs / "one", "loss")[:4])
    for name, world_size in {"two": 2, "torchrun": 2, "accelerate": 2, "micro": 1, "hosts": 2}.items():
        assert read_json(runs / name / "run.json")["world_size"] == world_size
        assert dict(logged(runs / name, "loss")) == pytest.approx(expected, rel=1e-4)
    assert read_json(runs / "score/eval_info.json")["overall"]["n_episodes"] == 4


@pytest.mark.xla
def test_the_tutorials_xla_run_gives_the_same_losses(tmp_path):
    commands = "".join(blocks("examples/multi_gpu.md", "bash")).replace("\\\n", "").splitlines()
    first = [line for line in commands if line.endswith(("tutorial/data", "tutorial/one"))]
    run_blocks([*first, *(block for block in blocks("examples/multi_gpu.md", "sh") if "xla" in block)], tmp_path)
    on_xla, expected = (dict(logged(tmp_path / RUNS / name, "loss")) for name in ("xla", "one"))
    assert on_xla == pytest.approx(expected, rel=1e-4)


def test_the_readmes_commands_run_at_reduced_size(aloha_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("MY_DATASET").symlink_to(aloha_data)
    small = [*TINY, "--steps=2", "--record.n_episodes=1"]
    quickstart = re.search(r"lerobot-like train .*", (REPOSITORY / "Makefile").read_text())[0]
    lines = [
        line for block in blocks("README.md", "bash") for line in block.splitlines() if line.startswith("lerobot-like")
    ]
    assert len(lines) > 5
    for _, verb, *flags in (shlex.split(line, comments=True) for line in [quickstart, *lines]):
        if verb == "train":
            is_preset = any("--preset" in flag for flag in flags)
            flags += [*small, *([*ALOHA, *SHORT_EVAL, "--env.episode_length=330"] if is_preset else [])]
            flags += ["--eval.n_videos=0"] if is_preset else ["--policy.vision_backbone=resnet18"]  # As LeRobot needs.
        flags += {"eval": ["--env.episode_length=3"]}.get(verb, [])
        assert run_here(verb, *flags) == 0, (verb, flags)
