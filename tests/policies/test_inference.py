"""`predict_action_chunk`, and the checks on what goes into a policy and what comes out."""

import dataclasses

import numpy as np
import pytest
import torch

from lerobot_like import InputError, RunError
from lerobot_like.features import STATE
from lerobot_like.utils.columns import Column, TrainedOn
from tests.helpers import TINY_POLICIES, random_observation, tiny_policy

CAMERA = "observation.images.front"
INPUTS = {STATE: [3], CAMERA: [3, 16, 24]}


@pytest.fixture(scope="module")
def act():
    return tiny_policy("act", INPUTS, n_action_steps=1).eval()


def stacked(steps):
    return steps[0] if len(steps) == 1 else {key: torch.stack([step[key] for step in steps], 1) for key in steps[0]}


@pytest.mark.parametrize("kind", TINY_POLICIES)
def test_a_chunk_starts_with_what_select_action_plays_and_leaves_no_state(kind):
    policy = tiny_policy(kind, INPUTS).eval()
    observation = random_observation(policy)
    history = stacked([observation] * policy.n_obs_steps)
    torch.manual_seed(1)
    chunk = policy.predict_action_chunk(history)
    torch.manual_seed(1)
    assert torch.equal(policy.select_action(observation), chunk[:, 0])

    def episode(interrupts):
        policy.reset([1, 2, 3])
        for _ in range(5):
            yield policy.select_action(observation)
            if interrupts:
                policy.predict_action_chunk(history)

    assert torch.equal(torch.stack([*episode(True)]), torch.stack([*episode(False)]))


@pytest.mark.parametrize("kind", ["diffusion", "tdmpc"])
def test_a_rows_chunk_follows_from_its_own_seed(kind):
    policy = tiny_policy(kind, INPUTS).eval()
    history = stacked([random_observation(policy) for _ in range(policy.n_obs_steps)])
    together = policy.predict_action_chunk(history, seeds=[7, 8, 9])
    row = {key: values[1:2] for key, values in history.items()}
    torch.testing.assert_close(policy.predict_action_chunk(row, seeds=[8]), together[1:2], rtol=0, atol=1e-4)
    assert (policy.predict_action_chunk(row, seeds=[5]) - together[1:2]).abs().max() > 1e-2
    with pytest.raises(InputError, match="1 seed for a batch of 3"):
        policy.predict_action_chunk(history, seeds=[1])


def test_given_noise_decides_the_chunk_and_is_checked():
    policy = tiny_policy("diffusion", INPUTS).eval()
    history = stacked([random_observation(policy), random_observation(policy)])
    noise = {name: torch.randn(3, *shape) for name, shape in policy.noise_shapes().items()}
    chunk = policy.predict_action_chunk(history, **noise)
    assert chunk.shape == (3, 7, 2)
    assert torch.equal(
        policy.predict_action_chunk(history | {name: each.numpy() for name, each in noise.items()}), chunk
    )
    for name, values in noise.items():
        assert not torch.equal(policy.predict_action_chunk(history, **noise | {name: -values}), chunk)
        with pytest.raises(InputError, match=f"the {name} must have shape"):
            policy.predict_action_chunk(history, **{name: values[:2]})
        with pytest.raises(InputError, match=f"{name} holds a NaN"):
            policy.predict_action_chunk(history, **{name: values * torch.nan})


def test_a_history_is_never_made_up_and_act_takes_no_noise(act):
    policy = tiny_policy("diffusion", INPUTS).eval()
    with pytest.raises(InputError, match=r"as \(batch, 2, 3\), but got \(3, 3\)\. The axis of 2 holds"):
        policy.predict_action_chunk(random_observation(policy))
    with pytest.raises(InputError, match="takes no noise"):
        act.predict_action_chunk(random_observation(act), noise=torch.zeros(3, 8, 2))


