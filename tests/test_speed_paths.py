"""The quick ways give what the plain ones do."""

import copy
import sys
import threading

import pytest
import timm
import torch
import torch.nn.functional as F

from lerobot_like.policies import backbones, layers
from lerobot_like.training import checkpoints, tracker
from tests.helpers import (
    TINY_POLICIES,
    assert_same_bits,
    logged,
    random_batch,
    read_json,
    run_apart,
    tiny_policy,
    train_toy,
)


def assert_same_with_gradients(quick, plain, inputs, parameters=((), ()), **bounds):
    results = []
    for function, own in zip((quick, plain), parameters, strict=True):
        output = function(inputs.requires_grad_())
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), dtype=output.dtype)
        results.append([output, *torch.autograd.grad((output * weights).sum(), [inputs, *own])])
    torch.testing.assert_close(*results, **bounds)


@pytest.mark.parametrize(("quick", "plain"), [(layers.Mish(), F.mish), (layers.ELU(), F.elu)])
def test_an_activation(quick, plain):
    inputs = torch.cat([torch.linspace(-30, 30, 2001), torch.tensor([-1e4, -100, 50, 100, 1e4])])
    assert_same_with_gradients(quick, plain, inputs)


@pytest.mark.parametrize(("batch", "size", "stride"), [(1, 5, 1), (3, 5, 1), (9, 5, 1), (2, 3, 2), (9, 1, 1)])
def test_a_wide_convolution(batch, size, stride):
    conv = layers.Conv1d(256, 272, size, stride=stride, padding=size // 2).double()

    def plain(inputs):
        return F.conv1d(inputs, conv.weight, conv.bias, stride, size // 2)

    assert_same_with_gradients(conv, plain, torch.randn(batch, 256, 8).double(), [list(conv.parameters())] * 2)


@pytest.mark.parametrize(("shape", "has_bias"), [((300, 250), True), ((7, 50, 250), True), ((300, 250), False)])
def test_a_large_linear_layer_through_onednn(monkeypatch, shape, has_bias):
    monkeypatch.setattr(layers, "mkl_is_slow", torch.backends.mkldnn.is_available)
    layer, inputs = layers.Linear(250, 270, bias=has_bias), torch.randn(shape[::-1]).transpose(0, -1)
    assert ("OneDnn" in layer(inputs).grad_fn.name()) == torch.backends.mkldnn.is_available()

    def plain(inputs):
        return F.linear(inputs, layer.weight, layer.bias)

    assert_same_with_gradients(layer, plain, inputs, [list(layer.parameters())] * 2, rtol=1e-5, atol=1e-4)
    with torch.autocast("cpu"):
        assert layer(inputs).dtype == torch.bfloat16


def test_dropout_drops_its_share_keeps_the_mean_and_follows_torchs_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return layers.dropout(torch.ones(999, 1001), 0.1)

    first = draw(0)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=1e-3) and first.mean() == pytest.approx(1, abs=1e-3)
    assert torch.equal(first, draw(0))
    for other in draw(1), first.roll(1), first.roll(4):  # Independent masks both drop a hundredth.
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.01, abs=5e-4)


def test_attention_with_dropout_is_torchs_on_average():
    queries, keys, values = torch.randn(3, 1, 2, 5, 4).expand(-1, 20_000, -1, -1, -1)
    is_hidden = torch.tensor([[False, False, True, False, True]])
    dropped, exact = (layers.attention(queries, keys, values, is_hidden, share) for share in (0.2, 0.0))
    torch.testing.assert_close(dropped.mean(0), exact[0], rtol=0, atol=0.02)
    assert (dropped - exact).abs().mean() > 0.05


