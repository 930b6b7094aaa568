"""On the same weights, inputs and noise, our actions, losses and gradients are LeRobot 0.7.1's."""

import numpy as np
import pytest
import torch
from torch.nn.utils import get_total_norm

from tests.policies.lerobot_reference import CASES, lerobots_results, make_case, our_results, sketch, stored_results


def assert_same_actions_and_loss(ours, theirs):
    torch.testing.assert_close(ours.actions, theirs.actions, rtol=0, atol=1e-4)
    assert ours.loss == pytest.approx(theirs.loss, rel=1e-5)
    assert ours.gradients.keys() == theirs.gradients.keys()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_against_stored_results(name):
    ours, theirs = our_results(make_case(name)), stored_results(name)
    assert_same_actions_and_loss(ours, theirs)
    total_norm = np.linalg.norm(list(theirs.gradients.values()))
    for key, expected in theirs.gradients.items():
        # Another CPU rounds differently, which can flip a ReLU or a max pooling in a ResNet.
        tolerance = 5e-2 if ".backbone." in key else 1e-3
        error = np.linalg.norm(sketch(key, ours.gradients[key]) - expected)
        assert error <= tolerance * np.linalg.norm(expected) + 1e-6 * total_norm, key


@pytest.mark.slow
def test_against_lerobot_itself(tmp_path, lerobot_python):
    for name, theirs in lerobots_results(lerobot_python, tmp_path):
        ours = our_results(make_case(name))
        assert_same_actions_and_loss(ours, theirs)
        error = get_total_norm([ours.gradients[key] - expected for key, expected in theirs.gradients.items()])
        relative_error = error / get_total_norm(theirs.gradients.values())
        print(name, relative_error)
        assert relative_error < 1e-3, name
