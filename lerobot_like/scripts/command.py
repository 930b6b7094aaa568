"""What all commands share: help, starting processes, and turning errors into exit statuses."""

import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from lerobot_like import console
from lerobot_like.backends import launch
from lerobot_like.errors import InputError, RunError, Stopped
from lerobot_like.scripts.flags import help_text, parse_flags
from lerobot_like.training.layers import preset_names

SOURCES = {"--config_path=FILE": "A YAML or JSON file of flags. A flag on the command line overrides it."}
SOURCES_WITH_PRESET = {"--preset=NAME": f"One of {', '.join(preset_names())}.", **SOURCES}

_WAIT_FOR_FIRST_RANK_S = 15

Work = Callable[[], None]


def run_command(
    verb: str,
    arguments: list[str] | None,
    config_class: type,
    sources: dict[str, str],
    prepare: Callable[[dict[str, Any]], tuple[int, Work]],
) -> int:
    """`prepare` checks the flags without torch, and returns --num_processes and each rank's work."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if {"-h", "--help"} & set(arguments):
        print(help_text(verb, config_class, sources))
        return 0
    launch.exit_with_launcher()
    handlers = {number: signal.signal(number, _stop) for number in launch.STOP_SIGNALS}
    try:
        flags = parse_flags(arguments)
        n_processes, work = prepare(flags)
        world = launch.launched_world()
        if world is None and n_processes > 1:
            return launch.run_ranks(["-m", f"lerobot_like.scripts.{verb}", *arguments], n_processes)
        if world and "num_processes" in flags and n_processes != world.size:
            console.warn(f"the launcher's {world.size} processes are used, not --num_processes={n_processes}.")
        work()
        return 0
    except Stopped as stop:
        console.say("stopped by a signal")
        return stop.exit_status
    except (InputError, RunError) as error:
        return _fail(str(error), 2 if isinstance(error, InputError) else 1)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def world_size(num_processes: int) -> int:
    world = launch.launched_world()
    return world.size if world else num_processes


def _stop(number: int, frame: FrameType | None) -> None:
    for each in launch.STOP_SIGNALS:  # The same request may come again, and must not break into the clean-up.
        signal.signal(each, signal.SIG_IGN)
    raise Stopped(number)


def _fail(message: str, status: int) -> int:
    if os.environ.get("LOCAL_RANK", "0") != "0" and "WORLD_SIZE" in os.environ:
        # Usually every rank has the same complaint. The first one's exit then ends this one unheard.
        for number in launch.STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        time.sleep(_WAIT_FOR_FIRST_RANK_S)
    print(f"error: {message}", file=sys.stderr, flush=True)
    return status
