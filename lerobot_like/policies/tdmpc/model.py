"""The world model: TD-MPC's encoder, latent dynamics, reward, Q and policy, with FOWM's Q ensemble and state value."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lerobot_like.features import ACTION, ENV_STATE, STATE, Batch, camera_keys
from lerobot_like.policies.kernels.functional import is_eager_on_cpu
from lerobot_like.policies.tdmpc.config import TDMPCConfig
from lerobot_like.policies.tdmpc.layers import (
    GaussianHistogramRegression,
    ScalarRegression,
    SimNorm,
    TwoHotRegression,
    sample_squashed_gaussian,
)

_KERNEL_SIZES = (7, 5, 3, 3)  # Each convolution has a stride of 2 and no padding.
MIN_IMAGE_SIDE = 39  # The convolutions reduce this to one pixel.


class ImageEncoder(nn.Module):
    def __init__(self, config: TDMPCConfig, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, height, width = shape
        self.padding = 0, max(0, MIN_IMAGE_SIDE - width), 0, max(0, MIN_IMAGE_SIDE - height)
        sides = [max(height, MIN_IMAGE_SIDE), max(width, MIN_IMAGE_SIDE)]
        layers: list[nn.Module] = []
        for kernel_size in _KERNEL_SIZES:
            layers += [nn.Conv2d(channels, config.image_encoder_hidden_dim, kernel_size, stride=2), nn.ReLU()]
            channels = config.image_encoder_hidden_dim
            sides = [(side - kernel_size) // 2 + 1 for side in sides]
        self.layers = nn.Sequential(*layers, nn.Flatten(), *_to_latent(config, channels * sides[0] * sides[1]))

    def forward(self, images: Tensor) -> Tensor:
        """Map (..., C, H, W) to (..., latent_dim)."""
        flat = images.flatten(0, -4)
        if any(self.padding):
            flat = nn.functional.pad(flat, self.padding)
        return self.layers(flat).unflatten(0, images.shape[:-3])


class WorldModel(nn.Module):
    """The latent state `z` is (..., latent_dim), and an action is (..., A), normalized to [-1, 1]."""

    def __init__(self, config: TDMPCConfig) -> None:
        super().__init__()
        inputs = config.input_features
        latent_dim, mlp_dim = config.latent_dim, config.mlp_dim
        action_dim = config.features[ACTION].shape[0]
        self.input_keys = [*camera_keys(inputs), *(key for key in (ENV_STATE, STATE) if key in inputs)]
        self.encoders = nn.ModuleList(_encoder(config, key) for key in self.input_keys)
        self.dynamics = nn.Sequential(*_trunk(config, latent_dim + action_dim), *_to_latent(config, mlp_dim))
        self.regression = _regression(config)
        n_outputs = self.regression.n_outputs
        self.reward_head = _head(config, latent_dim + action_dim, n_outputs)
        self._has_gaussian_policy = config.use_max_entropy_prior
        if config.use_max_entropy_prior:
            self.policy_head = _head(config, latent_dim, 2 * action_dim)
        else:
            self.policy_head = _head(config, latent_dim, action_dim).append(nn.Tanh())
        make_q_head = _head if config.use_max_entropy_prior else _critic
        q_heads = [make_q_head(config, latent_dim + action_dim, n_outputs) for _ in range(config.q_ensemble_size)]
        self.q_heads = nn.ModuleList(q_heads)
        if not config.use_max_entropy_prior:
            self.value_head = _critic(config, latent_dim, 1)

        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                _init_orthogonal(layer.weight, gain=2**0.5 if isinstance(layer, nn.Conv2d) else 1.0)
                nn.init.zeros_(layer.get_parameter("bias"))
        for head in self.reward_head, *q_heads:  # The predicted reward and Q start at zero, or at the middle bin.
            nn.init.zeros_(head[-1].get_parameter("weight"))
        self.to(memory_format=torch.channels_last)  # To match the layout of the images, and so of the gradients.

    def encode(self, inputs: Batch) -> Tensor:
        """Return `z`, the mean of the inputs' encodings."""
        latents = [encoder(inputs[key]) for key, encoder in zip(self.input_keys, self.encoders, strict=True)]
        return torch.stack(latents).float().mean(0)

    def next(self, z: Tensor, action: Tensor) -> Tensor:
        return self.dynamics(torch.cat([z, action], dim=-1)).float()

    def reward(self, z: Tensor, action: Tensor) -> Tensor:
        return self.regression.value(self._reward_outputs(z, action))

    def reward_loss(self, z: Tensor, action: Tensor, target: Tensor) -> Tensor:
        return self.regression.loss(self._reward_outputs(z, action), target)

    def q(self, z: Tensor, action: Tensor) -> Tensor:
        """Return every head's Q value, (..., q_ensemble_size)."""
        return self.regression.value(_q_outputs(self.q_heads, z, action))

    def q_loss(self, z: Tensor, action: Tensor, target: Tensor) -> Tensor:
        """Return the sum of the heads' losses."""
        return self.regression.loss(_q_outputs(self.q_heads, z, action), target[..., None]).sum(-1)

    def min_q_of_pairs(self, z: Tensor, action: Tensor, pairs: Tensor) -> list[Tensor]:
        """Return `min_q`, (B, T), for each of the n pairs of heads in `pairs`, (B, n, 2)."""
        if len(self.q_heads) > 2 and is_eager_on_cpu(pairs):
            # Reading the indices needs no device sync on a CPU, so only the chosen heads are run.
            heads, pairs = pairs.unique(return_inverse=True)
            q = self.regression.value(_q_outputs([self.q_heads[head] for head in heads.tolist()], z, action))
            return [_select_heads(q, pair).amin(-1) for pair in pairs.unbind(1)]
        q = self.q(z, action)
        return [min_q(q, pair) for pair in pairs.unbind(1)]

    def value(self, z: Tensor) -> Tensor:
        return self.value_head(z)[..., 0].float()

    def mean_action(self, z: Tensor) -> Tensor:
        outputs = self.policy_head(z).float()
        return outputs.chunk(2, dim=-1)[0].tanh() if self._has_gaussian_policy else outputs

    def sample_action(self, z: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the max-entropy prior's action for standard normal `noise`, and its log density."""
        return sample_squashed_gaussian(self.policy_head(z).float(), noise)

    def _reward_outputs(self, z: Tensor, action: Tensor) -> Tensor:
        return self.reward_head(torch.cat([z, action], dim=-1)).float()


def _q_outputs(heads: Iterable[nn.Module], z: Tensor, action: Tensor) -> Tensor:
    x = torch.cat([z, action], dim=-1)
    return torch.stack([head(x) for head in heads], dim=-2).float()


def min_q(q: Tensor, pair: Tensor) -> Tensor:
    """Reduce `q`, (B, N, heads), to the minimum of the two heads in `pair`, (B, 2), or of all if there are no more."""
    if q.shape[-1] > 2:
        q = _select_heads(q, pair)
    return q.amin(-1)


def _select_heads(q: Tensor, pair: Tensor) -> Tensor:
    return q.gather(-1, pair[:, None].expand(-1, q.shape[1], -1))


def _regression(config: TDMPCConfig) -> ScalarRegression:
    if not config.num_bins:
        return ScalarRegression()
    bins = config.num_bins, config.vmin, config.vmax
    return GaussianHistogramRegression(*bins, config.bin_smoothing) if config.bin_smoothing else TwoHotRegression(*bins)


def _encoder(config: TDMPCConfig, key: str) -> nn.Module:
    shape = config.input_features[key].shape
    if len(shape) == 3:
        return ImageEncoder(config, shape)
    hidden_dim = config.state_encoder_hidden_dim
    in_dim = shape[0] + (len(config.angle_dims or ()) if key == STATE else 0)
    return nn.Sequential(nn.Linear(in_dim, hidden_dim), nn.ELU(), *_to_latent(config, hidden_dim))


def _to_latent(config: TDMPCConfig, in_dim: int) -> list[nn.Module]:
    activation = SimNorm(config.simnorm_dim) if config.simnorm_dim else nn.Sigmoid()
    return [nn.Linear(in_dim, config.latent_dim), nn.LayerNorm(config.latent_dim), activation]


def _trunk(config: TDMPCConfig, in_dim: int) -> list[nn.Module]:
    dim, activation = config.mlp_dim, {"mish": nn.Mish, "silu": nn.SiLU}[config.mlp_activation]
    first = [nn.Linear(in_dim, dim), nn.LayerNorm(dim), activation()]
    return [*first, nn.Linear(dim, dim), nn.LayerNorm(dim), activation()]


def _head(config: TDMPCConfig, in_dim: int, out_dim: int) -> nn.Sequential:
    return nn.Sequential(*_trunk(config, in_dim), nn.Linear(config.mlp_dim, out_dim))


def _critic(config: TDMPCConfig, in_dim: int, out_dim: int) -> nn.Sequential:
    dim = config.mlp_dim
    return nn.Sequential(
        nn.Linear(in_dim, dim), nn.LayerNorm(dim), nn.Tanh(), nn.Linear(dim, dim), nn.ELU(), nn.Linear(dim, out_dim)
    )


@torch.no_grad()
def _init_orthogonal(weight: Tensor, gain: float) -> None:
    """Initialize in float64, because QR's rounding depends on the thread count and the initial weights must not."""
    weight.copy_(nn.init.orthogonal_(torch.empty_like(weight, dtype=torch.float64), gain))
