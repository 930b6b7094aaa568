"""The Updater on one process, against closed forms and plain PyTorch."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from lerobot_like import InputError
from lerobot_like.backends import DeviceEnv, OptimizerConfig, Updater, UpdateRule
from lerobot_like.runtime.launcher import World
from tests.helpers import counting_operations

SGD = OptimizerConfig("sgd", lr=0.1)
ADAMW = OptimizerConfig("adamw", lr=0.01, weight_decay=0.1, betas=(0.8, 0.9), eps=1e-3)


class Regression(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.backbone = nn.Linear(3, 8)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(8, 1)

    def forward(self, batch):
        error = self.head(self.dropout(self.backbone(batch["x"]).tanh()))[:, 0] - batch["y"]
        return {"loss": error.square().mean(), "l1": error.abs().mean()}


class WithTargetNetwork(Regression):
    def __init__(self):
        super().__init__()
        self.register_buffer("target_bias", torch.zeros(1))

    def update(self):
        self.target_bias += self.head.bias


@pytest.fixture
def model():
    return Regression()


@pytest.fixture
def batch():
    return {"x": torch.randn(10, 3), "y": torch.randn(10)}


def updater_for(model, optimizer=SGD, state=None, world=None, **rule):
    """It trains a copy, so `model` keeps the initial weights."""
    return Updater(copy.deepcopy(model), DeviceEnv(torch.device("cpu"), world), UpdateRule(optimizer, **rule), state)


def gradients_of(model, batch):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(model(batch)["loss"], parameters), strict=True))


def norm_of(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).norm()


def descent_from(model, updater):
    """Return the initial weights minus the current ones."""
    return {name: model.state_dict()[name] - weight for name, weight in updater.weights().items()}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("micro_batch_size", [None, 1, 4, 5, 99])
def test_any_micro_batch_size_gives_the_full_batchs_gradient_and_metrics(model, batch, micro_batch_size):
    gradients = gradients_of(model, batch)
    updater = updater_for(model, micro_batch_size=micro_batch_size)
    torch.testing.assert_close(updater.step(batch), model(batch) | {"grad_norm": norm_of(gradients)})
    torch.testing.assert_close(descent_from(model, updater), {name: 0.1 * grad for name, grad in gradients.items()})


def test_no_forward_pass_exceeds_the_micro_batch_size(model, batch):
    sizes = []
    model.register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0]["x"])))
    updater_for(model, micro_batch_size=4).step(batch)
    assert sizes == [4, 4, 2]


@pytest.mark.parametrize("max_norm", [0.05, 1000.0, 0.0])
def test_clipping_limits_the_step_and_the_reported_norm_is_unclipped(model, batch, max_norm):
    norm = norm_of(gradients_of(model, batch)).item()
    assert 0.05 < norm < 1000
    updater = updater_for(model, OptimizerConfig("sgd", lr=1.0, grad_clip_norm=max_norm), micro_batch_size=4)
    assert updater.step(batch)["grad_norm"].item() == pytest.approx(norm, rel=1e-5)
    assert norm_of(descent_from(model, updater)).item() == pytest.approx(min(norm, max_norm or norm), rel=1e-4)


@pytest.mark.parametrize("multiplier", [0.25, 0.0])
def test_a_multiplier_and_the_schedule_both_scale_the_learning_rate(model, batch, multiplier):
    updater = updater_for(model, lr_multipliers={"backbone.": multiplier})
    updater.step(batch, lr_scale=0.0)  # A scale applies to its own step only.
    updater.step(batch, lr_scale=0.5)
    expected = {
        name: 0.1 * 0.5 * (multiplier if name.startswith("backbone.") else 1) * grad
        for name, grad in gradients_of(model, batch).items()
    }
    torch.testing.assert_close(descent_from(model, updater), expected, rtol=1e-4, atol=1e-7)
    assert updater.base_lr == 0.1


def test_a_frozen_parameter_has_no_optimizer_state_and_no_part_in_the_norm(model, batch):
    updater = updater_for(model, ADAMW, lr_multipliers={"backbone.": 0})
    head = {name: grad for name, grad in gradients_of(model, batch).items() if name.startswith("head.")}
    torch.testing.assert_close(updater.step(batch)["grad_norm"], norm_of(head))
    assert not any("backbone" in name for name in updater.state())


@pytest.mark.parametrize(
    ("config", "make_reference"),
    [
        (ADAMW, lambda parameters: torch.optim.AdamW(parameters, 0.01, (0.8, 0.9), 1e-3, weight_decay=0.1)),
        (
            OptimizerConfig("sgd", lr=0.1, momentum=0.5, weight_decay=0.1),
            lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.5, weight_decay=0.1),
        ),
    ],
    ids=["adamw", "sgd"],
)
def test_it_matches_a_plain_pytorch_loop(model, batch, config, make_reference):
    updater = updater_for(model, config)
    optimizer = make_reference(model.parameters())
    for _ in range(4):
        updater.step(batch)
        model(batch)["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(updater.weights(), dict(model.state_dict()))


def test_the_weights_are_the_ema_and_the_state_has_the_trained_ones(model, batch):
    plain = updater_for(model)
    with_ema = updater_for(model, ema_decay=0.8)
    expected = plain.weights()
    for _ in range(3):
        plain.step(batch)
        with_ema.step(batch)
        expected = {name: 0.8 * expected[name] + 0.2 * weight for name, weight in plain.weights().items()}
    torch.testing.assert_close(with_ema.weights(), expected)
    assert_identical({name: with_ema.state()[f"weights/{name}"] for name in expected}, plain.weights())


def test_update_is_called_once_after_each_optimizer_step(batch):
    updater = updater_for(WithTargetNetwork(), micro_batch_size=4)
    expected = torch.zeros(1)
    for _ in range(2):
        updater.step(batch)
        expected += updater.weights()["head.bias"]
    assert_identical(updater.weights()["target_bias"], expected)


def test_an_fp16_overflow_skips_the_step_the_ema_and_update(batch):
    updater = updater_for(WithTargetNetwork(), precision="fp16", ema_decay=0.5)
    for _ in range(8):  # The loss scale comes down, and then the EMA starts to lag the weights.
        norm = updater.step(batch)["grad_norm"]
    assert norm.isfinite()
    weights = updater.weights()
    scale = updater.state()["scaler/scale"]
    assert not updater.step(batch | {"y": 1e4 * batch["y"]})["grad_norm"].isfinite()
    assert_identical(updater.weights(), weights)
    assert updater.state()["scaler/scale"] == scale / 2


def test_dropout_follows_from_the_seed_the_step_and_the_rank(batch):
    model = Regression(dropout=0.5).eval()  # The Updater must switch it to training mode.

    def losses(seed, rank=0):
        updater = updater_for(model, world=World(rank, size=2), seed=seed)
        return [updater.step(batch, lr_scale=0.0)["loss"].item() for _ in range(3)]

    assert losses(1) == losses(1)
    assert len({*losses(1), *losses(2), *losses(1, rank=1)}) == 9


@pytest.mark.parametrize(
    ("optimizer", "rule"),
    [
        (ADAMW, {"lr_multipliers": {"backbone.": 0.1}}),
        (ADAMW, {"ema_decay": 0.5}),
        (ADAMW, {"precision": "fp16"}),
        (dataclasses.replace(SGD, momentum=0.9), {}),
    ],
    ids=["adamw", "ema", "fp16", "momentum"],
)
def test_resuming_from_weights_and_state_is_exact(batch, optimizer, rule):
    uninterrupted = updater_for(Regression(dropout=0.3), optimizer, **rule)
    for _ in range(6):
        uninterrupted.step(batch)
    weights = uninterrupted.weights()
    state = uninterrupted.state()
    expected = [uninterrupted.step(batch) for _ in range(2)]  # These steps must not change what was saved.

    restored = Regression(dropout=0.3)
    restored.load_state_dict(weights)
    resumed = updater_for(restored, optimizer, state, **rule)
    assert_identical([resumed.step(batch) for _ in range(2)], expected)
    assert_identical(resumed.weights(), uninterrupted.weights())
    assert_identical(resumed.state(), uninterrupted.state())


def test_another_optimizers_state_is_refused(model):
    with pytest.raises(InputError, match="Resume with the same optimizer"):
        updater_for(model, ADAMW, updater_for(model, SGD).state())


def test_state_bytes_counts_the_weights_the_optimizer_state_and_the_ema(model):
    copies = 4  # The weight, exp_avg, exp_avg_sq and the EMA.
    step_count_bytes = 4
    expected = sum(copies * parameter.nbytes + step_count_bytes for parameter in model.parameters())
    assert updater_for(model, ADAMW, ema_decay=0.5).state_bytes() == expected


def test_an_fp16_step_reads_from_the_device_only_for_an_ema_or_update(model, batch):
    def count_reads(model, **rule):
        updater = updater_for(model, ADAMW, precision="fp16", **rule)
        with counting_operations() as counts:
            updater.step(batch)
        return counts["_local_scalar_dense"]

    assert count_reads(model) == 0
    assert count_reads(model, ema_decay=0.5) == count_reads(WithTargetNetwork()) == 1


@pytest.mark.parametrize("is_in_lockstep", [False, True])
def test_in_lockstep_a_rank_that_keeps_nothing_makes_the_main_ones_copies(monkeypatch, is_in_lockstep):
    """On an XLA pod, copying a tensor that the compiler has sharded is a program that all hosts must run."""
    monkeypatch.setattr(DeviceEnv, "is_in_lockstep", is_in_lockstep)
    updater = updater_for(WithTargetNetwork(), ADAMW)
    with counting_operations() as on_main:
        kept = updater.weights() | updater.state()
    with counting_operations() as elsewhere:
        assert updater.weights(keep=False) == updater.state(keep=False) == {}
    assert on_main["_to_copy"] == len(kept)
    assert elsewhere["_to_copy"] == (len(kept) if is_in_lockstep else 0)
