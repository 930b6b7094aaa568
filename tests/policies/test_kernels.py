"""The CPU kernels compute what torch's own layers do."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from lerobot_like.policies.kernels import functional, layers
from lerobot_like.policies.networks import backbones
from lerobot_like.policies.networks.attention import MultiheadAttention
from tests.helpers import random_batch, tiny_policy


def assert_same_with_gradients(fast, plain, inputs, parameters=((), ()), **bounds):
    results = []
    for function, tensors in zip((fast, plain), parameters, strict=True):
        output = function(inputs.requires_grad_())
        weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(0), dtype=output.dtype)
        results.append([output, *torch.autograd.grad((output * weights).sum(), [inputs, *tensors])])
    torch.testing.assert_close(*results, **bounds)


@pytest.mark.parametrize(("fast", "plain"), [(layers.Mish(), F.mish), (layers.ELU(), F.elu)])
def test_an_activation(fast, plain):
    inputs = torch.cat([torch.linspace(-30, 30, 2001), torch.tensor([-1e4, -100, 50, 100, 1e4])])
    assert_same_with_gradients(fast, plain, inputs)


@pytest.mark.parametrize(("batch", "size", "stride"), [(1, 5, 1), (3, 5, 1), (9, 5, 1), (2, 3, 2), (9, 1, 1)])
def test_a_wide_convolution(batch, size, stride):
    conv = layers.Conv1d(256, 272, size, stride=stride, padding=size // 2).double()

    def plain(inputs):
        return F.conv1d(inputs, conv.weight, conv.bias, stride, size // 2)

    assert_same_with_gradients(conv, plain, torch.randn(batch, 256, 8).double(), [list(conv.parameters())] * 2)


@pytest.mark.parametrize(("shape", "has_bias"), [((300, 250), True), ((7, 50, 250), True), ((300, 250), False)])
def test_a_large_linear_layer_through_onednn(monkeypatch, shape, has_bias):
    monkeypatch.setattr(functional, "mkl_is_slow", torch.backends.mkldnn.is_available)
    layer, inputs = layers.Linear(250, 270, bias=has_bias), torch.randn(shape[::-1]).transpose(0, -1)
    assert ("OneDnn" in layer(inputs).grad_fn.name()) == torch.backends.mkldnn.is_available()

    def plain(inputs):
        return F.linear(inputs, layer.weight, layer.bias)

    assert_same_with_gradients(layer, plain, inputs, [list(layer.parameters())] * 2, rtol=1e-5, atol=1e-4)
    with torch.autocast("cpu"):
        assert layer(inputs).dtype == torch.bfloat16


def test_dropout_drops_a_fraction_p_keeps_the_mean_and_follows_torchs_seed():
    def draw(seed):
        torch.manual_seed(seed)
        return functional.dropout(torch.ones(999, 1001), 0.1)

    first = draw(0)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=1e-3) and first.mean() == pytest.approx(1, abs=1e-3)
    assert torch.equal(first, draw(0))
    for other in draw(1), first.roll(1), first.roll(4):  # Independent masks both drop a hundredth.
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.01, abs=5e-4)


def test_attention_with_dropout_is_torchs_on_average():
    queries, keys, values = torch.randn(3, 1, 2, 5, 4).expand(-1, 20_000, -1, -1, -1)
    is_masked = torch.tensor([[False, False, True, False, True]])
    dropped = functional.attention_with_dropout(queries, keys, values, is_masked, 0.2)
    exact = F.scaled_dot_product_attention(queries, keys, values, ~is_masked)
    torch.testing.assert_close(dropped.mean(0), exact[0], rtol=0, atol=0.02)
    assert (dropped - exact).abs().mean() > 0.05


@pytest.mark.parametrize("name", ["resnet18", pytest.param("resnext50_32x4d", marks=pytest.mark.slow)])
def test_a_folded_backbone_is_timms_with_its_batchnorm_frozen(name):
    plain = timm.create_model(name, num_classes=0, global_pool="", zero_init_last=False).eval().double()
    for key, tensor in plain.state_dict().items():
        if tensor.ndim == 1:
            tensor.uniform_(*(0.5, 1.5) if key.endswith(("weight", "var")) else (-0.2, 0.2))
    folded = copy.deepcopy(backbones.make_backbone(name)[0]).double()
    folded.load_state_dict({key: plain.state_dict()[key] for key in folded.state_dict()})
    parameters = [[model.get_parameter(key) for key, _ in folded.named_parameters()] for model in (folded, plain)]
    assert_same_with_gradients(folded, plain, torch.randn(1, 3, 40, 36).double(), parameters)


def test_attention_is_nn_multihead_attention():
    ours, torchs = MultiheadAttention(8, 2, dropout=0.0), nn.MultiheadAttention(8, 2, batch_first=True)
    nn.init.normal_(ours.in_proj_bias)
    torchs.load_state_dict(ours.state_dict())
    query, key, value = torch.randn(3, 2, 5, 8)
    is_pad = torch.arange(5) >= torch.tensor([[5], [2]])
    torch.testing.assert_close(ours(query, key, value, is_pad), torchs(query, key, value, is_pad)[0])


@pytest.mark.parametrize(
    ("kind", "plain_prefixes"),
    [
        ("act", ("model.backbone.", "model.encoder_", "model.vae_encoder_", "model.action_head")),
        ("diffusion", ("encoders.", "unet.level_mlp.1")),
        ("flow", ("encoders.",)),
        ("tdmpc", ()),
    ],
)
def test_the_kernels_are_on_the_layers_that_existing_runs_have_them_on_also_in_a_copy(kind, plain_prefixes):
    policy = copy.deepcopy(tiny_policy(kind, {"observation.state": [3], "observation.image": [3, 16, 24]}))
    for name, layer in policy.named_modules():
        if isinstance(layer, nn.Linear | nn.Conv1d | nn.Dropout | nn.Mish | nn.ELU | MultiheadAttention):
            has_kernel = type(layer).__module__ == layers.__name__
            assert has_kernel != name.startswith(plain_prefixes), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("act", {"dropout": 0.1, "vision_backbone": "resnet18"}),
        ("act", {"dropout": 0.0}),
        ("diffusion", {"do_mask_loss_for_padding": True}),
        ("flow", {"denoiser": "transformer", "use_relative_actions": True, "relative_state_joints": [0, 1]}),
        ("tdmpc", {}),
        ("tdmpc", {"use_max_entropy_prior": True, "num_bins": 11, "simnorm_dim": 3}),
    ],
)
def test_a_loss_compiles_as_one_graph_once(kind, settings):
    torch.compiler.reset()
    policy = tiny_policy(kind, {"observation.state": [3], "observation.image": [3, 16, 24]}, **settings)
    graphs = []
    compiled = torch.compile(
        policy, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for steps_left in (99, 1, 3, 99), (2, 2, 99, 5), (1, 99, 99, 99):
        batch = random_batch(policy, steps_left)
        loss = compiled(batch)["loss"]
        loss.backward()
        if not settings.get("dropout"):  # Compiled, dropout is torch's own and draws other masks.
            torch.testing.assert_close(loss, policy(batch)["loss"])
        with torch.no_grad():
            next(policy.parameters()).mul_(0.9)
    assert len(graphs) == 1
