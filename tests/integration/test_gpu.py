"""The conformance cases on CUDA, and the features that need a GPU. `make test-gpu` and `make check-gpu` run these.

With LEROBOT_LIKE_TEST_DEVICE=cpu they are rehearsed on CPU processes, over gloo. Of the packages for tests, this file
and the conftests may import only pytest.
"""

import functools
import importlib.util
import json
import subprocess
import sys
import time

import pytest
import torch

from lerobot_like.envs import opengl
from lerobot_like.scripts.diagnostics.collective import collective_problem
from tests.helpers import (
    ALOHA,
    REPOSITORY,
    TEST_DEVICE,
    assert_same_bits,
    command,
    logged,
    read_json,
    run_apart,
    run_here,
    toy_flags,
)
from tests.integration.conformance import (
    BACKENDS,
    BOUNDS,
    POLICIES,
    STEPS,
    TORCH_BACKENDS,
    UNEVEN,
    assert_near_fp32,
    assert_same_run,
    cases_of,
    combinations_of,
    flags_of,
    launch_cases,
    observed,
    online_flags,
)

pytestmark = pytest.mark.gpu

IS_REHEARSAL = TEST_DEVICE == "cpu"
ON_DEVICE = f"--policy.device={TEST_DEVICE}"
# A group of cases shares what it needs, and is skipped or fails without the others.
MODULES_OF_GROUP = {"ddp": "accelerate", "aloha": "gym_aloha"} | {f"zero{stage}": "deepspeed" for stage in (1, 2, 3)}
MAX_FALSE_STARTS = 3  # After so many launches in a row that finish no case, the fault is not one group's.
SYNC_FREE_POLICIES = ["act"] if IS_REHEARSAL else POLICIES
PRECISIONS = ["fp32", "bf16", "fp16"]
# Three ranks divide neither the batch nor most tensors evenly.
ON_THREE_RANKS = {"ddp": ("act", "sgd"), "fsdp": ("diffusion", "adamw"), "zero3": ("act", "adamw")}
# With frozen BatchNorm, with GroupNorm, and sharded.
RESNET_CASES = [(1, "single", "act"), (1, "single", "diffusion"), (2, "ddp", "act"), (2, "fsdp", "act")]
RESNET = ["--policy.vision_backbone=resnet18", "--eval_freq=0"]
RESNET_FLAGS = {"act": [*RESNET, "--optimizer.lr=2e-4"], "diffusion": RESNET}
RESNET_BOUND = 1e-4
AUGMENTED = ["--steps=8", "--log_freq=1", "--policy.dropout=0", "--optimizer.type=sgd", "--optimizer.lr=1e-3"]
AUGMENTED += ["--dataset.image_transforms.enable=true", "--dataset.eval_split=0.25"]
AUGMENTED += ["--dataset.image_transforms.shift=2", "--dataset.state_noise=0.1"]


def backend_flags(backend):
    return BACKENDS.get(backend, [])  # "single" is the default on one process.


def backends_on(n_ranks):
    """On one rank, each backend but the first still runs over NCCL, in a process group of that size."""
    return ["single", *TORCH_BACKENDS] if n_ranks == 1 else TORCH_BACKENDS


def combinations_on(backend):
    """A rehearsal takes one for each distributed backend, since test_backends.py has them all on the CPU."""
    return combinations_of(backend)[:1] if IS_REHEARSAL and backend != "single" else combinations_of(backend)


def sync_free_on(n_ranks):
    """DeepSpeed reads the gradient norm at every step."""
    return [backend for backend in backends_on(n_ranks) if not backend.startswith("zero")]


