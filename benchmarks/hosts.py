"""Two hosts on this machine: network namespaces, joined by a link that delays every packet. Needs root."""

import fcntl
import os
import select
import struct
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager

ADDRESSES = "10.77.0.1", "10.77.0.2"  # They exist only inside the two namespaces.
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001
_MTU = 60_000  # Few, large packets keep the relay's overhead small.


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


@contextmanager
def two_hosts(one_way_delay_s):
    """Yield the namespaces' names. Raise OSError or CalledProcessError if they cannot be created."""
    names = [f"ll{os.getpid()}-{index}" for index in (0, 1)]
    with ExitStack() as cleanup:
        ends = []
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("netns", "add", name)
            cleanup.callback(ip, "netns", "delete", name)
            ends.append(os.open("/dev/net/tun", os.O_RDWR))
            cleanup.callback(os.close, ends[-1])
            fcntl.ioctl(ends[-1], _TUNSETIFF, struct.pack("16sH", name.encode(), _TUN_WITHOUT_HEADER))
            ip("link", "set", name, "netns", name)
            ip("-n", name, "address", "add", f"{address}/24", "dev", name)
            ip("-n", name, "link", "set", name, "mtu", str(_MTU), "up")
            ip("-n", name, "link", "set", "lo", "up")
        done = threading.Event()
        relay = threading.Thread(target=_relay, args=(ends, one_way_delay_s, done))
        relay.start()
        cleanup.callback(relay.join)
        cleanup.callback(done.set)
        yield names


def _relay(ends, delay_s, done):
    waiting = deque()
    while not done.is_set():
        timeout = max(0, waiting[0][0] - time.monotonic()) if waiting else 0.1
        for end in select.select(ends, [], [], timeout)[0]:
            waiting.append((time.monotonic() + delay_s, ends[1 - ends.index(end)], os.read(end, _MTU)))
        while waiting and waiting[0][0] <= time.monotonic():
            os.write(*waiting.popleft()[1:])


def train_on(hosts, flags, timeout_s, processes_per_host=1):
    """Run torchrun on each host, and return the combined output."""
    jobs = []
    for index, name in enumerate(hosts):
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node_rank={index}"]
        torchrun += [f"--nproc_per_node={processes_per_host}", f"--master_addr={ADDRESSES[0]}", "--master_port=29500"]
        jobs.append(
            subprocess.Popen(
                ["ip", "netns", "exec", name, *torchrun, "-m", "lerobot_like.scripts.train", *map(str, flags)],
                env=os.environ | {"GLOO_SOCKET_IFNAME": name, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
    try:
        printed = "".join(job.communicate(timeout=timeout_s)[0] for job in jobs)
    finally:
        for job in jobs:
            job.terminate()
    if any(job.returncode for job in jobs):
        raise RuntimeError(printed)
    return printed
