"""Diffusion Policy's loss, and its sampling of actions."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from diffusers.schedulers.scheduling_ddim import DDIMScheduler
from diffusers.schedulers.scheduling_ddpm import DDPMScheduler
from torch import Tensor, nn

from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, ENV_STATE, STATE, Batch, camera_keys, pad_key, valid_steps_key
from lerobot_like.pictures import cut_out, resize
from lerobot_like.policies import backbones
from lerobot_like.policies.diffusion.config import ACTION_NOISE, CROP_CORNERS, NOISE_LEVEL, DiffusionConfig
from lerobot_like.policies.diffusion.unet import UNet
from lerobot_like.policies.diffusion.vision import KeypointEncoder
from lerobot_like.policies.policy import Policy

_SCHEDULER_FIELDS = (
    *("num_train_timesteps", "beta_schedule", "beta_start", "beta_end"),
    *("prediction_type", "clip_sample", "clip_sample_range"),
)


class DiffusionPolicy(Policy):
    config: DiffusionConfig
    signal_shares: Tensor

    def __init__(self, config: DiffusionConfig) -> None:
        super().__init__(config)
        self.cameras = camera_keys(config.input_features)
        n_encoders = len(self.cameras if config.use_separate_rgb_encoder_per_camera else self.cameras[:1])
        self.encoders: Any = nn.ModuleList(KeypointEncoder(config) for _ in range(n_encoders))
        moment_size = sum(
            2 * config.spatial_softmax_num_keypoints if key in self.cameras else feature.shape[0]
            for key, feature in config.input_features.items()
        )
        self.unet = UNet(config, config.features[ACTION].shape[0], moment_size * config.n_obs_steps)
        if config.compile_model:
            self.unet.compile(mode=config.compile_mode)
        kind: Any = DDPMScheduler if config.noise_scheduler_type == "DDPM" else DDIMScheduler
        self._scheduler = kind(**{name: getattr(config, name) for name in _SCHEDULER_FIELDS})
        self._scheduler.set_timesteps(config.num_inference_steps or config.num_train_timesteps)
        # The scheduler's own add_noise would move this table in mid-step, which breaks a compiled graph.
        self.register_buffer("signal_shares", self._scheduler.alphas_cumprod.clone(), persistent=False)
        self.reset()

    def load_pretrained_parts(self) -> None:
        for encoder in self.encoders:
            if weights := self.config.pretrained_backbone_weights:
                backbones.load_pretrained(encoder.backbone, backbones.timm_name(self.config.vision_backbone, weights))

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        history = {key: self.normalizer.normalize(key, batch[key]) for key in self.config.input_features}
        actions, noise = self.normalizer.normalize(ACTION, batch[ACTION]), batch[ACTION_NOISE]
        share = self.signal_shares[batch[NOISE_LEVEL], None, None]
        noisy = share.sqrt() * actions + (1 - share).sqrt() * noise
        prediction = self.unet(noisy, batch[NOISE_LEVEL], self._context(history, batch.get(CROP_CORNERS)))
        step_errors = (prediction - (noise if self.config.prediction_type == "epsilon" else actions)).square().mean(-1)
        if not self.config.do_mask_loss_for_padding:
            return {"loss": step_errors.mean()}
        step_errors = step_errors.masked_fill(batch[pad_key(ACTION)], 0.0)
        return {"loss": (step_errors.sum(-1) / batch[valid_steps_key(ACTION)]).mean()}

    def reset(self, seeds: Sequence[int] | None = None) -> None:
        super().reset(seeds)
        self._planned: deque[Tensor] = deque()
        self._seen: deque[Batch] = deque(maxlen=self.config.n_obs_steps)

    @property
    def needs_observation(self) -> bool:
        return len(self._planned) < self.config.n_obs_steps  # The next plan reads the moments just before it too.

    @torch.no_grad()
    def select_action(self, observation: Mapping[str, Any], noise: Tensor | None = None) -> Tensor:
        """A new chunk starts from `noise` (batch, horizon, action), if it is given."""
        config = self.config
        if self.needs_observation:
            self._seen.extend([self.normalized_inputs(observation)] * (1 if self._seen else config.n_obs_steps))
        if not self._planned:
            history = {key: torch.stack([moment[key] for moment in self._seen], 1) for key in config.input_features}
            chunk = self.normalizer.unnormalize(ACTION, self._denoise(self._context(history), noise))
            self._planned.extend(chunk[:, config.n_obs_steps - 1 :][:, : config.n_action_steps].unbind(1))
        return self._planned.popleft()

    def _denoise(self, context: Tensor, noise: Tensor | None) -> Tensor:
        shape = self.config.horizon, *self.config.features[ACTION].shape
        actions = self.noise.normal(context, *shape) if noise is None else torch.as_tensor(noise).to(context)
        if actions.shape != (len(context), *shape):
            raise InputError(f"the noise must be {(len(context), *shape)}, but it is {tuple(actions.shape)}.")
        generators = self.noise.generators or torch.default_generator
        for level in self._scheduler.timesteps.tolist():
            prediction = self.unet(actions, torch.full((len(actions),), level, device=actions.device), context)
            actions = self._scheduler.step(prediction, level, actions, generator=generators).prev_sample
        return actions

    def _context(self, history: Batch, corners: Tensor | None = None) -> Tensor:
        """All that was seen, (batch, moments, ...) under each key, as one vector for each sample."""
        parts = {key: history[key] for key in (STATE, *self.cameras, ENV_STATE) if key in history}
        for index, key in enumerate(self.cameras):
            whole, part = self.config.picture_sizes(key)
            pictures = resize(history[key].flatten(0, 1), whole)
            if corners is not None and whole != part:  # One crop for all moments, or it would look like motion.
                pictures = cut_out(pictures, corners[:, index].repeat(1, self.config.n_obs_steps).view(-1, 2), part)
            else:
                top, left = (round((whole[axis] - part[axis]) / 2) for axis in (0, 1))
                pictures = pictures[..., top : top + part[0], left : left + part[1]]
            parts[key] = self.encoders[index % len(self.encoders)](pictures).unflatten(0, history[key].shape[:2])
        return torch.cat(list(parts.values()), dim=-1).flatten(1)
