"""Real SLURM, on two nodes of two cores each."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.servers import output, slurm_cluster, wait_until
from tests.helpers import REPOSITORY, assert_same_bits, logged, read_json, toy_flags, train_toy
from tests.integration.conformance import RECIPES

pytestmark = pytest.mark.cluster

SCRIPT = REPOSITORY / "examples/slurm.sbatch"
STEPS = 150
FLAGS = [*RECIPES["sgd"], f"--steps={STEPS}", "--log_freq=1"]
PROBE = """
import json, os, socket
from lerobot_like.runtime import launcher, srun

srun.join_tasks()
world = launcher.launched_world() or launcher.World()
gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
facts = {"host": socket.gethostname(), "gpu": gpus and gpus.split(",")[world.local_rank], "code": launcher.__file__}
facts |= {"cores": len(os.sched_getaffinity(0)), "master": os.environ.get("MASTER_ADDR")}
facts |= {"spare_cores": launcher.spare_cores(world.local_size), "host_cores": launcher.usable_cores()}
print(json.dumps(vars(world) | facts))
"""


@pytest.fixture(scope="module", autouse=True)
def slurm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slurm")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SRUN_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", str(REPOSITORY))
        patch.chdir(folder)
        with slurm_cluster(folder):
            yield


@pytest.fixture
def probe(tmp_path, monkeypatch):
    """A `lerobot-like` that only prints its place in the job."""
    path = tmp_path / "lerobot-like"
    path.write_text(f"#!{sys.executable}{PROBE}")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    return path


def probed(printed, *names):
    """Return these facts of each task, in the order of the ranks."""
    tasks = sorted(map(json.loads, re.findall(r"{.*}", printed)), key=lambda task: task["rank"])
    assert all(Path(task["code"]).is_relative_to(REPOSITORY) for task in tasks)
    return [tuple(task[name] for name in names) for task in tasks]


class Job:
    def __init__(self, folder, *arguments):
        self._log = folder / "job.out"
        self._log.touch()
        self.id = output("sbatch", "--parsable", f"--output={self._log}", *arguments)

    def printed(self):
        return self._log.read_text()

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", output("scontrol", "show", "job", self.id))[1]

    def wait_until(self, condition):
        def has_ended():
            return self.field("JobState") in ("COMPLETED", "FAILED", "TIMEOUT")

        wait_until(lambda: condition() or has_ended(), self.printed)
        assert condition(), self.printed()

    def finish(self):
        self.wait_until(lambda: self.field("JobState") == "COMPLETED")
        return self.printed()


def test_tasks_that_are_dealt_round_unequal_nodes_get_consecutive_ranks(probe):
    printed = output("srun", "--nodes=2", "--ntasks=3", "--distribution=cyclic", "--mpi=pmi2", probe)
    assert probed(printed, "rank", "size", "local_rank", "local_size", "host", "master") == [
        (0, 3, 0, 2, "node1", "node1"),
        (1, 3, 1, 2, "node1", "node1"),
        (2, 3, 0, 1, "node2", "node1"),
    ]


@pytest.mark.parametrize("flags", ["--gpus-per-node=2", "--gpus-per-task=1", "--gpus-per-node=2 --gpu-bind=single:1"])
def test_each_task_takes_a_gpu_of_its_own(probe, flags):
    printed = output("srun", "--nodes=2", "--ntasks-per-node=2", *flags.split(), probe)
    assert probed(printed, "host", "gpu") == [("node1", "0"), ("node1", "1"), ("node2", "0"), ("node2", "1")]


def test_a_batch_script_or_an_interactive_shell_does_not_wait_for_tasks_that_never_come(probe, tmp_path):
    assert probed(Job(tmp_path, "--ntasks=4", f"--wrap={probe}").finish(), "size") == [(1,)]
    typed = f"{probe}; srun --overlap --ntasks=2 {probe} > {tmp_path}/nested; exit\n"
    printed = output("script", "-qec", "srun --ntasks=2 --pty bash --norc", os.devnull, input=typed)
    assert probed(printed, "size") == [(1,)]
    assert probed((tmp_path / "nested").read_text(), "size") == [(2,), (2,)]


def test_the_script_gives_each_task_its_cores(probe, tmp_path):
    job = Job(tmp_path, "--ntasks-per-node=1", "--cpus-per-task=2", SCRIPT)
    assert probed(job.finish(), "host", "cores", "spare_cores") == [("node1", 2, 1), ("node2", 2, 1)]
    printed = output("srun", "--nodes=1", "--ntasks=2", probe)
    assert probed(printed, "cores", "host_cores") == [(1, 2), (1, 2)]


@pytest.fixture(scope="module")
def left_alone(toy_data, tmp_path_factory):
    """A run by a plain srun, on two tasks of each node that are shown one "GPU" each."""
    run = tmp_path_factory.mktemp("alone") / "run"
    srun = ["srun", "--ntasks=4", "--gpus-per-task=1"]
    printed = output(*srun, "lerobot-like", "train", *toy_flags(toy_data, run, *FLAGS, policy="act"))
    assert printed.count(f"done: {STEPS} steps") == 1
    return run


def test_a_plain_srun_is_one_job_that_matches_one_process(left_alone, toy_data, tmp_path):
    assert read_json(left_alone / "run.json")["world_size"] == 4
    single = train_toy(toy_data, tmp_path, *FLAGS, "--steps=10", policy="act")
    assert dict(logged(left_alone, "loss")[:10]) == pytest.approx(dict(logged(single, "loss")), rel=1e-5)


def test_a_job_that_nears_its_time_limit_saves_is_requeued_and_ends_on_the_same_bits(
    left_alone, toy_data, cache, tmp_path
):
    run = tmp_path / "run"
    flags = toy_flags(toy_data, run, *FLAGS, "--num_workers=1", policy="act")  # SLURM signals the workers too.
    job = Job(tmp_path, "--ntasks-per-node=2", "--cpus-per-task=1", SCRIPT, *flags)
    job.wait_until(lambda: "step 5" in job.printed())
    # SLURM checks time limits every 30 s. The ranks are frozen meanwhile, so that the run can be short.
    output("scancel", "--signal=STOP", f"{job.id}.0")
    output("scontrol", "update", f"JobId={job.id}", "TimeLimit=2")
    job.wait_until(lambda: "the time limit is near" in job.printed())
    output("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    output("scancel", "--signal=CONT", f"{job.id}.0")

    printed = job.finish()
    assert job.field("Restarts") == "1" and printed.count("stopped by a signal") == 1
    assert 5 <= read_json(run / "run.json")["started_after_step"] < STEPS
    assert_same_bits(run, left_alone)
    assert len(list((cache / "frames").iterdir())) == 1 and "reusing observation" in printed


def test_tasks_that_were_meant_as_separate_runs_are_refused(toy_data, tmp_path):
    each = 'exec lerobot-like train "$@" --seed=$SLURM_PROCID'
    arguments = ["srun", "--ntasks=2", "sh", "-c", each, "sh", *toy_flags(toy_data, tmp_path / "run")]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and "differ in --seed=0 and --seed=1" in done.stderr, done.stderr
    assert not (tmp_path / "run").exists()
