"""Every backend but XLA against a single process, on real processes. Each world size is launched once."""

import json

import pytest
import torch

from tests.helpers import assert_same_bits, largest_gap, logged, read_json, run_here, toy_flags, weights
from tests.integration.conformance import (
    BACKENDS,
    BOUNDS,
    FP16,
    POLICIES,
    RETURN_TOLERANCE,
    TORCH_BACKENDS,
    UNEVEN,
    assert_learns_in_fp16,
    assert_near_fp32,
    assert_plugin_runs_match_one_process,
    assert_same_run,
    cases_of,
    combinations_of,
    copy_until,
    episode_returns,
    flags_of,
    launch_cases,
    observed,
    online_flags,
    plugin_flags,
    resume_flags,
    updater_state,
)
from tests.integration.language_cases import ON_TORCH, assert_language_matches_one_process, language_cases

CHECKPOINTING = ["--backend.activation_checkpointing=true"]
OFFLOAD = ["--backend.offload=true", "--micro_batch_size=4"]
# Options that must not change the result: the backend, policy and recipe to try each with, and its flags.
OPTIONS = {
    "checkpointed-act": ("fsdp", "act", "sgd", CHECKPOINTING),
    "checkpointed-tdmpc": ("fsdp", "tdmpc", "adamw", CHECKPOINTING),  # It calls a block several times in a step.
    "checkpointed-diffusion": ("zero3", "diffusion", "adamw", ["--policy.gradient_checkpointing=true"]),
    "offload1": ("zero1", "act", "adamw", OFFLOAD),
    "offload2": ("zero2", "tdmpc", "clipped", OFFLOAD),
    "offload3": ("zero3", "diffusion", "adamw", OFFLOAD),
    "user-config": ("zero2", "act", "clipped", ["--backend.deepspeed_config={folder}/deepspeed.json"]),
}
# Three ranks do not divide most tensors evenly.
ON_THREE_RANKS = {
    "ddp": ("act", "sgd"),
    "fsdp": ("diffusion", "adamw"),
    "zero2": ("act", "adamw"),
    "local_sgd": ("act", "sgd"),
}
# A batch of 7 on three ranks. Micro-batches of 2 or of 1 give the last rank one more pass than the others.
UNEVEN_CASES = {
    "uneven-ddp": ("ddp", "diffusion", "sgd", ["--micro_batch_size=2"]),
    "uneven-counted": ("ddp", "act", "adamw", ["--micro_batch_size=2"]),
    "uneven-fsdp": ("fsdp", "tdmpc", "sgd", []),
    "uneven-sizes-omitted": ("fsdp", "act", "sgd", ["--micro_batch_size=2"]),  # As a user's own loop may.
    "uneven-zero1": ("zero1", "tdmpc", "sgd", ["--micro_batch_size=1"]),
    "uneven-zero2": ("zero2", "diffusion", "sgd", ["--micro_batch_size=2"]),
    "uneven-zero3": ("zero3", "act", "sgd", ["--micro_batch_size=2", "--dataset.on_device=true"]),
    "uneven-local_sgd": ("local_sgd", "act", "sgd", ["--micro_batch_size=2"]),
}
SHARDED = {
    "fsdp": {"parameters", "gradients", "optimizer"},
    "zero1": {"optimizer"},
    "zero2": {"gradients", "optimizer"},
    "zero3": {"parameters", "gradients", "optimizer"},
}


def option_cases(toy_data, folder):
    user_config = {"zero_optimization": {"reduce_bucket_size": 500, "stage": "auto"}}
    (folder / "deepspeed.json").write_text(json.dumps(user_config))
    cases = {}
    for name, (backend, policy, recipe, flags) in OPTIONS.items():
        extra = ["--save_freq=0", *(flag.format(folder=folder) for flag in flags)]
        cases[name] = flags_of(toy_data, folder / name, policy, recipe, *BACKENDS[backend], *extra)
    return cases