def groups_of_cases(n_ranks, toy_data, folder):
    """Return {group: {case: flags}} for one launch."""
    groups = {}

    def add(group, name, policy, recipe, backend, *extra):
        flags = flags_of(toy_data, folder / name, policy, recipe, *backend_flags(backend), *extra)
        groups.setdefault(group, {})[name] = flags

    if n_ranks == 3:
        for backend, (policy, recipe) in ON_THREE_RANKS.items():
            add(backend, backend, policy, recipe, backend, *UNEVEN, "--save_freq=0")
        return groups

    if n_ranks == 1:
        for policy, recipe in combinations_of("single"):
            add("single", f"single-{policy}-{recipe}", policy, recipe, "single", "--save_freq=0")
        groups |= single_device_groups(toy_data, folder)
    for backend in TORCH_BACKENDS:
        cases = cases_of(toy_data, folder, backend)
        names = [f"{backend}-{policy}-{recipe}" for policy, recipe in combinations_on(backend)]
        groups[backend] = {name: cases[name] for name in (*names, f"{backend}-bf16")}
    for ranks, backend, policy in RESNET_CASES:
        if ranks == n_ranks:
            name = f"resnet-{backend}-{policy}"
            add(f"{backend}/resnet", name, policy, "sgd", backend, *RESNET_FLAGS[policy], "--save_freq=0")
    for backend in sync_free_on(n_ranks):
        for policy in SYNC_FREE_POLICIES:
            add(f"{backend}/no-syncs", f"no-syncs-{backend}-{policy}", policy, "adamw", backend, "--save_freq=0")
    aloha = [*ALOHA, "--record.n_episodes=2", "--steps=2", "--backend.type=fsdp"]  # That backend needs no extra.
    aloha += ["--eval.n_episodes=2", "--eval.batch_size=1", "--eval.max_episode_steps=12", "--eval.n_videos=2"]
    groups["aloha"] = {"aloha": toy_flags(None, folder / "aloha", *aloha)}
    return groups


def single_device_groups(toy_data, folder):
    groups = {"online": {"online": online_flags(folder / "online")}, "images": {}}
    for on_device in "true", "false":
        name = f"on_device-{on_device}"
        flags = [*AUGMENTED, f"--dataset.on_device={on_device}", "--num_workers=2"]
        groups["images"][name] = toy_flags(toy_data, folder / name, *flags)
    for precision in PRECISIONS:
        whole, resumed = folder / f"{precision}-whole", folder / f"{precision}-resumed"
        flags = [f"--precision={precision}", "--log_freq=2"]
        groups[precision] = {
            whole.name: toy_flags(toy_data, whole, *flags, "--steps=20"),
            f"{precision}-interrupted": toy_flags(toy_data, resumed, *flags, "--steps=11"),
            resumed.name: toy_flags(toy_data, resumed, *flags, "--steps=20", "--resume=true"),
        }
    return groups


def reason_to_skip(group, case=""):
    module = MODULES_OF_GROUP.get(group.partition("/")[0])
    if module and importlib.util.find_spec(module) is None:
        return f"needs {module}"
    if group == "aloha" and opengl.find().problem:
        return "needs OpenGL"
    if "bf16" in case and not IS_REHEARSAL and torch.cuda.get_device_capability() < (8, 0):
        return "needs a GPU with bf16"
    return None


def require_ranks(n_ranks):
    if not IS_REHEARSAL and torch.cuda.device_count() < n_ranks:
        pytest.skip(f"needs {n_ranks} GPUs")


class Launch:
    """All cases on one number of ranks. After a case has crashed, the other groups go on in a new launch."""

    def __init__(self, n_ranks, toy_data, folder):
        self._n_ranks, self._folder = n_ranks, folder
        self._group_of, self._pending, self._errors = {}, {}, {}
        self._n_false_starts = 0
        for group, cases in groups_of_cases(n_ranks, toy_data, folder).items():
            for name, flags in cases.items():
                self._group_of[name] = group
                if not reason_to_skip(group, name):
                    self._pending[name] = [*flags, ON_DEVICE, "--deterministic=true"]

    def run_of(self, case, capfd):
        group = self._group_of[case]
        if reason := reason_to_skip(group, case):
            pytest.skip(reason)
        while case in self._pending:
            self._launch(capfd)
        if not self._has_finished(case):
            pytest.fail(self._errors[case], pytrace=False)
        return self._folder / case

    def _launch(self, capfd):
        cases, self._pending = self._pending, {}
        try:
            launch_cases(self._folder, self._n_ranks, cases)
        except AssertionError as error:
            unfinished = [name for name in cases if not self._has_finished(name)]
            if not unfinished:  # It crashed at its exit.
                raise
            crashed = unfinished[0]
            message = f"{error}{capfd.readouterr().err}"[-3000:] + f"\nThe case {crashed} crashed."
            self._errors |= dict.fromkeys(unfinished, message)
            self._n_false_starts = self._n_false_starts + 1 if len(unfinished) == len(cases) else 0
            if self._n_false_starts < MAX_FALSE_STARTS:
                others = [name for name in unfinished if self._group_of[name] != self._group_of[crashed]]
                self._pending = {name: cases[name] for name in others}

    def _has_finished(self, case):
        return (self._folder / f"{case}.rank0.json").exists()


