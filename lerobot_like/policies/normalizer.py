"""Between raw units and the scale that a network works in."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from lerobot_like.features import Feature, FeatureType, Stats
from lerobot_like.policies.config import Normalization

# A spread below this share of a column's magnitude (or of 1) is rounding: the column is constant.
_CONSTANT = 1e-6


class Normalizer(nn.Module):
    """Holds each feature's statistics as buffers, named like `observation/state.mean`."""

    def __init__(self, features: Mapping[str, Feature], modes: Mapping[FeatureType, Normalization]) -> None:
        super().__init__()
        self._features = dict(features)
        self._modes = {key: modes[feature.type] for key, feature in features.items()}
        for key, feature in features.items():
            stats = nn.Module()
            shape = (feature.shape[0], 1, 1) if feature.type == "VISUAL" else feature.shape
            for name, neutral in {"mean": 0.0, "std": 1.0, "min": -1.0, "max": 1.0}.items():
                stats.register_buffer(name, torch.full(shape, neutral))
            self.add_module(_module_name(key), stats)

    def set_stats(self, stats: Stats) -> None:
        for key in self._features:
            for name, buffer in self.get_submodule(_module_name(key)).named_buffers():
                buffer.copy_(torch.as_tensor(stats[key][name], dtype=buffer.dtype))

    def normalize(self, key: str, values: Tensor) -> Tensor:
        """Integer images run from 0 to 255. The result is a float32 copy."""
        is_levels = self._features[key].type == "VISUAL" and not values.is_floating_point()
        values = values.to(torch.float32, copy=True)  # The one copy: images are large, so the rest is in place.
        if is_levels:
            values /= 255
        if self._modes[key] == "IDENTITY":
            return values
        centre, spread = self._centre_and_spread(key)
        # Dividing by a tiny epsilon instead would blow up the first reading that differs from the constant.
        is_constant = spread <= _CONSTANT * centre.abs().clamp(min=1)
        return values.sub_(centre).div_(spread.masked_fill(is_constant, 1.0))

    def unnormalize(self, key: str, values: Tensor) -> Tensor:
        """A constant column comes out as that constant, whatever the network says."""
        if self._modes[key] == "IDENTITY":
            return values
        centre, spread = self._centre_and_spread(key)
        return values * spread + centre

    def _centre_and_spread(self, key: str) -> tuple[Tensor, Tensor]:
        stats = getattr(self, _module_name(key))
        if self._modes[key] == "MEAN_STD":
            return stats.mean, stats.std
        return (stats.max + stats.min) / 2, (stats.max - stats.min) / 2


def _module_name(key: str) -> str:
    return key.replace(".", "/")  # torch reserves the dot.
