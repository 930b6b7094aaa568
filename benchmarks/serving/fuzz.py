"""A seeded fuzz of the server's request decoder, with a cap on the process's memory and on each message's time.

    python -m benchmarks.serving.fuzz

A message that is bad by construction must get an error, which must name the key where one is at fault. One whose
bytes were changed at random may still be valid, and must then give a request that is safe for the policy.
"""

import argparse
import random
import resource
import sys
import time
import warnings
from collections import Counter
from collections.abc import Iterator

import msgpack
import numpy as np
import psutil

from lerobot_like.errors import InputError
from lerobot_like.policies.language.config import Language
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.policies.onnx.description import Description
from lerobot_like.serving import protocol
from lerobot_like.serving.config import ServeConfig
from lerobot_like.serving.notices import Notices
from lerobot_like.serving.predictor import Predictor, Request, Session
from lerobot_like.serving.requests import RequestReader
from lerobot_like.utils import console
from lerobot_like.utils.observations import Input

_MAX_EXTRA_MB, _MAX_CPU_S, _MAX_ERROR_LENGTH = 256, 0.5, 3000
_BOMB_BYTES = 2**24
_CAMERA, _STATE = "observation.image", "observation.state"
_GOOD = {
    _CAMERA: np.zeros((2, 4, 5, 3), np.uint8),
    _STATE: np.ones((2, 3), np.float32),
    "noise": np.zeros((8, 2), np.float32),
    "committed_actions": np.zeros((2, 2)),
    "planned_actions": [[0.5, 1]],
    "previous_action": np.zeros(2, np.float16),
    "prompt": "pick it up",
    "seed": 7,
    "reset": True,
}


class _Described(Predictor):
    """A policy that takes every kind of key. The fuzz ends before it would run."""

    def __init__(self) -> None:
        inputs = {_CAMERA: Input("image", (3, 4, 5), any_size=True), _STATE: Input("vector", (3,))}
        self.description = Description("flow", 10, inputs, 2, {"noise": (8, 2)}, ["x", "y"], 7, 4)
        language = Language("none", "none", "0" * 16, 2, ["pick it up", "put it down"])
        self.known_tasks = KnownTasks(language, np.eye(2, dtype=np.float32), snaps=True)

    def predict(self, requests):
        raise NotImplementedError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    reader, counts, slowest_s = RequestReader(_Described(), ServeConfig(), Notices()), Counter(), 0.0
    check_safe(reader.read(protocol.pack(_GOOD), Session("fuzz")))
    cap = psutil.Process().memory_info().vms + _MAX_EXTRA_MB * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    warnings.simplefilter("error")  # A warning that a client can cause would flood the log.
    for index, (message, blamed) in enumerate(messages(random.Random(arguments.seed), arguments.messages)):
        started, error = time.process_time(), None
        try:
            with console.muted():
                check_safe(reader.read(message, Session("fuzz")))
        except InputError as refusal:
            error = str(refusal)
        slowest_s = max(slowest_s, time.process_time() - started)
        is_wrong = blamed is not None and (error is None or blamed not in error)
        is_unfit = error is not None and not (error.isprintable() and len(error) <= _MAX_ERROR_LENGTH)
        if is_wrong or is_unfit or slowest_s > _MAX_CPU_S:
            sys.exit(f"message {index}, {message[:200]!r}, got {error!r:.300} after {slowest_s:.2f} s")
        counts["refused" if error else "still valid"] += 1
    print(
        f"{counts['refused']} refused, {counts['still valid']} still valid; the slowest took {1000 * slowest_s:.0f} ms"
    )


def check_safe(request: Request) -> None:
    image, state, noise = (request.observation[key] for key in (_CAMERA, _STATE, "noise"))
    assert (image.ndim, image.shape[:2], state.shape, noise.shape) == (4, (2, 3), (2, 3), (8, 2))
    assert image.dtype == np.uint8 or (image.dtype == np.float32 and np.abs(image).max() < 1.01)
    assert state.dtype == noise.dtype == np.float32
    assert request.new_wording or request.observation["task_embedding"].shape == (2,)
    others = [request.overlap and request.overlap.actions, request.previous_action]
    assert all(np.isfinite(values).all() for values in (state, noise, *others) if values is not None)


