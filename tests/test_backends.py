"""Every backend but XLA against one process, on real processes. Each world size is launched once."""

import json

import pytest
import torch

from tests.conformance import (
    BACKENDS,
    BOUNDS,
    POLICIES,
    assert_near_fp32,
    assert_same_run,
    cases_of,
    combinations_of,
    copy_until,
    flags_of,
    launch_cases,
    resume_flags,
    state,
)
from tests.helpers import PENDULUM, assert_same_bits, largest_gap, logged, read_json, run_here, toy_flags, weights

TORCH_BACKENDS = [name for name in BACKENDS if "xla" not in name]
WIDE = ["--policy.dim_model=64", "--steps=3"]
LIVE_NORM = ["--policy.vision_backbone=resnet18", "--policy.use_group_norm=false", "--steps=2", "--batch_size=4"]
ONLINE = [*PENDULUM, "--online.n_episodes=2", "--optimizer.type=sgd", "--optimizer.lr=1e-3", "--steps=5"]
SLOW_LINK = ["--backend.type=local_sgd", "--backend.sync_every=3", "--ema.decay=0.6", "--log_freq=1"]
# Other options, which must change nothing: the policy and recipe to try them on, and their flags.
OPTIONS = {
    "recomputed": ("act", "sgd", *BACKENDS["fsdp"], "--backend.activation_checkpointing=true"),
    "recomputed-twice": ("tdmpc", "adamw", *BACKENDS["fsdp"], "--backend.activation_checkpointing=true"),
    "zero3-recomputed": ("diffusion", "adamw", *BACKENDS["zero3"], "--policy.gradient_checkpointing=true"),
    "offload1": ("act", "adamw", *BACKENDS["zero1"], "--backend.offload=true", "--micro_batch_size=4"),
    "offload2": ("tdmpc", "clipped", *BACKENDS["zero2"], "--backend.offload=true", "--micro_batch_size=4"),
    "offload3": ("diffusion", "adamw", *BACKENDS["zero3"], "--backend.offload=true", "--micro_batch_size=4"),
}
THREE = {
    "fsdp": ("diffusion", "adamw", *BACKENDS["fsdp"]),
    "zero2": ("act", "adamw", *BACKENDS["zero2"]),
    "local_sgd": ("act", "sgd", *BACKENDS["local_sgd"]),
}


@pytest.fixture(scope="module")
def two(data, reference, tmp_path_factory):
    folder, toy = tmp_path_factory.mktemp("two"), data[0]
    (folder / "own.json").write_text(json.dumps({"zero_optimization": {"reduce_bucket_size": 500, "stage": "auto"}}))
    options = OPTIONS | {"own": ("act", "clipped", *BACKENDS["zero2"], f"--backend.deepspeed_config={folder}/own.json")}
    cases = {name: flags_of(data, folder / name, *flags) for name, flags in options.items()}
    for backend in TORCH_BACKENDS:
        cases |= cases_of(data, folder, backend)
        dropout = [*BACKENDS[backend], "--policy.dropout=0.1", "--ema.decay=0.5"]
        cases[f"{backend}-whole"] = flags_of(data, folder / f"{backend}-whole", "act", "adamw", *dropout, "--steps=4")
        cases[f"{backend}-part"] = flags_of(data, folder / f"{backend}-parts", "act", "adamw", *dropout, "--steps=2")
        cases[f"{backend}-rest"] = resume_flags(folder / f"{backend}-parts", 4)
    for backend in "ddp", "fsdp", "zero3":
        cases[f"{backend}-measured"] = flags_of(
            data, folder / f"{backend}-measured", "act", "adamw", *BACKENDS[backend], *WIDE
        )
        cases[f"{backend}-online"] = toy_flags(
            None, folder / f"{backend}-online", *ONLINE, *BACKENDS[backend], policy="tdmpc"
        )
    cases["fp16"] = flags_of(
        data, folder / "fp16", "act", "sgd", *BACKENDS["fsdp"], "--precision=fp16", "--eval_freq=0"
    )
    cases["live-norm"] = toy_flags(
        toy, folder / "live-norm", *LIVE_NORM, *BACKENDS["local_sgd"], "--backend.sync_every=2", policy="diffusion"
    )
    slow = {
        "slow": ["--steps=14", "--save_freq=3"],
        "slow-unsaved": ["--steps=14", "--log_freq=0"],
        "slow-parts": ["--steps=4"],
    }
    cases |= {name: toy_flags(toy, folder / name, *SLOW_LINK, *flags, policy="tdmpc") for name, flags in slow.items()}
    cases["slow-second"] = resume_flags(folder / "slow-parts", 9)
    cases["slow-third"] = resume_flags(folder / "slow-parts", 14)
    for policy in POLICIES:
        run = copy_until(reference(policy, "adamw"), 3, folder / f"relay-{policy}")
        cases[f"relay-{policy}-4"] = resume_flags(run, 4, *BACKENDS["zero1"])
    return launch_cases(folder, 2, cases)


