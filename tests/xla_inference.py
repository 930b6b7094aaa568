"""Run with XLA devices: each policy acts with its weights sharded over them, as it does on the CPU."""

import sys

import torch
import torch_xla
from torch_xla.debug import metrics

from lerobot_like import load_policy
from lerobot_like.backends import BackendConfig, open_devices
from tests.helpers import random_observation

torch.manual_seed(0)
with open_devices(BackendConfig("xla", shard=True)) as devices:
    for run in sys.argv[1:]:
        plain, sharded = load_policy(run), devices.place(load_policy(run))
        compiles = []
        for _ in range(3):
            plain.reset([1, 2, 3])
            sharded.reset([1, 2, 3])
            for _ in range(10):
                observation = random_observation(plain)
                actions = devices.to_host([sharded.select_action(observation)])[0]
                torch.testing.assert_close(actions, plain.select_action(observation), rtol=0, atol=1e-3)
            compiles.append(metrics.metric_data("CompileTime")[0])
        assert compiles[1] == compiles[2], compiles
        sizes = [p.numel() * ("devices=" in torch_xla._XLAC._get_xla_sharding_spec(p)) for p in sharded.parameters()]
        assert sum(sizes) > 0.9 * sum(p.numel() for p in sharded.parameters())
        print(run, "agrees")
