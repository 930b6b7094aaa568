"""A program for XLA devices: each given run's policy, sharded over them, must act as it does on the CPU."""

import sys

import torch
import torch_xla
from torch_xla.debug import metrics

from lerobot_like import load_policy
from lerobot_like.backends import BackendConfig, open_devices
from tests.helpers import random_observation


def is_sharded(tensor):
    return "devices=" in torch_xla._XLAC._get_xla_sharding_spec(tensor)


def check(run, devices):
    on_cpu = load_policy(run)
    sharded = devices.place(load_policy(run))
    compiles_after_episode = []
    for _ in range(3):
        on_cpu.reset([1, 2, 3])
        sharded.reset([1, 2, 3])
        for _ in range(10):
            observation = random_observation(on_cpu)
            actions = devices.to_host([sharded.select_action(observation)])[0]
            torch.testing.assert_close(actions, on_cpu.select_action(observation), rtol=0, atol=1e-3)
        compiles_after_episode.append(metrics.metric_data("CompileTime")[0])
    assert compiles_after_episode[1] == compiles_after_episode[2], compiles_after_episode
    n_sharded = sum(parameter.numel() for parameter in sharded.parameters() if is_sharded(parameter))
    assert n_sharded > 0.9 * sum(parameter.numel() for parameter in sharded.parameters())


if __name__ == "__main__":
    torch.manual_seed(0)
    with open_devices(BackendConfig("xla", shard=True)) as devices:
        for run in sys.argv[1:]:
            check(run, devices)
            print(run, "agrees")
