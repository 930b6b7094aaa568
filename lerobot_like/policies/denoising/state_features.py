"""Fixed features of the states, from which a small network learns fine distinctions in fewer steps."""

import torch
from torch import Tensor

from lerobot_like.features import ENV_STATE, STATE, Batch
from lerobot_like.policies.common.normalizer import Normalizer
from lerobot_like.policies.denoising.options import DenoisingOptions
from lerobot_like.policies.networks.fourier import fourier_features


def state_features(history: Batch, normalizer: Normalizer, config: DenoisingOptions) -> Tensor:
    """Map normalized observations, (B, T, ...) for each key, to (B, T * config.n_state_features)."""
    states = [history[key] for key in (STATE, ENV_STATE) if key in history]
    features = [_point_offsets(history, normalizer)] if config.use_point_offsets else []
    if config.fourier_bands:
        features.append(fourier_features(torch.cat([*states, *features], dim=-1), config.fourier_bands))
    return torch.cat(features, dim=-1).flatten(1)


def _point_offsets(history: Batch, normalizer: Normalizer) -> Tensor:
    """Each dimension is normalized differently, so this subtracts in raw units, and then scales as the state is."""
    state, points = (normalizer.unnormalize(key, history[key]) for key in (STATE, ENV_STATE))
    points = points.unflatten(-1, (-1, state.shape[-1]))
    return (normalizer.normalize(STATE, points) - normalizer.normalize(STATE, state)[:, :, None]).flatten(2)
