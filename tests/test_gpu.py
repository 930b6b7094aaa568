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
    flags_of,
    launch_cases,
)
from tests.helpers import (
    ALOHA,
    SHORT_EVAL,
    assert_same_bits,
    command,
    logged,
    read_json,
    run_apart,
    toy_flags,
)

pytestmark = pytest.mark.gpu

GPU_BACKENDS = [name for name in BACKENDS if "xla" not in name]


def train(data, run, *flags):
    run_apart(command("train", *toy_flags(data, run, "--policy.device=cuda", *flags)))
    return run


@pytest.fixture(scope="module", params=[1, 2], ids=["one GPU", "two GPUs"])
def on_gpus(request, data, tmp_path_factory):
    """The conformance cases. One GPU still runs each backend over NCCL, in a group of one."""
    if torch.cuda.device_count() < request.param:
        pytest.skip(f"needs {request.param} GPUs")
    folder, cases = tmp_path_factory.mktemp("gpu"), {}
    for backend in GPU_BACKENDS:
        cases |= cases_of(data, folder, backend)
    # DeepSpeed reads the gradient's norm at every step.
    for backend in ["single"] * (request.param == 1) + ["ddp", "fsdp", "local_sgd"]:
        for policy in POLICIES:
            name = f"no-syncs-{backend}-{policy}"
            cases[name] = flags_of(data, folder / name, policy, "adamw", f"--backend.type={backend}", "--save_freq=0")
    on_cuda = ["--policy.device=cuda", "--deterministic=true"]
    return launch_cases(folder, request.param, {name: [*flags, *on_cuda] for name, flags in cases.items()})


@pytest.mark.parametrize(
    ("backend", "policy", "recipe"), [(b, *pair) for b in GPU_BACKENDS for pair in combinations_of(b)]
)
def test_gpus_give_the_cpus_run(on_gpus, reference, backend, policy, recipe):
    run = on_gpus / f"{backend}-{policy}-{recipe}"
    assert_same_run(run, reference(policy, recipe), BOUNDS[recipe])
    devices = read_json(run / "run.json")["devices"]
    assert [name.split()[0] for name in devices] == [f"cuda:{index}" for index in range(len(devices))]


@pytest.mark.parametrize("backend", GPU_BACKENDS)
def test_bf16_stays_near_fp32(on_gpus, reference, backend):
    assert_near_fp32(on_gpus / f"{backend}-bf16", reference("act", "sgd"))


def test_a_plain_step_never_waits_for_the_gpu(on_gpus):
    """Their last three steps ran under torch.cuda.set_sync_debug_mode("error")."""
    notes = [read_json(path) for path in on_gpus.glob("no-syncs-*.rank0.json")]
    assert len(notes) >= 9 and all(each["forbid_syncs"] and len(each["steps"]) == 6 for each in notes)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resuming_is_exact_with_deterministic_kernels(toy_data, tmp_path, precision):
    flags = "--deterministic=true", f"--precision={precision}", "--log_freq=2"
    train(toy_data, tmp_path / "whole", *flags, "--steps=20")
    train(toy_data, tmp_path / "parts", *flags, "--steps=11")
    train(toy_data, tmp_path / "parts", *flags, "--steps=20", "--resume=true")
    assert_same_bits(tmp_path / "whole", tmp_path / "parts")
    assert logged(tmp_path / "whole", "loss")[-1][1] < logged(tmp_path / "whole", "loss")[0][1]


def test_pictures_on_the_gpu_and_cuda_graphs_give_the_same_run(toy_data, tmp_path):
    flags = ["--steps=6", "--log_freq=1", "--policy.dropout=0", "--optimizer.type=sgd", "--optimizer.lr=1e-3"]
    flags += ["--dataset.image_transforms.enable=true"]
    expected = dict(logged(train(toy_data, tmp_path / "cpu", *flags, "--policy.device=cpu"), "loss"))
    variants = [["--dataset.on_device=true"], ["--dataset.on_device=false"], ["--compile=true", "--cuda_graphs=true"]]
    for index, more in enumerate(variants):
        assert dict(logged(train(toy_data, tmp_path / str(index), *flags, *more), "loss")) == pytest.approx(
            expected, rel=1e-3
        )


def test_evaluation_renders_and_acts(aloha_data, tmp_path):
    train(aloha_data, tmp_path, *ALOHA, *SHORT_EVAL, "--steps=2")
    assert len(list(tmp_path.glob("eval/000002/videos/*.mp4"))) == 2
