"""Dividing this host's cores and GPUs among the runs that train at the same time."""

import os
import shutil
import subprocess
from typing import NamedTuple

from lerobot_like.config.train import TrainConfig
from lerobot_like.errors import InputError, first_line
from lerobot_like.runtime import resources
from lerobot_like.sweep.config import SweepConfig
from lerobot_like.utils.text import plural

_BYTES_PER_PROCESS = 2 * 2**30  # An allowance for torch and a small model. --max_parallel overrides it.
_BUSY_MEMORY_SHARE = 0.1  # A GPU with more of its memory in use is someone else's.


class Slot(NamedTuple):
    cores: list[int]
    gpus: list[str] | None  # None leaves CUDA_VISIBLE_DEVICES as it is.

    def variables(self, n_processes: int) -> dict[str, str]:
        threads = str(max(1, len(self.cores) // n_processes))
        gpus = {} if self.gpus is None else {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)}
        inherited = {name: value for name, value in os.environ.items() if name != "SLURM_PROCID"}  # No run is a task.
        return {"OMP_NUM_THREADS": threads, **inherited, **gpus}


def find_slots(configs: list[TrainConfig], sweep: SweepConfig) -> list[Slot]:
    """Return equal slots, each enough for the run with the most processes."""
    n_processes = max(config.num_processes for config in configs)
    cores = sorted(resources.own_placement().cores)
    n_cores = max(1, int(min(len(cores), resources.cpu_quota())))
    gpus = free_gpus() if any(config.policy.device in (None, "cuda") for config in configs) else []
    if gpus and len(gpus) < n_processes:
        raise InputError(
            f"a run needs {plural(n_processes, 'GPU')}, but only {len(gpus)} are free. Lower --num_processes."
        )
    if any(config.backend.type == "xla" for config in configs):  # One run takes all of a host's devices.
        limit = 1
    elif gpus:
        limit = min(len(gpus) // n_processes * sweep.runs_per_gpu, sweep.max_parallel or len(configs))
    else:
        fit_in_memory = resources.available_memory() // (_BYTES_PER_PROCESS * n_processes)
        limit = sweep.max_parallel or min(n_cores // n_processes, fit_in_memory)
    return divide(cores, n_cores, gpus, n_processes, n_slots=max(1, min(limit, len(configs))))


def divide(cores: list[int], n_cores: int, gpus: list[str], n_processes: int, n_slots: int) -> list[Slot]:
    """`n_cores` is how many of `cores` can be kept busy. Slots share a core or a GPU only if there are too few."""
    share = min(len(cores), max(n_processes, n_cores // n_slots))
    slots = []
    for index in range(n_slots):
        first_core = index * len(cores) // n_slots
        own_cores = [cores[(first_core + offset) % len(cores)] for offset in range(share)]
        first_gpu = index % (len(gpus) // n_processes) * n_processes if gpus else 0
        slots.append(Slot(own_cores, gpus[first_gpu : first_gpu + n_processes] or None))
    return slots


def free_gpus() -> list[str]:
    """Return the GPUs in CUDA_VISIBLE_DEVICES, or else those that nothing is using. A CPU host has none."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=uuid,memory.used,memory.total", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
        rows = [line.split(", ") for line in lines]
        free = [uuid for uuid, used, total in rows if float(used) < _BUSY_MEMORY_SHARE * float(total)]
    except (subprocess.SubprocessError, ValueError) as error:
        raise InputError(
            f"nvidia-smi cannot list the GPUs ({first_line(error)}). Set CUDA_VISIBLE_DEVICES, or --policy.device=cpu."
        ) from error
    if rows and not free:
        raise InputError("every GPU is in use. Choose some with CUDA_VISIBLE_DEVICES, or set --policy.device=cpu.")
    return free
