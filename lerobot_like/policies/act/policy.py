"""ACT's training (Algorithm 1) and inference (Algorithm 2)."""

from collections.abc import Sequence

from torch import Tensor

from lerobot_like.features import ACTION, STATE, Batch, pad_key, valid_steps_key
from lerobot_like.policies.act.config import LATENT_NOISE, ACTConfig
from lerobot_like.policies.act.model import ACT
from lerobot_like.policies.act.transformer import Decoder, Encoder
from lerobot_like.policies.common.chunk_player import Chunk, ChunkPlayer
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.kernels.swap import use_cpu_kernels
from lerobot_like.policies.language.conditioning import TaskConditioning
from lerobot_like.policies.networks import backbones
from lerobot_like.policies.relative.policy import RAW_STATE, RelativeActionsPolicy


class ACTPolicy(RelativeActionsPolicy):
    config: ACTConfig

    def __init__(self, config: ACTConfig) -> None:
        super().__init__(config)
        self.model = ACT(config)
        use_cpu_kernels(*(part for part in self.model.children() if isinstance(part, Encoder | Decoder)))
        if config.uses_language:
            self.task_conditioning = TaskConditioning(config, config.dim_model)

    def load_pretrained_parts(self) -> None:
        modules = [self.model.backbone] if self.model.cameras else []
        backbones.initialize(modules, self.config.backbone, self.config.pretrained_backbone_weights)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """Return the L1 reconstruction loss over the unpadded steps, plus the weighted KL divergence from N(0, I)."""
        inputs = {key: self.normalizer.normalize(key, batch[key]) for key in self.config.input_features}
        actions = self.normalize_chunk(batch[ACTION], batch.get(STATE))
        is_pad = batch[pad_key(ACTION)]
        latent = None
        if self.config.use_vae:
            mean, log_variance = self.model.encode_latent(inputs, actions, is_pad)
            latent = mean + (log_variance / 2).exp() * batch[LATENT_NOISE]
            kl_loss = (mean.square() + log_variance.exp() - log_variance - 1).sum(-1).mean() / 2
        predicted = self.model(inputs, latent, self._task_features(batch))
        step_losses = (predicted - actions).abs().mean(-1).masked_fill(is_pad, 0.0)
        l1_loss = (step_losses.sum(-1) / batch[valid_steps_key(ACTION)]).mean()
        if not self.config.use_vae:
            return {"loss": l1_loss, "l1_loss": l1_loss}
        return {"loss": l1_loss + self.config.kl_weight * kl_loss, "l1_loss": l1_loss, "kld_loss": kl_loss}

    def predict_chunk(self, history: Sequence[Batch], noise: EpisodeNoise, warm_start: Tensor | None = None) -> Chunk:
        actions = self.model(history[-1], task=self._task_features(history[-1]))
        return Chunk(self.unnormalize_chunk(actions, history[-1].get(RAW_STATE)))

    def make_player(self) -> ChunkPlayer:
        return ChunkPlayer(self.config.n_action_steps, temporal_ensemble_coeff=self.config.temporal_ensemble_coeff)

    def _task_features(self, inputs: Batch) -> Tensor | None:
        return self.task_conditioning(inputs) if self.task_conditioning else None
