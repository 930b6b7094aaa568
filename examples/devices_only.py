"""DeviceEnv without an Updater: share some work among processes, and bring the results together.

python examples/devices_only.py
torchrun --standalone --nproc_per_node=2 examples/devices_only.py
"""

import torch

from lerobot_like.backends import open_devices

with open_devices() as devices:
    shares_inside = []
    for seed in devices.deal(range(16)):
        points = torch.rand(100_000, 2, generator=torch.Generator().manual_seed(seed)).to(devices.device)
        shares_inside.append((points.norm(dim=1) < 1).float().mean().item())
    shares_inside = devices.collect(shares_inside)
    if devices.is_main:
        print(f"pi is about {4 * sum(shares_inside) / len(shares_inside):.4f}")
