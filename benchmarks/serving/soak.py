"""Eight robots on one server for ten minutes. Three drop in mid-request now and then, and all send some bad requests.

    python -m benchmarks.serving.soak

Each reply is compared with the actions that Python gives for that very observation. No two robots share one, and they
ask at the same instants, so that their requests share batches. It fails on a lost or a wrong reply, or if memory grows.
"""

import argparse
import socket
import struct
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from scipy.spatial.distance import pdist
from websockets.frames import Frame, Opcode
from websockets.sync.client import connect

from benchmarks.serving.launch import CAMERA, N_JOINTS, STATE, save_small_policy, served
from lerobot_like.serving import protocol

_N_CLIENTS, _N_DROPPING, _N_OBSERVATIONS, _IMAGE_SIZE = 8, 3, 50, (48, 64)
_DROP_SHARE, _BAD_SHARE = 0.05, 0.02
_TOLERANCE = 1e-5
_REPLY_TIMEOUT_S = 30
_N_MEMORY_SAMPLES, _MAX_GROWTH_MB = 10, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rate", type=float, default=2, help="each robot's requests per second")
    arguments = parser.parse_args()
    seconds, generator = 60 * arguments.minutes, np.random.default_rng(0)
    shape = _N_CLIENTS, _N_OBSERVATIONS
    images = generator.integers(256, size=(*shape, *_IMAGE_SIZE, 3), dtype=np.uint8)
    states = generator.standard_normal((*shape, N_JOINTS), np.float32)
    with tempfile.TemporaryDirectory() as scratch:
        policy = save_small_policy(Path(scratch, "policy"), _IMAGE_SIZE, chunk_size=20, n_action_steps=10)
        own = zip(images, states, strict=True)
        expected = np.stack([policy.predict_action_chunk({CAMERA: image, STATE: state}) for image, state in own])
        if pdist(expected.reshape(np.prod(shape), -1), "chebyshev").min() < 10 * _TOLERANCE:
            sys.exit("two observations give the same actions, so a wrong reply could pass")
        with (
            served(Path(scratch, "policy"), "--policy.device=cpu") as (url, pid),
            ThreadPoolExecutor(_N_CLIENTS) as pool,
        ):
            ticks = time.monotonic() + np.arange(0, seconds, 1 / arguments.rate)
            robots = [pool.submit(drive, url, n, ticks, images[n], states[n], expected[n]) for n in range(_N_CLIENTS)]
            server, memory_mb, n_files = psutil.Process(pid), [], []
            for _ in range(_N_MEMORY_SAMPLES):
                time.sleep(0.99 * seconds / _N_MEMORY_SAMPLES)
                memory = server.memory_info()  # The kernel may drop libraries' pages, which would hide growth.
                memory_mb.append((memory.rss - memory.shared) / 2**20)
                n_files.append(server.num_fds())
            counts = sum((robot.result() for robot in robots), Counter())
            print(f"took {(time.monotonic() - ticks[0]) / 60:.1f} minutes")
    for name in "right", "shared a batch", "refused, as they should be", "dropped on purpose", "lost", "wrong":
        print(f"{name}: {counts[name]}")
    print("anonymous memory, MB:", *(f"{each:.1f}" for each in memory_mb))
    print("open files:", *n_files)
    if counts["lost"] or counts["wrong"] or memory_mb[-1] - memory_mb[1] > _MAX_GROWTH_MB:
        sys.exit("failed")


def drive(url: str, index: int, ticks: np.ndarray, images, states, expected) -> Counter:
    # The policy does not read it. It makes what a dropped connection leaves behind large enough to see.
    spare = {"spare_camera": np.zeros((480, 640, 3), np.uint8)} if index < _N_DROPPING else {}
    counts, generator, remaining = Counter(), np.random.default_rng(index), iter(enumerate(ticks))
    while True:
        with connect(url, compression=None, proxy=None) as connection:
            connection.recv(_REPLY_TIMEOUT_S)
            for step, tick in remaining:
                time.sleep(max(0, tick - time.monotonic()))
                row, is_bad = step % _N_OBSERVATIONS, generator.random() < _BAD_SHARE
                message = protocol.pack({CAMERA: images[row], STATE: states[row] * (np.nan if is_bad else 1), **spare})
                if index < _N_DROPPING and generator.random() < _DROP_SHARE:
                    drop(connection, message, generator)
                    counts["dropped on purpose"] += 1
                    break
                connection.send(message)
                try:
                    counts.update(judge(connection.recv(_REPLY_TIMEOUT_S), None if is_bad else expected[row]))
                except TimeoutError:
                    counts["lost"] += 1
                    break
            else:
                return counts


def drop(connection, message: bytes, generator: np.random.Generator) -> None:
    """Leave with no closing handshake, halfway through the request or just after it."""
    frame = Frame(Opcode.BINARY, message).serialize(mask=True)
    connection.socket.sendall(frame[: len(frame) // generator.integers(1, 3)])
    connection.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.socket.shutdown(socket.SHUT_RDWR)


def judge(answer: bytes | str, expected: np.ndarray | None) -> list[str]:
    if expected is None or isinstance(answer, str):
        is_right = expected is None and isinstance(answer, str) and STATE in answer
        return ["refused, as they should be" if is_right else "wrong"]
    reply = protocol.unpack(answer)
    verdict = "right" if np.abs(reply["actions"] - expected).max() < _TOLERANCE else "wrong"
    return [verdict, "shared a batch"] if reply["server_timing"]["batch_size"] > 1 else [verdict]


if __name__ == "__main__":
    main()
