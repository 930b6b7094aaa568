"""The world model: an encoder, dynamics in its latent space, and heads for reward, value and action."""

import torch
from torch import Tensor, nn

from lerobot_like.features import ACTION, ENV_STATE, STATE, Batch, camera_keys
from lerobot_like.policies.layers import ELU, Linear, Mish, is_eager_on_cpu
from lerobot_like.policies.tdmpc.config import TDMPCConfig

_KERNELS = (7, 5, 3, 3)  # Each with a stride of 2 and no padding.
SMALLEST_SIDE = 39  # They leave one pixel of this.


class PictureEncoder(nn.Module):
    def __init__(self, config: TDMPCConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, *sides = shape
        self.padding = 0, max(0, SMALLEST_SIDE - sides[1]), 0, max(0, SMALLEST_SIDE - sides[0])
        sides = [max(side, SMALLEST_SIDE) for side in sides]
        layers: list[nn.Module] = []
        for kernel in _KERNELS:
            layers += [nn.Conv2d(channels, config.image_encoder_hidden_dim, kernel, stride=2), nn.ReLU()]
            channels, sides = config.image_encoder_hidden_dim, [(side - kernel) // 2 + 1 for side in sides]
        self.layers = nn.Sequential(*layers, nn.Flatten(), *_to_latent(config, channels * sides[0] * sides[1]))

    def forward(self, pictures: Tensor) -> Tensor:
        """Takes any leading axes."""
        flat = pictures.flatten(0, -4)
        flat = nn.functional.pad(flat, self.padding) if any(self.padding) else flat
        return self.layers(flat).unflatten(0, pictures.shape[:-3])


class WorldModel(nn.Module):
    """Heads take any leading axes. Actions are normalised to [-1, 1]."""

    def __init__(self, config: TDMPCConfig) -> None:
        super().__init__()
        inputs, latent, width = config.input_features, config.latent_dim, config.mlp_dim
        action = config.features[ACTION].shape[0]
        self.input_keys = [*camera_keys(inputs), *(key for key in (ENV_STATE, STATE) if key in inputs)]
        self.encoders = nn.ModuleList(_encoder(config, inputs[key].shape) for key in self.input_keys)
        self.dynamics = nn.Sequential(*_trunk(latent + action, width), *_to_latent(config, width))
        self.reward_head = nn.Sequential(*_trunk(latent + action, width), Linear(width, 1))
        self.policy_head = nn.Sequential(*_trunk(latent, width), Linear(width, action), nn.Tanh())
        q_heads = [_critic(latent + action, width) for _ in range(config.q_ensemble_size)]
        self.q_heads = nn.ModuleList(q_heads)
        self.value_head = _critic(latent, width)

        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                _orthogonal(layer.weight, gain=2**0.5 if isinstance(layer, nn.Conv2d) else 1.0)
                nn.init.zeros_(layer.get_parameter("bias"))
        for head in self.reward_head, *q_heads:  # At first they promise nothing.
            nn.init.zeros_(head[-1].get_parameter("weight"))
        self.to(memory_format=torch.channels_last)  # As the pictures are, and so the gradients.

    def encode(self, inputs: Batch) -> Tensor:
        latents = [encoder(inputs[key]) for key, encoder in zip(self.input_keys, self.encoders, strict=True)]
        return torch.stack(latents).float().mean(0)

    def next(self, latent: Tensor, action: Tensor) -> Tensor:
        return self.dynamics(torch.cat([latent, action], dim=-1)).float()

    def reward(self, latent: Tensor, action: Tensor) -> Tensor:
        return self.reward_head(torch.cat([latent, action], dim=-1))[..., 0].float()

    def q(self, latent: Tensor, action: Tensor) -> Tensor:
        """Every head's value, along a new last axis."""
        both = torch.cat([latent, action], dim=-1)
        return torch.cat([head(both) for head in self.q_heads], dim=-1).float()

    def lower_q_of_pairs(self, latent: Tensor, action: Tensor, pairs: Tensor) -> list[Tensor]:
        """`lower_of_pair` for each of `pairs` (batch, n, 2). On a CPU, where looking at them is free, only they run."""
        if len(self.q_heads) > 2 and is_eager_on_cpu(pairs):
            heads, pairs = pairs.unique(return_inverse=True)
            both = torch.cat([latent, action], dim=-1)
            q = torch.cat([self.q_heads[head](both) for head in heads.tolist()], dim=-1).float()
            return [q.gather(-1, pair[:, None].expand(-1, q.shape[1], -1)).amin(-1) for pair in pairs.unbind(1)]
        q = self.q(latent, action)
        return [lower_of_pair(q, pair) for pair in pairs.unbind(1)]

    def value(self, latent: Tensor) -> Tensor:
        return self.value_head(latent)[..., 0].float()


def lower_of_pair(q: Tensor, pairs: Tensor) -> Tensor:
    """A cautious value from `q` (batch, n, heads): the lowest head, or of more than two, of `pairs` (batch, 2)."""
    if q.shape[-1] > 2:
        q = q.gather(-1, pairs[:, None].expand(-1, q.shape[1], -1))
    return q.amin(-1)


def _encoder(config: TDMPCConfig, shape: tuple[int, ...]) -> nn.Module:
    if len(shape) == 3:
        return PictureEncoder(config, shape)
    width = config.state_encoder_hidden_dim
    return nn.Sequential(Linear(shape[0], width), ELU(), *_to_latent(config, width))


def _to_latent(config: TDMPCConfig, inputs: int) -> list[nn.Module]:
    return [Linear(inputs, config.latent_dim), nn.LayerNorm(config.latent_dim), nn.Sigmoid()]


def _trunk(inputs: int, width: int) -> list[nn.Module]:
    return [layer for size in (inputs, width) for layer in (Linear(size, width), nn.LayerNorm(width), Mish())]


def _critic(inputs: int, width: int) -> nn.Sequential:
    first = Linear(inputs, width), nn.LayerNorm(width), nn.Tanh()
    return nn.Sequential(*first, Linear(width, width), ELU(), Linear(width, 1))


@torch.no_grad()
def _orthogonal(weight: Tensor, gain: float) -> None:
    """In float64, since QR's rounding depends on the thread count, and the first weights should not."""
    weight.copy_(nn.init.orthogonal_(torch.empty_like(weight, dtype=torch.float64), gain))
