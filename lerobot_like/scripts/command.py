"""What all commands share: help, starting processes, and turning errors into exit statuses."""

import atexit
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

import yaml

from lerobot_like import console, pulse
from lerobot_like.backends import launch
from lerobot_like.errors import Stopped
from lerobot_like.scripts import failures
from lerobot_like.scripts.flags import parse_flags
from lerobot_like.scripts.help import help_text
from lerobot_like.settings import parsed, to_dict
from lerobot_like.training.resolve.layers import preset_names

SOURCES = {"--config_path=FILE": "A YAML or JSON file of flags. A flag on the command line overrides it."}
SOURCES_WITH_PRESET = {
    "--preset=NAME": f"One of {', '.join(preset_names())}. `lerobot-like presets` describes them.",
    **SOURCES,
}

PRINTING = {"--print_config": "Print every setting as YAML, with the recipe filled in, and do nothing else."}
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Job(NamedTuple):
    work: Callable[[], None]  # Each rank's.
    n_processes: int = 1


def run_command(
    verb: str,
    arguments: list[str] | None,
    config_class: type,
    sources: dict[str, str],
    prepare: Callable[[dict[str, Any]], Job],
) -> int:
    """`prepare` checks the flags without torch."""
    arguments = sys.argv[1:] if arguments is None else arguments
    handlers = {number: signal.signal(number, _stop) for number in launch.STOP_SIGNALS}
    try:
        if {"-h", "--help"} & set(arguments):
            console.say(help_text(verb, config_class, sources, arguments))
            return 0
        _set_process_up()
        flags = parse_flags(arguments)
        with console.muted() if launch.is_own_rank() else contextlib.nullcontext():  # The launcher has said it all.
            work, n_processes = prepare(flags)
        world = launch.launched_world()
        if world is None and n_processes > 1:
            return launch.run_ranks(["-m", f"lerobot_like.scripts.{verb}", *arguments], n_processes)
        if world and "num_processes" in flags and n_processes != world.size:
            console.warn(f"the launcher's {world.size} processes are used, not --num_processes={n_processes}.")
        work()
        return 0
    except Stopped as stop:
        console.say("stopped by a signal")
        return launch.leave(stop.exit_status)
    except Exception as error:
        for number in launch.STOP_SIGNALS:  # A launcher may now end this rank unheard, as another has spoken.
            signal.signal(number, signal.SIG_DFL)
        return launch.leave(failures.report(error))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def take_printing(flags: dict[str, Any]) -> bool:
    return bool(parsed(flags.pop("print_config", False), "print_config"))


def printing(config: object) -> Job:
    return Job(lambda: console.say(yaml.safe_dump(to_dict(config), sort_keys=False, default_flow_style=None).strip()))


def world_size(num_processes: int) -> int:
    world = launch.launched_world()
    return world.size if world else num_processes


def _set_process_up() -> None:
    pulse.reset()
    launch.exit_with_launcher()
    if not faulthandler.is_enabled():
        faulthandler.enable(file=2, all_threads=False)  # A crash in a simulator's C code would otherwise say nothing.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # It has a stack trace for each connection that closes.
    _tune_memory()


def _tune_memory() -> None:
    gc.set_threshold(10_000, 10, 100)  # At Python's defaults, a fifth of the start goes to searching torch for cycles.
    atexit.register(gc.freeze)  # And the exit would search it for another second or two.
    # A fresh page costs a fault, and those take a tenth of a step on a CPU. So large tensors get huge pages, and
    # the memory of smaller ones is kept for the next.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**23)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**28)


def _stop(number: int, frame: FrameType | None) -> None:
    for each in launch.STOP_SIGNALS:  # The same request may come again, and must not break into the clean-up.
        signal.signal(each, signal.SIG_IGN)
    raise Stopped(number)
