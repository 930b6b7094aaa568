"""Refusing to build a network that is far too large, before it uses any memory."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from lerobot_like.errors import InputError


@contextmanager
def limit_parameters(limit: int, message: str) -> Iterator[None]:
    """Raise an InputError once this thread has created more than `limit` parameters.

    A layer registers its weights before it initializes them, and until then their pages take no memory.
    """
    total = 0
    thread = threading.current_thread()

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal total
        if parameter is not None and threading.current_thread() is thread:
            total += parameter.numel()
            if total > limit:
                raise InputError(message)

    hook = nn.modules.module.register_module_parameter_registration_hook(count)
    try:
        yield
    except RuntimeError as error:
        if "allocate memory" in str(error) or "overflow" in str(error):
            raise InputError(message) from error
        raise
    finally:
        hook.remove()


def within_memory() -> AbstractContextManager:
    """Limit the float32 parameters to half of this host's memory."""
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return limit_parameters(
        memory // 8,
        f"the policy's weights alone would take over half of this host's {memory / 1e9:.0f} GB. Check its sizes.",
    )
