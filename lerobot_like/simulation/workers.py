"""How many simulator workers a rank may have, and starting them."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from typing import Protocol

import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.envs import EnvConfig, opengl
from lerobot_like.errors import InputError, RunError, first_line
from lerobot_like.features import camera_keys
from lerobot_like.runtime import resources
from lerobot_like.runtime.simulator_pool import Pool
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural

_MEMORY_SHARE = 0.8  # Of what is available. A worker grows after it is measured, as when it first records a video.
_GPU_BYTES_PER_WORKER = 2**29  # An allowance for its OpenGL contexts, not a measurement.
_MAX_BYTES_WITHOUT_POLICY = 2**30  # Beside a GPU a worker gets no policy, and so is far smaller than its rank.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class Job(Protocol):
    """What each worker gets a copy of."""

    def fingerprint(self) -> str:
        """Do a little of the work, with all the memory that the job needs, and return a hash of the result."""

    def close(self) -> None: ...


class _CannotStart(Exception):
    """Workers are of no use to this job. The message says why."""


class Workers:
    """One rank's share of its host. Build it on every rank. `requested` is --num_sim_workers."""

    def __init__(self, requested: int | None, env: EnvConfig, devices: DeviceEnv) -> None:
        self.requested = requested
        self._env, self._devices = env, devices
        own = resources.own_placement()
        ranks = devices.gather(own)
        self.n_cores = resources.core_share(own, ranks, resources.cpu_quota())
        self._n_ranks_on_host = sum(rank.host == own.host for rank in ranks)
        self._has_given_up = False

    @property
    def may_pay_off(self) -> bool:
        """Whether the number is left to us, and there are cores to gain from."""
        return self.requested is None and self.n_cores > 1 and not self._has_given_up

    @contextmanager
    def started(
        self, job: Job, n_parts: int, activity: str, check_stop: Callable[[], None] = lambda: None
    ) -> Iterator[Pool | None]:
        """Give a pool of at most `n_parts` workers, or None after a warning if this process has to do the work."""
        count = min(n_parts, self.requested or self.n_cores)
        with ExitStack() as stack:
            try:
                pool = stack.enter_context(self._new_pool(job, activity, check_stop))
                self._fill(pool, job, count, activity)
            except _CannotStart as reason:
                if self.requested:
                    raise InputError(f"--num_sim_workers cannot be used: {reason}. Set it to 0.") from None
                log.warning(f"{activity} stays in one process: {reason}. --num_sim_workers=0 hides this.")
                self._has_given_up = True
                stack.close()
                pool = None
            yield pool

    def _new_pool(self, job: Job, activity: str, check_stop: Callable[[], None]) -> Pool:
        try:
            return Pool(job, activity, self._devices.config.timeout_s, check_stop)
        except Exception as error:  # Third-party objects may raise anything when they are pickled.
            raise _CannotStart(f"the work cannot be sent to a worker ({_describe(error)})") from error

    def _fill(self, pool: Pool, job: Job, count: int, activity: str) -> None:
        """A worker needs no more memory than this process. If that bound rules some out, the first are measured."""
        variables = dict.fromkeys(_THREAD_VARIABLES, "1")
        if count >= self.n_cores:  # Otherwise Mesa would start a thread for every core, in every worker.
            variables["LP_NUM_THREADS"] = "0"
        variables |= {name: os.environ[name] for name in ["LP_NUM_THREADS"] if name in os.environ}
        budget = math.inf if self.requested else _MEMORY_SHARE * resources.available_memory() / self._n_ranks_on_host
        limit = count if self.requested else min(count, self._fit_on_gpu())
        if limit < count and limit < 2:
            raise _CannotStart("the GPU has too little free memory for workers to render on it")
        own = resources.private_memory(os.getpid())
        bound = own.current if self._devices.gpu is None else min(own.current, _MAX_BYTES_WITHOUT_POLICY)
        if budget < bound:
            raise _CannotStart(f"a worker may take {bound / 1e9:.1f} GB, and {budget / 1e9:.1f} GB can be spared")

        self._add_checked(pool, job, max(1, int(min(limit, budget / own.peak))), variables)
        size = max(resources.private_memory(worker.process.pid).peak for worker in pool.workers)
        n_fitting = int(min(limit, budget / max(1, size)))
        if n_fitting < min(2, count):
            raise _CannotStart(f"a worker takes {size / 1e9:.1f} GB, and {budget / 1e9:.1f} GB can be spared")
        if n_fitting > len(pool.workers):
            self._add_checked(pool, job, n_fitting - len(pool.workers), variables)
        shortage = "; no more fit in memory" if len(pool.workers) < count else ""
        log.info(f"{activity} with {plural(len(pool.workers), 'simulator worker')} of {size / 1e9:.2f} GB{shortage}")

    def _add_checked(self, pool: Pool, job: Job, count: int, variables: dict[str, str]) -> None:
        """A worker does not run the user's script, so it lacks what that has changed in other modules."""
        try:
            futures = pool.add_workers(count, variables, methodcaller("fingerprint"))
        except (OSError, RunError) as error:
            raise _CannotStart(f"a worker did not start ({_describe(error)})") from error
        expected = job.fingerprint()
        try:
            fingerprints = {pool.result(future) for future in futures}
        except Exception as error:
            if self.requested and isinstance(error, RunError):
                raise
            raise _CannotStart(f"a worker did not start ({_describe(error)})") from error
        # An environment that does not follow from its seed cannot be compared, and has no exact result to keep.
        if fingerprints != {expected} and job.fingerprint() == expected:
            raise _CannotStart(
                "a worker gives other results than this process, as happens when a script changes an imported module"
            )

    def _fit_on_gpu(self) -> int:
        """Return how many workers have room to render their observations on this rank's GPU."""
        found = opengl.found()
        renders_on_gpu = found and not found.problem and not found.is_software and camera_keys(self._env.features())
        if not (renders_on_gpu and torch.cuda.is_available()):
            return self.n_cores
        devices, n_gpus = self._devices, torch.cuda.device_count()
        free_bytes, _ = torch.cuda.mem_get_info(devices.local_rank % n_gpus if devices.gpu is None else devices.gpu)
        n_ranks_on_gpu = math.ceil(devices.local_world_size / n_gpus)
        return int(_MEMORY_SHARE * free_bytes / n_ranks_on_gpu / _GPU_BYTES_PER_WORKER)


def _describe(error: Exception) -> str:
    return first_line(error) if isinstance(error, RunError) else f"{type(error).__name__}: {first_line(error)}"
