"""XLA on four of its CPU devices, against a single process. `make test-xla` runs these."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import assert_same_bits, command, read_json, run_apart, run_here, toy_flags
from tests.integration.conformance import (
    BACKENDS,
    BOUNDS,
    POLICIES,
    XLA_BACKENDS,
    assert_near_fp32,
    assert_plugin_runs_match_one_process,
    assert_same_run,
    cases_of,
    combinations_of,
    flags_of,
    launch_cases,
    observed,
    plugin_flags,
    resume_flags,
)
from tests.integration.language_cases import assert_language_matches_one_process, language_cases

pytestmark = pytest.mark.xla

FOUR_DEVICES = {
    "PJRT_DEVICE": "CPU",
    "CPU_NUM_DEVICES": "4",
    "XLA_FLAGS": "--xla_backend_optimization_level=0",  # These runs spend nearly all their time compiling.
}
SHARDED = BACKENDS["xla_sharded"]
LONG = ["--steps=24", "--log_freq=5", "--save_freq=7", "--scheduler.type=cosine", "--scheduler.num_warmup_steps=3"]
LONG += ["--scheduler.num_decay_steps=20", "--ema.decay=0.9"]


@pytest.fixture(scope="module")
def runs(toy_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("xla")

    def sharded_case(name, policy, *extra):
        return flags_of(toy_data, folder / name, policy, "adamw", *SHARDED, *extra)

    # Several launches, since one process that compiles all of these runs out of memory mappings. The slowest is first.
    launches = [
        cases_of(toy_data, folder, "xla_sharded", micro_batch_size=2),
        cases_of(toy_data, folder, "xla", micro_batch_size=2),
        {f"long-{policy}": sharded_case(f"long-{policy}", policy, *LONG) for policy in POLICIES},
        {
            "uninterrupted": sharded_case("uninterrupted", "act", "--policy.dropout=0.1", "--steps=4"),
            "interrupted": sharded_case("resumed", "act", "--policy.dropout=0.1", "--steps=2"),
            "resumed": resume_flags(folder / "resumed", 4),
            **language_cases(folder, ["xla_sharded"]),
        },
    ]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda cases: launch_cases(folder, 1, cases, **FOUR_DEVICES), launches))
    return folder


@pytest.mark.parametrize(("policy", "recipe"), combinations_of("xla"))
@pytest.mark.parametrize("backend", XLA_BACKENDS)
def test_four_devices_match_one_process(runs, reference, backend, policy, recipe):
    run = runs / f"{backend}-{policy}-{recipe}"
    assert_same_run(run, reference(policy, recipe), BOUNDS[recipe])
    info = read_json(run / "run.json")
    assert (info["backend"], len(info["devices"])) == ("xla", 4)
    assert info["backend_options"]["shard"] == (backend == "xla_sharded")


@pytest.mark.parametrize("backend", XLA_BACKENDS)
def test_bf16_stays_near_fp32(runs, reference, backend):
    assert_near_fp32(runs / f"{backend}-bf16", reference("act", "sgd"))


def test_resuming_is_exact_with_dropout(runs):
    assert_same_bits(runs / "uninterrupted", runs / "resumed")


def test_a_device_holds_a_quarter_of_the_sharded_tensors(runs):
    replicated = observed(runs, "xla-act-adamw")["bytes"]
    held = observed(runs, "xla_sharded-act-adamw")["bytes"]
    for kind in "parameters", "optimizer":
        assert 0.2 < held[kind] / replicated[kind] <= 0.3
    reported = {name: read_json(runs / f"{name}-act-adamw/run.json")["state_bytes_per_rank"] for name in XLA_BACKENDS}
    assert reported["xla_sharded"] == sum(held.values()) <= 0.3 * reported["xla"]


@pytest.mark.parametrize("policy", POLICIES)
def test_the_schedule_logs_saves_and_stop_checks_cause_no_recompile(runs, policy):
    compiles = [step["compiles"] for step in observed(runs, f"long-{policy}")["steps"]]
    assert compiles[0] < compiles[1]
    assert len(set(compiles[3:21])) == 1
    assert compiles[-1] <= compiles[20] + 1  # From step 21 the learning rate is zero.


def test_language_and_a_timm_backbone_match_one_process(runs):
    assert_language_matches_one_process(runs, "xla_sharded")


def test_sharded_inference_matches_the_cpu(reference):
    runs = [reference(policy, "adamw") for policy in POLICIES]
    done = run_apart([sys.executable, "-m", "tests.integration.xla_inference", *runs], **FOUR_DEVICES)
    assert done.stdout.count("agrees") == len(runs)


def test_shards_can_be_gathered_straight_after_a_step():
    run_apart([sys.executable, "-m", "tests.integration.xla_gather"], **FOUR_DEVICES)


def test_a_plugins_policy_and_its_update_match_one_process(plugin, tmp_path):
    cases = {backend: plugin_flags(tmp_path / backend, *BACKENDS[backend]) for backend in XLA_BACKENDS}
    launch_cases(tmp_path, 1, cases, **FOUR_DEVICES)
    assert_plugin_runs_match_one_process([tmp_path / backend for backend in XLA_BACKENDS], tmp_path / "single")


def test_a_run_resumes_on_one_backend_after_another(toy_data, reference, tmp_path):
    """This also shows that an installed torch_xla does not disturb the other backends."""
    runs = {policy: tmp_path / policy for policy in POLICIES}
    for policy, run in runs.items():
        assert run_here("train", *flags_of(toy_data, run, policy, "adamw", "--steps=1")) == 0

    def resume_to(step, backend):
        return {f"{policy}{step}": resume_flags(run, step, *BACKENDS[backend]) for policy, run in runs.items()}

    launch_cases(tmp_path, 2, resume_to(2, "ddp"))
    launch_cases(tmp_path, 3, resume_to(3, "zero3"))
    launch_cases(tmp_path, 2, resume_to(4, "fsdp"))
    launch_cases(tmp_path, 1, resume_to(5, "xla_sharded"), **FOUR_DEVICES)
    for policy, run in runs.items():
        assert run_here("train", *resume_flags(run, 6, "--backend.type=single")) == 0
        assert_same_run(run, reference(policy, "adamw"), BOUNDS["adamw"])


def test_a_missing_tpu_and_an_uneven_batch_are_refused(toy_data, tmp_path):
    flags = toy_flags(toy_data, tmp_path / "run", "--backend.type=xla")
    assert "finds no TPU" in run_apart(command("train", *flags, "--policy.device=null"), expect=2).stderr
    uneven = run_apart(command("train", *flags, "--batch_size=10"), expect=2, **FOUR_DEVICES)
    assert "cannot be split over 4 devices. Use 8 or 12" in uneven.stderr
    assert not (tmp_path / "run").exists()
