"""Random numbers for inference. They are drawn on the CPU, so that they are the same on every device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lerobot_like.errors import InputError
from lerobot_like.utils import seeding
from lerobot_like.utils.text import plural


class EpisodeNoise:
    """One generator per episode, so that its noise is independent of the batch. Without seeds, torch's global one."""

    def __init__(self, seeds: Sequence[int] | None) -> None:
        self.generators = None
        if seeds is not None:
            derived = (seeding.derived_seed(int(seed), seeding.Stream.ACTING) for seed in seeds)
            self.generators = [torch.Generator().manual_seed(seed) for seed in derived]

    def normal(self, like: Tensor, *shape: int) -> Tensor:
        """Return standard normal noise of shape (len(like), *shape), on the device of `like`."""
        return self._draw(like, lambda generator: torch.randn(shape, generator=generator))

    def uniform(self, like: Tensor, *shape: int) -> Tensor:
        """Return noise in [0, 1), shaped and placed as by `normal`."""
        return self._draw(like, lambda generator: torch.rand(shape, generator=generator))

    def _draw(self, like: Tensor, draw: Callable[[torch.Generator], Tensor]) -> Tensor:
        generators = [torch.default_generator] * len(like) if self.generators is None else self.generators
        if len(generators) != len(like):
            raise InputError(
                f"reset() got {plural(len(generators), 'seed')} for a batch of {len(like)}. Give one per episode."
            )
        return torch.stack([draw(generator) for generator in generators]).to(like.device)
