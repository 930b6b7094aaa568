"""Giving a caller's process back as it was found: its environment, random streams and process-wide settings."""

import functools
import logging
import operator
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # How to read it, and how to write it.

# XLA's runtime cannot be shut down, and goes on reading these.
_XLA_PREFIXES = ("XLA_", "PJRT_", "TPU_", "LIBTPU_", "TF_", "GRPC_", "CPU_NUM_DEVICES", "ALLOW_MULTIPLE_LIBTPU")
_FP32_PRECISION_OWNERS = ("cuda.matmul", "cudnn.conv", "cudnn.rnn", "mkldnn.matmul")


@contextmanager
def settings_restored() -> Iterator[None]:
    """Undo, at the end of the block, what it has changed of the environment and the settings."""
    with ExitStack() as stack, undone_by(stack):
        yield


@contextmanager
def undone_by(stack: ExitStack) -> Iterator[None]:
    """Let what the block changes last until `stack` closes. What the caller changes in between is kept.

    torch's settings are covered if it has been imported.
    """
    settings = [(read, write, read()) for read, write in _settings()]
    variables, filters, handlers = dict(os.environ), list(warnings.filters), set(logging.root.handlers)
    try:
        yield
    finally:
        for name in variables.keys() | os.environ.keys():
            is_xlas = "torch_xla" in sys.modules and name.startswith(_XLA_PREFIXES)
            if os.environ.get(name) != variables.get(name) and not is_xlas:
                stack.callback(_write_variable, name, variables.get(name))
        for read, write, before in settings:
            if read() != before:
                stack.callback(write, before)
        if added := [each for each in warnings.filters if each not in filters]:
            stack.callback(_remove_filters, added)
        for handler in set(logging.root.handlers) - handlers:
            stack.callback(logging.root.removeHandler, handler)


@contextmanager
def default_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of the environment variables that are not set, for the block."""
    with ExitStack() as stack:
        for name in [name for name in variables if name not in os.environ]:
            os.environ[name] = variables[name]
            stack.callback(_write_variable, name, None)
        yield


@contextmanager
def all_restored() -> Iterator[None]:
    """Put back the settings, and the global random streams of Python, NumPy and torch's CPU."""
    with settings_restored(), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        import numpy as np
        import torch

        stack.callback(np.random.set_state, np.random.get_state())
        with settings_restored(), generators_restored(torch.device("cpu")):  # Now with torch's settings.
            yield


@contextmanager
def generators_restored(device: "torch.device") -> Iterator[None]:
    """Put back the global generators that a step on `device` reseeds. This does not wait for the device."""
    import torch

    with ExitStack() as stack:
        if device.type == "xla":
            from torch_xla.core import xla_model

            stack.callback(xla_model.set_rng_state, xla_model.get_rng_state())
        else:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type not in ("cpu", "xla"):
            module = torch.get_device_module(device)
            stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


def _settings() -> Iterator[Setting]:
    yield lambda: logging.root.level, logging.root.setLevel
    yield _attribute(sys, "excepthook")  # A process group makes it print the rank.
    if sys.platform == "linux":
        yield _scheduling_policy, lambda policy: os.sched_setscheduler(0, policy, os.sched_param(0))
    if "torch" not in sys.modules:
        return
    import torch

    yield torch.get_num_threads, torch.set_num_threads
    yield (
        lambda: (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        lambda modes: torch.use_deterministic_algorithms(modes[0], warn_only=modes[1]),
    )
    yield _attribute(torch.backends.cudnn, "benchmark")
    yield _read_tf32, _write_tf32
    if torch.cuda.is_initialized():  # Otherwise going back would open the first GPU.
        yield torch.cuda.current_device, torch.cuda.set_device


def _scheduling_policy() -> int | None:
    with suppress(OSError):  # Some sandboxes forbid this.
        return os.sched_getscheduler(0)
    return None


def _tf32_settings() -> Iterator[Setting]:
    """torch has two sets of them. The older overwrites the newer, so it comes first."""
    import torch

    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield _attribute(torch.backends.cudnn, "allow_tf32")
    for owner in _FP32_PRECISION_OWNERS:
        yield _attribute(operator.attrgetter(owner)(torch.backends), "fp32_precision")


def _read_tf32() -> dict[int, Any]:
    values = {}
    with warnings.catch_warnings(action="ignore"):
        for index, (read, _) in enumerate(_tf32_settings()):
            with suppress(RuntimeError):  # torch refuses to give an older setting that a newer one contradicts.
                values[index] = read()
    return values


def _write_tf32(values: dict[int, Any]) -> None:
    with warnings.catch_warnings(action="ignore"):
        for index, (_, write) in enumerate(_tf32_settings()):
            if index in values:
                write(values[index])


def _attribute(owner: object, name: str) -> Setting:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _write_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _remove_filters(added: list[Any]) -> None:
    kept = [each for each in warnings.filters if each not in added]
    warnings.resetwarnings()  # This also clears the caches that depend on the filters.
    warnings.filters[:] = kept  # type: ignore[index]
