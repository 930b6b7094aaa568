"""Making one job of the tasks that SLURM's `srun` starts, by giving each the variables that torchrun would."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lerobot_like.errors import InputError
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural

Variables = Mapping[str, str]

# Open MPI's, MVAPICH's, Flux's, jsrun's, and that of MPICH, Intel MPI and Cray's PALS.
_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "FLUX_JOB_SIZE", "JSM_NAMESPACE_SIZE", "PMI_SIZE")
_GPU_BINDINGS = ("SLURMD_TRES_BIND", "SLURM_TRES_BIND", "SLURM_GPU_BIND", "SLURM_GPUS_PER_TASK")
_PORTS = range(20_000, 30_000)  # Below those that Linux gives to outgoing connections.
_TO_RUN_APART = "To run them as separate jobs, put `env -u SLURM_PROCID` before the command"
_JOINED = "LEROBOT_LIKE_SRUN"  # A variable, so that it goes when the Python API takes RANK and the rest away again.

_command: list[str] = []


def join_tasks(command: Sequence[str] = ()) -> None:
    """Set RANK and the like, if this is one of several tasks. `command` is what all of them must be running."""
    global _command
    _command = list(command) or _command
    if {"RANK", "WORLD_SIZE"} <= os.environ.keys() or _is_interactive():
        return
    if variables := rank_variables(os.environ):
        os.environ.update(variables | {_JOINED: "1"})
        log.info(f"srun's {variables['WORLD_SIZE']} tasks run as one job, and meet at {variables['MASTER_ADDR']}")
        if int(variables["LOCAL_WORLD_SIZE"]) < _tasks_on_this_node(os.environ):
            log.warning(
                "each task sees only its own GPUs, so NCCL may fail or be slow between them. If so, "
                "add --gpu-bind=none, or ask for --gpus-per-node instead."
            )


def is_one_of_several_tasks() -> bool:
    return not _is_interactive() and bool(rank_variables(os.environ))


def check_same_command(gather: Callable[[list[str]], list[list[str]]]) -> None:
    """Refuse tasks that were meant as separate runs, such as one for each seed. Call it on every rank."""
    if _JOINED not in os.environ:
        return
    first, *others = gather([*_command, f"the folder {Path.cwd()}"])
    for other in others:
        if difference := sorted(set(first) ^ set(other)):
            raise InputError(
                f"srun's tasks run as one job, but their commands differ in {' and '.join(difference[:2])}. "
                f"{_TO_RUN_APART}."
            )


def warn_of_idle_tasks(n_processes: int) -> None:
    """Call it where no launcher has started this process, as in a batch script that lacks `srun`."""
    n_tasks = os.environ.get("SLURM_NTASKS", "")
    if "SLURM_PROCID" in os.environ and n_tasks.isdecimal() and int(n_tasks) > n_processes:
        log.warning(
            f"the SLURM job has {n_tasks} tasks, but this command runs as {plural(n_processes, 'process')}. "
            "To use them all, put `srun` before it."
        )


def cores_of_local_tasks(own_cores: int) -> int | None:
    """Return the cores of all ranks on this host, or None without srun, which binds each task to its own."""
    if _JOINED not in os.environ or not (on_node := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        return None
    per_task = max(1, min(own_cores, int(on_node) // _tasks_on_this_node(os.environ)))
    return per_task * int(os.environ["LOCAL_WORLD_SIZE"])


def rank_variables(variables: Variables) -> dict[str, str]:
    """Return torchrun's variables for one of srun's tasks, and none for a process that is on its own."""
    if _is_from_mpi(variables) or "SLURM_PROCID" not in variables:
        return {}
    # A batch script has SLURM_PROCID=0 and the job's SLURM_NTASKS too, though it runs only once.
    is_task = {"SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"} & variables.keys() or variables["SLURM_PROCID"] != "0"
    try:
        return _task_variables(variables) if is_task else {}
    except ValueError as error:
        raise InputError(
            f"srun's tasks cannot form one job: {error}. Pass all of SLURM's variables on to them. {_TO_RUN_APART}."
        ) from error


def first_host(nodelist: str) -> str:
    """Return the first name in a list such as rack[1-2]n[07-09,11],gpu5."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodelist).partition(",")[0]


