"""The example plug-in, installed with pip. test_backends.py and test_xla.py run its policy on every backend."""

import numpy as np

from lerobot_like import load_dataset
from tests.helpers import read_json, refusal, run_here
from tests.integration.conformance import REACH


def test_its_policy_learns_its_environment_and_the_checkpoint_records_both(plugin, tmp_path):
    run = tmp_path / "run"
    assert run_here("train", *REACH, "--steps=400", "--eval.n_episodes=20", f"--output_dir={run}") == 0
    assert run_here("eval", f"--policy.path={run}", "--eval.n_episodes=20", f"--output_dir={tmp_path}/eval") == 0
    during_training = read_json(run / "eval/000400/eval_info.json")
    afterwards = read_json(tmp_path / "eval/eval_info.json")
    assert during_training["per_episode"] == afterwards["per_episode"]
    assert afterwards["overall"]["pc_success"] > 80
    assert "Initial target position" in (run / "report.html").read_text()


def test_its_dataset_format_is_read(plugin, tmp_path):
    actions = np.arange(10.0).reshape(5, 2)
    images = np.arange(5, dtype=np.uint8).repeat(8 * 8 * 3).reshape(5, 8, 8, 3)
    np.savez(tmp_path / "first.npz", **{"action": actions, "observation.image": images})
    frame = load_dataset(tmp_path)[3]
    assert frame["action"].tolist() == [6, 7]
    assert frame["observation.image"].unique().tolist() == [3]


def test_help_shows_its_flags_when_it_is_chosen(plugin, capsys):
    assert run_here("train", "--help", "--policy.type=mlp") == 0
    assert "--policy.width=64" in capsys.readouterr().out


def test_a_plugin_that_cannot_be_imported_is_named_and_breaks_nothing_else(tmp_path, monkeypatch, capsys):
    dist_info = tmp_path / "broken-1.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (dist_info / "entry_points.txt").write_text("[lerobot_like.policies]\nbroken = nowhere:Config\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "the plug-in broken (nowhere:Config) cannot be imported" in refusal(capsys, "train", "--policy.type=broken")
    assert run_here("train", "--print_config") == 0
