"""Disturbing what a policy sees and does, as a function of the episode's seed and step. Imports no torch."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from lerobot_like.envs.simulator import Simulator
from lerobot_like.features import Arrays, camera_keys
from lerobot_like.utils import seeding
from lerobot_like.utils.pixels import brightness_table, looked_up, shifted
from lerobot_like.utils.seeding import Stream

_NOISE_BLOCK_STEPS = 64  # Making a generator costs more than this many steps' noise.


@dataclass(frozen=True)
class Perturbations:
    """The strengths that all episodes of an evaluation share."""

    image_shift: int = 0
    brightness: float = 0.0
    noise_std: Arrays = field(default_factory=dict)  # By the simulator's key, in its units.
    action_delay: int = 0
    inference_delay: int = 0  # The policy's side plays it out. Here the robot only waits for the first chunk.
    real_time_chunking: bool = True


class Perturber:
    """One episode's perturbations. Build it once the episode has started.

    The draws do not depend on the strengths, so a stronger perturbation goes further in the same direction.
    """

    def __init__(self, strengths: Perturbations, seed: int, simulator: Simulator) -> None:
        self._seed, self._noise_std = seed, strengths.noise_std
        down, right, light = seeding.generator(seed, Stream.CAMERA).random(3)
        limit = strengths.image_shift
        self._offset = int(down * (2 * limit + 1)) - limit, int(right * (2 * limit + 1)) - limit
        gain = 1 + strengths.brightness * (2 * light - 1)
        self._lookup = brightness_table(gain) if gain != 1 else None
        self._cameras = camera_keys(simulator.config.features())
        self._noise_block = -1
        self._noise: Arrays = {}
        self._pending = deque(np.array(simulator.idle_action()) for _ in range(strengths.action_delay))
        self._waiting = [np.array(simulator.idle_action()) for _ in range(strengths.inference_delay)]

    def observed(self, observation: Arrays, step: int) -> Arrays:
        """Return what the policy sees at `step`, whichever other steps it has seen. The input stays as it is."""
        seen = dict(observation)
        for key in self._cameras:
            seen[key] = self._lit(shifted(seen[key], *self._offset))
        if self._noise_std:
            block, row = divmod(step, _NOISE_BLOCK_STEPS)
            for key, noise in self._noise_of(block).items():
                seen[key] = seen[key] + noise[row]
        return seen

    def delayed(self, action: np.ndarray) -> np.ndarray:
        """Take the policy's action, and return the one that reaches the simulator now."""
        self._pending.append(self._waiting.pop() if self._waiting else action)
        return self._pending.popleft()

    def _lit(self, image: np.ndarray) -> np.ndarray:
        return image if self._lookup is None else looked_up(image, self._lookup)

    def _noise_of(self, block: int) -> Arrays:
        if block != self._noise_block:
            generator = seeding.generator(self._seed, Stream.STATE_NOISE, block)
            self._noise_block = block
            self._noise = {
                key: std * generator.standard_normal((_NOISE_BLOCK_STEPS, *std.shape), np.float32)
                for key, std in sorted(self._noise_std.items())
            }
        return self._noise
