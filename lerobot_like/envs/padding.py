"""A simulator whose environment state is zero-padded, so that it fits a policy of several tasks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lerobot_like.envs.config import EnvConfig
from lerobot_like.envs.simulator import Outcome, Simulator
from lerobot_like.features import ENV_STATE, Arrays


class PaddedSimulator(Simulator):
    def __init__(self, config: EnvConfig, inner: Simulator) -> None:
        super().__init__(config)
        self.inner = inner
        self._state = config.features().get(ENV_STATE)
        self.action_space = inner.action_space
        self.ending_is_terminal, self.can_hold_goal = inner.ending_is_terminal, inner.can_hold_goal
        self.observing_is_free = inner.observing_is_free
        self.column_names = {key: names for key, names in inner.column_names.items() if key != ENV_STATE}

    @property
    def instruction(self) -> str:  # type: ignore[override]
        return self.inner.instruction

    def observe(self) -> Arrays:
        observation = self.inner.observe()
        if self._state is None or len(self._state.shape) > 1:
            return observation
        state = observation[ENV_STATE]
        return observation | {ENV_STATE: np.pad(state, (0, self._state.shape[0] - len(state)))}

    def start(self, seed: int) -> None:
        self.inner.start(seed)

    def advance(self, action: np.ndarray) -> Outcome:
        return self.inner.advance(action)

    def video_frame(self) -> np.ndarray:
        return self.inner.video_frame()

    def places(self) -> dict[str, tuple[float, float]]:
        return self.inner.places()

    def idle_action(self) -> np.ndarray:
        return self.inner.idle_action()

    def expert(self) -> Iterator[np.ndarray]:
        return self.inner.expert()

    def render(self) -> Any:
        return self.inner.render()

    def close(self) -> None:
        self.inner.close()
