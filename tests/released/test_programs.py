"""The release's own examples and plug-in, run as programs against today's package."""

import os
import re
import sys

import numpy as np
import pytest

from tests.helpers import command, read_json, run_apart, run_here

pytestmark = pytest.mark.slow


def run_examples(folder, *calls):
    """In one process, since starting one is slow."""
    lines = [
        f"sys.argv = {call.split()}; runpy.run_path('examples/' + sys.argv[0], run_name='__main__')" for call in calls
    ]
    script = "\n".join(["import runpy, sys", *lines])
    return run_apart([sys.executable, "-c", script], cwd=folder, CUDA_VISIBLE_DEVICES="").stdout


def test_the_examples(released):
    own_robot = "own_robot.py dataset --steps=1 --size 32 32 --backbone_weights=null"
    printed = run_examples(released, "devices_only.py", "own_loop.py", "from_python.py 2", own_robot)
    assert "pi is about 3.14" in printed and re.search(r"by hand: return -\d+", printed)
    first, _, last = map(float, re.findall(r"^step \d+ loss (\S+)", printed, re.MULTILINE))
    assert last < first / 2
    assert read_json(released / "outputs/own_robot_for_lerobot/config.json")["type"] == "act"


def test_the_tutorials_config_file(released, capsys):
    assert run_here("train", "--config_path=examples/small.yaml", "--print_config") == 0
    assert "dim_model: 64" in capsys.readouterr().out


def test_the_plugin_and_the_module_command(released):
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    run_apart([*pip, f"--target={released}/site", released / "examples/plugin"])
    path = os.pathsep.join([f"{released}/site", *filter(None, [os.environ.get("PYTHONPATH")])])
    flags = "--policy.type=mlp", "--policy.device=cpu", "--env.type=reach", "--steps=400", "--batch_size=16"
    run_apart(command("train", *flags, "--eval.n_episodes=20", "--output_dir=run"), cwd=released, PYTHONPATH=path)
    assert read_json(released / "run/eval/000400/eval_info.json")["overall"]["pc_success"] > 80

    (released / "npz").mkdir()
    np.savez(released / "npz/first.npz", action=np.zeros((5, 2)))
    printed = run_apart(command("inspect", "--dataset.root=npz"), cwd=released, PYTHONPATH=path).stdout
    assert "npz, at 30 Hz" in printed
