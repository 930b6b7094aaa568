"""Constants are computed once, and never outlive what they were computed from."""

import copy

import pytest
import torch
from torch import nn

from lerobot_like.policies.networks.backbones import FoldedConv, FrozenBatchNorm
from tests.helpers import counting_operations, random_batch, tiny_policy

IMAGES = torch.linspace(-1, 1, 48).view(1, 3, 4, 4)


def test_acts_second_pass_recomputes_no_constant():
    policy = tiny_policy("act", {"observation.image": [3, 20, 28]}, vision_backbone="resnet18")
    batch = random_batch(policy)
    with counting_operations() as first:
        first_loss = policy(batch)["loss"]
    with counting_operations() as second:
        second_loss = policy(batch)["loss"]
    assert first["rsqrt"] == 20
    assert second["rsqrt"] == second["sin"] == 0
    assert torch.equal(first_loss, second_loss)


def folded_block():
    norm = FrozenBatchNorm(4)
    return nn.Sequential(FoldedConv(nn.Conv2d(3, 4, 1, bias=False), norm), norm)


def assert_is_batch_norm(block):
    conv, norm = block
    images = IMAGES.to(conv.weight.dtype)
    features = nn.functional.conv2d(images, conv.weight)
    expected = nn.functional.batch_norm(features, norm.running_mean, norm.running_var, norm.weight, norm.bias)
    torch.testing.assert_close(block(images), expected)


def other_state(block):
    return {name: torch.rand_like(tensor) + 0.5 for name, tensor in block.state_dict().items()}


CHANGES = {
    "loaded": lambda block: block.load_state_dict(other_state(block)),
    "assigned": lambda block: block.load_state_dict(other_state(block), assign=True),
    "written in place": lambda block: block.state_dict()["1.running_var"].mul_(2),
    "given other data": lambda block: setattr(block[1].bias, "data", torch.rand(4)),  # As FSDP moves a buffer.
    "converted": lambda block: block.double(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_frozen_batch_norm_is_seen_also_in_a_copy(change):
    block = folded_block()
    for _ in range(3):
        assert_is_batch_norm(block)
        duplicate = copy.deepcopy(block)
        for each in block, duplicate:
            CHANGES[change](each)
            assert_is_batch_norm(each)


def test_inference_mode_leaves_nothing_that_training_cannot_use():
    block = folded_block()
    with torch.inference_mode():
        assert_is_batch_norm(block)
        made_there = folded_block()
    block(IMAGES).sum().backward()
    with torch.no_grad():
        assert_is_batch_norm(made_there)
