"""Random shifts, and noise on the state."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lerobot_like.datasets.config import DatasetConfig, ImageTransformsConfig
from lerobot_like.datasets.sampling import augment
from lerobot_like.datasets.sampling.augmenter import Augmenter
from lerobot_like.datasets.sampling.order import rank_slice
from lerobot_like.features import ENV_STATE, IMAGE, STATE, Feature
from lerobot_like.policies.act.policy import ACTPolicy
from tests.helpers import assert_same_bits, refusal, run_here, toy_flags, train_toy, write_dataset

INPUTS = {IMAGE: Feature("VISUAL", (3, 6, 8)), STATE: Feature("STATE", (2,)), ENV_STATE: Feature("ENV", (2,))}
NOTHING = dict.fromkeys(("brightness", "contrast", "saturation", "hue", "crop"), 0)
SHIFTS = ["--dataset.image_transforms.enable=true", "--dataset.image_transforms.shift=2"]


def plain_batch(size):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (size, 2, 6, 8, 3), generator=generator, dtype=torch.uint8).movedim(-1, -3)
    return {IMAGE: images, STATE: torch.zeros(size, 2, 2), ENV_STATE: torch.zeros(size, 2, 2)}


def augmented(size, step=1, part=slice(None), noise=(0, 0), **transforms):
    images = ImageTransformsConfig(**{"enable": True} | NOTHING | transforms)
    config = DatasetConfig(image_transforms=images, state_noise=noise[0], environment_state_noise=noise[1])
    augmenter, batch = Augmenter(config, INPUTS), {key: values[part] for key, values in plain_batch(size).items()}
    batch |= augmenter.draw(batch, 7, step, size, part)
    augmenter.transform_images(batch)
    augmenter.add_state_noise(batch, {key: torch.full((2,), share) for key, share in config.noise_shares.items()})
    assert batch.keys() == INPUTS.keys()
    return batch


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(-9, 9), st.integers(-9, 9), st.floats(0, 2)), min_size=1, max_size=3), st.booleans()
)
def test_a_shift_is_a_crop_of_the_padded_image_on_a_cpu_and_on_an_accelerator(samples, has_history):
    images = plain_batch(len(samples))[IMAGE]
    images = images if has_history else images[:, 0]
    offsets, gains = torch.tensor([row[:2] for row in samples]), torch.tensor([row[2] for row in samples])
    padded = np.pad(images.numpy(), [(0, 0)] * (images.ndim - 2) + [(9, 9)] * 2, mode="edge")
    crops = [image[..., 9 - y : 15 - y, 9 - x : 17 - x] for image, (y, x, _) in zip(padded, samples, strict=True)]
    moved = torch.from_numpy(np.stack(crops))
    lit = torch.stack([(image * gain).round().clamp(0, 255) for image, gain in zip(moved, gains, strict=True)]).byte()
    for shift in augment.shift, augment._shift_together:
        assert torch.equal(shift(images, offsets, None), moved)
        assert torch.equal(shift(images, offsets, gains), lit)
        assert shift(images, offsets, gains).movedim(-3, -1).is_contiguous()


def test_every_offset_within_the_limit_is_drawn_and_no_other():
    plain, moved = plain_batch(100)[IMAGE], augmented(100, shift=1)[IMAGE]
    matches = {
        offset: (augment.shift(plain, torch.tensor([offset] * 100)) == moved).flatten(1).all(1)
        for offset in itertools.product((-1, 0, 1), repeat=2)
    }
    assert all(match.any() for match in matches.values()) and sum(matches.values()).tolist() == [1] * 100
    assert torch.equal(augmented(100, shift=1, enable=False)[IMAGE], plain)


def test_each_augmentation_leaves_the_draws_of_the_others_alone():
    both = augmented(20, shift=2, brightness=0.4, noise=(1, 1))
    offsets = Augmenter(DatasetConfig(image_transforms=ImageTransformsConfig(True, shift=2)), INPUTS).draw(
        both, 7, 1, 20, slice(None)
    )[f"{IMAGE}_shift"]
    lit_by_the_matrix = augmented(20, brightness=0.4)[IMAGE]
    assert (augment.shift(lit_by_the_matrix, offsets).float() - both[IMAGE]).abs().mean() < 1e-3
    assert torch.equal(augmented(20, shift=2, hue=0.3)[IMAGE], augment.shift(augmented(20, hue=0.3)[IMAGE], offsets))
    alone = augmented(20, noise=(0, 1))
    assert torch.equal(alone[ENV_STATE], both[ENV_STATE]) and not alone[STATE].any()
    assert len(torch.cat([both[STATE], both[ENV_STATE]]).unique()) == 2 * both[STATE].numel()


@settings(max_examples=20)
@given(world_size=st.integers(1, 4), extra=st.integers(4, 8), step=st.integers(1, 1000))
def test_a_sample_gets_the_same_on_any_number_of_processes_and_another_at_the_next_step(world_size, extra, step):
    size, strengths = world_size + extra, {"shift": 3, "brightness": 0.2, "noise": (0.1, 0.2)}
    whole, following = augmented(size, step, **strengths), augmented(size, step + 1, **strengths)
    parts = [augmented(size, step, rank_slice(size, rank, world_size), **strengths) for rank in range(world_size)]
    for key in INPUTS:
        assert torch.equal(torch.cat([part[key] for part in parts]), whole[key])
        assert not torch.equal(whole[key], following[key])


def test_noise_is_a_share_of_each_dimensions_deviation_and_validation_gets_none(tmp_path, monkeypatch):
    def with_two_states(row):  # Each dimension is its scale or minus that, so the noise is all that differs from it.
        sign = np.sign(row[STATE][0])
        return row | {STATE: sign * np.float32([1, 100, 0]), ENV_STATE: sign * np.float32([10])}

    def spy(policy, batch):
        seen[policy.training].append(torch.cat([batch[STATE], batch[ENV_STATE]], 1).abs())
        return forward(policy, batch)

    seen, forward = {True: [], False: []}, ACTPolicy.forward
    monkeypatch.setattr(ACTPolicy, "forward", spy)
    data = write_dataset(tmp_path / "data", [200, 10], cameras=(), edit=with_two_states)
    flags = "--dataset.state_noise=0.1", "--dataset.environment_state_noise=0.02", "--dataset.eval_episodes=[1]"
    train_toy(data, tmp_path / "run", *flags, "--steps=2", "--batch_size=300")
    assert torch.cat(seen[True]).std(0).tolist() == pytest.approx([0.1, 10, 0, 0.2], rel=0.12)
    assert torch.cat(seen[False]).unique(dim=0).tolist() == [[1, 100, 0, 10]]


def test_a_run_resumes_exactly_with_its_images_on_the_device_and_keeps_its_strengths(toy_data, tmp_path, capsys):
    flags = *SHIFTS, "--dataset.state_noise=0.3", "--log_freq=1"
    whole = train_toy(toy_data, tmp_path / "whole", *flags, "--steps=3")
    run = train_toy(toy_data, tmp_path / "resumed", *flags, "--steps=1")
    resume = "train", "--resume=true", f"--output_dir={run}", "--steps=3"
    assert "--dataset.state_noise was 0.3" in refusal(capsys, *resume, "--dataset.state_noise=0")
    assert run_here(*resume, "--dataset.on_device=true") == 0
    assert_same_bits(whole, run)


def test_what_cannot_apply_is_named(toy_data, tmp_path, capsys):
    too_far = toy_flags(toy_data, tmp_path, SHIFTS[0], "--dataset.image_transforms.shift=16")
    assert "shift=16 could move all of" in refusal(capsys, "train", *too_far)
    train_toy(toy_data, tmp_path, SHIFTS[1], "--dataset.environment_state_noise=1", "--steps=1")
    warnings = capsys.readouterr().err
    assert "shift=2 is unused without --dataset.image_transforms.enable=true" in warnings
    assert "--dataset.environment_state_noise is unused: the policy reads only" in warnings
