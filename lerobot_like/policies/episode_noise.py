"""The randomness of acting, drawn on the CPU so that it is the same on every device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lerobot_like import seeding
from lerobot_like.errors import InputError


class EpisodeNoise:
    """A stream for each episode of a batch, whatever the other episodes are. With no seeds, torch's global stream."""

    def __init__(self, seeds: Sequence[int] | None) -> None:
        self.generators = None
        if seeds is not None:
            derived = (seeding.derived_seed(int(seed), seeding.Stream.ACTING) for seed in seeds)
            self.generators = [torch.Generator().manual_seed(seed) for seed in derived]

    def normal(self, like: Tensor, *shape: int) -> Tensor:
        """(len(like), *shape), on `like`'s device."""
        return self._draw(like, lambda generator: torch.randn(shape, generator=generator))

    def uniform(self, like: Tensor, *shape: int) -> Tensor:
        return self._draw(like, lambda generator: torch.rand(shape, generator=generator))

    def _draw(self, like: Tensor, draw: Callable[[torch.Generator], Tensor]) -> Tensor:
        generators = [torch.default_generator] * len(like) if self.generators is None else self.generators
        if len(generators) != len(like):
            raise InputError(f"reset() got {len(generators)} seeds for a batch of {len(like)}. Give one for each.")
        return torch.stack([draw(generator) for generator in generators]).to(like.device)
