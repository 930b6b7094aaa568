"""Random streams that are pure functions of the run's seed, so a checkpoint holds no generator state."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The purpose of a random stream. Changing a value changes every run and breaks bit-exact resumes."""

    WEIGHTS = 1
    ORDER = 2
    NOISE = 3
    DROPOUT = 4
    ACTING = 5  # A policy's sampling during one episode, derived from that episode's seed.
    REPLAY = 6
    EXPLORATION = 7
    STREAM = 8
    AUGMENTATION = 9
    SIMULATOR = 10  # The global generators, for a simulator that draws from those.
    CAMERA = 20  # An evaluation episode's image shift and brightness.
    STATE_NOISE = 21
    SHIFT_AUGMENTATION = 22
    STATE_AUGMENTATION = 23
    MIRROR = 40


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    """Return an independent generator for one `position` in the stream, such as a step or an epoch."""
    return np.random.Generator(np.random.PCG64(_seed_sequence(seed, stream, position)))


def derived_seed(seed: int, stream: Stream, *position: int) -> int:
    """Return a 63-bit seed for a torch generator."""
    return int(_seed_sequence(seed, stream, position).generate_state(1, np.uint64)[0]) >> 1


def _seed_sequence(seed: int, stream: Stream, position: tuple[int, ...]) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(int(stream), *position))
