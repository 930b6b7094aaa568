import pytest
import torch

from tests.helpers import (
    ALOHA,
    SHORT_EVAL,
    assert_same_bits,
    command,
    largest_gap,
    logged,
    read_json,
    run_apart,
    toy_flags,
    weights,
)

pytestmark = pytest.mark.gpu

SGD = ["--steps=20", "--log_freq=1", "--policy.dropout=0", "--optimizer.type=sgd"]


def train(data, run, *flags):
    run_apart(command("train", *toy_flags(data, run, "--policy.device=cuda", *flags)))
    return run


@pytest.mark.parametrize(("backend", "n_gpus"), [("single", 1), ("ddp", 1), ("ddp", 2)])
def test_gpus_give_the_cpus_run(toy_data, tmp_path, backend, n_gpus):
    if torch.cuda.device_count() < n_gpus:
        pytest.skip(f"needs {n_gpus} GPUs")
    cpu = train(toy_data, tmp_path / "cpu", *SGD, "--policy.device=cpu")
    gpu = train(toy_data, tmp_path / "gpu", *SGD, f"--backend.type={backend}", f"--num_processes={n_gpus}")
    assert [name.split()[0] for name in read_json(gpu / "run.json")["devices"]] == [f"cuda:{i}" for i in range(n_gpus)]
    assert largest_gap(weights(gpu), weights(cpu)) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_resuming_is_exact_with_deterministic_kernels(toy_data, tmp_path, precision):
    flags = "--deterministic=true", f"--precision={precision}", "--log_freq=2"
    train(toy_data, tmp_path / "whole", *flags, "--steps=20")
    train(toy_data, tmp_path / "parts", *flags, "--steps=11")
    train(toy_data, tmp_path / "parts", *flags, "--steps=20", "--resume=true")
    assert_same_bits(tmp_path / "whole", tmp_path / "parts")
    assert logged(tmp_path / "whole", "loss")[-1][1] < logged(tmp_path / "whole", "loss")[0][1]


def test_evaluation_renders_and_acts(aloha_data, tmp_path):
    train(aloha_data, tmp_path, *ALOHA, *SHORT_EVAL, "--steps=2")
    assert len(list(tmp_path.glob("eval/000002/videos/*.mp4"))) == 2