def _task_variables(variables: Variables) -> dict[str, str]:
    size = int(_of_step(variables, "NUM_TASKS", "NTASKS"))
    if size == 1:
        return {}
    counts = _task_counts(variables)
    node, local_rank = _node_index(variables), int(_required(variables, "LOCALID"))
    if sum(counts) != size or not 0 <= node < len(counts) or not 0 <= local_rank < counts[node]:
        raise ValueError(f"task {local_rank} of node {node} does not fit {size} tasks that are spread as {counts}")
    # Not SLURM_PROCID, which `--distribution=cyclic` deals round the nodes: a host's ranks must be consecutive.
    rank = sum(counts[:node]) + local_rank
    local_size = min(counts[node], _n_bound_gpus(variables) or size)
    host = first_host(_of_step(variables, "NODELIST", "JOB_NODELIST")) if len(counts) > 1 else "127.0.0.1"
    # A prime stride, so that a job's steps do not take the ports of the jobs after it.
    port_index = int(_required(variables, "JOB_ID")) + 1009 * int(variables.get("SLURM_STEP_ID", 0))
    return {
        "RANK": str(rank),
        "WORLD_SIZE": str(size),
        "LOCAL_RANK": str(local_rank % local_size),  # accelerate and DeepSpeed take it as the GPU's index.
        "LOCAL_WORLD_SIZE": str(local_size),
        "MASTER_ADDR": variables.get("MASTER_ADDR") or host,
        "MASTER_PORT": variables.get("MASTER_PORT") or str(_PORTS[port_index % len(_PORTS)]),
    }


def _task_counts(variables: Variables) -> list[int]:
    """Return the number of tasks on each node. SLURM writes [4, 4, 2] as 4(x2),2."""
    counts = []
    for item in _of_step(variables, "TASKS_PER_NODE", "TASKS_PER_NODE").split(","):
        count, _, repeats = item.removesuffix(")").partition("(x")
        counts += [int(count)] * int(repeats or 1)
    return counts


def _node_index(variables: Variables) -> int:
    return int(_required(variables, "NODEID")) if len(_task_counts(variables)) > 1 else 0


def _tasks_on_this_node(variables: Variables) -> int:
    return _task_counts(variables)[_node_index(variables)]


def _n_bound_gpus(variables: Variables) -> int:
    """Return how many GPUs this task sees if each is shown only its own, as by --gpus-per-task, or else 0."""
    n_visible = len([gpu for gpu in variables.get("CUDA_VISIBLE_DEVICES", "").split(",") if gpu])
    bindings = [variables[name] for name in _GPU_BINDINGS if name in variables]
    is_bound = bindings and not any(binding.endswith("none") for binding in bindings)
    return n_visible if is_bound or n_visible < int(variables.get("SLURM_GPUS_ON_NODE", 0)) else 0


def _of_step(variables: Variables, name: str, name_in_job: str) -> str:
    return variables.get(f"SLURM_STEP_{name}") or _required(variables, name_in_job)


def _required(variables: Variables, name: str) -> str:
    if f"SLURM_{name}" not in variables:
        raise ValueError(f"SLURM_{name} is not set")
    return variables[f"SLURM_{name}"]


def _is_from_mpi(variables: Variables) -> bool:
    """Whether an MPI launcher has started this process alone. Refuse one of several, which would each train alone.

    Within a SLURM job such a process also has srun's variables, but they describe the launcher's daemons.
    """
    name = next((name for name in _MPI_SIZES if name in variables), None)
    is_from_srun = name == "PMI_SIZE" and "SLURM_STEP_ID" in variables and "MPI_LOCALNRANKS" not in variables
    if name is None or is_from_srun:  # `srun --mpi=pmi2` sets PMI_SIZE too.
        return False
    if variables[name] != "1":
        raise InputError(
            f"a launcher such as mpirun has started {variables[name]} processes ({name}), and each would work alone. "
            "Use --num_processes, torchrun or srun instead, or set RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, "
            "MASTER_ADDR and MASTER_PORT for each."
        )
    return True


def _is_interactive() -> bool:
    """Whether this was typed into the shell of `srun --pty`, whose other tasks are shells that have exited."""
    if "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        with suppress(OSError), Path(os.ctermid()).open():  # The tasks of an srun typed there have no terminal.
            return True
    return False
