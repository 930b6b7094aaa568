"""The cases in which every backend must match a single process, how to launch them, and how to compare runs."""

import json
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from lerobot_like.runtime import launcher
from tests.helpers import (
    PENDULUM,
    REPOSITORY,
    TINY_POLICIES,
    largest_gap,
    logged,
    read_json,
    run_apart,
    run_here,
    toy_flags,
    weights,
)

POLICIES = list(TINY_POLICIES)
BACKENDS = {
    "ddp": ["--backend.type=ddp"],
    "fsdp": ["--backend.type=fsdp"],
    **{f"zero{stage}": ["--backend.type=deepspeed", f"--backend.zero_stage={stage}"] for stage in (1, 2, 3)},
    "local_sgd": ["--backend.type=local_sgd", "--backend.sync_every=1"],
    "xla": ["--backend.type=xla"],
    "xla_sharded": ["--backend.type=xla", "--backend.shard=true"],
}
TORCH_BACKENDS = [name for name in BACKENDS if "xla" not in name]
XLA_BACKENDS = [name for name in BACKENDS if "xla" in name]

STEPS = 6
COMMON = [f"--steps={STEPS}", "--log_freq=1", "--save_freq=3"]
POLICY_FLAGS = {
    "act": ["--policy.optimizer_lr_backbone=3e-6"],  # A second parameter group.
    "diffusion": ["--ema.decay=0.7", "--policy.do_mask_loss_for_padding=true", f"--scheduler.num_decay_steps={STEPS}"],
    "flow": [
        "--ema.decay=0.7",
        f"--scheduler.num_decay_steps={STEPS}",
        "--policy.use_relative_actions=true",
        "--policy.relative_state_joints=[0,2]",
    ],
    "tdmpc": [],  # It has frozen parameters: the target network.
}
TDMPC2 = {"use_max_entropy_prior": True, "num_bins": 11, "simnorm_dim": 3, "mlp_activation": "silu"}
DENOISING_OPTIONS = {"fourier_bands": 1, "normalize_each_step": True, "loss_decay": 0.9, "n_noise_draws": 2}
MIRROR = "{observation.images.front: left_right, observation.state: '-x0,x1,x2', action: '-x0,x1'}"
SGD = ["--optimizer.type=sgd", "--optimizer.momentum=0.5"]
ADAMW_LR = 1e-3
RECIPES = {
    # Only unclipped SGD exposes a wrongly scaled gradient. Clipping and Adam both hide it.
    "sgd": [*SGD, "--optimizer.grad_clip_norm=0", "--optimizer.lr=2e-3"],
    "clipped": [*SGD, "--optimizer.grad_clip_norm=0.1", "--optimizer.lr=0.1"],
    "adamw": [f"--optimizer.lr={ADAMW_LR}", "--optimizer.weight_decay=0.1", "--optimizer.eps=1e-6"],
}
# Adam turns an error d in a gradient near zero into a step of up to lr * d / eps. Rounding makes d up to 1e-8, which
# is a hundredth of the learning rate at each step.
BOUNDS = {"sgd": 1e-5, "clipped": 1e-5, "adamw": STEPS * ADAMW_LR / 100}
RETURN_TOLERANCE = 1e-3
EVALUATION = [
    "--env.type=gym",
    "--env.task=tests.integration.toy_env:Toy-v0",
    "--eval_freq=3",
    "--eval.n_episodes=3",
    "--eval.batch_size=2",
    "--eval.n_videos=0",
]
# The first steps are skipped while the loss scale comes down, so fp16 needs more of them.
FP16 = ["--precision=fp16", "--steps=20", "--save_freq=0", "--eval_freq=0"]
# Three ranks get 2, 2 and 3 samples.
UNEVEN = ["--batch_size=7", "--dataset.image_transforms.enable=true", "--eval_freq=0"]
# For the example plug-in.
REACH = ["--policy.type=mlp", "--policy.device=cpu", "--env.type=reach", "--batch_size=16"]


def combinations_of(backend):
    """Return the (policy, recipe) pairs. Local SGD clips and keeps Adam's state per rank, so only SGD matches."""
    pairs = [(policy, "sgd") for policy in POLICIES]
    if backend != "local_sgd":
        pairs += [("act", "clipped"), *((policy, "adamw") for policy in POLICIES)]
    return pairs


def flags_of(toy_data, run, policy, recipe, *extra):
    """Return one case's flags. The SGD cases also evaluate, and ACT's clipped case has a frozen backbone.

    Flow has the MLP with SGD, and the transformer with AdamW.
    """
    flags = [*COMMON, *POLICY_FLAGS[policy], *RECIPES[recipe]]
    if recipe == "sgd":
        flags += EVALUATION
    if (policy, recipe) == ("act", "clipped"):
        flags.append("--policy.optimizer_lr_backbone=0")
    if (policy, recipe) == ("tdmpc", "adamw"):  # Its gradient passes through the frozen target network.
        flags += [f"--policy.{name}={value}" for name, value in TDMPC2.items()]
        flags.append("--policy.bin_smoothing=0.75")
    if (policy, recipe) == ("flow", "sgd"):
        flags.append("--optimizer.lr=5e-2")  # Its gradients are small, and its returns must show the training.
    if (policy, recipe) == ("flow", "adamw"):
        flags += ["--policy.denoiser=transformer", "--policy.num_layers=1", f"--dataset.mirror={MIRROR}"]
        flags += [f"--policy.{name}={value}" for name, value in DENOISING_OPTIONS.items()]
        flags += ["--policy.vision_backbone=spatiogram", "--policy.normalization_mapping.VISUAL=IDENTITY"]
    return toy_flags(toy_data, run, *flags, *extra, policy=policy)


