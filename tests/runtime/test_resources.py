"""Cores and memory, from cgroup files as the kernel lays them out."""

import math
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like.runtime.resources import Placement, available_memory, core_share, cpu_quota, private_memory


def fake_proc(folder, memberships, mounts, files):
    """`mounts` has each one's root, mount point, file system and options."""
    lines = [
        f"1 2 0:3 {root} {folder / point} rw shared:4 - {kind} x {options}" for root, point, kind, options in mounts
    ]
    for name, text in {"cgroup": memberships, "mountinfo": "\n".join(lines), **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


def test_v2_limits_hold_from_any_ancestor_and_cached_files_count_as_free(tmp_path):
    files = {
        "fs/job/cpu.max": "250000 100000",
        "fs/job/step/cpu.max": "max 100000",
        "fs/other/cpu.max": "1000 100000",
        "fs/job/memory.max": 9000,
        "fs/job/memory.current": 8000,
        "fs/job/memory.stat": "anon 7000\nactive_file 200\ninactive_file 300",
        "fs/job/step/memory.max": "max",
        "fs/job/step/memory.current": 8000,
    }
    proc = fake_proc(tmp_path, "0::/job/step", [("/", "fs", "cgroup2", "rw")], files)
    assert (cpu_quota(proc), available_memory(proc)) == (2.5, 1500)
    (proc / "fs/job/step/memory.high").write_text("8100\n")
    assert available_memory(proc) == 100


def test_v1_limits_of_a_container_are_at_the_mount_point(tmp_path):
    mounts = [
        ("/docker/abc", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/docker/abc", "memory", "cgroup", "rw,memory"),
        ("/", "", "ext4", "rw"),
    ]
    files = {
        "cpu/cpu.cfs_quota_us": 300000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 5000,
        "memory/memory.usage_in_bytes": 4000,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 70",
    }
    proc = fake_proc(tmp_path, "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/", mounts, files)
    assert (cpu_quota(proc), available_memory(proc)) == (3, 1070)
    (proc / "cpu/cpu.cfs_quota_us").write_text("-1\n")
    assert cpu_quota(proc) == math.inf


def test_without_cgroups_only_the_host_limits(tmp_path):
    assert cpu_quota(tmp_path) == math.inf
    assert 0 < available_memory(tmp_path) <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def test_private_memory_follows_an_allocation():
    before = private_memory(os.getpid())
    block = b"x" * 3 * 10**8  # Too large for the allocator to have it spare.
    after = private_memory(os.getpid())
    assert after.current - before.current == pytest.approx(len(block), rel=0.1) and after.peak >= after.current


@pytest.mark.parametrize(
    ("others", "quota", "expected"),
    [
        ([], math.inf, 12),
        ([], 2.5, 2),
        ([], 0.5, 1),
        ([("here", range(12))] * 2, math.inf, 4),
        ([("here", range(12))] * 2, 6, 2),
        ([("here", range(12, 24))], math.inf, 12),  # Each task is bound to its own cores, as under srun.
        ([("there", range(12))], 8, 8),
    ],
)
def test_ranks_split_only_what_they_share(others, quota, expected):
    own = Placement("here", frozenset(range(12)))
    assert core_share(own, [own, *(Placement(host, frozenset(cores)) for host, cores in others)], quota) == expected


@given(st.lists(st.frozensets(st.integers(0, 30), min_size=1), min_size=1, max_size=6))
def test_a_hosts_workers_never_outnumber_its_cores(affinities):
    ranks = [Placement("here", cores) for cores in affinities]
    shares = [core_share(rank, ranks, math.inf) for rank in ranks]
    assert sum(share for share in shares if share > 1) <= len(frozenset.union(*affinities))
