"""How much each micro-batch counts, when the ranks' parts of the global batch may differ in size."""

from collections.abc import Sequence
from typing import NamedTuple

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.errors import InputError


class MicroBatch(NamedTuple):
    samples: slice  # Of this rank's batch.
    weight: float  # Weighted so, the mean over ranks of the sum of their mean losses is the global batch's mean loss.


def plan_micro_batches(own_size: int, batch_sizes: Sequence[int], max_size: int | None, pad: bool) -> list[MicroBatch]:
    """Cut this rank's batch into micro-batches. `batch_sizes` has every rank's number of samples.

    With `pad`, a rank that runs out of samples repeats its first ones with weight 0, so that all make as many passes.
    """
    largest = max(batch_sizes)
    max_size = max_size or largest
    plan = []
    for start in range(0, largest, max_size):
        if start < own_size:
            stop = min(start + max_size, own_size)
            plan.append(MicroBatch(slice(start, stop), (stop - start) * len(batch_sizes) / sum(batch_sizes)))
        elif pad:
            plan.append(MicroBatch(slice(0, min(max_size, largest - start, own_size)), 0.0))
    return plan


class BatchSizes:
    """Finds every rank's number of samples at a step, with no communication after the first."""

    def __init__(self, devices: DeviceEnv) -> None:
        self._devices = devices
        self._first: list[int] = []

    def resolve(self, own_size: int, given: Sequence[int] | None) -> Sequence[int]:
        sizes = self._infer(own_size) if given is None else given
        rank, world_size = self._devices.rank, self._devices.world_size
        if given is not None and (len(given) != world_size or given[rank] != own_size):
            raise InputError(
                f"batch_sizes is {list(given)}, but rank {rank} of {world_size} has a batch of {own_size}. "
                "Give every rank's number of samples, in rank order."
            )
        if min(sizes) < 1:
            raise InputError(f"the ranks have batches of {list(sizes)}. Give each at least one sample.")
        return sizes

    def _infer(self, own_size: int) -> list[int]:
        """A split that starts even stays even, at any size. An uneven one keeps its sizes."""
        self._first = self._first or self._devices.gather(own_size)
        if len(set(self._first)) == 1:
            return [own_size] * len(self._first)
        if own_size != self._first[self._devices.rank]:
            raise InputError(
                f"the ranks began with batches of {self._first}, but rank {self._devices.rank} now has {own_size}. "
                "Pass batch_sizes to step() when an uneven split changes."
            )
        return self._first
