"""The cores and the memory that this process may use, within its affinity and its cgroups. Imports no torch."""

import math
import os
import re
import socket
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_OWN_PROC = Path("/proc/self")
# A limit's file, the file of the memory in use, and the prefix in memory.stat: v2's two limits, and then v1's.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class Placement(NamedTuple):
    """Where a rank runs."""

    host: str
    cores: frozenset[int]


class PrivateMemory(NamedTuple):
    """In bytes, without the mapped files, such as libraries, that processes share."""

    current: int
    peak: int


def own_placement() -> Placement:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return Placement(socket.gethostname(), frozenset(cores))


def core_share(own: Placement, ranks: Sequence[Placement], quota: float) -> int:
    """Return how many cores a rank can keep busy. A core counts in equal parts for all ranks that may run on it."""
    neighbours = [rank for rank in ranks if rank.host == own.host]
    n_users = Counter(core for rank in neighbours for core in rank.cores)
    share = min(math.fsum(1 / n_users[core] for core in own.cores), quota / len(neighbours))
    return max(1, math.floor(round(share, 6)))


def cpu_quota(proc: Path = _OWN_PROC) -> float:
    """Return the tightest cgroup limit on CPU time, in cores, as `docker run --cpus` sets it. It may be infinite."""
    quotas = [math.inf]
    for folder in _cgroups("cpu", proc):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with suppress(OSError, ValueError):  # The other version's file, or "max".
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def available_memory(proc: Path = _OWN_PROC) -> int:
    """Return the bytes that can still be allocated, on this host and within every cgroup limit."""
    available = [psutil.virtual_memory().available]
    for folder in _cgroups("memory", proc):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):
                limit, usage = (int((folder / name).read_text()) for name in (limit_file, usage_file))
                available.append(limit - usage + _page_cache(folder, prefix))
    return max(0, min(available))


def private_memory(pid: int) -> PrivateMemory:
    if sys.platform != "linux":
        resident = psutil.Process(pid).memory_info().rss
        return PrivateMemory(resident, resident)
    status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    sizes = {name: 1024 * int(size) for name, size in re.findall(r"^(\w+):\s+(\d+) kB", status, re.MULTILINE)}
    resident, shared = sizes.get("VmRSS", 0), sizes.get("RssFile", 0)  # A sandbox's kernel may leave fields out.
    return PrivateMemory(resident - shared, sizes.get("VmHWM", resident) - shared)


def _page_cache(folder: Path, prefix: str) -> int:
    """A cgroup's usage includes cached files, which the kernel gives up when memory is needed."""
    with suppress(OSError):
        statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        return sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
    return 0


def _cgroups(controller: str, proc: Path) -> Iterator[Path]:
    """Yield the folders of this process's cgroups, v1 and v2, and of their ancestors: a limit may be on any of them."""
    try:
        memberships = [line.split(":", 2) for line in (proc / "cgroup").read_text().splitlines()]
        mounts = [line.split() for line in (proc / "mountinfo").read_text(errors="replace").splitlines()]
    except OSError:  # Only Linux has them.
        return
    paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    for _, _, _, root, mount_point, *_, filesystem, _, options in mounts:
        if filesystem == "cgroup2" or (filesystem == "cgroup" and controller in options.split(",")):
            path = paths.get("" if filesystem == "cgroup2" else controller, Path(root))
            # A container sees its own cgroup at the mount point, under whatever name.
            inside = path.relative_to(root) if path.is_relative_to(root) else Path()
            yield from (mount_point / folder for folder in (inside, *inside.parents))
