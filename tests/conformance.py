"""The cases that every backend must run as one process does, and how runs are compared."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from lerobot_like.backends import launch
from tests.helpers import (
    ALOHA,
    REPOSITORY,
    TINY_POLICIES,
    largest_gap,
    logged,
    read_json,
    run_apart,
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
STEPS = 6
COMMON = [f"--steps={STEPS}", "--log_freq=1", "--save_freq=3"]
EXTRAS = {
    "act": ["--policy.optimizer_lr_backbone=3e-6"],  # A second parameter group.
    "diffusion": ["--ema.decay=0.7", "--policy.do_mask_loss_for_padding=true", f"--scheduler.num_decay_steps={STEPS}"],
    "tdmpc": [],  # Its target network is frozen.
}
SGD = ["--optimizer.type=sgd", "--optimizer.momentum=0.5"]
ADAMW_LR = 1e-3
RECIPES = {
    # Only plain SGD shows a gradient of the wrong scale: clipping and Adam both hide it.
    "sgd": [*SGD, "--optimizer.grad_clip_norm=0", "--optimizer.lr=2e-3"],
    "clipped": [*SGD, "--optimizer.grad_clip_norm=0.1", "--optimizer.lr=0.1"],
    "adamw": [f"--optimizer.lr={ADAMW_LR}", "--optimizer.weight_decay=0.1", "--optimizer.eps=1e-6"],
}
# Adam turns an error d in a gradient near zero into a step of up to lr * d / eps. With d up to 1e-8, from rounding,
# that is a hundredth of the rate at each step.
BOUNDS = {"sgd": 1e-5, "clipped": 1e-5, "adamw": STEPS * ADAMW_LR / 100}
EVALUATED = [*ALOHA, "--env.episode_length=6", "--eval.n_episodes=3", "--eval.batch_size=2", "--eval.n_videos=0"]
EVALUATED += ["--eval_freq=3"]


def combinations_of(backend):
    """Each policy and recipe to try. Local SGD's ranks clip alone and keep their own moments, so it has only one."""
    plain = [(policy, "sgd") for policy in POLICIES]
    return plain if backend == "local_sgd" else [*plain, ("act", "clipped"), *((each, "adamw") for each in POLICIES)]


def flags_of(data, run, policy, recipe, *more):
    """`data` has the toy and the aloha dataset. The SGD cases use aloha's, and evaluate in it."""
    toy, aloha = data
    source, evaluation = (aloha, EVALUATED) if recipe == "sgd" else (toy, [])
    frozen = ["--policy.optimizer_lr_backbone=0"] if (policy, recipe) == ("act", "clipped") else []
    return toy_flags(
        source, run, *COMMON, *EXTRAS[policy], *frozen, *RECIPES[recipe], *evaluation, *more, policy=policy
    )


def cases_of(data, folder, backend, micro_batch_size=4):
    """Its combinations, two of them with accumulation; and ACT in bf16."""
    cases = {}
    for policy, recipe in combinations_of(backend):
        name = f"{backend}-{policy}-{recipe}"
        accumulates = recipe == "clipped" or (policy, recipe) == ("tdmpc", "sgd")
        pieces = [f"--micro_batch_size={micro_batch_size}"] * accumulates
        cases[name] = flags_of(data, folder / name, policy, recipe, *BACKENDS[backend], *pieces)
    bf16 = [*BACKENDS[backend], "--precision=bf16", "--eval_freq=0"]
    return cases | {f"{backend}-bf16": flags_of(data, folder / f"{backend}-bf16", "act", "sgd", *bf16)}


def launch_cases(folder, n_processes, cases, **variables):
    """In one launch, since starting processes is slow."""
    plan = folder / f"plan-{next(iter(cases))}.json"
    plan.write_text(json.dumps(cases))
    arguments = [str(REPOSITORY / "tests/many_runs.py"), str(plan)]
    if n_processes == 1:
        run_apart([sys.executable, *arguments], **variables)
    else:
        assert launch.run_ranks(arguments, n_processes) == 0
    return folder


def resume_flags(run, steps, *more):
    return ["--resume=true", f"--output_dir={run}", f"--steps={steps}", *more]


def copy_until(run, step, copy):
    """A run as it was after `step`."""
    shutil.copytree(run / "checkpoints" / f"{step:06d}", copy / "checkpoints" / f"{step:06d}")
    return copy


def state(run, with_ranks=False):
    tensors = load_file(run / "checkpoints/last/training_state/updater.safetensors")
    return {name: tensor for name, tensor in tensors.items() if with_ranks or not name.startswith("ranks/")}


def assert_same_run(run, reference, bound):
    """Weights with the EMA and the target network, the optimizer's state, the logged numbers and the scores."""
    first = sorted(reference.glob("checkpoints/0*"))[0].name
    assert largest_gap(weights(reference), weights(reference, first)) > 10 * bound, "still weights would prove nothing"
    gap = largest_gap(weights(run), weights(reference))
    print(f"{run.name}: weights within {gap:.1e}")
    assert gap < bound
    torch.testing.assert_close(state(run), state(reference), rtol=1e-3, atol=10 * bound)
    rows = logged(run, "loss", "grad_norm", "lr")
    for row, expected in zip(rows, logged(reference, "loss", "grad_norm", "lr")[-len(rows) :], strict=True):
        assert row == pytest.approx(expected, rel=bound)
    for score in reference.glob("eval/*/eval_info.json"):
        assert read_json(run / score.relative_to(reference))["per_episode"] == read_json(score)["per_episode"]


def assert_near_fp32(run, reference):
    assert all(tensor.dtype == torch.float32 for tensor in weights(run).values())
    losses, exact = dict(logged(run, "loss")), dict(logged(reference, "loss"))
    assert losses == pytest.approx(exact, rel=0.05) and losses != pytest.approx(exact, rel=1e-5)