def resume_cases(toy_data, folder, backend):
    """Four steps with dropout, an EMA and gradient accumulation: without interruption, and resumed after two."""
    flags = ["act", "adamw", *BACKENDS[backend], "--policy.dropout=0.1", "--ema.decay=0.5", "--micro_batch_size=3"]
    return {
        f"{backend}-uninterrupted": flags_of(toy_data, folder / f"{backend}-uninterrupted", *flags, "--steps=4"),
        f"{backend}-interrupted": flags_of(toy_data, folder / f"{backend}-resumed", *flags, "--steps=2"),
        f"{backend}-resumed": resume_flags(folder / f"{backend}-resumed", 4),
    }


def local_sgd_cases(toy_data, folder):
    def every_third_step(name, *extra):
        flags = ["--backend.type=local_sgd", "--backend.sync_every=3", "--ema.decay=0.6", "--log_freq=1"]
        return toy_flags(toy_data, folder / name, *flags, *extra, policy="tdmpc")

    batch_norm = ["--policy.vision_backbone=resnet18", "--policy.use_group_norm=false", "--steps=2", "--batch_size=4"]
    batch_norm += ["--backend.type=local_sgd", "--backend.sync_every=2"]
    return {
        "periodic": every_third_step("periodic", "--steps=14", "--save_freq=3"),
        "periodic-quiet": every_third_step("periodic-quiet", "--steps=14", "--log_freq=0"),
        "periodic-to-4": every_third_step("periodic-resumed", "--steps=4"),
        "periodic-to-9": resume_flags(folder / "periodic-resumed", 9),
        "periodic-to-14": resume_flags(folder / "periodic-resumed", 14),
        "batch-norm": toy_flags(toy_data, folder / "batch-norm", *batch_norm, policy="diffusion"),
    }


def uneven_cases(toy_data, folder, reference):
    cases = {}
    for name, (backend, policy, recipe, flags) in UNEVEN_CASES.items():
        extra = [*BACKENDS[backend], *UNEVEN, "--save_freq=0", *flags]
        cases[name] = flags_of(toy_data, folder / name, policy, recipe, *extra)
    cases["uneven-online"] = online_flags(folder / "uneven-online", *UNEVEN)
    run = copy_until(reference("act", "adamw", uneven=True), 3, folder / "uneven-relay")
    return cases | {"uneven-relay": resume_flags(run, 6, *BACKENDS["zero2"])}


