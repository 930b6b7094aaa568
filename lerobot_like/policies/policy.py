"""The interface between a policy and training, evaluation and user code."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lerobot_like.features import ACTION, TASK, TASK_EMBEDDING, Batch, renamed
from lerobot_like.policies.common.chunk_player import Chunk, ChunkPlayer
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.common.normalizer import Normalizer
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.inference.checks import checked_actions, checked_steps, noise_options
from lerobot_like.policies.language.conditioning import TaskConditioning
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.policies.realtime.overlap import Overlap, checked_overlap
from lerobot_like.utils.column_tensors import build_inputs, unbuild_inputs
from lerobot_like.utils.images import resize


class Policy(nn.Module, abc.ABC):
    """A policy's inputs and outputs are in raw units. Its normalizer is a submodule, saved with the weights."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config = config
        self.normalizer = Normalizer(config.features, config.normalization_mapping, config.normalization_eps)
        self.noise = EpisodeNoise(None)
        self.task_conditioning: TaskConditioning | None = None

    @abc.abstractmethod
    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the "loss" and its terms, each a mean over the samples. Only dropout may draw random numbers."""

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        """Start a new batch of episodes. Given a seed for each episode, all sampling follows from those seeds."""
        self.noise = EpisodeNoise(seeds)

    @abc.abstractmethod
    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        """Return the next action, (B, A), for batched observations. Images are uint8, or float in [0, 1]."""

    @property
    def needs_observation(self) -> bool:
        """Whether the next `select_action` reads its argument. If it does not, the caller can skip rendering."""
        return True

    @property
    def known_tasks(self) -> KnownTasks | None:
        """The sentences that the policy was trained on, and their embeddings, or None if it reads no language."""
        return self.task_conditioning.known if self.task_conditioning else None

    def load_pretrained_parts(self) -> None:
        """Download and load the published weights, such as a backbone's, that a new run starts from."""

    def raw_observation(self, rows: Batch) -> Batch:
        """Return what `select_action` takes, for a batch of rows of a dataset that was opened for this policy."""
        inputs = {key: values for key, values in rows.items() if key in (*self.config.input_features, TASK_EMBEDDING)}
        observation = unbuild_inputs(inputs, self.config.trained_on)
        return {self.config.raw_key(key): values for key, values in observation.items()}

    def normalized_inputs(self, observation: Mapping[str, Any]) -> Batch:
        """Check a raw observation, move it to the policy's device and normalize it."""
        (step,), _ = checked_steps(observation, self.config, 1, self.known_tasks)
        return self.normalize_checked(step)

    def normalize_checked(self, observation: Mapping[str, Any]) -> Batch:
        """Rename, build, resize and normalize one checked, batched step. The ONNX export traces this."""
        device = next(self.parameters()).device
        observation = renamed(observation, self.config.rename_map)
        observation = build_inputs(observation, self.config.input_features, self.config.trained_on)
        inputs = {}
        for key, feature in self.config.input_features.items():
            values = observation[key]
            values = values.to(device, torch.float32 if values.is_floating_point() else None)
            if self.config.resize_inputs and feature.type == "VISUAL":
                values = resize(values if values.is_floating_point() else values / 255, feature.shape[1:])
            inputs[key] = self.normalizer.normalize(key, values)
        if self.task_conditioning:
            inputs[TASK_EMBEDDING] = observation[TASK_EMBEDDING].to(device, torch.float32)
        return inputs


class ChunkingPolicy(Policy):
    """The base of the built-in policies: `predict_chunk` has no state, and a `ChunkPlayer` executes its chunks."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__(config)
        self._player = self.make_player()
        self.latest_chunk: Chunk | None = None  # In full, with any actions that will not be executed.
        self._is_single = False  # The latest observation had no batch axis, so the actions get none.
        self._latest_task = ""

    @abc.abstractmethod
    def make_player(self) -> ChunkPlayer: ...

    @abc.abstractmethod
    def predict_chunk(self, history: Sequence[Batch], noise: EpisodeNoise, warm_start: Tensor | None = None) -> Chunk:
        """Predict actions from the latest normalized observations, oldest first, and the last chunk's warm start."""

    @property
    def n_obs_steps(self) -> int:
        return self._player.history.maxlen or 1

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the `noise` and the `step_noise` that a caller may give, without their batch axis."""
        return {}

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        super().reset(seeds)
        self._player = self.make_player()

    @property
    def needs_observation(self) -> bool:
        return self._player.needs_observation

    def select_action(self, observation: Mapping[str, Any]) -> Tensor:
        return self._next_action(observation)

    @torch.no_grad()
    def predict_action_chunk(
        self,
        observation: Mapping[str, Any],
        noise: Any = None,
        *,
        step_noise: Any = None,
        seeds: Sequence[int] | None = None,
        committed_actions: Any = None,
        planned_actions: Any = None,
    ) -> Tensor:
        """Return raw actions, (B, T, A), from the current step to the end of the prediction. It keeps no state.

        With `n_obs_steps` above 1, each value has that axis after the batch. Noise that is not given, here or in
        `observation`, follows from `seeds`, one for each row, or else from torch's global generator.
        The chunk starts with any `committed_actions`, (B, steps, A), and leans towards `planned_actions` after them.
        """
        steps, is_single = checked_steps(observation, self.config, self.n_obs_steps, self.known_tasks)
        history = [self.normalize_checked(step) for step in steps]
        options = noise_options(observation, noise, step_noise, seeds, self.noise_shapes(), history[-1])
        shape = len(next(iter(history[-1].values()))), self.config.chunk_length(), *self.config.features[ACTION].shape
        if overlap := checked_overlap(observation, committed_actions, planned_actions, shape, is_single):
            actions = self.continue_chunk(history, EpisodeNoise(seeds), overlap, **options)
        else:
            actions = checked_actions(self.predict_chunk(history, EpisodeNoise(seeds), **options).actions)
        return actions[0] if is_single else actions

    def continue_chunk(self, history: Sequence[Batch], noise: EpisodeNoise, overlap: Overlap, **options: Any) -> Tensor:
        """Predict checked, raw actions that follow on from the previous chunk's. By default the two are blended."""
        actions = checked_actions(self.predict_chunk(history, noise, **options).actions)
        return torch.from_numpy(overlap.blended(actions.cpu().float().numpy())).to(actions)

    @torch.no_grad()
    def _next_action(self, observation: Mapping[str, Any], **predict_options: Any) -> Tensor:
        if self.task_conditioning and TASK in observation and len(observation) > 1:
            if str(observation[TASK]) != self._latest_task and (self._player.ensembles or not self.needs_observation):
                self._player = self.make_player()  # What has been predicted was for another task.
            self._latest_task = str(observation[TASK])
        player = self._player
        if player.needs_observation:
            (step,), self._is_single = checked_steps(observation, self.config, 1, self.known_tasks)
            player.observe(self.normalize_checked(step))
        if player.needs_chunk:
            self.latest_chunk = self.predict_chunk(player.history, self.noise, player.warm_start, **predict_options)
            checked_actions(self.latest_chunk.actions)
            player.add_chunk(self.latest_chunk)
        return player.pop_action()[0] if self._is_single else player.pop_action()
