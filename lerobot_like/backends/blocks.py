"""Finding the units that a network is sharded by, so that models need not name them."""

from torch import nn


def blocks(module: nn.Module) -> list[nn.Module]:
    """The innermost compound modules that are items of a ModuleList or a Sequential, such as a transformer's layers."""
    found = []
    for child in module.children():
        is_item = isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward
        is_compound = any(list(part.parameters()) for part in child.children())
        found += blocks(child) or ([child] if is_item and is_compound else [])
    return list(dict.fromkeys(found))