@pytest.fixture(scope="module")
def launches(toy_data, tmp_path_factory):
    return functools.cache(lambda n_ranks: Launch(n_ranks, toy_data, tmp_path_factory.mktemp(f"ranks{n_ranks}-")))


@pytest.fixture
def run_of(launches, capfd):
    """Return a function that gives the folder of a case's run on some number of ranks."""

    def run_of(n_ranks, case):
        require_ranks(n_ranks)
        run = launches(n_ranks).run_of(case, capfd)
        devices = [name.split()[0] for name in read_json(run / "run.json")["devices"]]
        assert devices == ["cpu" if IS_REHEARSAL else f"cuda:{rank}" for rank in range(n_ranks)]
        return run

    return run_of


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    """Return a function that trains once on one CPU process."""

    @functools.cache
    def on_cpu(*flags):
        run = tmp_path_factory.mktemp("cpu")
        assert run_here("train", *flags, f"--output_dir={run}") == 0
        return run

    return on_cpu


def assert_same_losses(run, expected):
    assert dict(logged(run, "loss")) == pytest.approx(dict(logged(expected, "loss")), rel=1e-3)
    last_rows = [json.loads((each / "metrics.jsonl").read_text().splitlines()[-1]) for each in (run, expected)]
    assert last_rows[0]["val_loss"] == pytest.approx(last_rows[1]["val_loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("n_ranks", "backend", "policy", "recipe"),
    [(n, backend, *pair) for n in (1, 2) for backend in backends_on(n) for pair in combinations_on(backend)],
)
def test_gpus_match_one_cpu_process(run_of, reference, n_ranks, backend, policy, recipe):
    assert_same_run(run_of(n_ranks, f"{backend}-{policy}-{recipe}"), reference(policy, recipe), BOUNDS[recipe])


@pytest.mark.parametrize("backend", ON_THREE_RANKS)
def test_three_gpus_match_one_cpu_process(run_of, reference, backend):
    policy, recipe = ON_THREE_RANKS[backend]
    assert_same_run(run_of(3, backend), reference(policy, recipe, uneven=True), BOUNDS[recipe])


@pytest.mark.parametrize(("n_ranks", "backend", "policy"), RESNET_CASES)
def test_a_resnet_matches_one_cpu_process(run_of, on_cpu, toy_data, n_ranks, backend, policy):
    run = run_of(n_ranks, f"resnet-{backend}-{policy}")
    assert_same_run(run, on_cpu(*flags_of(toy_data, "unused", policy, "sgd", *RESNET_FLAGS[policy])), RESNET_BOUND)


@pytest.mark.parametrize("n_ranks", [1, 2])
@pytest.mark.parametrize("backend", TORCH_BACKENDS)
def test_bf16_stays_near_fp32(run_of, reference, backend, n_ranks):
    assert_near_fp32(run_of(n_ranks, f"{backend}-bf16"), reference("act", "sgd"))


@pytest.mark.parametrize("policy", SYNC_FREE_POLICIES)
@pytest.mark.parametrize(("n_ranks", "backend"), [(n, backend) for n in (1, 2) for backend in sync_free_on(n)])
def test_a_plain_step_never_synchronizes_with_the_gpu(run_of, n_ranks, backend, policy):
    """On a GPU, the last three steps of these cases ran under torch.cuda.set_sync_debug_mode("error")."""
    run = run_of(n_ranks, f"no-syncs-{backend}-{policy}")
    case = observed(run.parent, run.name)
    assert case["forbid_syncs"]
    assert len(case["steps"]) == STEPS


@pytest.mark.parametrize("precision", PRECISIONS)
def test_resuming_is_exact_with_deterministic_kernels(run_of, precision):
    whole = run_of(1, f"{precision}-whole")
    assert_same_bits(whole, run_of(1, f"{precision}-resumed"))
    losses = dict(logged(whole, "loss"))
    assert losses[20] < losses[2]


@pytest.mark.parametrize("on_device", ["true", "false"])
def test_prefetched_and_augmented_images_give_the_cpus_losses(run_of, on_cpu, toy_data, on_device):
    assert_same_losses(run_of(1, f"on_device-{on_device}"), on_cpu(*toy_flags(toy_data, "unused", *AUGMENTED)))


def test_online_training_collects_and_starts_as_on_the_cpu(run_of, reference):
    """Later steps may differ, since rollouts magnify rounding."""
    run, expected = run_of(1, "online"), reference("tdmpc", "online")
    assert logged(run, "loss")[0] == pytest.approx(logged(expected, "loss")[0], rel=1e-4)
    assert logged(run, "online_episodes") == logged(expected, "online_episodes")


@pytest.mark.parametrize("n_ranks", [1, 2])
def test_recording_and_evaluation_render(run_of, n_ranks):
    assert len(list(run_of(n_ranks, "aloha").glob("eval/000002/videos/*.mp4"))) == 2


def test_the_doctors_all_reduce_works_between_two_gpus():
    require_ranks(2)
    assert collective_problem(2, TEST_DEVICE) is None


@pytest.mark.parametrize("n_ranks", [1, 2])
def test_the_watchdog_outwaits_a_slow_rank_and_names_a_stuck_one(toy_data, tmp_path, n_ranks):
    """Of two ranks, the first waits in a collective for longer than the timeout that NCCL was started with."""
    require_ranks(n_ranks)
    timeout_s = 6 if IS_REHEARSAL else 12
    slow_steps = 0 if n_ranks == 1 else 2 * timeout_s + 4
    mark = tmp_path / "evaluating"
    misbehaviour = {"rank": n_ranks - 1, "step_s": 0.5, "fault": "spin", "fault_after": slow_steps, "mark": str(mark)}
    flags = ["--env.type=gym", "--env.task=tests.unruly:Unruly-v0", f"--env.kwargs={json.dumps(misbehaviour)}"]
    flags += ["--env.episode_length=100", f"--eval.n_episodes={n_ranks}", "--eval.batch_size=1", "--eval.n_videos=0"]
    flags += [ON_DEVICE, "--steps=3", f"--num_processes={n_ranks}", "--backend.type=fsdp"]
    arguments = command("train", *toy_flags(toy_data, tmp_path / "run", *flags, f"--backend.timeout_s={timeout_s}"))
    result = subprocess.run(arguments, capture_output=True, text=True, cwd=REPOSITORY, timeout=180)
    assert f"error: rank {n_ranks - 1} stalled while stepping the simulator" in result.stderr, result.stderr
    assert result.returncode == 1
    saved_at, stuck_at = (path.stat().st_mtime for path in (tmp_path / "run/checkpoints/000003", mark))
    assert stuck_at - saved_at >= slow_steps / 2  # Every step touches the mark.
    assert time.time() - stuck_at < 2 * timeout_s


def test_cuda_graphs_are_replayed_and_give_the_cpus_losses(on_cpu, toy_data, tmp_path):
    """A rehearsal traces the graphs, but generates no code for them."""
    stance = "torch.compiler.set_stance(force_backend='aot_eager')" if IS_REHEARSAL else "pass"
    script = f"import sys, torch; from lerobot_like.scripts.train import main; {stance}; sys.exit(main())"
    flags = [*AUGMENTED, ON_DEVICE, "--compile=true", f"--cuda_graphs={not IS_REHEARSAL}", "--profile=true"]
    run_apart([sys.executable, "-c", script, *toy_flags(toy_data, tmp_path, *flags)])
    assert_same_losses(tmp_path, on_cpu(*toy_flags(toy_data, "unused", *AUGMENTED)))
    names = {event.get("name", "") for event in read_json(tmp_path / "profile/rank0.json")["traceEvents"]}
    assert any("CompiledFunction" in name for name in names)
    assert any(name.startswith("cudaGraphLaunch") for name in names) != IS_REHEARSAL
