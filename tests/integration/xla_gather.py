"""A program for XLA devices: shards can be gathered straight after a step, while the devices still work on it."""

import copy

import torch
from torch import nn

from lerobot_like.backends import BackendConfig, OptimizerConfig, UpdateRule, make_updater, open_devices


class Slow(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(256, 256)

    def forward(self, batch):
        return {"loss": self.layer(batch["inputs"]).square().mean()}


def gathered_after_each_step(model, batch, config):
    with open_devices(config, "cpu") as devices:
        updater = make_updater(model, devices, UpdateRule(OptimizerConfig(type="sgd", momentum=0.5, lr=0.1)))
        gathered = []
        for gather in [updater.weights, updater.state] * 10:
            updater.step(batch)
            gathered.append(gather())
        return gathered


if __name__ == "__main__":
    torch.manual_seed(0)
    model, batch = Slow(), {"inputs": torch.randn(4096, 256)}
    sharded = gathered_after_each_step(copy.deepcopy(model), batch, BackendConfig("xla", shard=True))
    torch.testing.assert_close(sharded, gathered_after_each_step(model, batch, BackendConfig("single")))
