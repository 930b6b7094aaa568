"""The spatiogram backbone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like.errors import InputError
from lerobot_like.policies.networks.spatiogram import spatiogram
from tests.helpers import random_batch, tiny_policy

SETTINGS = {"vision_backbone": "spatiogram", "normalization_mapping": {"VISUAL": "IDENTITY"}}
INPUTS = {"observation.image": [3, 18, 25], "observation.state": [3]}


def one_colours_features(mask):
    rows, columns = mask.nonzero()
    x, y = np.linspace(-1, 1, mask.shape[1])[columns], np.linspace(-1, 1, mask.shape[0])[rows]
    dx, dy = x - x.mean(), y - y.mean()
    variance = x.var() + y.var() + 0.05**2
    axis = (x.var() - y.var()) / variance, 2 * np.mean(dx * dy) / variance
    skew = [2 * np.mean(dx ** (3 - power) * dy**power) / variance**1.5 for power in range(4)]
    return min(100 * mask.mean(), 1) ** 2 * np.array([3 * mask.mean() ** 0.5, x.mean(), y.mean(), *axis, *skew])


@given(st.integers(2, 30), st.integers(2, 30), st.integers(0, 2**32))
def test_each_bin_has_the_moments_of_its_own_pixels(height, width, seed):
    generator = np.random.default_rng(seed)
    images = generator.choice([0, 63, 64, 127, 128, 191, 192, 255], size=(2, 3, height, width))
    for image, features in zip(images, spatiogram(torch.from_numpy(images).float() / 255), strict=True):
        masks = (np.tensordot([16, 4, 1], image // 64, 1) == index for index in range(64))
        expected = [one_colours_features(mask) if mask.any() else np.zeros(9) for mask in masks]
        np.testing.assert_allclose(features, expected, atol=1e-5)


def test_a_small_shape_keeps_its_precision_in_a_corner_and_in_mixed_precision():
    mask = np.zeros((240, 320), bool)
    mask[200:210, 270:318] = mask[210:238, 280:292] = True
    images = torch.from_numpy(mask).float().expand(1, 3, -1, -1)
    with torch.autocast("cpu", torch.bfloat16):
        np.testing.assert_allclose(spatiogram(images)[0, -1], one_colours_features(mask), atol=1e-5)


@pytest.mark.parametrize("kind", ["act", "diffusion", "flow"])
def test_each_policy_trains_its_projection(kind):
    policy = tiny_policy(kind, INPUTS, **SETTINGS)
    policy(random_batch(policy))["loss"].backward()
    own = [parameter for name, parameter in policy.named_parameters() if "backbone" in name]
    assert len(own) == 2 and all(parameter.grad.abs().sum() > 0 for parameter in own)


def test_normalized_images_are_refused():
    with pytest.raises(InputError, match=r"--policy\.normalization_mapping\.VISUAL=IDENTITY"):
        tiny_policy("flow", INPUTS, vision_backbone="spatiogram")