def messages(generator: random.Random, count: int) -> Iterator[tuple[bytes | str, str | None]]:
    """Yield each message with the text that its error must hold, or with None if it may be valid."""
    yield from ((bomb, "") for bomb in bombs())
    good = protocol.pack(_GOOD)
    for _ in range(count):
        key, kind = generator.choice([*_GOOD]), generator.randrange(5)
        if kind == 0:
            yield good[: generator.randrange(len(good))], ""
        elif kind == 1:
            yield protocol.pack(_GOOD | {key: bad_value(generator)}), key
        elif kind == 2:
            yield protocol.pack(_GOOD | {key: any_value(generator, 3)}), None
        else:
            changed = bytearray(good)
            for _ in range(generator.randint(1, 4)):
                start = generator.randrange(len(changed))
                changed[start : start + generator.randrange(3)] = generator.randbytes(generator.randrange(3))
            yield bytes(changed), None


def bombs() -> Iterator[bytes | str]:
    """Messages that are cheap to send, and that a plain decoder would take gigabytes or minutes over."""
    head, most = b"\x81\xa1a", b"\xff" * 4
    yield from ("text", b"", b"\xc1", protocol.pack(_GOOD) * 2, msgpack.packb([1]))
    yield from (head + header + most for header in (b"\xdd", b"\xdf", b"\xdb", b"\xc6", b"\xc9"))
    yield head + b"\x91" * _BOMB_BYTES
    yield head * (_BOMB_BYTES // 3)
    yield head + b"\xdd" + _BOMB_BYTES.to_bytes(4) + b"\x90" * _BOMB_BYTES
    yield head + b"\xdc\x10\x00" + (b"\xdc\x10\x00" + b"\x80" * 4096) * 4096
    yield protocol.pack(_GOOD | {_STATE: [bytes(_BOMB_BYTES), *[b""] * 10_000]})
    yield protocol.pack(_GOOD | {_STATE: ["a" * 60_000, *[""] * 10_000]})
    yield protocol.pack(_GOOD | {"prompt": "a" * _BOMB_BYTES})
    yield protocol.pack({"a" * 60_000: {str(index): 0 for index in range(10_000)}})
    yield protocol.pack(_GOOD | {_CAMERA: raw_array(b"", "|u1", [2**31, 2**31, 0])})
    yield protocol.pack(_GOOD | {_CAMERA: np.zeros((2, 1, 2**20, 3), np.uint8)})


def raw_array(data: object, dtype: object, shape: object) -> dict:
    return {b"__ndarray__": True, b"data": data, b"dtype": dtype, b"shape": shape}


def bad_value(generator: random.Random) -> object:
    """Return what is wrong under every key."""
    size = generator.randint(1, 40)
    dtype = generator.choice(
        ["|O", "O", "object", "|V8", "<c8", "<M8[s]", "f4,f4", "(2,)f4", "<f16", "", None, 8, ["O"]]
    )
    return generator.choice(
        [
            raw_array(bytes(8 * size), dtype, [size]),
            {b"__npgeneric__": True, b"data": 1, b"dtype": dtype},
            raw_array(bytes(size), "<f4", [generator.choice([size, -1, 2**63, 1.0, None])]),
            raw_array(generator.choice([None, "text", [0], size]), "|u1", [size]),
            raw_array(b"\xff" * 4, "<U1", []),
            np.full(generator.choice([(2, 3), (8, 2), (2,), (2, 2), (2, 4, 5, 3)]), generator.choice([np.nan, 1e300])),
            np.zeros((5, 7, 3 + size)),
            [[0.0], [0.0, 1.0]],
            [None, 1.0],
            msgpack.ExtType(generator.randrange(128), bytes(size)),
            msgpack.Timestamp(size),
            {size: 1},
            -1.5,
        ]
    )


def any_value(generator: random.Random, depth: int) -> object:
    kind = generator.randrange(5 if depth else 3)
    if kind == 0:
        return generator.choice(
            [None, True, 0, -1, 2**64 - 1, -(2**63), 0.5, np.inf, "", " ", "\x1b[2J\n", b"\xff", []]
        )
    if kind <= 2:
        shape = generator.choice([[], [0], [1], [2], [3], [0, 2], [2, 2], [2, 3], [8, 2], [4, 5, 3], [2, 3, 1, 1]])
        dtype = np.dtype(
            generator.choice("<>") + generator.choice(["b1", "u1", "i2", "u8", "f2", "f4", "f8", "U2", "S3"])
        )
        n_bytes = dtype.itemsize * int(np.prod(shape))
        return raw_array(generator.choice([generator.randbytes(n_bytes), bytes(n_bytes)]), dtype.str, shape)
    items = [any_value(generator, depth - 1) for _ in range(generator.randrange(4))]
    return items if kind == 3 else {generator.choice(["a", "", "data", "__ndarray__", "\n"]): item for item in items}


if __name__ == "__main__":
    main()
