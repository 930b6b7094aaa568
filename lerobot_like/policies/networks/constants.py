"""Reusing constants between forward passes. On a GPU, each small operation costs a kernel launch."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


def can_reuse_constants(device: torch.device) -> bool:
    """A compiler must see the computation, and fuses it anyway. Autograd refuses tensors made in inference mode."""
    return not (torch.compiler.is_compiling() or device.type == "xla" or torch.is_inference_mode_enabled())


class CachedFunction(Generic[T]):
    """Calls a function of tensors again only if one of them was written in place, replaced or moved.

    Like autograd, it does not see a write through `.data`.
    """

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._key: list[tuple[int, int]] | None = None

    def __call__(self, *tensors: Tensor) -> T:
        if not can_reuse_constants(tensors[0].device) or any(tensor.is_inference() for tensor in tensors):
            return self._function(*tensors)
        key = [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if key != self._key:
            self._result = self._function(*tensors)
            self._inputs = [tensor.detach() for tensor in tensors]  # So that no other tensor gets their addresses.
            self._key = key
        return self._result

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty, since its tensors have other addresses and versions."""
        return type(self), (self._function,)