def test_an_image_may_come_in_any_of_a_cameras_forms(act):
    observation = random_observation(act)
    expected = act.predict_action_chunk(observation)
    frames = np.ascontiguousarray(observation[CAMERA].numpy().transpose(0, 2, 3, 1))
    read_only = np.frombuffer(frames.tobytes(), np.uint8).reshape(frames.shape)
    from_bgr = frames[..., ::-1].copy()[..., ::-1]
    for form in frames, read_only, from_bgr, frames / 255, frames.astype(">i4"), frames.tolist(), torch.tensor(frames):
        torch.testing.assert_close(act.predict_action_chunk(observation | {CAMERA: form}), expected)


def test_an_observation_without_a_batch_axis_gets_actions_without_one():
    policy = tiny_policy("act", INPUTS).eval()
    batch = random_observation(policy, 1)
    single = {STATE: batch[STATE][0].numpy(), CAMERA: batch[CAMERA][0].movedim(0, -1).numpy()}
    chunk = policy.predict_action_chunk(batch)[0]
    torch.testing.assert_close(policy.predict_action_chunk(single), chunk)
    torch.testing.assert_close(torch.stack([policy.select_action(single), policy.select_action({})]), chunk[:2])


BAD_VALUES = [
    (STATE, np.array([[0, np.nan, 0]] * 3), "NaN"),
    (STATE, np.full((3, 3), -np.inf, np.float16), "infinite"),
    (STATE, np.full((3, 3), 1e300), "infinite"),
    (STATE, np.zeros((3, 4)), r"as \(batch, 3\), but got \(3, 4\)"),
    (STATE, np.zeros(3), "same leading axes"),
    (STATE, np.zeros((0, 3)), r"but got \(0, 3\)"),
    (STATE, np.zeros((3, 3), complex), "real numbers"),
    (CAMERA, np.zeros((2, 16, 24, 3), np.uint8), "batch size is 3"),
    (CAMERA, np.zeros((3, 24, 16, 3), np.uint8), r"as \(batch, 3, 16, 24\)"),
    (CAMERA, np.zeros((3, 16, 24, 4), np.uint8), r"but got \(3, 16, 24, 4\)"),
    (CAMERA, np.full((3, 16, 24, 3), 200, np.float32), "float32 with values from 200 to 200"),
    (CAMERA, np.full((3, 16, 24, 3), -0.5), "float from 0 to 1"),
    (CAMERA, np.full((3, 16, 24, 3), 4000, np.int32), "uint8 from 0 to 255"),
    (CAMERA, np.full((3, 16, 24, 3), np.nan), "NaN"),
    (CAMERA, np.ones((3, 16, 24, 3), bool), "is bool"),
]


@pytest.mark.parametrize(("key", "values", "message"), BAD_VALUES)
def test_a_bad_value_is_refused_by_its_key(act, key, values, message):
    for method in act.select_action, act.predict_action_chunk, act.normalized_inputs:
        for form in values, torch.from_numpy(values):
            with pytest.raises(InputError, match=message) as refusal:
                method(random_observation(act) | {key: form})
            assert key in str(refusal.value)


@pytest.mark.parametrize("values", [None, "text", [[1, 2, 3], [1]], {"a": 1}])
def test_what_is_no_array_is_refused(act, values):
    with pytest.raises(InputError, match=f"{STATE} must"):
        act.select_action(random_observation(act) | {STATE: values})


def test_a_nan_is_refused_only_in_the_dimensions_that_are_read():
    policy = tiny_policy("act", {STATE: [2]}).eval()
    data = TrainedOn(10, columns={STATE: ["joints[0,2]"]}, recorded={"joints": Column((3,))})
    policy.config = dataclasses.replace(policy.config, trained_on=data)
    built = policy.predict_action_chunk({STATE: [[1, 2]]})
    assert torch.equal(policy.predict_action_chunk({"joints": [[1, np.nan, 2]]}), built)
    with pytest.raises(InputError, match="joints holds a NaN"):
        policy.predict_action_chunk({"joints": [[1, 0, np.nan]]})


def test_a_non_finite_action_is_never_returned():
    policy = tiny_policy("act", INPUTS).eval()
    policy.model.action_head.bias.data[1] = torch.inf
    for method in policy.predict_action_chunk, policy.select_action, policy.select_action:
        with pytest.raises(RunError, match="NaN or infinite action"):
            method(random_observation(policy))
