"""FSDP's auto-wrap policy: find the blocks of a network, so that models need not name them."""

from torch import nn


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the innermost compound items of each ModuleList or Sequential, such as a transformer's layers."""
    blocks = []
    is_container = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        has_forward = type(child).forward is not nn.Module.forward
        is_compound = any(list(submodule.parameters()) for submodule in child.children())
        if inner_blocks := find_blocks(child):
            blocks += inner_blocks
        elif is_container and has_forward and is_compound:
            blocks.append(child)
    return list(dict.fromkeys(blocks))  # A shared block is listed once.
