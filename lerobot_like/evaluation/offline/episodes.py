"""Reading a few episodes side by side, as a policy's observations."""

import numpy as np
import torch

from lerobot_like.datasets.dataset import non_finite_error
from lerobot_like.datasets.source import Source
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, BOOKKEEPING, Arrays, Batch, Feature, camera_keys
from lerobot_like.policies import PolicyConfig

_READ_AHEAD_BYTES = 2**26  # For each camera.


def vector_keys(policy: PolicyConfig) -> list[str]:
    """Return the action's key, and those of the inputs that are not images."""
    return [key for key, feature in policy.features.items() if feature.type != "VISUAL"]


def read_vectors(source: Source, episode: int, policy: PolicyConfig) -> Arrays:
    """Return an episode's `vector_keys`, or refuse it if they do not fit the policy."""
    columns = source.columns(episode)
    vectors = {}
    for key in vector_keys(policy):
        if key not in columns:
            offered = [*source.camera_keys, *(name for name in columns if name not in BOOKKEEPING)]
            raise _missing_error(key, source.where(episode), offered)
        vectors[key], expected = columns[key], policy.features[key]
        found = Feature(expected.type, vectors[key].shape[1:])
        if found != expected:
            raise InputError(
                f"the policy expects {key} at {expected.size_text}, but {source.where(episode)} gives "
                f"{found.size_text}. Use a dataset of the robot that the policy was trained for."
            )
        if not np.isfinite(vectors[key]).all():
            raise non_finite_error(source, key, episode, np.argwhere(~np.isfinite(vectors[key]))[0, 0])
    return vectors


def check_has_cameras(source: Source, policy: PolicyConfig) -> None:
    for key in camera_keys(policy.input_features):
        if key not in source.camera_keys:
            raise _missing_error(key, source.name, source.camera_keys or ["columns of numbers"])


def check_image_sizes(source: Source, policy: PolicyConfig) -> None:
    for key in camera_keys(policy.input_features):
        expected = policy.input_features[key]
        found = expected.resized(source.shape(key)[:2])
        if found != expected and not policy.resize_inputs:
            raise InputError(
                f"the policy expects {key} at {expected.size_text}, but {source.name} gives {found.size_text}. "
                f"Set --dataset.resize=[{expected.shape[1]},{expected.shape[2]}]."
            )


def _missing_error(key: str, where: str, offered: list[str]) -> InputError:
    return InputError(
        f"the policy expects {key}, but {where} gives only {', '.join(offered)}. If it is there under another name, "
        f"use --rename_map='{{NAME: {key}}}'."
    )


class EpisodeBatch:
    """Arrays are (steps, episodes, ...). An episode that ends before the longest one is padded."""

    def __init__(
        self, source: Source, episodes: list[int], policy: PolicyConfig, already_read: dict[int, Arrays]
    ) -> None:
        self.episodes = episodes
        self.lengths = [source.length(episode) for episode in episodes]
        shape = max(self.lengths), len(episodes)
        self._vectors = {key: np.empty(shape + policy.features[key].shape, np.float32) for key in vector_keys(policy)}
        for index, episode in enumerate(episodes):
            for key, values in (already_read.get(episode) or read_vectors(source, episode, policy)).items():
                self._vectors[key][: len(values), index] = values
                self._vectors[key][len(values) :, index] = values[-1]
        self.actions = self._vectors.pop(ACTION)
        self.is_recorded = np.arange(shape[0])[:, None] < self.lengths
        self.tasks = np.full(shape, "", object)  # Each frame's sentence.
        for index, episode in enumerate(episodes):
            self.tasks[:, index] = _read_tasks(source, episode, shape[0])
        self._cameras = {key: _Camera(source, key, episodes) for key in camera_keys(policy.input_features)}

    def inputs(self, step: int) -> Batch:
        """Return the policy's inputs at a step. Images are (episodes, 3, height, width) uint8."""
        inputs = {key: torch.from_numpy(values[step]) for key, values in self._vectors.items()}
        return inputs | {key: torch.from_numpy(each.read(step)).movedim(-1, 1) for key, each in self._cameras.items()}


def _read_tasks(source: Source, episode: int, n_steps: int) -> np.ndarray | str:
    if len(texts := set(source.tasks.values())) <= 1:  # The usual case costs no second read.
        return next(iter(texts), "")
    indices = source.columns(episode)["task_index"]
    indices = np.pad(indices, (0, n_steps - len(indices)), "edge")
    return np.array([source.tasks.get(index, "") for index in indices.tolist()], object)


class _Camera:
    """Decodes only the frames that are asked for. While they come in a row it reads further ahead, to save seeks."""

    def __init__(self, source: Source, key: str, episodes: list[int]) -> None:
        self._source, self._key, self._episodes = source, key, episodes
        self._block = np.empty((0, len(episodes), *source.shape(key)), np.uint8)
        self._max_steps = max(1, _READ_AHEAD_BYTES // int(np.prod(self._block.shape[1:])))
        self._block_start = self._run_start = self._next_step = 0

    def read(self, step: int) -> np.ndarray:
        """Return (episodes, height, width, 3). Steps must increase."""
        if step != self._next_step:
            self._run_start = step
        self._next_step = step + 1
        if step >= self._block_start + len(self._block):
            self._decode(step, min(max(1, step - self._run_start), self._max_steps))
        return self._block[step - self._block_start]

    def _decode(self, start: int, n_steps: int) -> None:
        self._block_start = start
        self._block = np.zeros((n_steps, *self._block.shape[1:]), np.uint8)
        for index, episode in enumerate(self._episodes):
            if rows := range(start, min(start + n_steps, self._source.length(episode))):
                for offset, frame in enumerate(self._source.frames(self._key, episode, rows)):
                    self._block[offset, index] = frame
