"""Between raw units and the scale that a network works in."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lerobot_like.features import Feature, FeatureType, Stats
from lerobot_like.policies.config import Normalization

# The statistics that each mode reads. Where they are two ends, those are mapped to -1 and 1.
STATS_OF: dict[Normalization, tuple[str, ...]] = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
    "IDENTITY": (),
}

# A spread below this share of a column's magnitude (or of 1) is rounding: the column is constant.
_CONSTANT = 1e-6


class Normalizer(nn.Module):
    """Holds each feature's statistics as buffers, named like `observation/state.mean`.

    With an `eps`, the arithmetic is LeRobot's, which has no other guard against a constant column.
    """

    def __init__(
        self, features: Mapping[str, Feature], modes: Mapping[FeatureType, Normalization], eps: float | None = None
    ) -> None:
        super().__init__()
        self._features, self._eps = dict(features), eps
        self.modes = {key: modes[feature.type] for key, feature in features.items()}
        for key, feature in features.items():
            stats = nn.Module()
            shape = (feature.shape[0], 1, 1) if feature.type == "VISUAL" else feature.shape
            neutrals = {"mean": 0.0, "std": 1.0, "min": -1.0, "max": 1.0}
            for name, neutral in (dict(zip(STATS_OF[self.modes[key]], (-1.0, 1.0), strict=False)) | neutrals).items():
                stats.register_buffer(name, torch.full(shape, neutral))
            self.add_module(_module_name(key), stats)

    def stats(self, key: str) -> dict[str, Tensor]:
        return dict(self.get_submodule(_module_name(key)).named_buffers())

    def set_stats(self, stats: Stats) -> None:
        """Statistics that no mode reads may be absent."""
        for key, mode in self.modes.items():
            for name, buffer in self.stats(key).items():
                if name in STATS_OF[mode] or name in stats.get(key, {}):
                    buffer.copy_(torch.as_tensor(stats[key][name], dtype=buffer.dtype))

    def normalize(self, key: str, values: Tensor) -> Tensor:
        """Integer images run from 0 to 255. The result is a float32 copy."""
        is_levels = self._features[key].type == "VISUAL" and not values.is_floating_point()
        values = values.to(torch.float32, copy=True)  # The one copy: images are large, so the rest is in place.
        if is_levels:
            values /= 255
        if self.modes[key] == "IDENTITY":
            return values
        centre, spread = self.centre_and_spread(key)
        if self._eps is None:
            # Dividing by a tiny epsilon instead would blow up the first reading that differs from the constant.
            return values.sub_(centre).div_(spread.masked_fill(self.is_constant(key), 1.0))
        if self.modes[key] == "MEAN_STD":
            return values.sub_(centre).div_(spread + self._eps)
        low = self._pair(key)[0]
        return values.sub_(low).div_(spread.masked_fill(spread == 0, self._eps / 2)).sub_(1)

    def unnormalize(self, key: str, values: Tensor) -> Tensor:
        """A constant column comes out as that constant, whatever the network says."""
        if self.modes[key] == "IDENTITY":
            return values
        centre, spread = self.centre_and_spread(key)
        return values * spread + centre

    def centre_and_spread(self, key: str) -> tuple[Tensor, Tensor]:
        first, second = self._pair(key)
        return (first, second) if self.modes[key] == "MEAN_STD" else ((second + first) / 2, (second - first) / 2)

    def is_constant(self, key: str) -> Tensor:
        centre, spread = self.centre_and_spread(key)
        return spread <= _CONSTANT * centre.abs().clamp(min=1)

    def _pair(self, key: str) -> list[Tensor]:
        return [getattr(getattr(self, _module_name(key)), name) for name in STATS_OF[self.modes[key]]]


def _module_name(key: str) -> str:
    return key.replace(".", "/")  # torch reserves the dot.