def online_flags(run, *extra):
    flags = [*PENDULUM, "--online.n_episodes=3", "--optimizer.type=sgd", "--optimizer.lr=1e-3"]
    return toy_flags(None, run, *flags, "--steps=7", "--log_freq=1", *extra, policy="tdmpc")


def plugin_flags(run, *extra):
    flags = [*REACH, *COMMON, *RECIPES["sgd"], "--optimizer.lr=0.05", "--eval_freq=0", "--record.n_episodes=3"]
    return [*flags, f"--output_dir={run}", *extra]


def resume_flags(run, steps, *extra):
    return ["--resume=true", f"--output_dir={run}", f"--steps={steps}", *extra]


def cases_of(toy_data, folder, backend, micro_batch_size=4):
    """Return a backend's cases by name: its combinations, two of them with gradient accumulation, and ACT in bf16."""
    cases = {}
    for policy, recipe in combinations_of(backend):
        name = f"{backend}-{policy}-{recipe}"
        cases[name] = flags_of(toy_data, folder / name, policy, recipe, *BACKENDS[backend])
        if recipe == "clipped" or (policy, recipe) == ("tdmpc", "sgd"):
            cases[name].append(f"--micro_batch_size={micro_batch_size}")
        if recipe != "adamw":  # Gathering shards is slow, and the AdamW cases show that a save changes nothing.
            cases[name].append("--save_freq=0")
    name = f"{backend}-bf16"
    cases[name] = flags_of(toy_data, folder / name, "act", "sgd", *BACKENDS[backend], "--precision=bf16")
    cases[name] += ["--eval_freq=0", "--save_freq=0"]
    return cases


def launch_cases(folder, n_processes, cases, **variables):
    """Train every case in a single launch, since starting processes is slow. `variables` go into its environment."""
    plan = folder / f"plan-{next(iter(cases))}.json"
    plan.write_text(json.dumps(cases))
    arguments = [str(REPOSITORY / "tests/integration/many_runs.py"), str(plan)]
    paths = [variables.get("PYTHONPATH"), str(REPOSITORY), os.environ.get("PYTHONPATH")]  # The ranks import toy_env.
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if n_processes == 1:
        run_apart([sys.executable, *arguments], **variables)
    else:
        with mock.patch.dict(os.environ, variables):
            assert launcher.run_ranks(arguments, n_processes) == 0
    return folder


def observed(folder, case, rank=0):
    """Return what many_runs.py observed on one rank during a case."""
    return read_json(folder / f"{case}.rank{rank}.json")


def copy_until(run, step, copy):
    """Make `copy` a run whose only checkpoint is `run`'s at `step`."""
    shutil.copytree(run / "checkpoints" / f"{step:06d}", copy / "checkpoints" / f"{step:06d}")
    return copy


def updater_state(run, with_ranks=False):
    tensors = load_file(run / "checkpoints/last/training_state/updater.safetensors")
    return {name: tensor for name, tensor in tensors.items() if with_ranks or not name.startswith("ranks/")}


def episode_returns(run):
    """Return each evaluation episode's return, by (step, seed)."""
    return {
        (int(path.parent.name), episode["seed"]): episode["sum_reward"]
        for path in run.glob("eval/*/eval_info.json")
        for episode in read_json(path)["per_episode"]
    }


def assert_same_run(run, reference, bound):
    """Compare the weights (with the EMA and target network), the optimizer state, the metrics and the returns."""
    first_checkpoint = min(reference.glob("checkpoints/0*")).name
    movement = largest_gap(weights(reference), weights(reference, first_checkpoint))
    assert movement > 10 * bound, "the reference's weights move too little for a match to mean anything"
    assert largest_gap(weights(run), weights(reference)) < bound
    torch.testing.assert_close(updater_state(run), updater_state(reference), rtol=1e-3, atol=10 * bound)

    rows = logged(run, "loss", "grad_norm", "lr")
    for row, expected in zip(rows, logged(reference, "loss", "grad_norm", "lr")[-len(rows) :], strict=True):
        assert row == pytest.approx(expected, rel=bound)

    first_step = rows[0][0]  # A run that was resumed into a new folder has no earlier evaluations.
    returns = {(step, seed): value for (step, seed), value in episode_returns(reference).items() if step >= first_step}
    assert episode_returns(run) == pytest.approx(returns, abs=RETURN_TOLERANCE)


def assert_near_fp32(run, reference):
    """The losses are close to fp32's but not the same, and the weights are still fp32."""
    assert all(tensor.dtype == torch.float32 for tensor in weights(run).values())
    losses = dict(logged(run, "loss"))
    fp32_losses = dict(logged(reference, "loss"))
    assert losses == pytest.approx(fp32_losses, rel=0.05)
    assert losses != pytest.approx(fp32_losses, rel=1e-5)


def assert_learns_in_fp16(run, reference):
    losses = dict(logged(run, "loss"))
    fp32_loss = dict(logged(reference, "loss"))[1]
    assert losses[1] != fp32_loss
    assert losses[1] == pytest.approx(fp32_loss, rel=0.02)
    assert losses[20] < losses[1] / 2


def assert_plugin_runs_match_one_process(runs, reference):
    """Train the plug-in's policy into `reference` in this process, and compare each of `runs` with that."""
    assert run_here("train", *plugin_flags(reference)) == 0
    first, last = (weights(reference, step)["slow_net.0.weight"] for step in ("000003", "last"))
    assert (first - last).abs().max() > 100 * BOUNDS["sgd"], "`update()` must move the slow network"
    for run in runs:
        assert_same_run(run, reference, BOUNDS["sgd"])
