"""The errors of a policy and of the baselines, summed over episodes."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from lerobot_like.errors import RunError
from lerobot_like.evaluation.offline.episodes import EpisodeBatch
from lerobot_like.evaluation.offline.playback import Playback, PositionErrors

N_WORST_PLOTTED = 3
_PLOTTED_FRAMES, _PLOTTED_DIMENSIONS = 400, 32


@dataclass(frozen=True)
class EpisodeScore:
    """The fields of one entry of "per_episode", but for "trained_on"."""

    episode: int
    length: int
    action_error: float  # The mean over frames and dimensions.
    task: str = ""  # The sentence of its first frame.

    @property
    def badness(self) -> tuple[float, int]:
        """The key that ranks episodes. Of two equal ones, the first is the worse."""
        return self.action_error, -self.episode


@dataclass
class Scores:
    sums: dict[str, np.ndarray]  # For the policy and each baseline, each dimension's absolute errors.
    by_position: PositionErrors
    episodes: list[EpisodeScore]
    # By sentence, the sums of: episodes, frames, and the policy's and the mean action's errors over the dimensions.
    by_task: dict[str, np.ndarray]

    @classmethod
    def of(cls, batch: EpisodeBatch, playback: Playback, mean_action: np.ndarray) -> Self:
        recorded, steps = batch.actions, np.arange(len(batch.actions))

        def episode_sums(predicted: np.ndarray) -> np.ndarray:
            errors = np.abs(predicted - recorded)
            errors[~batch.is_recorded] = 0
            return errors.sum(0, dtype=np.float64)

        policy = episode_sums(playback.actions)
        episodes = [
            EpisodeScore(episode, length, float(sums.mean() / length), task)
            for episode, length, sums, task in zip(batch.episodes, batch.lengths, policy, batch.tasks[0], strict=True)
        ]
        for score in episodes:
            if not math.isfinite(score.action_error):
                raise RunError(
                    f"the policy gave a NaN or infinite action in episode {score.episode}. Check that episode's "
                    "values with `lerobot-like inspect`, or use an earlier checkpoint."
                )
        baselines = {
            "mean_action": mean_action,
            "previous_action": recorded[np.maximum(0, steps - 1)],
            "held_action": recorded[np.maximum(0, playback.chunk_starts - 1)],
        }
        sums = {name: episode_sums(predicted).sum(0) for name, predicted in baselines.items()}
        by_task = _sums_by_task(batch, playback.actions, mean_action)
        return cls({"policy": policy.sum(0), **sums}, playback.by_position, episodes, by_task)

    def merge(self, other: "Scores") -> None:
        self.sums = {name: sums + other.sums[name] for name, sums in self.sums.items()}
        self.by_position.merge(other.by_position)
        self.episodes += other.episodes
        for task, sums in other.by_task.items():
            self.by_task[task] = self.by_task.get(task, 0) + sums

    @property
    def n_frames(self) -> int:
        return sum(score.length for score in self.episodes)

    def error(self, name: str) -> np.ndarray:
        """Return each dimension's mean absolute error. An episode's first frame has no previous action."""
        n_skipped = len(self.episodes) if name == "previous_action" else 0
        return self.sums[name] / max(1, self.n_frames - n_skipped)


def _sums_by_task(batch: EpisodeBatch, *predictions: np.ndarray) -> dict[str, np.ndarray]:
    """A frame counts for its own sentence, and an episode for each that it has."""
    errors = [np.abs(predicted - batch.actions).mean(-1, dtype=np.float64) for predicted in predictions]
    sums = {}
    for task in dict.fromkeys(batch.tasks.ravel().tolist()):
        is_own = batch.is_recorded & (batch.tasks == task)
        sums[task] = np.array([is_own.any(0).sum(), is_own.sum(), *(each[is_own].sum() for each in errors)])
    return sums


def worth_plotting(episodes: list[EpisodeScore]) -> list[EpisodeScore]:
    """Return the worst few episodes, worst first, and then the best."""
    ranked = sorted(episodes, key=lambda score: score.badness, reverse=True)
    return ranked[:N_WORST_PLOTTED] + ranked[N_WORST_PLOTTED:][-1:]


def trace(batch: EpisodeBatch, playback: Playback, episode: int) -> dict[str, Any]:
    """Return an entry of predictions.json: an episode's actions at evenly spaced frames."""
    index = batch.episodes.index(episode)
    length = batch.lengths[index]
    frames = list(range(0, length, math.ceil(length / _PLOTTED_FRAMES)))
    return {
        "episode": episode,
        "frames": frames,
        "recorded": batch.actions[frames, index, :_PLOTTED_DIMENSIONS].tolist(),
        "predicted": playback.actions[frames, index, :_PLOTTED_DIMENSIONS].tolist(),
    }
