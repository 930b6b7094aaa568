"""Normalizing a policy's inputs, and unnormalizing its actions."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lerobot_like.features import Feature, FeatureType, Stats
from lerobot_like.policies.config import Normalization

# The statistics that each mode uses. A lower and an upper bound are mapped to -1 and 1.
STATS_OF: dict[Normalization, tuple[str, ...]] = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
    "IDENTITY": (),
}

_IDENTITY_STATS = {"mean": 0.0, "std": 1.0, "min": -1.0, "max": 1.0}
# A scale below this fraction of a column's magnitude (or of 1) is rounding error: the column is constant.
_CONSTANT_TOLERANCE = 1e-6


class Normalizer(nn.Module):
    """Holds each feature's statistics as buffers, with names such as `observation/state.mean`.

    With an `eps` it uses LeRobot's formulas, where that epsilon is the only guard against a constant column.
    """

    def __init__(
        self, features: Mapping[str, Feature], modes: Mapping[FeatureType, Normalization], eps: float | None = None
    ) -> None:
        super().__init__()
        self._features = dict(features)
        self._eps = eps
        self.modes = {key: modes[feature.type] for key, feature in features.items()}
        for key, feature in features.items():
            stats = nn.Module()
            shape = (feature.shape[0], 1, 1) if feature.type == "VISUAL" else feature.shape
            bounds = dict(zip(STATS_OF[self.modes[key]], (-1.0, 1.0), strict=False))  # Adds a mode's quantiles.
            for name, value in (bounds | _IDENTITY_STATS).items():
                stats.register_buffer(name, torch.full(shape, value))
            self.add_module(_module_name(key), stats)

    def stats(self, key: str) -> dict[str, Tensor]:
        return dict(self.get_submodule(_module_name(key)).named_buffers())

    def set_stats(self, stats: Stats) -> None:
        """Copy `stats` into the buffers. Those that a feature's mode does not use may be missing."""
        for key, mode in self.modes.items():
            for name, buffer in self.stats(key).items():
                if name in STATS_OF[mode] or name in stats.get(key, {}):
                    buffer.copy_(torch.as_tensor(stats[key][name], dtype=buffer.dtype))

    def normalize(self, key: str, values: Tensor) -> Tensor:
        """Return a normalized float32 copy. Integer images are first scaled from [0, 255] to [0, 1]."""
        is_integer_image = self._features[key].type == "VISUAL" and not values.is_floating_point()
        values = values.to(torch.float32, copy=True)  # Images are large, so the rest is done in place.
        if is_integer_image:
            values /= 255
        if self.modes[key] == "IDENTITY":
            return values
        offset, scale = self.offset_and_scale(key)
        if self._eps is None:
            # Dividing by a tiny epsilon instead would blow up the first value that differs from the constant.
            return values.sub_(offset).div_(scale.masked_fill(self.is_constant(key), 1.0))
        if self.modes[key] == "MEAN_STD":
            return values.sub_(offset).div_(scale + self._eps)
        low, _ = self._used_stats(key)
        return values.sub_(low).div_(scale.masked_fill(scale == 0, self._eps / 2)).sub_(1)

    def unnormalize(self, key: str, values: Tensor) -> Tensor:
        """Return raw units. A constant column comes out as that constant, whatever the network predicts."""
        if self.modes[key] == "IDENTITY":
            return values
        offset, scale = self.offset_and_scale(key)
        return values * scale + offset

    def offset_and_scale(self, key: str) -> tuple[Tensor, Tensor]:
        if self.modes[key] == "MEAN_STD":
            mean, std = self._used_stats(key)
            return mean, std
        low, high = self._used_stats(key)
        return (high + low) / 2, (high - low) / 2

    def is_constant(self, key: str) -> Tensor:
        offset, scale = self.offset_and_scale(key)
        return is_negligible(scale, offset)

    def _used_stats(self, key: str) -> list[Tensor]:
        stats = getattr(self, _module_name(key))
        return [getattr(stats, name) for name in STATS_OF[self.modes[key]]]


def is_negligible(scale: Tensor, offset: Tensor) -> Tensor:
    return scale <= _CONSTANT_TOLERANCE * offset.abs().clamp(min=1)


def _module_name(key: str) -> str:
    return key.replace(".", "/")  # A module's name cannot contain a dot.
