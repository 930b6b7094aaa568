"""The example plug-in, installed as any package is."""

import numpy as np
import pytest

from lerobot_like import load_dataset
from tests.conformance import BACKENDS, BOUNDS, COMMON, RECIPES, assert_same_run, launch_cases
from tests.helpers import read_json, refusal, run_here, weights

REACH = ["--policy.type=mlp", "--policy.device=cpu", "--env.type=reach", "--batch_size=16"]


def test_its_policy_learns_its_environment_and_the_checkpoint_remembers_both(plugin, tmp_path):
    assert run_here("train", *REACH, "--steps=400", "--eval.n_episodes=20", f"--output_dir={tmp_path}/run") == 0
    assert (
        run_here("eval", f"--policy.path={tmp_path}/run", "--eval.n_episodes=20", f"--output_dir={tmp_path}/again") == 0
    )
    during, after = (read_json(tmp_path / name / "eval_info.json") for name in ("run/eval/000400", "again"))
    assert during["per_episode"] == after["per_episode"] and after["overall"]["pc_success"] > 80
    assert "Where the target began" in (tmp_path / "run/report.html").read_text()


def test_its_format_is_read(plugin, tmp_path):
    actions, pictures = (
        np.arange(10.0).reshape(5, 2),
        np.arange(5, dtype=np.uint8).repeat(8 * 8 * 3).reshape(5, 8, 8, 3),
    )
    np.savez(tmp_path / "first.npz", **{"action": actions, "observation.image": pictures})
    frame = load_dataset(tmp_path)[3]
    assert frame["action"].tolist() == [6, 7] and frame["observation.image"].unique().tolist() == [3]


def test_help_lists_it_and_shows_its_flags_when_asked(plugin, capsys):
    assert run_here("train", "--help", "--policy.type=mlp") == 0
    assert "--policy.width=64" in capsys.readouterr().out


def test_one_that_cannot_be_imported_is_named_and_troubles_nothing_else(tmp_path, monkeypatch, capsys):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[lerobot_like.policies]\nbroken = nowhere:Config\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "the plug-in broken (nowhere:Config) cannot be imported" in refusal(capsys, "train", "--policy.type=broken")
    assert run_here("train", "--print_config") == 0


@pytest.mark.parametrize(
    ("backends", "n_processes"),
    [
        (["ddp", "fsdp", "zero1", "zero2", "zero3", "local_sgd"], 2),
        pytest.param(["xla", "xla_sharded"], 1, marks=pytest.mark.xla),
    ],
)
def test_its_policy_and_its_update_work_on_every_backend(plugin, tmp_path, backends, n_processes):
    def flags(name):
        recipe = [*COMMON, *RECIPES["sgd"], "--optimizer.lr=0.05", "--eval_freq=0", "--record.n_episodes=3"]
        return [*REACH, *recipe, *BACKENDS.get(name, []), f"--output_dir={tmp_path / name}"]

    assert run_here("train", *flags("single")) == 0
    first, last = (weights(tmp_path / "single", step)["slow_net.0.weight"] for step in ("000003", "last"))
    assert (first - last).abs().max() > 100 * BOUNDS["sgd"], "`update()` has moved the slow copy"
    launch_cases(
        tmp_path, n_processes, {name: flags(name) for name in backends}, PJRT_DEVICE="CPU", CPU_NUM_DEVICES="4"
    )
    for name in backends:
        assert_same_run(tmp_path / name, tmp_path / "single", BOUNDS["sgd"])
