"""Starting a run's processes from the command line."""

from tests.helpers import command, read_json, run_apart, toy_flags, train_toy
from tests.integration.conformance import BOUNDS, assert_same_run, flags_of


def test_two_ranks_print_each_message_and_error_once(toy_data, tmp_path):
    flags = toy_flags(toy_data, tmp_path / "run", "--num_processes=2", "--batch_size=3", "--dataset.episodes=[9]")
    done = run_apart(command("train", *flags), expect=2)
    assert done.stdout.count("global batch 3 = 1 process x 1 sample + 1 process x 2 samples") == 1
    warning, error = done.stderr.splitlines()
    assert "too little work" in warning
    assert error.startswith("error: ")
    assert "no episode 9" in error
    assert not (tmp_path / "run").exists()


def test_ddp_without_a_launcher_matches_the_single_backend(toy_data, reference, tmp_path):
    run_apart(command("train", *flags_of(toy_data, tmp_path, "act", "sgd", "--backend.type=ddp")))
    assert read_json(tmp_path / "run.json")["backend"] == "ddp"
    assert_same_run(tmp_path, reference("act", "sgd"), BOUNDS["sgd"])


def test_the_launchers_precision_is_used(toy_data, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    run = train_toy(toy_data, tmp_path, "--steps=1")
    assert read_json(run / "run.json")["precision"] == "bf16"
