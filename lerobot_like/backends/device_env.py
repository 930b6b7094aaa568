"""Where this process is, and how it talks to the others."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

import torch
from torch import nn

from lerobot_like.backends import launch
from lerobot_like.backends.config import BackendConfig, Precision
from lerobot_like.backends.launch import World
from lerobot_like.backends.watchdog import Watchdog
from lerobot_like.errors import InputError

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)


class DeviceEnv:
    """One process on one device. Backends with more processes override the collectives.

    Every rank must call a collective, in the same order.
    """

    devices_per_process = 1
    is_in_lockstep = False  # Whether all ranks must run the same programs, even where they share no results.

    def __init__(self, device: torch.device, world: World | None = None, config: BackendConfig | None = None) -> None:
        world = world or World()
        self.device, self.config = device, config or BackendConfig("single")
        self.backend: str = self.config.type
        self.rank, self.world_size = world.rank, world.size
        self.local_rank, self.local_world_size = world.local_rank, world.local_size

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def gpu(self) -> int | None:
        """This process's CUDA device, if it has one."""
        return self.device.index if self.device.type == "cuda" else None

    @functools.cached_property
    def _copying(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def describe(self) -> list[str]:
        """This process's devices."""
        return [str(self.device) if self.gpu is None else f"{self.device} ({torch.cuda.get_device_name(self.device)})"]

    def place(self, model: M) -> M:
        """Move a model to this process's devices, to run it there."""
        return model.to(self.device)

    def send(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """To a GPU, on a stream of its own: the host runs ahead, so the copy overlaps the step before."""
        on_host = {key: values for key, values in batch.items() if values.is_cpu}
        if self.gpu is None or not on_host:
            return {key: values.to(self.device) for key, values in batch.items()}
        computing = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copying):
            sent = {key: values.pin_memory().to(self.device, non_blocking=True) for key, values in on_host.items()}
        computing.wait_stream(self._copying)
        for values in sent.values():
            values.record_stream(computing)  # Or the next copy could reuse its memory while a step still reads it.
        return batch | sent

    def to_host(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """Tensors of one shape, stacked on the CPU. It waits for the device, once."""
        return torch.stack(list(tensors)).cpu()

    def deal(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's share of some work, whose results `collect` brings together."""
        return items[self.rank :: self.world_size]

    def collect(self, results: list[T]) -> list[T]:
        """All ranks' results, in no set order, on every rank."""
        return [result for share in self.gather(results) for result in share]

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def max(self, values: torch.Tensor) -> torch.Tensor:
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The main process's `value`."""
        return value

    def barrier(self) -> None:
        pass

    def hand_time_out_to(self, watchdog: Watchdog) -> None:
        """From now on a collective waits for as long as `watchdog` finds that the other ranks are getting on."""

    def close(self) -> None:
        pass

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the main process alone. Every rank gets its result, or its InputError."""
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

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        # After a failure the other ranks may be anywhere, and an orderly close could wait for them for ever.
        if kind is None:
            self.close()


def choose_device(name: str | None, world: World) -> torch.device:
    """This rank's own device. With no `name`, the best kind that the machine has."""
    if launch.launcher_wants_cpu():
        if name not in (None, "cpu"):
            raise InputError(f"the launcher asks for the CPU, but --policy.device={name}. Drop one of the two.")
        name = "cpu"
    if name is None:
        has_mps = torch.backends.mps.is_available() and world.size == 1
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("--policy.device=mps, but torch finds no Apple GPU. Use --policy.device=cpu.")
        if world.size > 1:
            raise InputError("processes cannot share an Apple GPU. Use --num_processes=1 or --policy.device=cpu.")
        return torch.device("mps")
    if name == "xla":
        raise InputError("--policy.device=xla needs --backend.type=xla. Set that.")
    if name != "cuda" and not (kind == "cuda" and index.isdecimal()):
        raise InputError(f"--policy.device={name} is not valid: it takes cpu, cuda, cuda:N or mps.")
    return torch.device("cuda", cuda_index(int(index) if index else None, world, torch.cuda.device_count()))


def cuda_index(asked: int | None, world: World, n_gpus: int) -> int:
    if n_gpus == 0:
        raise InputError("--policy.device=cuda, but torch finds no CUDA GPU. Use --policy.device=cpu.")
    if world.local_size > n_gpus:
        raise InputError(
            f"{world.local_size} processes on this host need a GPU each, but it has {n_gpus}. "
            f"Use --num_processes={n_gpus} or --policy.device=cpu."
        )
    if asked is None:
        return world.local_rank
    if world.local_size > 1:
        raise InputError(f"all processes would share cuda:{asked}. Choose GPUs with CUDA_VISIBLE_DEVICES instead.")
    if asked >= n_gpus:
        raise InputError(f"there is no cuda:{asked}. Use --policy.device=cuda:0 to cuda:{n_gpus - 1}.")
    return asked


def set_arithmetic(tf32: bool, deterministic: bool) -> None:
    """Process-wide settings, to be made before the first computation."""
    # cuDNN uses TF32 unless told otherwise, so strict fp32 has to be asked for.
    with warnings.catch_warnings():
        # torch 2.9 advises newer settings, with which parts of its own compiler fail.
        warnings.filterwarnings("ignore", "Please use the new API settings")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = not deterministic
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if deterministic != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(deterministic)


def check_precision(precision: Precision, device: torch.device) -> None:
    is_cuda = device.type == "cuda"
    has_ampere = is_cuda and torch.cuda.get_device_capability(device) >= (8, 0)
    if precision == "tf32" and not has_ampere:
        raise InputError(f"--precision=tf32 needs an Ampere or newer NVIDIA GPU, which {device} is not. Use fp32.")
    if precision == "bf16" and is_cuda and not has_ampere:
        raise InputError(f"--precision=bf16 needs an Ampere or newer GPU, which {device} is not. Use fp16.")
