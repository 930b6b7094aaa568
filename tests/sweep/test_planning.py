"""A sweep's grid, its checks and its slots. tests/integration/test_sweep.py trains some."""

import collections
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like.errors import InputError
from lerobot_like.runtime import srun
from lerobot_like.sweep import grid, slots
from tests.helpers import refusal, run_here, toy_flags, train_toy


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "the grid is empty"),
        (["--grid={}"], "the grid is empty"),
        (["--gird={seed: [1]}"], "Did you mean --grid"),
        (["--grid={seed: []}"], "no values for seed"),
        (["--grid={seed: 1}"], "a list"),
        (["--grid=seed"], "a mapping"),
        (["--grid={sede: [1,2]}"], "Did you mean --seed"),
        (["--grid={batch_size: [4,0]}"], "with --batch_size=0"),
        (["--grid={policy.chunk_size: [8,4]}"], "with --policy.chunk_size=4"),
        (["--grid={optimizer.lr: [1e-3,0.001]}"], "the same run twice"),
        (["--grid={output_dir: [a,b]}"], "cannot vary 'output_dir'"),
        (["--grid={seed: [1], seed+steps: [2]}"], "sets seed twice"),
        ([f"--grid={{seed: {[*range(300)]}, steps: {[*range(300)]}}}"], "at most 256"),
        (["--grid={seed: [1,2]}", "--index=2"], "0 to 1"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(toy_data, tmp_path, capsys, flags, cause):
    assert cause in refusal(capsys, "sweep", *toy_flags(toy_data, tmp_path / "sweep"), *flags)
    assert not (tmp_path / "sweep").exists()


@pytest.mark.parametrize(
    "flags",
    [
        ["--grid={seed: [1,2], optimizer.lr: [1e-4]}"],
        ["--grid", "{optimizer: {lr: [1e-4]}, seed: [1, 2]}"],
        ["--grid.seed=[1,2]", "--grid.optimizer.lr=[1e-4]"],
    ],
)
def test_each_spelling_of_a_grid_gives_the_same_folders(toy_data, tmp_path, capsys, flags):
    assert run_here("sweep", *flags, *toy_flags(toy_data, tmp_path), "--dry_run") == 0
    listed = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert listed == [[f"{seed - 1}", f"{tmp_path}/optimizer.lr-1e-4_seed-{seed}"] for seed in (1, 2)]


@given(st.lists(st.text(), min_size=2, max_size=4, unique=True))
def test_any_values_give_distinct_names_of_one_folder(values):
    names = [each.name for each in grid.combinations({"dataset.root": values})]
    assert len({name.lower() for name in names}) == len(values)
    assert all("/" not in name and name.isascii() and len(name) < 200 for name in names)


@given(st.integers(1, 64), st.integers(1, 4), st.integers(0, 8), st.data())
def test_slots_share_no_core_and_no_gpu_while_there_are_enough(n_cores, n_processes, n_gpu_sets, data):
    gpus = [f"gpu{index}" for index in range(n_gpu_sets * n_processes)]
    n_slots = data.draw(st.integers(1, max(1, n_cores // n_processes)))
    divided = slots.divide(list(range(10, 10 + n_cores)), n_cores, gpus, n_processes, n_slots)
    cores = [core for slot in divided for core in slot.cores]
    assert len(set(cores)) == len(cores) > n_cores - n_slots
    uses = collections.Counter(gpu for slot in divided for gpu in slot.gpus or [])
    assert sum(uses.values()) == (n_slots * n_processes if gpus else 0)
    assert not gpus or max(uses.values()) == -(-n_slots // n_gpu_sets)


def test_only_idle_gpus_are_taken_unless_the_user_names_some(tmp_path, monkeypatch):
    def list_gpus(text):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{text}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    list_gpus("GPU-a, 4, 81559\\nGPU-b, 60000, 81559\\n")
    assert slots.free_gpus() == ["GPU-a"]
    list_gpus("GPU-b, 60000, 81559\\n")
    with pytest.raises(InputError, match="every GPU is in use"):
        slots.free_gpus()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert slots.free_gpus() == ["3", "1"]


def test_a_perturbation_that_does_not_apply_is_refused(tmp_path, capsys):
    flags = ["--preset=act-aloha-insertion-small", "--grid={eval.image_shift: [0,3]}", f"--output_dir={tmp_path}"]
    assert "reads no camera" in refusal(capsys, "sweep", *flags)


def test_an_earlier_run_serves_as_the_recipe_and_is_not_resumed(toy_data, tmp_path, capsys):
    earlier = train_toy(toy_data, tmp_path / "earlier", "--steps=1")
    flags = [f"--config_path={earlier}", "--grid={seed: [1,2]}", f"--output_dir={tmp_path}/sweep", "--dry_run"]
    assert run_here("sweep", *flags) == 0
    assert "(finished)" not in capsys.readouterr().out


def test_sruns_tasks_are_refused_and_no_run_takes_itself_for_one(toy_data, tmp_path, capsys, monkeypatch):
    task = {"PROCID": "0", "LOCALID": "0", "NODEID": "0", "JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "2"}
    for name, value in (task | {"STEP_TASKS_PER_NODE": "2"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert "see --index" in refusal(capsys, "sweep", *toy_flags(toy_data, tmp_path), "--grid={seed: [1]}")
    assert srun.rank_variables(slots.Slot([0], None).variables(1)) == {}
