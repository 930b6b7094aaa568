"""Refusing an absurdly large network before its memory is touched."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from torch import nn

from lerobot_like.errors import InputError


@contextmanager
def at_most_parameters(most: int, complaint: str) -> Iterator[None]:
    """A layer registers its weights before it fills them, and until then they take no memory."""
    total, thread = 0, threading.current_thread()

    def count(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        nonlocal total
        if (
            parameter is not None
            and threading.current_thread() is thread
            and (total := total + parameter.numel()) > most
        ):
            raise InputError(complaint)

    hook = nn.modules.module.register_module_parameter_registration_hook(count)
    try:
        yield
    except RuntimeError as error:
        if "allocate memory" in str(error) or "overflow" in str(error):
            raise InputError(complaint) from error
        raise
    finally:
        hook.remove()


def within_memory() -> AbstractContextManager:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return at_most_parameters(
        memory // 8,
        f"the policy's weights alone would take over half of this host's {memory / 1e9:.0f} GB. Check its sizes.",
    )
