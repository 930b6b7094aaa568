"""Fitting a chunk to the actions that are already committed."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.features import ACTION, STATE
from lerobot_like.policies.realtime.guidance import guided
from lerobot_like.policies.realtime.overlap import Overlap
from tests.helpers import tiny_policy

SAMPLERS = {
    "flow": ("flow", {}),
    "flow-relative": ("flow", {"use_relative_actions": True}),
    "ddim": ("diffusion", {"noise_scheduler_type": "DDIM"}),
    "ddpm": ("diffusion", {"num_inference_steps": 30}),
    "ddim-sample": ("diffusion", {"noise_scheduler_type": "DDIM", "prediction_type": "sample"}),
    "ddim-velocity": ("diffusion", {"noise_scheduler_type": "DDIM", "prediction_type": "v_prediction"}),
}
SCALE = 50.0


def observation_of(policy, size=3):
    return {STATE: torch.randn(size, 2, 2) if policy.n_obs_steps > 1 else torch.randn(size, 2)}


def policy_of_two_ways(kind, settings):
    """Return a policy whose denoiser is the exact one for data whose normalized chunks are all 0.5, or all -0.5."""
    policy = tiny_policy(kind, {STATE: [2]}, **{"num_inference_steps": 10} | settings).eval()
    unit = {"min": -1.0, "max": 1.0}
    policy.normalizer.set_stats({STATE: unit, ACTION: {"min": 100 - SCALE, "max": 100 + SCALE}})

    def exact(module, inputs, output):
        x_t, timesteps = inputs[0], inputs[1][:, None, None]
        noise = timesteps / 100 if kind == "flow" else (1 - policy.alphas_cumprod[timesteps]).sqrt()
        signal = 1 - noise if kind == "flow" else policy.alphas_cumprod[timesteps].sqrt()
        x_0 = 0.5 * (0.5 * signal * x_t.sum((1, 2), keepdim=True) / noise**2).tanh().expand_as(x_t)
        if kind == "flow":
            return (x_t - x_0) / noise
        if settings.get("prediction_type") == "v_prediction":
            return (signal * x_t - x_0) / noise
        return x_0 if settings.get("prediction_type") == "sample" else (x_t - signal * x_0) / noise

    policy.denoiser.register_forward_hook(exact)
    return policy


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_new_chunk_keeps_to_the_way_that_the_committed_actions_have_taken(sampler):
    policy = policy_of_two_ways(*SAMPLERS[sampler])
    observation, seeds = {STATE: 300 * torch.randn(64, 2, 2)}, range(64)
    old = policy.predict_action_chunk(observation, seeds=range(100, 164))

    def share_that_keeps_to_it(**overlap):
        new = policy.predict_action_chunk(observation, seeds=seeds, **overlap)
        return ((new[:, -1] - old[:, -1]).abs().amax(-1) < SCALE / 10).float().mean().item()

    assert 0.3 < share_that_keeps_to_it() < 0.7
    assert share_that_keeps_to_it(committed_actions=old[:, :3]) > 0.85
    assert share_that_keeps_to_it(committed_actions=old[:, :1], planned_actions=old[:, 1:6]) > 0.85


def test_with_a_stride_the_committed_actions_guide_the_steps_that_are_kept():
    policy = tiny_policy("flow", {STATE: [2]}, action_stride=2).eval()
    with mock.patch("lerobot_like.policies.denoising.policy.guided", return_value=None) as spy:
        policy.predict_action_chunk(observation_of(policy), committed_actions=torch.tensor([[[1.0, 1], [2, 2]]] * 3))
    *_, target, mask = spy.call_args.args
    assert (target[0, :, 0].tolist(), mask[:, 0].tolist()) == ([0, 0, 1, 0, 2, 0, 0, 0], [0, 0, 1, 0, 1, 0, 0, 0])


@pytest.mark.parametrize("kind", ["act", "diffusion", "flow"])
def test_a_chunk_starts_with_the_committed_actions_and_nothing_is_kept(kind):
    policy = tiny_policy(kind, {STATE: [2]}).eval()
    observation, committed = observation_of(policy), torch.rand(3, 2, 2) - 0.5
    plain = policy.predict_action_chunk(observation, seeds=[1, 2, 3])
    fitted = policy.predict_action_chunk(observation, seeds=[1, 2, 3], committed_actions=committed.numpy())
    assert torch.equal(fitted[:, :2], committed) and fitted.shape == plain.shape and not fitted.requires_grad
    assert not torch.equal(fitted[:, 2], plain[:, 2])
    assert all(parameter.grad is None for parameter in policy.parameters())
    with torch.inference_mode():
        again = policy.predict_action_chunk(observation | {"committed_actions": committed}, seeds=[1, 2, 3])
    torch.testing.assert_close(again, fitted)
    alone = policy.predict_action_chunk({STATE: observation[STATE][1:2]}, seeds=[2], committed_actions=committed[1:2])
    torch.testing.assert_close(alone, fitted[1:2], rtol=0, atol=1e-3)
    assert torch.equal(policy.predict_action_chunk(observation, seeds=[1, 2, 3], committed_actions=[]), plain)


def test_a_single_observation_takes_committed_actions_without_a_batch_axis():
    policy = tiny_policy("act", {STATE: [2]}).eval()
    chunk = policy.predict_action_chunk({STATE: np.zeros(2)}, committed_actions=[[1, 2], [3, 4]])
    assert chunk.shape == (8, 2) and chunk[:2].tolist() == [[1, 2], [3, 4]]


def test_the_soft_mask_is_the_papers():
    mask = Overlap(np.zeros((1, 5, 1)), n_committed=2).soft_mask()
    assert mask.tolist() == pytest.approx([1, 1, *(c * (np.e**c - 1) / (np.e - 1) for c in (3 / 4, 2 / 4, 1 / 4))])


@given(st.integers(1, 6), st.integers(0, 20), st.integers(1, 20))
def test_blending_closes_a_gap_in_small_steps_however_short_the_old_plan_is(n_committed, n_planned, n_after):
    new = np.arange(n_committed + n_planned + n_after, dtype=np.float32).reshape(1, -1, 1)
    gaps = (Overlap(new[:, : n_committed + n_planned] + 1, n_committed).blended(new) - new).flatten()
    assert (gaps[:n_committed] == 1).all() and not gaps[3 * n_committed :].any()
    assert (np.diff(gaps) <= 0).all() and np.diff(gaps).min() == pytest.approx(-1 / (2 * n_committed + 1), abs=1e-4)


@pytest.mark.parametrize(
    ("kind", "overlap", "message"),
    [
        ("flow", {"committed_actions": torch.zeros(3, 2, 5)}, r"committed_actions must have shape \(3, steps, 2\)"),
        ("flow", {"committed_actions": torch.zeros(2, 2)}, r"but has \(2, 2\)"),
        ("flow", {"committed_actions": torch.zeros(3, 7, 2)}, "nothing of a chunk of 7"),
        ("act", {"planned_actions": torch.full((3, 1, 2), torch.nan)}, "planned_actions holds a NaN"),
        ("act", {"committed_actions": "forward"}, "real numbers"),
        ("tdmpc", {"committed_actions": torch.zeros(3, 1, 2)}, "takes no committed_actions"),
    ],
)
def test_bad_committed_actions_are_refused(kind, overlap, message):
    policy = tiny_policy(kind, {STATE: [2]}).eval()
    with pytest.raises(InputError, match=message):
        policy.predict_action_chunk(observation_of(policy), **overlap)


def test_the_committed_actions_are_scaled_as_each_step_is():
    policy = tiny_policy("flow", {STATE: [2]}, use_relative_actions=True, normalize_each_step=True).eval()
    policy.normalizer.stats(ACTION)["step_scale"][1] = 0.25
    with mock.patch("lerobot_like.policies.denoising.policy.guided", return_value=None) as spy:
        policy.predict_action_chunk({STATE: torch.zeros(1, 2, 2)}, committed_actions=torch.ones(1, 1, 2))
    assert spy.call_args.args[2][0, 1].tolist() == [4, 4]


@pytest.mark.parametrize(("tau", "weight"), [(0.1, 5.0), (0.5, 2.0)])
def test_the_guidance_weight_is_the_papers(tau, weight):
    """Black et al., Eq. 2, where tau is 0 at noise: min(5, (tau^2 + (1 - tau)^2) / (tau (1 - tau)))."""
    level_at = tiny_policy("flow", {STATE: [2]}).noise_level
    denoiser = guided(lambda x_t, *_: 0 * x_t, level_at, torch.ones(1, 1, 1), torch.ones(1, 1))
    velocity = denoiser(torch.zeros(1, 1, 1), torch.tensor([100 * (1 - tau)]), torch.zeros(1))
    assert velocity.item() == pytest.approx(-weight)
