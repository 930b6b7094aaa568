"""What all commands share: help, starting processes, and turning errors into exit statuses."""

import contextlib
import ctypes
import faulthandler
import gc
import os
import platform
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from lerobot_like.config.merge import preset_names
from lerobot_like.errors import InputError, Stopped
from lerobot_like.runtime import launcher, srun
from lerobot_like.scripts.common import failures
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.scripts.common.help import Usage, help_text
from lerobot_like.utils import console, heartbeat
from lerobot_like.utils.console import log
from lerobot_like.utils.flag_text import dump_yaml, unpacked
from lerobot_like.utils.settings import to_dict

SOURCES = {"--config_path=FILE": "A YAML or JSON file of flags. A flag on the command line overrides it."}
SOURCES_WITH_PRESET = {
    "--preset=NAME": f"One of {', '.join(preset_names())}. `lerobot-like presets` describes them.",
    **SOURCES,
}

PRINTING = {"--print_config": "Print every setting as YAML, with the recipe filled in, and do nothing else."}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Job(NamedTuple):
    work: Callable[[], None]  # What each rank runs.
    n_processes: int = 1


def run_command(
    verb: str,
    arguments: list[str] | None,
    config_class: type,
    sources: dict[str, str],
    prepare: Callable[[dict[str, Any]], Job],
    usage: Usage,
) -> int:
    """`prepare` checks the flags without torch."""
    console.reopen_closed_streams()
    arguments = sys.argv[1:] if arguments is None else arguments
    handlers = {number: signal.signal(number, _raise_stopped) for number in launcher.STOP_SIGNALS}
    try:
        if {"-h", "--help"} & set(arguments):
            console.echo(help_text(verb, config_class, sources, usage, arguments))
            return 0
        _set_up_process()
        flags = parse_flags(arguments)
        with (
            console.muted() if launcher.is_own_rank() else contextlib.nullcontext(),  # The launcher has printed it.
            contextlib.redirect_stdout(sys.stderr if "print_config" in flags else sys.stdout),  # It must be YAML alone.
        ):
            if hasattr(config_class, "num_processes"):
                srun.join_tasks([verb, *arguments])
            work, n_processes = prepare(flags)
        world = launcher.launched_world()
        if world is None and n_processes > 1:
            return launcher.run_ranks(["-m", f"lerobot_like.scripts.{verb}", *arguments], n_processes)
        if world and "num_processes" in flags and n_processes != world.size:
            log.warning(f"the launcher's {world.size} processes are used, not --num_processes={n_processes}.")
        work()
        return 0
    except Stopped as stop:
        log.info("stopped by a signal")
        return launcher.exit_early(stop.exit_status)
    except Exception as error:
        for number in launcher.STOP_SIGNALS:  # A launcher may now end this rank, if another reports first.
            signal.signal(number, signal.SIG_DFL)
        return launcher.exit_early(failures.report(error))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def take_printing(flags: dict[str, Any]) -> bool:
    prints = unpacked(flags.pop("print_config", False), "print_config")
    if prints not in (True, False):
        raise InputError("--print_config takes true or false. For a file, add `> FILE` to the command.")
    return bool(prints)


def printing(config: object) -> Job:
    is_utf8 = str(sys.__stdout__ and sys.__stdout__.encoding).lower() == "utf-8"  # --config_path reads no other.
    return Job(lambda: console.echo(dump_yaml(to_dict(config), allow_unicode=is_utf8).strip()))


def world_size(num_processes: int) -> int:
    if world := launcher.launched_world():
        return world.size
    srun.warn_of_idle_tasks(num_processes)
    return num_processes


def _set_up_process() -> None:
    heartbeat.reset()
    launcher.exit_with_launcher()
    if not faulthandler.is_enabled():
        faulthandler.enable(file=2, all_threads=False)  # A crash in a simulator's C code would otherwise say nothing.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # It prints a stack trace for each connection that closes.
    _tune_memory()


def _tune_memory() -> None:
    gc.set_threshold(10_000, 10, 100)  # At Python's defaults, a fifth of the start goes to searching torch for cycles.
    # A fresh page costs a fault, and those take a tenth of a step on a CPU. So large tensors get huge pages, and
    # the memory of smaller ones is kept for the next.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**23)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**28)


def _raise_stopped(number: int, frame: FrameType | None) -> None:
    for each in launcher.STOP_SIGNALS:  # The same request may come again, and must not interrupt the clean-up.
        signal.signal(each, signal.SIG_IGN)
    raise Stopped(number)
