"""Each policy learns a small problem, judged by its actions. Values are far from unit scale, as a robot's are."""

import math

import numpy as np
import pytest
import torch

from lerobot_like.policies import PolicyConfig
from lerobot_like.utils.settings import build
from tests.helpers import TINY_POLICIES

STATE = "observation.state"
CENTER, RADIUS = 200.0, 50.0
TURN = math.pi / 4  # Per step. An action that comes one step late or early is then 0.77 radii off.


def make_policy(kind, size, **settings):
    features = {
        "input_features": {STATE: {"type": "STATE", "shape": [size]}},
        "output_features": {"action": {"type": "ACTION", "shape": [size]}},
    }
    return build(PolicyConfig, TINY_POLICIES[kind] | features | settings).make()


def stats(center, radius):
    return {"mean": center, "std": radius, "min": center - radius, "max": center + radius}


def train(policy, sample_batch, n_steps, lr, batch_size=32):
    generator = np.random.default_rng(torch.initial_seed())
    optimizer = torch.optim.Adam([p for p in policy.parameters() if p.requires_grad], lr, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, n_steps)
    for _ in range(n_steps):
        batch = sample_batch(policy.config.windows(), batch_size)
        for key, offsets in policy.config.windows().items():
            if offsets is not None:
                batch[f"{key}_is_pad"] = torch.zeros(batch_size, len(offsets), dtype=torch.bool)
                batch[f"{key}_valid_steps"] = torch.full((batch_size,), float(len(offsets)))
        noise = policy.config.draw_noise(generator, batch_size)
        optimizer.zero_grad()
        policy(batch | {key: torch.from_numpy(values) for key, values in noise.items()})["loss"].backward()
        optimizer.step()
        schedule.step()
        if hasattr(policy, "update"):
            policy.update()
    policy.eval()


def on_circle(angles):
    return CENTER + RADIUS * torch.stack([angles.cos(), angles.sin()], dim=-1)


def circling_demonstrations(windows, batch_size):
    """A point goes round a circle. The state is its position, and the action is its next position."""
    angles = 2 * math.pi * torch.rand(batch_size, 1)
    actions = on_circle(angles + TURN * (torch.tensor(windows["action"]) + 1))
    if windows[STATE] is None:
        return {STATE: on_circle(angles[:, 0]), "action": actions}
    has_past = torch.rand(batch_size, 1) < 0.7  # At an episode's start, the first observation is repeated.
    return {STATE: on_circle(angles + TURN * torch.tensor(windows[STATE]) * has_past), "action": actions}


def imitation_error(kind, n_steps, lr, **settings):
    """Train a policy, let it drive the point for two chunks, and return its mean distance from the expert in radii."""
    policy = make_policy(kind, 2, n_action_steps=3, **settings)
    policy.normalizer.set_stats(dict.fromkeys([STATE, "action"], stats(CENTER, RADIUS)))
    train(policy, circling_demonstrations, n_steps, lr)
    angles = torch.linspace(0, 2 * math.pi, 32)
    position = on_circle(angles)
    policy.reset(range(32))
    errors = []
    for step in range(1, 7):
        position = policy.select_action({STATE: position})
        errors.append((position - on_circle(angles + TURN * step)).norm(dim=-1) / RADIUS)
    return torch.stack(errors).mean().item()


def act_error():
    return imitation_error("act", 250, 5e-3, chunk_size=4, pre_norm=True, kl_weight=1.0)


def diffusion_error():
    sampler = {"noise_scheduler_type": "DDIM", "num_train_timesteps": 20, "num_inference_steps": 10}
    return imitation_error("diffusion", 200, 1e-2, horizon=4, down_dims=[32], kernel_size=3, **sampler)


def random_pushes(windows, batch_size):
    """A point on a line is pushed at random. The reward is minus its distance from the center before the push."""
    actions = RADIUS / 2 * (2 * torch.rand(batch_size, len(windows["action"]), 1) - 1)
    start = CENTER + RADIUS * (2 * torch.rand(batch_size, 1, 1) - 1)
    states = torch.cat([start, start + actions.cumsum(1)], dim=1)
    # No action changes its own step's reward, so only a policy that looks ahead can do better than chance.
    rewards = -(states[:, :-1, 0] - CENTER).abs() / RADIUS
    return {STATE: states, "action": actions, "next.reward": rewards, "next.terminal": rewards > 0}


def tdmpc_errors(**options):
    """Train on random pushes, and return the final distance from the center in radii, with planning and without."""
    sizes = {"mlp_dim": 32, "q_ensemble_size": 2, "horizon": 2, "n_gaussian_samples": 64, "n_elites": 8}
    objective = {"discount": 0.7, "consistency_coeff": 2.0, "value_coeff": 0.5, "advantage_scaling": 6.0}
    modes = {"STATE": "MIN_MAX"}
    policy = make_policy("tdmpc", 1, n_action_repeats=1, normalization_mapping=modes, **sizes, **objective | options)
    policy.normalizer.set_stats({STATE: stats(CENTER, RADIUS), "action": stats(0.0, RADIUS / 2)})
    train(policy, random_pushes, 250, 4e-3, batch_size=64)
    errors = []
    for use_mpc in True, False:
        policy.config.use_mpc = use_mpc
        position = CENTER + RADIUS * torch.tensor([[-1.0], [-0.8], [0.8], [1.0]]).repeat(4, 1)
        policy.reset(range(16))
        for _ in range(6):
            position = position + policy.select_action({STATE: position})
        errors.append((position - CENTER).abs().mean().item() / RADIUS)
    return errors


def test_act_learns_to_imitate():
    assert act_error() < 0.3


def test_diffusion_learns_to_imitate():
    assert diffusion_error() < 0.4


@pytest.mark.parametrize("denoiser", ["mlp", pytest.param("transformer", marks=pytest.mark.slow)])
def test_flow_learns_to_imitate(denoiser):
    sizes = {"horizon": 4, "hidden_dim": 32, "cond_dim": 32, "num_layers": 1, "num_inference_steps": 5}
    assert imitation_error("flow", 200, 1e-2, denoiser=denoiser, **sizes) < 0.3


def test_tdmpc_learns_to_reach_a_goal_from_random_actions():
    assert tdmpc_errors() == pytest.approx([0, 0], abs=0.3)  # Standing still gives 0.9.


@pytest.mark.parametrize("bin_smoothing", [None, 0.75])
def test_tdmpc_learns_it_with_the_options_of_tdmpc2_too(bin_smoothing):
    bins = {"num_bins": 21, "vmin": -2.0, "vmax": 2.0, "bin_smoothing": bin_smoothing}
    errors = tdmpc_errors(**bins, use_max_entropy_prior=True, simnorm_dim=3, consistency_coeff=20.0)
    assert errors == pytest.approx([0, 0], abs=0.3)
