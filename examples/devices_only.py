"""DeviceEnv without an Updater: split work across processes, and gather the results.

python examples/devices_only.py
torchrun --standalone --nproc_per_node=2 examples/devices_only.py
"""

import torch

from lerobot_like.backends import open_devices

with open_devices() as devices:
    fractions_inside = []
    for seed in devices.deal(range(16)):
        points = torch.rand(100_000, 2, generator=torch.Generator().manual_seed(seed)).to(devices.device)
        fractions_inside.append((points.norm(dim=1) < 1).float().mean().item())
    fractions_inside = devices.collect(fractions_inside)
    if devices.is_main:
        print(f"pi is about {4 * sum(fractions_inside) / len(fractions_inside):.4f}")
