"""Run as every rank of one launch: trains each case in a JSON file, since starting processes is slow.

For each step it notes the rank's own loss, its calls into torch.distributed, the bytes that it held when the
gradient was complete, and XLA's compile count. It also notes the files that the rank wrote.
"""

import collections
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lerobot_like.backends import Updater, open_devices
from lerobot_like.backends.device_env import set_arithmetic
from lerobot_like.backends.zero import ZeroUpdater
from lerobot_like.scripts.flags import parse_flags
from lerobot_like.training.resolve.sources import resolve_train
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


def spy_on_steps(original=Updater.step):
    def step(updater, *args):
        if not notes["steps"] and notes["count_gradients"]:
            # DDP reduces in C++, out of sight. This hook does the same through the spied-on all_reduce.
            updater._wrapped.register_comm_hook(None, allreduce_hook)
        notes["steps"].append({"calls": collections.Counter()})
        if updater._devices.backend == "xla":
            from torch_xla.debug import metrics

            notes["steps"][-1]["compiles"] = (metrics.metric_data("CompileTime") or [0])[0]
            notes["fallbacks"] = metrics.executed_fallback_ops()
            return original(updater, *args)
        strict = notes["forbid_syncs"] and len(notes["steps"]) > 3
        if strict:
            torch.cuda.set_sync_debug_mode("error")
        metrics = original(updater, *args)
        if strict:
            torch.cuda.set_sync_debug_mode("default")
        notes["steps"][-1]["loss"] = metrics["loss"].item()
        return metrics

    Updater.step = step


def stored_bytes(tensors):
    """Of the memory behind them, which a view of a larger tensor cannot hide."""
    storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors if tensor is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def spy_on_memory(kind):
    original = kind._descend

    def descend(updater):
        parameters = list(updater._model.parameters())
        slots = [tensor for state in updater._optimizer.state.values() for tensor in state.values()]
        held = {"parameters": parameters, "gradients": [p.grad for p in parameters], "optimizer": slots}
        if hasattr(parameters[0], "ds_tensor"):
            held["parameters"] = parameters + [p.ds_tensor for p in parameters]
            held["gradients"] += [updater._wrapped.optimizer.grad_partitions_flat_buffer]
        if updater._devices.backend == "xla":
            notes["shards"] = {name: first_shard_bytes(held[name]) for name in ("parameters", "optimizer")}
        else:
            notes["bytes"] = {name: stored_bytes(tensors) for name, tensors in held.items()}
        return original(updater)

    kind._descend = lambda updater: (descend if notes["measure"] and len(notes["steps"]) == 3 else original)(updater)


def first_shard_bytes(tensors):
    import torch_xla

    is_split = ["devices=" in torch_xla._XLAC._get_xla_sharding_spec(tensor) for tensor in tensors]
    shards = [
        torch_xla._XLAC._get_local_shards([t])[0][0][0] if s else t for t, s in zip(tensors, is_split, strict=True)
    ]
    return sum(shard.numel() * shard.element_size() for shard in shards)


def note_writes(event, args):
    if event in ("os.mkdir", "os.rename", "os.symlink") or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
        notes["written"].append(str(args[0]))


def main(plan):
    for name in COLLECTIVES:
        spy_on(name)
    spy_on_steps()
    spy_on_memory(Updater)
    spy_on_memory(ZeroUpdater)
    sys.addaudithook(note_writes)
    for name, flags in json.loads(plan.read_text()).items():
        notes.update(steps=[], written=[], count_gradients=name == "counted")
        notes.update(measure="measured" in name, forbid_syncs="no-syncs" in name)
        config, start = resolve_train(parse_flags(flags))
        set_arithmetic(tf32=False, deterministic=config.deterministic)
        devices = open_devices(config.backend, config.policy.device)  # Left open: the next case joins the same group.
        train_on(devices, config, start)
        plan.with_name(f"{name}.rank{devices.rank}.json").write_text(json.dumps(notes))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
