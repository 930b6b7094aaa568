"""--dataset.mirror."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lerobot_like.datasets import statistics
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.mirror import FLIPS, VectorMirror, check_mirror
from lerobot_like.datasets.sampling import augment
from lerobot_like.datasets.sampling.augmenter import Augmenter
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, IMAGE, STATE, Feature
from lerobot_like.fitting.mirror import with_mirror
from tests.helpers import PENDULUM, assert_same_bits, refusal, run_here, train_toy, weights

INPUTS = {IMAGE: Feature("VISUAL", (3, 4, 4)), STATE: Feature("STATE", (3,))}
MIRROR = {IMAGE: " Left_Right", STATE: "x1, x0, 10 - x2", ACTION: "-x0, X1"}


@settings(max_examples=30)
@given(st.floats(-1e6, 1e6), st.sampled_from(["", " "]))
def test_terms_are_read_as_arithmetic(offset, space):
    text = f"{offset}{space}-{space}x1,{space}{offset}-x0, {offset} + x3, {-offset}+x2, -x4, +x5"
    x = np.arange(6.0) + 1
    expected = [offset - x[1], offset - x[0], offset + x[3], -offset + x[2], -x[4], x[5]]
    assert VectorMirror.parse(STATE, text)(x).tolist() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({STATE: "x1, x0, 2x2"}, "has '2x2' for observation.state"),
        ({STATE: "x1, x0, 1e999-x2"}, "has '1e999-x2'"),
        ({STATE: "x1, x0, x3"}, "reads x3"),
        ({STATE: "x1, x2, x0"}, "does not give x0 back"),
        ({STATE: "-x1, x0, x2"}, "does not give x0 back"),
        ({STATE: "x0, x1, 1 + x2"}, "does not give x2 back"),
        ({STATE: "x1, x0"}, "each of the 3 dimensions of observation.state, but has 2"),
        ({ACTION: "none"}, "dimensions of action, but has none"),
        ({IMAGE: "x0"}, "how to flip observation.image"),
        ({IMAGE: "diagonal"}, "needs a square image"),
    ],
)
def test_what_is_no_mirror_of_these_features_is_refused(change, message):
    features = INPUTS | {IMAGE: Feature("VISUAL", (3, 4, 6)), ACTION: Feature("ACTION", (2,))}
    check_mirror(MIRROR, features)
    with pytest.raises(InputError, match=message):
        check_mirror(MIRROR | change, features)


@pytest.mark.parametrize("is_cpu", [True, False])
def test_each_flip_moves_a_pixel_where_its_name_says(is_cpu):
    images = torch.zeros(2, 2, 4, 4, 3, dtype=torch.uint8).movedim(-1, -3)
    images[..., 0, 1] = torch.tensor([1, 2, 3])
    places = {"none": (0, 1), "left_right": (0, 2), "up_down": (3, 1), "diagonal": (1, 0), "anti_diagonal": (2, 3)}
    for name, flip in FLIPS.items():
        expected = images.clone()
        expected[1] = 0
        expected[1, ..., *places[name]] = torch.tensor([1, 2, 3])
        with mock.patch.object(torch.Tensor, "is_cpu", is_cpu):
            assert torch.equal(augment.flip(images, torch.tensor([False, True]), *flip), expected)


def test_half_of_the_samples_are_mirrored_in_every_key_however_the_batch_is_split():
    plain = {IMAGE: torch.randint(256, (200, 2, 3, 4, 4)).byte(), STATE: torch.randn(200, 2, 3)}
    plain[ACTION] = torch.randn(200, 5, 2)

    def augmented(part):
        augmenter, batch = Augmenter(DatasetConfig(mirror=MIRROR), INPUTS), {key: plain[key][part] for key in plain}
        batch |= augmenter.draw(batch, 7, 1, 200, part)
        augmenter.transform_images(batch)
        return batch

    whole, last_rank = augmented(slice(None)), augmented(slice(150, 200))
    is_mirrored = whole[ACTION][:, 0, 0] != plain[ACTION][:, 0, 0]
    assert 80 < is_mirrored.sum() < 120 and whole.keys() == plain.keys()
    x0, x1, x2 = plain[STATE].unbind(-1)
    mirrored = {IMAGE: plain[IMAGE].flip(-1), STATE: torch.stack([x1, x0, 10 - x2], -1)}
    for key, values in (mirrored | {ACTION: plain[ACTION] * torch.tensor([-1, 1])}).items():
        assert torch.equal(whole[key][is_mirrored], values[is_mirrored])
        assert torch.equal(whole[key][~is_mirrored], plain[key][~is_mirrored])
        assert torch.equal(last_rank[key], whole[key][150:])


def test_statistics_are_those_of_the_data_and_its_mirror_image():
    states = np.random.default_rng(0).normal([5, 1, 2], [0, 3, 1], (50, 3))
    pooled = with_mirror({STATE: statistics.column_stats(states)}, DatasetConfig(mirror=MIRROR))[STATE]
    both = np.concatenate([states, states[:, [1, 0, 2]] * [1, 1, -1] + [0, 0, 10]])
    for name, values in statistics.column_stats(both).items():
        np.testing.assert_allclose(pooled[name], values)


def test_a_mirrored_run_resumes_exactly_and_keeps_its_mirror(toy_data, tmp_path, capsys):
    mirror = "--dataset.mirror={observation.images.front: up_down, observation.state: 'x1,x0,x2', action: '8-x0,x1'}"
    whole = train_toy(toy_data, tmp_path / "whole", mirror, "--log_freq=1", "--steps=2")
    assert weights(whole)["normalizer.action.mean"][0] == pytest.approx(4)
    run = train_toy(toy_data, tmp_path / "resumed", mirror, "--log_freq=1", "--steps=1")
    resume = "train", "--resume=true", f"--output_dir={run}", "--steps=2"
    assert "--dataset.mirror" in refusal(capsys, *resume, "--dataset.mirror=null")
    assert run_here(*resume, "--dataset.on_device=true") == 0
    assert_same_bits(whole, run)


def test_the_statistics_of_random_episodes_are_mirrored_too(tmp_path):
    mirror = "--dataset.mirror={observation.state: 'x0,-x1,-x2', action: '-x0'}"
    stats = weights(train_toy(None, tmp_path, *PENDULUM, mirror, "--steps=1", "--eval_freq=0", policy="tdmpc"))
    low, high = (stats[f"normalizer.observation/state.{name}"][1:] for name in ("min", "max"))
    assert torch.equal(low, -high) and high.all()
