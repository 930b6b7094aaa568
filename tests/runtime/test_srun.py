"""The variables here are as SLURM 22.05 sets them. tests/cluster checks that against the real one."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like.errors import InputError
from lerobot_like.runtime import launcher, srun
from lerobot_like.utils import process_state
from tests.helpers import refusal, toy_flags, train_toy

BATCH_SCRIPT = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "4"}


def task(counts="2(x2)", size=4, node=1, local_rank=1, **more):
    step = {"ID": 0, "NUM_TASKS": size, "TASKS_PER_NODE": counts, "NODELIST": "gpu[08-09]"}
    variables = {f"SLURM_STEP_{name}": value for name, value in step.items()}
    variables |= {"SLURM_NODEID": node, "SLURM_LOCALID": local_rank}
    return BATCH_SCRIPT | {name: str(value) for name, value in (variables | more).items()}


@pytest.fixture
def environment(monkeypatch):
    """A copy, which takes whatever joining sets."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return os.environ


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=2, max_size=4))
def test_the_tasks_get_each_rank_once_in_the_order_of_their_nodes_and_meet_at_one_address(groups):
    text = ",".join(f"{count}(x{repeats})" if repeats > 1 else str(count) for count, repeats in groups)
    counts = [count for count, repeats in groups for _ in range(repeats)]
    places = [(node, local_rank) for node, count in enumerate(counts) for local_rank in range(count)]
    for rank, (node, local_rank) in enumerate(places):
        found = srun.rank_variables(task(text, len(places), node, local_rank))
        assert list(found.values()) == [*map(str, (rank, len(places), local_rank, counts[node])), "gpu08", "20007"]


@pytest.mark.parametrize(
    ("nodelist", "host"),
    [("a", "a"), ("b-1,a", "b-1"), ("n[07,09-11],m", "n07"), ("r[1-2]n[3,5].lab", "r1n3.lab"), ("m,n[1-2]", "m")],
)
def test_the_first_host(nodelist, host):
    assert srun.first_host(nodelist) == host


def test_steps_and_jobs_get_ports_of_their_own_unless_the_user_names_one():
    tasks = [task(SLURM_JOB_ID=job, SLURM_STEP_ID=step) for job in range(9990, 10_010) for step in range(20)]
    assert len({srun.rank_variables(variables)["MASTER_PORT"] for variables in tasks}) == len(tasks)
    chosen = {"MASTER_ADDR": "gpu08-ib", "MASTER_PORT": "1234"}
    assert srun.rank_variables(task(**chosen)).items() >= chosen.items()


@pytest.mark.parametrize(
    ("variables", "local"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_ON_NODE": 2}, (1, 2)),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURMD_TRES_BIND": "gpu:per_task:1"}, (0, 1)),
        ({"CUDA_VISIBLE_DEVICES": "1", "SLURM_GPUS_ON_NODE": 2}, (0, 1)),  # Set by the user's own wrapper.
        ({"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": 1, "SLURMD_TRES_BIND": "gpu:none"}, (1, 2)),
        ({"CUDA_VISIBLE_DEVICES": "0", "SLURM_GPUS_ON_NODE": 1}, (1, 2)),  # One for both, which is refused later.
    ],
)
def test_a_task_that_sees_only_its_own_gpu_takes_that_one(environment, variables, local):
    environment |= task(**variables)
    srun.join_tasks()
    assert launcher.launched_world() == launcher.World(3, 4, *local)


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        task("1", 1, 0, 0),
        task(OMPI_COMM_WORLD_SIZE=1),
        task(RANK=5, WORLD_SIZE=8),  # torchrun, under srun.
        {"OMPI_COMM_WORLD_SIZE": "2", "RANK": "1", "WORLD_SIZE": "2"},
    ],
)
def test_a_process_that_is_alone_or_has_a_rank_is_left_as_it_is(environment, variables):
    environment |= variables
    before = dict(environment)
    srun.join_tasks()
    assert environment == before


def test_a_batch_script_without_srun_trains_alone_and_says_so(environment, toy_data, tmp_path, capsys):
    environment |= BATCH_SCRIPT
    train_toy(toy_data, tmp_path, "--steps=1")
    assert "the SLURM job has 4 tasks, but this command runs as 1 process" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"OMPI_COMM_WORLD_SIZE": "4"}, "mpirun has started 4 processes"),
        ({"PMI_SIZE": "4"}, "mpirun has started 4 processes"),
        (task(PMI_SIZE=8, MPI_LOCALNRANKS=4), "mpirun has started 8 processes"),
        (BATCH_SCRIPT | {"SLURM_PROCID": "1"}, "SLURM_TASKS_PER_NODE is not set"),
        (task(size=5), "does not fit 5 tasks"),
    ],
)
def test_processes_that_cannot_form_one_job_are_refused(environment, variables, cause, toy_data, tmp_path, capsys):
    environment |= variables
    assert cause in refusal(capsys, "train", *toy_flags(toy_data, tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_bound_tasks_count_their_cores_together_only_while_they_are_joined(environment, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    environment |= task(SLURM_CPUS_ON_NODE=16)
    with process_state.settings_restored():
        srun.join_tasks()
        assert launcher.usable_cores() == 16
    assert launcher.usable_cores() == 8


def test_tasks_with_different_commands_are_refused(environment):
    environment |= task(PMI_SIZE=4)  # As under --mpi=pmi2.
    srun.join_tasks(["train", "--seed=3"])
    srun.check_same_command(lambda own: [own] * 4)
    with pytest.raises(InputError, match=r"differ in --seed=0 and --seed=3\. .* `env -u SLURM_PROCID`"):
        srun.check_same_command(lambda own: [["train", "--seed=0", *own[2:]], own])
