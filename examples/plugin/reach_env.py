"""A custom environment: a point has to reach a target. With an expert, `train` records its own data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lerobot_like.extend import ACTION, ENV_STATE, STATE, EnvConfig, Feature, Outcome, Simulator, setting


@dataclass
class ReachConfig(EnvConfig):
    task: str = setting("Reach-v0", "The task.")
    episode_length: int = setting(30, "The time limit, in steps.", at_least=1)

    has_expert: ClassVar[bool] = True

    @property
    def fps(self) -> int:
        return 10

    def features(self) -> dict[str, Feature]:
        return {STATE: Feature("STATE", (2,)), ENV_STATE: Feature("ENV", (2,)), ACTION: Feature("ACTION", (2,))}

    def make(self) -> Simulator:
        return Reach(self)


class Reach(Simulator):
    instruction = "Go to the target."

    def start(self, seed: int) -> None:
        self.point, self.target = np.random.default_rng(seed).uniform(-1, 1, (2, 2)).astype(np.float32)

    def advance(self, action: np.ndarray) -> Outcome:
        self.point = self.point + 0.2 * np.clip(action, -1, 1)
        distance = float(np.linalg.norm(self.point - self.target))
        return Outcome(reward=-distance, success=distance < 0.1, terminated=distance < 0.1)

    def observe(self) -> dict[str, np.ndarray]:
        return {STATE: self.point, ENV_STATE: self.target}

    def expert(self) -> Iterator[np.ndarray]:
        while True:
            yield np.clip(self.target - self.point, -1, 1)

    def places(self) -> dict[str, tuple[float, float]]:
        return {"target": tuple(self.target)}

    def video_frame(self) -> np.ndarray:
        frame = np.full((96, 96, 3), 255, np.uint8)
        for position, colour in (self.target, (0, 160, 0)), (self.point, (0, 0, 0)):
            x, y = (48 + 40 * position.clip(-1, 1)).astype(int)
            frame[y - 2 : y + 3, x - 2 : x + 3] = colour
        return frame
