"""Random streams that are pure functions of the run's seed, so a checkpoint holds no generator state."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """What the numbers are for. Changing a value changes every run, and breaks exact resumes."""

    WEIGHTS = 1
    ORDER = 2
    NOISE = 3
    DROPOUT = 4
    ACTING = 5  # A policy's sampling in one episode, from that episode's seed.
    REPLAY = 6
    EXPLORATION = 7
    STREAM = 8
    AUGMENTATION = 9


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(_sequence(seed, stream, position)))


def derived_seed(seed: int, stream: Stream, *position: int) -> int:
    """A 63-bit seed for one of torch's generators."""
    return int(_sequence(seed, stream, position).generate_state(1, np.uint64)[0]) >> 1


def _sequence(seed: int, stream: Stream, position: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(stream), *position))