@pytest.fixture(scope="module")
def two_ranks(toy_data, reference, plugin_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two_ranks")
    cases = option_cases(toy_data, folder) | local_sgd_cases(toy_data, folder) | language_cases(folder, ON_TORCH)
    for backend in TORCH_BACKENDS:
        cases |= cases_of(toy_data, folder, backend) | resume_cases(toy_data, folder, backend)
        cases[f"{backend}-plugin"] = plugin_flags(folder / f"{backend}-plugin", *BACKENDS[backend])
    for backend in "fsdp", "zero3":
        cases[f"{backend}-online"] = online_flags(folder / f"{backend}-online", *BACKENDS[backend])
    for backend in SHARDED:
        name = f"{backend}-halved-by-update"
        cases[name] = plugin_flags(folder / name, *BACKENDS[backend], "--optimizer.lr=0")
    cases["fp16"] = flags_of(toy_data, folder / "fp16", "act", "sgd", *BACKENDS["fsdp"], *FP16)
    for policy in POLICIES:
        run = copy_until(reference(policy, "adamw"), 3, folder / f"relay-{policy}")
        cases[f"relay-{policy}"] = resume_flags(run, 4, *BACKENDS["zero1"])
    return launch_cases(folder, 2, cases, PYTHONPATH=str(plugin_folder))


@pytest.fixture(scope="module")
def three_ranks(toy_data, reference, two_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three_ranks")
    cases = resume_cases(toy_data, folder, "ddp") | uneven_cases(toy_data, folder, reference)
    for backend, (policy, recipe) in ON_THREE_RANKS.items():
        cases[backend] = flags_of(toy_data, folder / backend, policy, recipe, *BACKENDS[backend])
    for policy in POLICIES:
        cases[f"relay-{policy}"] = resume_flags(two_ranks / f"relay-{policy}", 5, *BACKENDS["zero3"])
    return launch_cases(folder, 3, cases)


# The reference runs can tell a right run from a wrong one.


@pytest.mark.parametrize("policy", POLICIES)
def test_the_references_returns_depend_on_the_weights(reference, policy):
    returns = episode_returns(reference(policy, "sgd"))
    changes = [abs(returns[6, seed] - value) for (step, seed), value in returns.items() if step == 3]
    assert len(changes) == 3
    assert max(changes) > 100 * RETURN_TOLERANCE


@pytest.mark.parametrize("policy", ["act", "tdmpc"])
def test_the_clipped_references_do_clip_and_freeze(reference, policy):
    run = reference(policy, "clipped")
    assert min(norm for _, norm in logged(run, "grad_norm")) > 0.1
    if policy == "act":
        name = "model.backbone.conv1.weight"
        assert torch.equal(weights(run)[name], weights(run, "000003")[name])


# The same run on every backend


@pytest.mark.parametrize(
    ("backend", "policy", "recipe"), [(name, *pair) for name in TORCH_BACKENDS for pair in combinations_of(name)]
)
def test_two_ranks_match_one_process(two_ranks, reference, backend, policy, recipe):
    run = two_ranks / f"{backend}-{policy}-{recipe}"
    assert_same_run(run, reference(policy, recipe), BOUNDS[recipe])
    info = read_json(run / "run.json")
    assert f"--backend.type={info['backend']}" in BACKENDS[backend]
    assert info["world_size"] == 2


@pytest.mark.parametrize("backend", ON_THREE_RANKS)
def test_three_ranks_match_one_process(three_ranks, reference, backend):
    policy, recipe = ON_THREE_RANKS[backend]
    assert_same_run(three_ranks / backend, reference(policy, recipe), BOUNDS[recipe])
    found = weights(three_ranks / backend)
    expected = weights(reference(policy, recipe))
    assert all(torch.equal(found[name], expected[name]) for name in found if name.startswith("normalizer."))


@pytest.mark.parametrize("name", OPTIONS)
def test_options_do_not_change_the_result(two_ranks, reference, name):
    _, policy, recipe, _ = OPTIONS[name]
    assert_same_run(two_ranks / name, reference(policy, recipe), BOUNDS[recipe])


def test_a_plugins_policy_and_its_update_match_one_process(two_ranks, plugin, tmp_path):
    assert_plugin_runs_match_one_process([two_ranks / f"{backend}-plugin" for backend in TORCH_BACKENDS], tmp_path)


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_bf16_stays_near_fp32(two_ranks, reference, backend):
    assert_near_fp32(two_ranks / f"{backend}-bf16", reference("act", "sgd"))


def test_fsdp_trains_in_fp16(two_ranks, reference):
    assert_learns_in_fp16(two_ranks / "fp16", reference("act", "sgd"))


@pytest.mark.parametrize("backend", SHARDED)
def test_what_update_writes_to_a_trained_weight_is_kept(two_ranks, backend):
    """The learning rate is zero, and many_runs.py gives the model an `update()` that halves every parameter."""
    run = two_ranks / f"{backend}-halved-by-update"
    after_three_steps = weights(run, "000003")["net.0.weight"]
    assert after_three_steps.any()
    assert torch.equal(weights(run)["net.0.weight"], after_three_steps / 8)


# A batch that the ranks cannot split evenly


@pytest.mark.parametrize("name", UNEVEN_CASES)
def test_seven_samples_on_three_ranks_match_one_process(three_ranks, reference, name):
    _, policy, recipe, _ = UNEVEN_CASES[name]
    single = reference(policy, recipe, uneven=True)
    assert_same_run(three_ranks / name, single, BOUNDS[recipe])
    terms = {"act": ["l1_loss", "kld_loss"], "diffusion": [], "tdmpc": ["reward_loss", "pi_loss"]}[policy]
    for row, expected in zip(logged(three_ranks / name, *terms), logged(single, *terms), strict=True):
        assert row == pytest.approx(expected, rel=BOUNDS[recipe])


def test_an_uneven_batch_resumes_on_another_number_of_processes(three_ranks, reference):
    assert_same_run(three_ranks / "uneven-relay", reference("act", "adamw", uneven=True), BOUNDS["adamw"])


def test_online_training_takes_an_uneven_batch(three_ranks, reference):
    run, single = three_ranks / "uneven-online", reference("tdmpc", "online", uneven=True)
    assert largest_gap(weights(run), weights(single)) < 1e-4
    assert dict(logged(run, "loss")) == pytest.approx(dict(logged(single, "loss")), rel=1e-3)


def test_an_uneven_batch_adds_no_collective_and_under_ddp_no_pass(three_ranks):
    fifth_steps = [observed(three_ranks, "uneven-counted", rank)["steps"][4] for rank in range(3)]
    assert [step["calls"] for step in fifth_steps] == [{"all_reduce": 2}] * 3  # The gradients, and the logged metrics.
    first, second, third = (step["module_calls"] for step in fifth_steps)
    assert first == second == third / 2


# Resuming


@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_resuming_on_the_same_layout_is_exact(two_ranks, backend):
    assert_same_bits(two_ranks / f"{backend}-uninterrupted", two_ranks / f"{backend}-resumed")


def test_resuming_is_exact_although_ddp_rebuilds_its_buckets(three_ranks):
    assert_same_bits(three_ranks / "ddp-uninterrupted", three_ranks / "ddp-resumed")
    info = read_json(three_ranks / "ddp-resumed/run.json")
    assert (info["backend"], info["world_size"], info["started_after_step"]) == ("ddp", 3, 2)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_run_resumes_on_zero1_then_on_zero3_then_on_one_process(two_ranks, three_ranks, reference, policy):
    run = two_ranks / f"relay-{policy}"
    assert run_here("train", *resume_flags(run, 6, "--backend.type=single")) == 0
    assert_same_run(run, reference(policy, "adamw"), BOUNDS["adamw"])


# Each option takes effect. The result alone cannot show that, since it must not change.


def state_bytes(run):
    return read_json(run / "run.json")["state_bytes_per_rank"]


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("backend", SHARDED)
def test_a_rank_holds_half_of_what_its_backend_shards(two_ranks, backend, rank):
    replicated = observed(two_ranks, "ddp-act-adamw", rank)["bytes"]
    held = observed(two_ranks, f"{backend}-act-adamw", rank)["bytes"]
    fractions = {kind: held[kind] / replicated[kind] for kind in replicated}
    assert {kind for kind, fraction in fractions.items() if fraction <= 0.6} == SHARDED[backend], fractions
    assert min(fractions["parameters"], fractions["optimizer"]) > 0.4, "the measurement misses some tensors"


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_run_json_reports_the_sharded_size_with_the_ema(two_ranks, reference, backend):
    sharded = state_bytes(two_ranks / f"{backend}-diffusion-adamw")
    assert 0.45 < sharded / state_bytes(reference("diffusion", "adamw")) <= 0.55


@pytest.mark.parametrize("backend", ["fsdp", "zero3"])
def test_online_training_is_sharded_and_matches_one_process(two_ranks, reference, backend):
    run = two_ranks / f"{backend}-online"
    single = reference("tdmpc", "online")
    assert largest_gap(weights(run), weights(single)) < 1e-4
    assert 0.4 < state_bytes(run) / state_bytes(single) <= 0.6


def test_fsdp_on_one_host_is_not_hybrid(two_ranks):
    assert read_json(two_ranks / "fsdp-act-sgd/run.json")["backend_options"]["hybrid"] is False


@pytest.mark.parametrize("name", [name for name in OPTIONS if name.startswith("checkpointed")])
def test_activation_checkpointing_runs_modules_again(two_ranks, name):
    backend, policy, recipe, _ = OPTIONS[name]
    plain = observed(two_ranks, f"{backend}-{policy}-{recipe}")["steps"][-1]["module_calls"]
    assert observed(two_ranks, name)["steps"][-1]["module_calls"] > 1.1 * plain


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_offloads_only_on_request(two_ranks, stage):
    def offloads(case):
        engine = observed(two_ranks, case)["engine"]
        return engine["offloads_optimizer"], engine["offloads_parameters"]

    assert offloads(f"offload{stage}") == (True, stage == 3)
    assert offloads(f"zero{stage}-act-adamw") == (False, False)


def test_a_model_whose_weights_are_sharded_is_never_moved_to_the_device_whole(two_ranks):
    moved = {name: observed(two_ranks, f"{name}-act-adamw")["moved"] for name in ("ddp", "zero2", "zero3", "fsdp")}
    assert moved["ddp"] == moved["zero2"] > 0
    assert moved["zero3"] == moved["fsdp"] == 0


def test_zero3_leaves_torchs_linear_for_evaluation(two_ranks):
    assert observed(two_ranks, "zero3-act-sgd")["linear"].startswith("torch")


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_deepspeed_does_not_wait_for_the_device_to_time_its_steps(two_ranks, stage):
    assert observed(two_ranks, f"zero{stage}-act-adamw")["engine"]["times_steps"] is False


def test_the_users_deepspeed_config_reaches_the_engine(two_ranks):
    assert observed(two_ranks, "user-config")["engine"]["reduce_bucket_size"] == 500


# Local SGD


def weights_of_each_rank(run, name):
    state = updater_state(run, with_ranks=True)
    return [state[f"ranks/{rank}/weights/{name}"] for rank in (0, 1)]


def test_local_sgd_communicates_only_when_it_averages(two_ranks):
    steps = observed(two_ranks, "periodic-quiet")["steps"][:13]
    calls = {step: record["calls"] for step, record in enumerate(steps, 1) if record["calls"]}
    # At step 3, and at step 12 (the first averaging after ten steps), the ranks also check for a stop request.
    assert calls == {3: {"all_reduce": 2}, 6: {"all_reduce": 1}, 9: {"all_reduce": 1}, 12: {"all_reduce": 2}}


def test_local_sgd_is_unchanged_by_saves_and_by_resumes_between_averagings(two_ranks):
    assert_same_bits(two_ranks / "periodic", two_ranks / "periodic-resumed")
    assert largest_gap(weights(two_ranks / "periodic"), weights(two_ranks / "periodic-quiet")) == 0


def test_local_sgd_saves_the_mean_of_the_ranks_weights(two_ranks):
    name = "model_target.value_head.0.weight"
    first, second = weights_of_each_rank(two_ranks / "periodic", name)
    assert not torch.equal(first, second)
    torch.testing.assert_close(weights(two_ranks / "periodic")[name], (first + second) / 2, rtol=0, atol=1e-7)


def test_local_sgd_averages_buffers(two_ranks):
    first, second = weights_of_each_rank(two_ranks / "batch-norm", "encoders.0.backbone.bn1.running_mean")
    assert torch.equal(first, second)
    assert first.abs().max() > 0


def test_another_layout_resumes_from_the_mean_of_local_sgds_optimizer_states(two_ranks, tmp_path, capsys):
    run = copy_until(two_ranks / "periodic", 6, tmp_path)
    assert run_here("train", *resume_flags(run, 7, "--backend.type=single")) == 0
    assert "resuming from their mean" in capsys.readouterr().out
    state = updater_state(two_ranks / "periodic", with_ranks=True)
    name = "optimizer/model.value_head.0.weight/exp_avg"
    torch.testing.assert_close(state[name], (state[f"ranks/0/{name}"] + state[f"ranks/1/{name}"]) / 2)


@pytest.mark.parametrize("backend", ON_TORCH)
def test_language_and_a_timm_backbone_match_one_process(two_ranks, backend):
    assert_language_matches_one_process(two_ranks, backend)
