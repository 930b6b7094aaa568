"""timm's models as backbones. Its `test_*` models are tiny members of each family."""

import copy

import pytest
import timm
import torch

from lerobot_like import InputError, load_policy
from lerobot_like.config.load import resolve_train
from lerobot_like.policies import ACTConfig, FlowConfig
from lerobot_like.policies.timm_backbone.backbone import TimmBackbone
from lerobot_like.policies.timm_backbone.config import TimmModel
from tests.helpers import random_observation, refusal, toy_flags, train_toy, weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "size", "grid"),
    [
        ("test_resnet", (64, 96), (2, 3)),
        ("test_efficientnet", (64, 64), (2, 2)),  # BatchNorm joined with its activation.
        ("test_convnext", (64, 64), (2, 2)),  # Its head has parameters, even with no classes.
        ("test_vit", (32, 48), (2, 3)),  # A class token.
        ("test_vit2", (32, 48), (2, 3)),  # A register.
        ("test_mambaout", (64, 96), (2, 3)),  # Channels last.
        ("efficientvit_m0", (224, 224), (4, 4)),  # It caches its attention's biases at inference.
    ],
)
def test_a_samples_features_depend_on_nothing_else_and_train_every_parameter(name, size, grid):
    backbone = TimmBackbone(TimmModel(name, input_size=size))
    backbone.initialize()
    images, before = torch.randn(2, 3, 20, 30), copy.deepcopy(backbone.state_dict())
    for _ in range(2):  # A cache would fail the second backward pass.
        features = backbone.train()(images)
        features.square().mean().backward()
    assert features.shape == (2, backbone.num_features, *grid)
    assert 1e-3 < features.diff(dim=0).std() < 100
    assert all(parameter.grad is not None for parameter in backbone.parameters() if parameter.requires_grad)
    torch.testing.assert_close(copy.deepcopy(backbone).eval()(images[1:]), features[1:], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(backbone.state_dict(), before, atol=0, rtol=0)


def test_a_transformers_patches_keep_their_places():
    backbone = TimmBackbone(TimmModel("test_vit", input_size=(32, 48)))
    images = torch.randn(1, 3, 32, 48)
    (expected,) = backbone.model.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    torch.testing.assert_close(backbone(images), expected)


@pytest.mark.parametrize(("kind", "is_frozen"), [("act", False), ("diffusion", False), ("flow", True)])
def test_it_starts_from_the_published_weights_and_loads_without_them(toy_data, tmp_path, monkeypatch, kind, is_frozen):
    create, published = timm.create_model, timm.create_model("test_efficientnet", num_classes=0)
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **k: published if pretrained else create(name, **k)
    )
    flags = ["--policy.vision_backbone=timm/test_efficientnet", "--policy.pretrained_backbone_weights=default"]
    flags += ["--steps=1", "--batch_size=2", *(["--policy.optimizer_lr_backbone=0"] if is_frozen else [])]
    saved = weights(train_toy(toy_data, tmp_path, *flags, policy=kind))
    saved = {name.partition("backbone.model.")[2]: tensor for name, tensor in saved.items()}
    moved = [name for name, tensor in published.state_dict().items() if not torch.equal(tensor, saved[name])]
    assert bool(moved) != is_frozen and not any("bn" in name for name in moved)
    assert (saved["conv_stem.weight"] - published.conv_stem.weight).abs().max() < 0.02

    published = None
    policy, seen = load_policy(tmp_path), []
    stem = next(module for name, module in policy.named_modules() if name.endswith("conv_stem"))
    stem.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    white = {"observation.images.front": torch.full((3, 3, 16, 24), 255, dtype=torch.uint8)}
    policy.select_action(random_observation(policy) | white)
    config = timm.get_pretrained_cfg("test_efficientnet")
    assert seen[0].shape[1:] == config.input_size
    assert seen[0][0, :, 5, 5].tolist() == pytest.approx(
        [(1 - m) / s for m, s in zip(config.mean, config.std, strict=True)], rel=1e-4
    )


def test_which_weights_the_flags_ask_for():
    assert ACTConfig(vision_backbone=" TIMM/Test_ViT").backbone == TimmModel("test_vit", is_pretrained=True)
    assert FlowConfig(vision_backbone="timm/test_vit").backbone == TimmModel("test_vit")
    tagged = {"type": "flow", "vision_backbone": "timm/resnet18.a1_in1k"}
    for given, is_pretrained in ({}, True), ({"pretrained_backbone_weights": None}, False):
        config, _ = resolve_train({"policy": tagged | given})
        assert config.policy.backbone == TimmModel("resnet18.a1_in1k", is_pretrained)
    with pytest.raises(InputError, match="name different weights"):
        ACTConfig(vision_backbone="timm/resnet18.a1_in1k", pretrained_backbone_weights="a2_in1k")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["timm/vit_small_patch14_dino2"], "Did you mean timm/vit_small_patch14_dinov2"),
        (["timm/hf-hub:some/one"], "has no model named"),
        (["timm/test_vit.unknown"], "Its tags are: r160_in1k"),
        (["timm/test_vit", "--policy.backbone_input_size=[8,8]"], "cannot encode RGB images of 8x8"),
        (["timm/test_resnet", "--policy.backbone_input_size=[32,32]"], "spatial softmax needs a map"),
        (["light", "--policy.freeze_batch_norm=false"], "only for --policy.vision_backbone=timm/NAME"),
    ],
)
def test_what_cannot_work_is_refused(toy_data, tmp_path, capsys, flags, message):
    flags = toy_flags(toy_data, tmp_path, f"--policy.vision_backbone={flags[0]}", *flags[1:], policy="flow")
    assert message in refusal(capsys, "train", *flags)
