"""Run as every rank of one launch: trains each case in a JSON file, since starting processes is slow.

It also notes, per step, each rank's own loss and its calls into torch.distributed, and the files it wrote.
"""

import collections
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lerobot_like.backends.config import BackendConfig
from lerobot_like.backends.ddp import DdpUpdater
from lerobot_like.backends.factory import open_devices
from lerobot_like.scripts.flags import parse_flags
from lerobot_like.training.sources import resolve_train
from lerobot_like.training.train import train_on

COLLECTIVES = [
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all", "barrier", "broadcast"),
    *("broadcast_object_list", "gather", "gather_object", "monitored_barrier", "reduce", "reduce_scatter", "scatter"),
]
notes = {"steps": [], "written": []}


def count(name):
    if notes["steps"]:
        notes["steps"][-1]["calls"][name] += 1


def spy_on(name):
    original = getattr(dist, name)
    setattr(dist, name, lambda *args, **kwargs: count(name) or original(*args, **kwargs))


def spy_on_steps(original=DdpUpdater.step):
    def step(updater, *args):
        if not notes["steps"] and notes["count_gradients"]:
            # DDP reduces in C++, out of sight. This hook does the same through the spied-on all_reduce.
            updater._wrapped.register_comm_hook(None, allreduce_hook)
        notes["steps"].append({"calls": collections.Counter()})
        metrics = original(updater, *args)
        notes["steps"][-1]["loss"] = metrics["loss"].item()
        return metrics

    DdpUpdater.step = step


def note_writes(event, args):
    if event in ("os.mkdir", "os.rename", "os.symlink") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
        notes["written"].append(str(args[0]))


def main(plan):
    for name in COLLECTIVES:
        spy_on(name)
    spy_on_steps()
    sys.addaudithook(note_writes)
    with open_devices(BackendConfig(), "cpu") as devices:
        for name, flags in json.loads(plan.read_text()).items():
            notes.update(steps=[], written=[], count_gradients=name == "counted")
            train_on(devices, *resolve_train(parse_flags(flags)))
            plan.with_name(f"{name}.rank{devices.rank}.json").write_text(json.dumps(notes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
