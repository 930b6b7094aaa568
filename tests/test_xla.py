"""XLA against one process, on four of its CPU devices. `make test-xla` runs these."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conformance import (
    BACKENDS,
    BOUNDS,
    POLICIES,
    assert_near_fp32,
    assert_same_run,
    cases_of,
    combinations_of,
    flags_of,
    launch_cases,
    resume_flags,
)
from tests.helpers import assert_same_bits, command, read_json, run_apart, run_here, toy_flags

pytestmark = pytest.mark.xla

XLA = ["xla", "xla_sharded"]
FOUR_DEVICES = {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4"}
FOUR_DEVICES["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # These runs are nearly all compiling.
LONG = ["--steps=24", "--log_freq=5", "--save_freq=7", "--scheduler.type=cosine", "--scheduler.num_warmup_steps=3"]
LONG += ["--scheduler.num_decay_steps=20", "--ema.decay=0.9"]


@pytest.fixture(scope="module")
def runs(data, tmp_path_factory):
    folder, sharded = tmp_path_factory.mktemp("xla"), BACKENDS["xla_sharded"]
    launches = [cases_of(data, folder, backend, micro_batch_size=2) for backend in reversed(XLA)]
    launches.append({f"long-{p}": flags_of(data, folder / f"long-{p}", p, "adamw", *sharded, *LONG) for p in POLICIES})
    for backend, cases in zip(reversed(XLA), launches, strict=False):
        name = f"{backend}-measured"
        cases[name] = flags_of(data, folder / name, "act", "adamw", *BACKENDS[backend])
    dropout = ["act", "adamw", *sharded, "--policy.dropout=0.1"]
    resumed = {
        name: flags_of(data, folder / name, *dropout, f"--steps={n}") for name, n in [("whole", 4), ("parts", 2)]
    }
    launches.append(resumed | {"rest": resume_flags(folder / "parts", 4)})
    # Several, since a process that compiles all of these runs out of memory mappings.
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda cases: launch_cases(folder, 1, cases, **FOUR_DEVICES), launches))
    return folder


@pytest.mark.parametrize(("policy", "recipe"), combinations_of("xla"))
@pytest.mark.parametrize("backend", XLA)
def test_it_gives_one_processes_run(runs, reference, backend, policy, recipe):
    run = runs / f"{backend}-{policy}-{recipe}"
    assert_same_run(run, reference(policy, recipe), BOUNDS[recipe])
    info = read_json(run / "run.json")
    assert (info["backend"], len(info["devices"]), info["backend_options"]["shard"]) == ("xla", 4, backend != "xla")


@pytest.mark.parametrize("backend", XLA)
def test_bf16_stays_near_fp32(runs, reference, backend):
    assert_near_fp32(runs / f"{backend}-bf16", reference("act", "sgd"))


def test_resuming_is_exact_with_dropout(runs):
    assert_same_bits(runs / "whole", runs / "parts")


def test_sharding_is_real(runs):
    whole, held = (read_json(runs / f"{name}-measured.rank0.json")["shards"] for name in XLA)
    print({kind: held[kind] / whole[kind] for kind in held})
    assert all(0.2 < held[kind] / whole[kind] <= 0.3 for kind in held)
    whole, stated = (read_json(runs / f"{name}-measured/run.json")["state_bytes_per_rank"] for name in XLA)
    assert stated == sum(held.values()) <= 0.3 * whole


@pytest.mark.parametrize("policy", POLICIES)
def test_nothing_is_compiled_after_warm_up(runs, policy):
    """Through a changing learning rate, logs, saves and stop checks."""
    notes = read_json(runs / f"long-{policy}.rank0.json")
    compiles = [step["compiles"] for step in notes["steps"]]
    print(compiles, notes["fallbacks"])
    assert compiles[0] < compiles[1] and len(set(compiles[3:21])) == 1
    assert compiles[-1] <= compiles[20] + 1  # From step 21 the rate is zero.


def test_sharded_inference_gives_the_cpus_actions(reference):
    runs = [reference(policy, "adamw") for policy in POLICIES]
    assert run_apart([sys.executable, "-m", "tests.xla_inference", *runs], **FOUR_DEVICES).stdout.count("agrees") == 3


def test_a_run_is_handed_through_every_backend(data, reference, tmp_path):
    """With torch_xla installed, which must not disturb the others."""
    runs = {policy: tmp_path / policy for policy in POLICIES}
    for policy, run in runs.items():
        assert run_here("train", *flags_of(data, run, policy, "adamw", "--steps=1")) == 0

    def leg(step, backend):
        return {f"{policy}{step}": resume_flags(run, step, *BACKENDS[backend]) for policy, run in runs.items()}

    launch_cases(tmp_path, 2, leg(2, "ddp"))
    launch_cases(tmp_path, 3, leg(3, "zero3"))
    launch_cases(tmp_path, 2, leg(4, "fsdp"))
    launch_cases(tmp_path, 1, leg(5, "xla_sharded"), **FOUR_DEVICES)
    for policy, run in runs.items():
        assert run_here("train", *resume_flags(run, 6, "--backend.type=single")) == 0
        assert_same_run(run, reference(policy, "adamw"), BOUNDS["adamw"])


def test_it_does_not_fall_back_to_the_cpu_unasked(toy_data, tmp_path):
    flags = toy_flags(toy_data, tmp_path / "run", "--backend.type=xla")
    assert "finds no TPU" in run_apart(command("train", *flags, "--policy.device=null"), expect=2).stderr
    uneven = run_apart(command("train", *flags, "--batch_size=10"), expect=2, **FOUR_DEVICES)
    assert "cannot be split over 4 devices. Use 8 or 12" in uneven.stderr and not (tmp_path / "run").exists()
