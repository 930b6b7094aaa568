"""The spatial-softmax backbone."""

import pytest
import torch

from lerobot_like.config.load import resolve_train
from lerobot_like.errors import InputError
from lerobot_like.policies.networks.backbones import make_backbone
from tests.helpers import TINY_POLICIES, random_batch, tiny_policy


def test_a_keypoint_is_the_position_of_its_heatmaps_peak():
    backbone, channels = make_backbone("spatial_softmax", n_keypoints=2)
    with torch.no_grad():
        for parameter in backbone.parameters():
            parameter.zero_()
        for keypoint, colour in enumerate(([1, -1, 0], [0, -1, 1])):  # Red and blue.
            backbone.patches.weight[keypoint] = torch.tensor(colour)[:, None, None]
            backbone.heatmaps.weight[keypoint, keypoint, 1, 1] = 1
    images = torch.zeros(1, 3, 20, 36)  # 5 by 9 cells.
    images[0, 0, 0:4, 24:28] = 1
    images[0, 2, 12:16, 2:6] = 1  # Half in each of two cells.
    keypoints = backbone(images)
    assert keypoints.shape == (1, channels, 1, 1)
    assert (keypoints.flatten() / 5).tolist() == pytest.approx([0.5, -0.875, -1, 0.5], abs=1e-4)


def test_act_does_not_look_for_its_resnets_weights_unless_they_are_named():
    policy = {"type": "act", "vision_backbone": "spatial_softmax"}
    assert resolve_train({"policy": policy})[0].policy.pretrained_backbone_weights is None
    named = policy | {"pretrained_backbone_weights": "a1_in1k"}
    assert resolve_train({"policy": named})[0].policy.pretrained_backbone_weights == "a1_in1k"


def test_an_image_smaller_than_a_patch_is_refused():
    with pytest.raises(InputError, match="at least 4x4 pixels, but got 3x16"):
        make_backbone("spatial_softmax")[0](torch.zeros(1, 3, 3, 16))


@pytest.mark.parametrize("kind", [kind for kind in TINY_POLICIES if "vision_backbone" in TINY_POLICIES[kind]])
def test_each_policy_trains_all_of_it(kind):
    policy = tiny_policy(
        kind, {"observation.image": [3, 18, 25], "observation.state": [3]}, vision_backbone="spatial_softmax"
    )
    policy(random_batch(policy))["loss"].backward()
    own = {name: parameter for name, parameter in policy.named_parameters() if "heatmaps" in name or "patches" in name}
    assert len(own) == 3
    for parameter in own.values():
        assert parameter.grad.abs().sum() > 0 and parameter.grad.stride() == parameter.stride()
