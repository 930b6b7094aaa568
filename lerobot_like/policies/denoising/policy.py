"""A policy that learns to denoise chunks. A subclass gives the training target and the sampler."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, STATE, Batch, pad_key, valid_steps_key
from lerobot_like.policies.common.chunk_player import Chunk, ChunkPlayer
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.denoising.config import ACTION_NOISE, CROP_CORNERS, TIMESTEP, DenoisingConfig
from lerobot_like.policies.denoising.networks import make_denoiser, make_observation_encoder
from lerobot_like.policies.denoising.options import STEP_SCALE
from lerobot_like.policies.denoising.state_features import state_features
from lerobot_like.policies.inference.checks import checked_actions
from lerobot_like.policies.language.conditioning import TaskConditioning
from lerobot_like.policies.networks import backbones
from lerobot_like.policies.realtime.guidance import Denoiser, NoiseLevel, guided
from lerobot_like.policies.realtime.overlap import Overlap
from lerobot_like.policies.relative.policy import RAW_STATE, RelativeActionsPolicy
from lerobot_like.utils.observations import NOISE, STEP_NOISE

_TASK_DIM = 32  # The features of the task's sentence, which follow those of the observations.


class DenoisingPolicy(RelativeActionsPolicy):
    config: DenoisingConfig

    def __init__(self, config: DenoisingConfig) -> None:
        super().__init__(config)
        if config.normalize_each_step:
            self.normalizer.get_submodule(ACTION).register_buffer(STEP_SCALE, torch.ones(config.chunk_shape))
        self.encoders = make_observation_encoder(config)
        global_cond_dim = self.encoders.output_dim(config.n_obs_steps) + config.n_state_features * config.n_obs_steps
        if config.uses_language:
            self.task_conditioning = TaskConditioning(config, _TASK_DIM)
            global_cond_dim += _TASK_DIM
        self.cond_encoder, denoiser = make_denoiser(config, global_cond_dim)
        self.add_module(config.denoiser, denoiser)  # Checkpoints name its tensors by its kind, as in `unet.head`.
        self._compile_if_asked()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch's copy of a module is not compiled. Training evaluates a copy, which must round as `eval` does."""
        super().__setstate__(state)
        self._compile_if_asked()

    @property
    def denoiser(self) -> nn.Module:
        return getattr(self, self.config.denoiser)

    @abc.abstractmethod
    def prediction_and_target(
        self, actions: Tensor, noise: Tensor, timesteps: Tensor, cond: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Mix normalized actions with noise, both (B, horizon, A). Return the denoiser's output, and the right one."""

    @abc.abstractmethod
    def schedule(self) -> Sequence[Sequence[float]]:
        """Return the numbers that each denoising step needs, such as its timestep."""

    @abc.abstractmethod
    def noise_level(self, timesteps: Tensor) -> NoiseLevel:
        """Describe the mixture of actions and noise at the timesteps that the denoiser is given."""

    @abc.abstractmethod
    def denoise_step(
        self,
        x_t: Tensor,
        cond: Tensor,
        step: Sequence[Any],
        fresh_noise: Tensor | None,
        denoiser: Denoiser | None = None,
    ) -> Tensor:
        """Return the next, less noisy sample. It draws nothing, and reads no tensor's value.

        `step` is a row of `schedule`. The ONNX export traces this once for its loop, with tensors for the numbers.
        A `denoiser` stands in for the policy's own.
        """

    def sample(
        self, cond: Tensor, noise: Tensor, step_noise: Tensor | None = None, denoiser: Denoiser | None = None
    ) -> Tensor:
        """Turn `noise` into normalized actions, both (B, horizon, A).

        `step_noise` is (B, n_noisy_steps, horizon, A), or None if the config has no such steps.
        """
        x_t, fresh = noise, iter(() if step_noise is None else step_noise.unbind(1))
        for step in self.schedule():
            x_t = self.denoise_step(x_t, cond, step, next(fresh, None), denoiser)
        return x_t

    def noise_shapes(self) -> dict[str, tuple[int, ...]]:
        shape, n_noisy_steps = self.config.chunk_shape, self.config.n_noisy_steps
        return {NOISE: shape, STEP_NOISE: (n_noisy_steps, *shape)} if n_noisy_steps else {NOISE: shape}

    def load_pretrained_parts(self) -> None:
        modules = [encoder.get_submodule("backbone") for encoder in self.encoders]
        backbones.initialize(modules, self.config.backbone, self.config.pretrained_backbone_weights)

    def condition(self, history: Batch, crop_corners: Tensor | None = None, task: Batch | None = None) -> Tensor:
        """Encode normalized observations, (B, n_obs_steps, ...) for each key, as the denoiser's condition."""
        features = self.encoders(history, crop_corners)
        if self.config.n_state_features:
            features = torch.cat([features, state_features(history, self.normalizer, self.config)], dim=-1)
        if self.task_conditioning:
            features = torch.cat([features, self.task_conditioning(task)], dim=-1)
        return self.cond_encoder(features)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the denoiser's mean squared error."""
        history = {key: self.normalizer.normalize(key, batch[key]) for key in self.config.input_features}
        actions = self.normalize_chunk(batch[ACTION], batch[STATE][:, -1] if STATE in batch else None)
        cond = self.condition(history, batch.get(CROP_CORNERS), task=batch)
        step_losses = self._step_losses(self._per_step(actions), batch[ACTION_NOISE], batch[TIMESTEP], cond)
        if self.config.loss_decay < 1:
            ahead = torch.arange(self.config.horizon, device=actions.device) - (self.config.n_obs_steps - 1)
            weights = self.config.loss_decay ** ahead.clamp(min=0)
            step_losses = step_losses * (weights / weights.mean())
        if not self.config.do_mask_loss_for_padding:
            return {"loss": step_losses.mean()}
        step_losses = step_losses.masked_fill(batch[pad_key(ACTION)], 0.0)
        return {"loss": (step_losses.sum(-1) / batch[valid_steps_key(ACTION)]).mean()}

    def select_action(self, observation: Mapping[str, Any], noise: Tensor | None = None) -> Tensor:
        """If `noise`, (B, horizon, A), is given, a new chunk is denoised from it."""
        return self._next_action(observation, initial_sample=noise)

    def predict_chunk(
        self,
        history: Sequence[Batch],
        noise: EpisodeNoise,
        warm_start: Tensor | None = None,
        initial_sample: Tensor | None = None,
        step_noise: Tensor | None = None,
        denoiser: Denoiser | None = None,
    ) -> Chunk:
        config = self.config
        stacked = {key: torch.stack([inputs[key] for inputs in history], dim=1) for key in config.input_features}
        cond = self.condition(stacked, task=history[-1])
        initial_sample = self._initial_sample(cond, noise, initial_sample)
        if config.noise_scale != 1:
            initial_sample = config.noise_scale * initial_sample
        step_noise = self._step_noise(cond, noise) if step_noise is None else step_noise
        actions = self.sample(cond, initial_sample, step_noise, denoiser)
        if config.normalize_each_step:
            mean, scale = self._step_statistics()
            actions = actions * scale + mean
        actions = self.unnormalize_chunk(actions, history[-1].get(RAW_STATE))
        return Chunk(actions.index_select(1, self._kept_steps(actions.device)))

    def continue_chunk(self, history: Sequence[Batch], noise: EpisodeNoise, overlap: Overlap, **options: Any) -> Tensor:
        """Inpaint the chunk around the overlap, which a relative policy sees from the new state."""
        like, shape = next(iter(history[-1].values())), self.config.chunk_shape
        steps = self._kept_steps(like.device)[: overlap.actions.shape[1]]
        target = self.normalize_chunk(torch.from_numpy(overlap.actions).to(like.device), history[-1].get(RAW_STATE))
        mask = torch.from_numpy(overlap.soft_mask()).to(like.device)[:, None]
        target = target.new_zeros(len(target), *shape).index_copy(1, steps, target)
        mask = mask.new_zeros(shape[0], 1).index_copy(0, steps, mask)
        denoiser = guided(self.denoiser, self.noise_level, self._per_step(target), mask)
        actions = checked_actions(self.predict_chunk(history, noise, denoiser=denoiser, **options).actions)
        return torch.from_numpy(overlap.with_committed(actions.cpu().numpy())).to(actions)

    def make_player(self) -> ChunkPlayer:
        return ChunkPlayer(self.config.n_action_steps, n_obs_steps=self.config.n_obs_steps)

    def _compile_if_asked(self) -> None:
        if self.config.compile_model:
            self.denoiser.compile(mode=self.config.compile_mode)

    def _kept_steps(self, device: torch.device) -> Tensor:
        """Return where a chunk's actions lie in the horizon: at the end of each stride. The last may be short."""
        config = self.config
        first = config.n_obs_steps - 1  # The horizon starts at the oldest observation, so some of it is in the past.
        stride_ends = config.action_stride * torch.arange(1, config.chunk_length() + 1, device=device)
        return (first + stride_ends - 1).clamp(max=config.horizon - 1)

    def _per_step(self, actions: Tensor) -> Tensor:
        """Bring each step of normalized chunks, (B, horizon, A), to the same size, if that was asked for."""
        if not self.config.normalize_each_step:
            return actions
        mean, scale = self._step_statistics()
        return (actions - mean) / scale

    def _step_statistics(self) -> tuple[Tensor, Tensor]:
        """The scales are measured around the mean, which only MEAN_STD normalizes to 0."""
        stats = self.normalizer.stats(ACTION)
        return self.normalizer.normalize(ACTION, stats["mean"]), stats[STEP_SCALE]

    def _step_losses(self, actions: Tensor, noise: Tensor, timesteps: Tensor, cond: Tensor) -> Tensor:
        """Return the squared error at each step, (B, horizon), averaged over a sample's draws of noise."""
        if (n_draws := self.config.n_noise_draws) > 1:
            actions, cond = (torch.stack([each] * n_draws, dim=1).flatten(0, 1) for each in (actions, cond))
            noise, timesteps = noise.flatten(0, 1), timesteps.flatten()
        prediction, target = self.prediction_and_target(actions, noise, timesteps, cond)
        losses = (prediction - target).square().mean(-1)
        return losses.unflatten(0, (-1, n_draws)).mean(1) if n_draws > 1 else losses

    def _initial_sample(self, cond: Tensor, noise: EpisodeNoise, given: Tensor | None) -> Tensor:
        if given is None:
            return noise.normal(cond, *self.config.chunk_shape)
        sample, shape = torch.as_tensor(given).to(cond.device, torch.float32), (cond.shape[0], *self.config.chunk_shape)
        if sample.shape != shape:
            raise InputError(f"the noise must have shape {shape}, but has {tuple(sample.shape)}.")
        return sample

    def _step_noise(self, cond: Tensor, noise: EpisodeNoise) -> Tensor | None:
        """Draw as diffusers does: step by step, and without seeds for the whole batch at once."""
        shape, steps = self.config.chunk_shape, range(self.config.n_noisy_steps)
        if not steps:
            return None
        on_host = torch.empty(len(cond))  # So that all the steps go to the device in one copy.
        draws = [noise.normal(on_host, *shape) if noise.generators else torch.randn(len(cond), *shape) for _ in steps]
        return torch.stack(draws, dim=1).to(cond.device)
