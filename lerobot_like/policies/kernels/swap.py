"""The one place where plain layers are given the CPU kernels."""

from collections.abc import Collection

from torch import nn

from lerobot_like.policies.kernels import layers
from lerobot_like.policies.networks.attention import MultiheadAttention

_REPLACEMENTS: dict[type[nn.Module], type[nn.Module]] = {
    nn.Linear: layers.Linear,
    nn.Conv1d: layers.Conv1d,
    nn.Dropout: layers.Dropout,
    nn.Mish: layers.Mish,
    nn.ELU: layers.ELU,
    MultiheadAttention: layers.Attention,
}


def use_cpu_kernels(*networks: nn.Module, exclude: Collection[nn.Module] = ()) -> None:
    """Change each layer's class, in place, to its faster subclass. Parameters and their names stay as they are.

    The subclasses cover the options that the built-in policies use: a Conv1d's dilation or groups, for example, or
    an ELU's alpha, would be ignored. A plug-in's layers never pass through here.
    """
    for network in networks:
        for layer in network.modules():
            if type(layer) in _REPLACEMENTS and layer not in exclude:
                layer.__class__ = _REPLACEMENTS[type(layer)]