@pytest.fixture(scope="module")
def three(data, two, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    cases = {name: flags_of(data, folder / name, *flags) for name, flags in THREE.items()}
    for policy in POLICIES:
        cases[f"relay-{policy}-5"] = resume_flags(two / f"relay-{policy}", 5, *BACKENDS["zero3"])
    return launch_cases(folder, 3, cases)


@pytest.mark.parametrize(
    ("backend", "policy", "recipe"), [(b, *pair) for b in TORCH_BACKENDS for pair in combinations_of(b)]
)
def test_it_gives_one_processes_run(two, reference, backend, policy, recipe):
    run = two / f"{backend}-{policy}-{recipe}"
    assert_same_run(run, reference(policy, recipe), BOUNDS[recipe])
    info = read_json(run / "run.json")
    assert (info["backend"], info["world_size"]) == (BACKENDS[backend][0].split("=")[1], 2)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_cases_do_clip_and_freeze(reference, policy):
    run = reference(policy, "clipped")
    assert min(norm for _, norm in logged(run, "grad_norm")) > 0.1
    if policy == "act":
        name = "model.backbone.conv1.weight"
        assert torch.equal(weights(run)[name], weights(run, "000003")[name])


@pytest.mark.parametrize("name", [*OPTIONS, "own"])
def test_options_change_nothing(two, reference, name):
    policy, recipe, *_ = OPTIONS.get(name, ("act", "clipped"))
    assert_same_run(two / name, reference(policy, recipe), BOUNDS[recipe])


@pytest.mark.parametrize("name", THREE)
def test_three_processes_split_tensors_unevenly(three, reference, name):
    policy, recipe, *_ = THREE[name]
    assert_same_run(three / name, reference(policy, recipe), BOUNDS[recipe])
    found, expected = weights(three / name), weights(reference(policy, recipe))
    assert all(torch.equal(found[key], expected[key]) for key in found if key.startswith("normalizer."))


@pytest.mark.parametrize("name", [*(f"{backend}-bf16" for backend in TORCH_BACKENDS), "fp16"])
def test_reduced_precision_stays_near_fp32(two, reference, name):
    if name == "fp16":  # Its first steps are skipped, until the loss's scale fits.
        assert logged(two / name, "loss")[0] == pytest.approx(logged(reference("act", "sgd"), "loss")[0], rel=0.02)
        assert largest_gap(weights(two / name), weights(two / name, "000003")) > 1e-4
    else:
        assert_near_fp32(two / name, reference("act", "sgd"))


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_resuming_on_the_same_layout_is_exact(two, backend):
    assert_same_bits(two / f"{backend}-whole", two / f"{backend}-parts")


@pytest.mark.parametrize("policy", POLICIES)
def test_a_run_is_handed_from_one_process_to_zero1_on_two_to_zero3_on_three_and_back(two, three, reference, policy):
    assert run_here("train", *resume_flags(two / f"relay-{policy}", 6, "--backend.type=single")) == 0
    assert_same_run(two / f"relay-{policy}", reference(policy, "adamw"), BOUNDS["adamw"])


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_sharding_is_real(two, backend):
    for rank in 0, 1:
        held, whole = (read_json(two / f"{name}-measured.rank{rank}.json")["bytes"] for name in (backend, "ddp"))
        print(backend, {kind: held[kind] / whole[kind] for kind in held})
        assert all(0.4 < held[kind] / whole[kind] <= 0.6 for kind in ("parameters", "gradients", "optimizer"))
    stated, whole = (read_json(two / f"{name}-measured/run.json")["state_bytes_per_rank"] for name in (backend, "ddp"))
    assert 0.4 < stated / whole <= 0.6


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_online_training_is_sharded_too(two, backend):
    assert largest_gap(weights(two / f"{backend}-online"), weights(two / "ddp-online")) < 1e-4


def test_local_sgd_talks_only_when_it_averages(two):
    calls = [step["calls"] for step in read_json(two / "slow-unsaved.rank0.json")["steps"]]
    # At step 3, and at step 12, the first after ten, also whether to stop.
    assert calls[:13] == [*(each for count in (2, 1, 1, 2) for each in ({}, {}, {"all_reduce": count})), {}]


def test_local_sgd_is_not_moved_by_saves_or_resumes_even_between_averagings(two):
    assert_same_bits(two / "slow", two / "slow-parts")
    assert largest_gap(weights(two / "slow"), weights(two / "slow-unsaved")) == 0


def test_local_sgd_ends_on_the_mean_and_averages_buffers(two):
    def of_ranks(run, name):
        saved = state(two / run, with_ranks=True)
        return [saved[f"ranks/{rank}/weights/{name}"] for rank in (0, 1)]

    name = "model_target.value_head.0.weight"
    first, second = of_ranks("slow", name)
    assert not torch.equal(first, second)
    torch.testing.assert_close(weights(two / "slow")[name], (first + second) / 2, rtol=0, atol=1e-7)
    first, second = of_ranks("live-norm", "encoders.0.backbone.bn1.running_mean")
    assert torch.equal(first, second) and first.abs().max() > 0


def test_local_sgds_optimizers_are_merged_for_another_layout(two, tmp_path, capsys):
    run = copy_until(two / "slow", 6, tmp_path)
    assert run_here("train", *resume_flags(run, 7, "--backend.type=single")) == 0
    assert "their mean goes on" in capsys.readouterr().out
    saved, name = state(two / "slow", with_ranks=True), "optimizer/model.value_head.0.weight/exp_avg"
    torch.testing.assert_close(saved[name], (saved[f"ranks/0/{name}"] + saved[f"ranks/1/{name}"]) / 2)
