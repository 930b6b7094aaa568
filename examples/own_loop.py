"""A plain nn.Module in your own training loop, on any backend. Each of these prints the same losses:

python examples/own_loop.py
torchrun --standalone --nproc_per_node=2 examples/own_loop.py fsdp    (or ddp, or deepspeed)
PJRT_DEVICE=CPU CPU_NUM_DEVICES=4 python examples/own_loop.py xla
"""

import sys

import torch
from torch import nn

from lerobot_like.backends import BackendConfig, OptimizerConfig, UpdateRule, make_updater, open_devices


class Regressor(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"loss": (self.layers(batch["x"])[:, 0] - batch["y"]).square().mean()}


with open_devices(BackendConfig(*sys.argv[1:])) as devices:
    torch.manual_seed(0)  # Every rank starts from the same weights.
    updater = make_updater(Regressor(), devices, UpdateRule(OptimizerConfig(lr=0.02, grad_clip_norm=1.0)))
    for step in range(1, 61):
        x = torch.randn(48, 4, generator=torch.Generator().manual_seed(step))  # The global batch.
        x = x.tensor_split(devices.world_size)[devices.rank]  # This rank's part of it. The parts may differ in size.
        metrics = updater.step({"x": x, "y": x.sum(1).tanh()})
        if step % 20 == 0:
            loss = devices.mean(devices.to_host([metrics["loss"]])).item()
            if devices.is_main:
                print(f"step {step} loss {loss:.6f}")

    weights = updater.weights()  # Full tensors on the CPU, however they were sharded.
    Regressor().load_state_dict(weights)
