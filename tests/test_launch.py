"""Starting processes."""

import pytest

from lerobot_like import InputError
from lerobot_like.backends.device_env import cuda_index
from lerobot_like.backends.launch import World
from tests.helpers import command, logged, read_json, run_apart, toy_flags, train_toy


def test_ranks_show_their_messages_and_an_error_once(toy_data, tmp_path):
    flags = toy_flags(toy_data, tmp_path / "run", "--num_processes=2", "--batch_size=2", "--dataset.episodes=[9]")
    done = run_apart(command("train", *flags), expect=2)
    assert done.stdout.count("global batch 2 = 2 processes x 1 samples") == 1
    warning, error = done.stderr.splitlines()
    assert "too little work" in warning and error.startswith("error: ") and "no episode 9" in error
    assert not (tmp_path / "run").exists()


def test_ddp_on_one_process_is_the_single_run(toy_data, tmp_path):
    flags = "--steps=4", "--log_freq=1"
    run_apart(command("train", *toy_flags(toy_data, tmp_path / "ddp", *flags, "--backend.type=ddp")))
    assert read_json(tmp_path / "ddp/run.json")["backend"] == "ddp"
    single = train_toy(toy_data, tmp_path / "single", *flags)
    assert dict(logged(tmp_path / "ddp", "loss")) == pytest.approx(dict(logged(single, "loss")), rel=1e-4)


def test_the_launchers_precision_is_honoured(toy_data, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert read_json(train_toy(toy_data, tmp_path, "--steps=1") / "run.json")["precision"] == "bf16"


def test_every_rank_gets_its_own_gpu():
    assert [cuda_index(None, World(4 + rank, 8, rank, 4), n_gpus=4) for rank in range(4)] == [0, 1, 2, 3]
    with pytest.raises(InputError, match="--num_processes=1"):
        cuda_index(None, World(0, 2, 0, 2), n_gpus=1)
    with pytest.raises(InputError, match="share cuda:0"):
        cuda_index(0, World(0, 2, 0, 2), n_gpus=2)
