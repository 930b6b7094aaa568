"""The program of every rank in `launch_cases`: train each case of a JSON plan, and observe how the backend does it.

After each case a rank writes CASE.rankN.json beside the plan, with these keys:

steps      for each step: its "loss", its "calls" into torch.distributed and its "module_calls"; or XLA's "compiles"
bytes      the memory of the parameters, gradients and optimizer state, just before the third optimizer step
engine     what the DeepSpeed engine is set to do
moved      the most weights that one call of `Module.to` moved to a device
linear     the module that `F.linear` comes from afterwards
written    the paths that the rank wrote to
fallbacks  the operations that XLA ran on the CPU instead
"""

import collections
import functools
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from lerobot_like.backends import Updater, local_sgd, open_devices
from lerobot_like.backends.device_env import set_arithmetic
from lerobot_like.backends.zero import Zero3Updater, ZeroUpdater
from lerobot_like.config.load import resolve_train
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.scripts import eval as eval_script
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.training.trainer import Trainer

COLLECTIVES = [
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_reduce", "all_to_all", "barrier", "broadcast"),
    *("broadcast_object_list", "gather", "gather_object", "monitored_barrier", "reduce", "reduce_scatter", "scatter"),
]
WARMUP_STEPS = 3

observed = {"steps": [], "written": []}  # In the current case.


def spy_on_collective(name):
    """Count each call towards the latest step, so that logging, saving and evaluating after a step count too."""
    original = getattr(dist, name)

    def collective(*args, **kwargs):
        if observed["steps"]:
            observed["steps"][-1]["calls"][name] += 1
        return original(*args, **kwargs)

    setattr(dist, name, collective)


def halve_parameters(model):
    for parameter in model.parameters():
        parameter.mul_(0.5)


def spy_on_steps():
    original = Updater.step

    def step(updater, batch, lr_scale, batch_sizes):
        args = (batch, lr_scale) if observed["omit_batch_sizes"] else (batch, lr_scale, batch_sizes)
        if not observed["steps"] and observed["count_gradient_reductions"]:
            # DDP reduces in C++, where no spy sees it. This hook does the same through `dist.all_reduce`.
            updater._wrapped.register_comm_hook(None, allreduce_hook)
        if observed["halve_in_update"]:
            updater._model.update = functools.partial(halve_parameters, updater._model)
        record = {"calls": collections.Counter(), "module_calls": 0}
        observed["steps"].append(record)
        if updater._devices.backend == "xla":
            from torch_xla.debug import metrics

            record["compiles"] = (metrics.metric_data("CompileTime") or [0])[0]
            observed["fallbacks"] = metrics.executed_fallback_ops()
            return original(updater, *args)

        def count_module_call(module, inputs):
            record["module_calls"] += 1

        is_warm = len(observed["steps"]) > WARMUP_STEPS
        forbid_syncs = observed["forbid_syncs"] and is_warm and updater._devices.gpu is not None
        if forbid_syncs:
            torch.cuda.set_sync_debug_mode("error")
        with torch.nn.modules.module.register_module_forward_pre_hook(count_module_call):
            metrics = original(updater, *args)
        if forbid_syncs:
            torch.cuda.set_sync_debug_mode("default")
        record["loss"] = metrics["loss"].item()
        return metrics

    Updater.step = step


def spy_on_memory(updater_class):
    original = updater_class._optimizer_step

    def optimizer_step(updater):
        if len(observed["steps"]) == WARMUP_STEPS:
            observed["bytes"] = measure_memory(updater)
            if isinstance(updater, ZeroUpdater):
                observed["engine"] = describe_engine(updater)
        return original(updater)

    updater_class._optimizer_step = optimizer_step


def measure_memory(updater):
    parameters = list(updater._model.parameters())
    optimizer_state = [tensor for state in updater._optimizer.state.values() for tensor in state.values()]
    if updater._devices.backend == "xla":
        return {"parameters": first_shard_bytes(parameters), "optimizer": first_shard_bytes(optimizer_state)}
    gradients = [parameter.grad for parameter in parameters]
    if isinstance(updater, Zero3Updater):
        parameters += [parameter.ds_tensor for parameter in parameters]
        gradients.append(updater._wrapped.optimizer.grad_partitions_flat_buffer)
    return {
        "parameters": storage_bytes(parameters),
        "gradients": storage_bytes(gradients),
        "optimizer": storage_bytes(optimizer_state),
    }


def spy_on_moves():
    original = torch.nn.Module.to

    def to(module, *args, **kwargs):
        if args and isinstance(args[0], torch.device):
            observed["moved"] = max(observed["moved"], sum(parameter.numel() for parameter in module.parameters()))
        return original(module, *args, **kwargs)

    torch.nn.Module.to = to


def storage_bytes(tensors):
    """Count storages, so that a shard which is a view of the full tensor counts in full."""
    storages = [getattr(tensor, "_local_tensor", tensor).untyped_storage() for tensor in tensors if tensor is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def first_shard_bytes(tensors):
    import torch_xla
    import torch_xla.core.xla_model as xm

    xm.wait_device_ops()  # The previous step may still be writing the shards.
    total = 0
    for tensor in tensors:
        if "devices=" in torch_xla._XLAC._get_xla_sharding_spec(tensor):
            tensor = torch_xla._XLAC._get_local_shards([tensor])[0][0][0]
        total += tensor.numel() * tensor.element_size()
    return total


def describe_engine(updater):
    """Ask ZeRO's own optimizer, since on a CPU an offloaded tensor is on the same device as any other."""
    zero = updater._wrapped.optimizer
    is_stage_3 = isinstance(updater, Zero3Updater)
    return {
        "offloads_optimizer": bool(zero.offload_optimizer if is_stage_3 else zero.cpu_offload),
        "offloads_parameters": bool(is_stage_3 and zero.offload_param),
        "reduce_bucket_size": zero.reduce_bucket_size,
        "times_steps": updater._wrapped.tput_timer.config.enabled,
    }


def record_writes(event, args):
    opens_for_writing = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if opens_for_writing or event in ("os.mkdir", "os.rename", "os.symlink"):
        observed["written"].append(str(args[0]))


def main(plan):
    for name in COLLECTIVES:
        spy_on_collective(name)
    spy_on_steps()
    spy_on_memory(Updater)
    spy_on_memory(ZeroUpdater)
    spy_on_moves()
    local_sgd._GATHER_BYTES = 100_003  # So that a tiny policy's state takes several chunks, which end inside a number.
    sys.addaudithook(record_writes)
    for name, flags in json.loads(plan.read_text()).items():
        observed.update(steps=[], written=[], bytes=None, engine=None, moved=0)
        # Some cases ask for more through their names.
        observed["count_gradient_reductions"] = name.endswith("counted")
        observed["forbid_syncs"] = "no-syncs" in name
        observed["halve_in_update"] = "halved-by-update" in name
        observed["omit_batch_sizes"] = "sizes-omitted" in name
        if name.startswith("offline"):  # These are the flags of `eval`.
            eval_script.prepare(parse_flags(flags)).work()
            continue
        config, start = resolve_train(parse_flags(flags))
        set_arithmetic(tf32=False, deterministic=config.deterministic)
        devices = open_devices(config.backend, config.policy.device)  # Not closed: the next case reuses the group.
        Trainer(config, start, devices, StopRequest()).train()
        observed["linear"] = torch.nn.functional.linear.__module__
        plan.with_name(f"{name}.rank{devices.rank}.json").write_text(json.dumps(observed))
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
