"""From whatever ended a command to one message and an exit status."""

import errno
import re
import tempfile
import traceback

from lerobot_like.errors import InputError, RunError, first_line, origin
from lerobot_like.runtime import launcher
from lerobot_like.utils import files, heartbeat

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|RESOURCE_EXHAUSTED|bad_alloc|ALLOC_FAILED", re.I)
_LOST_RANK = re.compile(r"Connection (closed|reset) by peer|Broken pipe|gloo/transport|ncclRemoteError|connectFullMesh")
_WAIT_FOR_THE_CAUSE_S = 3


def report(error: Exception) -> int:
    """Print what happened, unless another process on this host does. Return the exit status."""
    world = launcher.World() if isinstance(error, launcher.BadWorld) else launcher.launched_world() or launcher.World()
    who = f"rank {world.rank}" if world.size > 1 else "the command"
    if isinstance(error, InputError | RunError):
        launcher.report_once(f"{who}: {error}" if world.rank else str(error), world.local_rank)
        return 2 if isinstance(error, InputError) else 1
    is_from_torch = isinstance(error, RuntimeError)  # A simulator's own lost connection is an OSError.
    has_lost_a_rank = _LOST_RANK.search(str(error)) or type(error).__name__ in ("DistNetworkError", "DistStoreError")
    if world.size > 1 and is_from_torch and has_lost_a_rank:
        # The rank at fault, or its launcher, has the better message, and ends this process first.
        lost = f"{who} lost the other ranks while {heartbeat.interrupted_activity(error)}"
        message = f"{lost}: {first_line(error)[:200]}. Their logs say why."
        launcher.report_once(message, world.local_rank + _WAIT_FOR_THE_CAUSE_S)
    else:
        launcher.report_once(f"{who} {_describe(error)}", world.local_rank)
    return 1


def _describe(error: Exception) -> str:
    during, cause = f"while {heartbeat.interrupted_activity(error)}", first_line(error)[:300]
    if isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)):
        fix = (
            "Lower --eval.batch_size" if heartbeat.interrupted_activity(error) == "evaluating" else launcher.MEMORY_HINT
        )
        return f"ran out of memory {during}: {cause}. {fix}."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"ran out of disk space {during}: {cause}. Finished files are safe. Free some space, and run it again."
    return f"failed {during}: {type(error).__name__}: {cause}, in {origin(error)}. {_save_traceback(error)}"


def _save_traceback(error: Exception) -> str:
    text, folder = "".join(traceback.format_exception(error)), files.cache_home() / "crashes"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", suffix=".txt", prefix="", dir=folder, delete=False) as file:
            file.write(text)
    except OSError:
        return f"\n{text}"
    return f"The details are in {file.name}"