@pytest.mark.parametrize("name", ["resnet18", "resnext50_32x4d"])
def test_a_folded_backbone_is_timms_with_its_batchnorm_frozen(name):
    plain = timm.create_model(name, num_classes=0, global_pool="", zero_init_last=False).eval().double()
    for key, tensor in plain.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*(0.5, 1.5) if key.endswith(("weight", "var")) else (-0.2, 0.2))
    folded = copy.deepcopy(backbones.make_backbone(name)[0]).double()
    folded.load_state_dict({key: plain.state_dict()[key] for key in folded.state_dict()})
    own = [[model.get_parameter(key) for key, _ in folded.named_parameters()] for model in (folded, plain)]
    assert_same_with_gradients(folded, plain, torch.randn(1, 3, 40, 36).double(), own)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("act", {"dropout": 0.1, "vision_backbone": "resnet18"}),
        ("diffusion", {"do_mask_loss_for_padding": True}),
        ("tdmpc", {}),
    ],
)
def test_a_loss_compiles_as_one_graph_once(kind, settings):
    policy, graphs = tiny_policy(kind, {"observation.state": [3], "observation.image": [3, 16, 24]}, **settings), []
    compiled = torch.compile(
        policy, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for steps_left in (99, 1, 3, 99), (2, 2, 99, 5), (1, 99, 99, 99):
        (loss := compiled(batch := random_batch(policy, steps_left))["loss"]).backward()
        if kind != "act":  # Which has dropout. Compiled, the layers are torch's own.
            torch.testing.assert_close(loss, policy(batch)["loss"])
        with torch.no_grad():
            next(policy.parameters()).mul_(0.9)
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", TINY_POLICIES)
def test_pictures_that_are_held_and_augmented_on_the_device_give_the_same_run(toy_data, tmp_path, kind):
    flags = "--steps=3", "--log_freq=1", "--dataset.image_transforms.enable=true", "--optimizer.type=sgd"
    host = train_toy(toy_data, tmp_path / "host", *flags, policy=kind)
    device = train_toy(
        toy_data, tmp_path / "device", *flags, "--dataset.on_device=true", "--num_workers=1", policy=kind
    )
    assert_same_bits(host, device)


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(toy_data, tmp_path, monkeypatch):
    flags = "--steps=8", "--save_freq=4", "--log_freq=3"
    plain, has_gone_on = train_toy(toy_data, tmp_path / "plain", *flags), threading.Event()
    write, log = checkpoints.write_tensors, tracker.Tracker.log

    def write_late(path, tensors):
        assert has_gone_on.wait(30)
        write(path, tensors)

    monkeypatch.setattr(checkpoints, "write_tensors", write_late)
    monkeypatch.setattr(tracker.Tracker, "log", lambda *row: log(*row) or (row[1] == 6 and has_gone_on.set()))
    late = train_toy(toy_data, tmp_path / "late", *flags)
    sums = [read_json(run / "checkpoints/000004/checksums.json")["sha256"] for run in (plain, late)]
    assert [name for name in sums[0] if sums[0][name] != sums[1][name] and name.endswith("safetensors")] == []
    totals = read_json(late / "checkpoints/000004/training_state/progress.json")["unlogged_totals"]
    assert totals["loss"][1] == 1 and logged(late, "loss") == logged(plain, "loss")


@pytest.mark.parametrize(("steps", "traced"), [(10, [6, 7, 8]), (2, [1, 2])])
def test_profile_writes_a_trace_of_a_few_steps(toy_data, tmp_path, steps, traced):
    run = train_toy(toy_data, tmp_path, f"--steps={steps}", "--profile")
    names = {event["name"] for event in read_json(run / "profile/rank0.json")["traceEvents"] if "name" in event}
    assert sorted(name for name in names if name.startswith("step ")) == [f"step {step}" for step in traced]
    assert {"waiting for data", "aten::convolution_backward"} <= names


def test_the_gpu_benchmark_can_be_rehearsed_on_a_cpu(monkeypatch):
    monkeypatch.delenv("LEROBOT_PYTHON", raising=False)
    rows = run_apart([sys.executable, "-m", "benchmarks.gpu", "--rehearse"]).stdout.splitlines()[-2:]
    assert [row.split("|")[1].strip() for row in rows] == ["Plain, eager, fp32", "Ours, fp32"]
    assert all(float(row.split("|")[2]) > 0 for row in rows)
