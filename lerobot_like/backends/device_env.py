"""This process's device and rank, and its collectives."""

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Self, TypeVar

import torch
from torch import nn

from lerobot_like.backends.config import BackendConfig, Precision
from lerobot_like.errors import InputError
from lerobot_like.runtime import launcher
from lerobot_like.runtime.launcher import World
from lerobot_like.runtime.watchdog import Watchdog
from lerobot_like.utils import cuda
from lerobot_like.utils.console import log

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


class DeviceEnv:
    """One process on one device. Backends with several processes override the collectives.

    Every rank must call the same collectives in the same order.
    """

    devices_per_process = 1
    is_in_lockstep = False  # Whether all ranks must run the same programs, even where they exchange no results.

    def __init__(self, device: torch.device, world: World | None = None, config: BackendConfig | None = None) -> None:
        world = world or World()
        self.device = device
        self.config = config or BackendConfig("single")
        self.backend: str = self.config.type
        self.rank = world.rank
        self.world_size = world.size
        self.local_rank = world.local_rank
        self.local_world_size = world.local_size
        self.cleanup = ExitStack()  # Undoes what was set in the process for these devices.

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def gpu(self) -> int | None:
        """The index of this process's CUDA device, if it has one."""
        return self.device.index if self.device.type == "cuda" else None

    @functools.cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def describe(self) -> list[str]:
        """Return the names of this process's devices."""
        return [str(self.device) if self.gpu is None else f"{self.device} ({torch.cuda.get_device_name(self.device)})"]

    def place(self, model: M) -> M:
        """Move a model to this process's devices."""
        return model.to(self.device)

    def send(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Move a batch to the device. A GPU copies on a side stream, so that the copy overlaps the previous step."""
        on_host = {key: values for key, values in batch.items() if values.is_cpu}
        if self.gpu is None or not on_host:
            return {key: values.to(self.device) for key, values in batch.items()}
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copy_stream):
            sent = {key: values.pin_memory().to(self.device, non_blocking=True) for key, values in on_host.items()}
        compute_stream.wait_stream(self._copy_stream)
        for values in sent.values():
            values.record_stream(compute_stream)  # Otherwise the next copy could reuse memory that a step still reads.
        return batch | sent

    def to_host(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Stack tensors of one shape on the CPU, synchronizing with the device once."""
        return torch.stack(list(tensors)).cpu()

    def deal(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's shard of the work items. `collect` gathers their results."""
        return items[self.rank :: self.world_size]

    def collect(self, results: list[T]) -> list[T]:
        """Return all ranks' results on every rank, in no particular order."""
        return [result for rank_results in self.gather(results) for result in rank_results]

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Return the elementwise mean over ranks."""
        return values

    def max(self, values: torch.Tensor) -> torch.Tensor:
        """Return the elementwise maximum over ranks."""
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value` on every rank, in rank order."""
        return [value]

    def broadcast(self, value: T) -> T:
        """Return the main process's `value` on every rank."""
        return value

    def barrier(self) -> None:
        """Wait until every rank has made this call."""

    def hand_timeout_to(self, watchdog: Watchdog) -> None:
        """Replace the collectives' fixed timeout: they wait as long as `watchdog` sees the other ranks progress."""

    def close(self) -> None:
        """Leave the process group, if there is one."""
        self.cleanup.close()

    def on_main(self, work: Callable[[], T]) -> T:
        """Call `work` on the main process only. Every rank returns its result or raises its InputError."""
        outcome: T | InputError | None = None
        if self.is_main:
            try:
                outcome = work()
            except InputError as error:
                outcome = error
        outcome = self.broadcast(outcome)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome  # type: ignore[return-value]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exc_type: type[BaseException] | None, *exc_details: object) -> None:
        # After a failure the other ranks may be in any collective, and a clean shutdown could wait for them forever.
        with self.cleanup:
            if exc_type is None or self.world_size == 1:
                self.close()


def choose_device(name: str | None, world: World) -> torch.device:
    """Return this rank's device. Without a `name`, prefer CUDA, then MPS, then the CPU."""
    if launcher.launcher_wants_cpu():
        if name not in (None, "cpu"):
            raise InputError(f"the launcher asks for the CPU, but --policy.device={name}. Drop one of the two.")
        name = "cpu"
    if (name is None or name.startswith("cuda")) and (problem := cuda.driver_problem()):
        raise InputError(f"{problem}. To do without the GPU, set --policy.device=cpu.")
    if name is None:
        name = _default_device(world)
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--policy.device=mps, but torch finds no Apple GPU. Use --policy.device=cpu.")
        if world.size > 1:
            raise InputError("processes cannot share an Apple GPU. Use --num_processes=1 or --policy.device=cpu.")
        return torch.device("mps")
    if name == "xla":
        raise InputError("--policy.device=xla needs --backend.type=xla. Add that flag.")
    device_type, _, index = name.partition(":")
    if name != "cuda" and not (device_type == "cuda" and index.isdecimal()):
        raise InputError(f"--policy.device={name} is not valid: it takes cpu, cuda, cuda:N or mps.")
    return torch.device("cuda", cuda_index(int(index) if index else None, world, torch.cuda.device_count()))


def _default_device(world: World) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if cuda.needs_cuda_build():
        log.warning("this machine has a GPU, but this torch is built without CUDA, so it runs on the CPU.")
    return "mps" if torch.backends.mps.is_available() and world.size == 1 else "cpu"


def cuda_index(requested: int | None, world: World, n_gpus: int) -> int:
    """Return the index of this rank's GPU. No two ranks may share one."""
    if n_gpus == 0:
        raise InputError("--policy.device=cuda, but torch finds no CUDA GPU. Use --policy.device=cpu.")
    if world.local_size > n_gpus:
        raise InputError(
            f"{world.local_size} processes on this host need a GPU each, but it has {n_gpus}. "
            f"Use --num_processes={n_gpus} or --policy.device=cpu."
        )
    if requested is None:
        return world.local_rank
    if world.local_size > 1:
        raise InputError(f"all processes would share cuda:{requested}. Choose GPUs with CUDA_VISIBLE_DEVICES instead.")
    if requested >= n_gpus:
        raise InputError(f"there is no cuda:{requested}. Use --policy.device=cuda:0 to cuda:{n_gpus - 1}.")
    return requested


def set_arithmetic(tf32: bool, deterministic: bool) -> None:
    """Set the process-wide TF32 and determinism flags. Call this before the first computation."""
    _allow_tf32(tf32)  # cuDNN uses TF32 by default, so strict fp32 must be requested.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores")  # The compiler's advice, which is --precision here.
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute in strict fp32, whatever training uses."""
    was_allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
    _allow_tf32(False)
    try:
        yield
    finally:
        _allow_tf32(was_allowed)


def _allow_tf32(is_allowed: bool) -> None:
    with warnings.catch_warnings():
        # torch 2.9 recommends newer settings, with which parts of its own compiler fail.
        warnings.filterwarnings("ignore", "Please use the new API settings")
        torch.backends.cuda.matmul.allow_tf32 = is_allowed
        torch.backends.cudnn.allow_tf32 = is_allowed


def check_precision(precision: Precision, device: torch.device) -> None:
    is_cuda = device.type == "cuda"
    is_ampere_or_newer = is_cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    if precision == "tf32" and not is_ampere_or_newer:
        raise InputError(f"--precision=tf32 needs an Ampere or newer NVIDIA GPU, which {device} is not. Use fp32.")
    if precision == "bf16" and is_cuda and not is_ampere_or_newer:
        raise InputError(f"--precision=bf16 needs an Ampere or newer GPU, which {device} is not. Use fp16.")
