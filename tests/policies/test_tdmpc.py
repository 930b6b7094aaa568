import pytest
import torch

from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.tdmpc.planner import Planner
from tests.helpers import random_batch, random_observation, tiny_policy

STATE = {"observation.state": [3]}


@pytest.mark.parametrize("cameras", [[], [[3, 5, 70]], [[3, 48, 64], [3, 39, 39]]])
def test_the_loss_runs_on_the_meta_device_with_images_of_any_shape(cameras):
    policy = tiny_policy("tdmpc", STATE | {f"observation.images.{n}": shape for n, shape in enumerate(cameras)})
    assert policy.select_action(random_observation(policy)).shape == (3, 2)
    policy.to("meta")({key: values.to("meta") for key, values in random_batch(policy).items()})["loss"].backward()
    assert all(parameter.grad is not None for parameter in policy.model.parameters())
    assert all(parameter.grad is None for parameter in policy.model_target.parameters())


def test_the_td_target_does_not_bootstrap_from_a_terminal_state():
    policy = tiny_policy("tdmpc", STATE)
    batch = random_batch(policy)

    def q_loss(is_terminal, next_value):
        policy.model.value_head[-1].bias.data.fill_(next_value)
        return policy(batch | {"next.terminal": torch.full((4, 3), is_terminal)})["Q_value_loss"].item()

    assert q_loss(True, 0.0) == q_loss(True, 5.0)
    assert q_loss(False, 0.0) < q_loss(False, 5.0)


def test_padding_does_not_reach_the_loss():
    policy = tiny_policy("tdmpc", STATE)
    batch = random_batch(policy)
    changed = dict(batch)
    for key in "observation.state", "action", "next.reward":
        changed[key] = batch[key].clone()
        changed[key][batch[f"{key}_is_pad"]] = 0.123
    assert policy(changed)["loss"].item() == pytest.approx(policy(batch)["loss"].item(), rel=1e-6)


class LineWorld:
    """A world model whose latent is a position on a line. The first action moves it, and the reward peaks at 0."""

    def next(self, latent, action):
        return latent + action[..., :1]

    def reward(self, latent, action):
        return -20 * self.next(latent, action)[..., 0].abs()

    def q(self, latent, action):
        return torch.zeros(*latent.shape[:-1], 3)

    def policy_head(self, latent):
        return torch.zeros(*latent.shape[:-1], 2)


def test_the_planner_finds_each_episodes_best_plan():
    config = tiny_policy("tdmpc", STATE, n_gaussian_samples=256, n_elites=16, cem_iterations=6).config
    plans, _ = Planner(config, LineWorld(), EpisodeNoise([1, 2, 3])).plan(torch.tensor([[1.5], [-2.5], [0.0]]))
    torch.testing.assert_close(plans[..., 0], torch.tensor([[-1, -0.5, 0], [1, 1, 0.5], [0, 0, 0]]), rtol=0, atol=0.1)


def test_a_trajectorys_value_is_penalized_by_the_q_heads_standard_deviation():
    config = tiny_policy("tdmpc", STATE, uncertainty_regularizer_coeff=2.0, discount=0.5, min_std=0).config
    world = LineWorld()
    world.q = lambda latent, action: torch.tensor([3.0, 3.0, 3.0]) + action[..., 1:] * torch.tensor([-1.0, 0, 1])
    planner = Planner(config, world, EpisodeNoise([1]))
    rewards, final_z = planner._rollout(torch.zeros(1, 1), torch.tensor([[[[0, 1.0]] * 3]]))
    value = rewards + planner._terminal_value(final_z)
    assert value.item() == pytest.approx(-2 * (1 + 0.5 + 0.25) + 0.125 * 3)


@pytest.mark.parametrize(
    ("settings", "planning_steps"), [({}, [0, 2, 4]), ({"n_action_repeats": 1, "n_action_steps": 3}, [0, 3])]
)
def test_an_action_is_repeated_or_a_plan_is_followed(settings, planning_steps):
    policy = tiny_policy("tdmpc", STATE, **settings)
    needed, actions = [], []
    for _ in range(6):
        needed.append(policy.needs_observation)
        actions.append(policy.select_action(random_observation(policy)))
    assert [step for step in range(6) if needed[step]] == planning_steps
    assert torch.equal(actions[0], actions[1]) == (not settings)


def test_the_target_network_keeps_its_momentums_share_of_itself():
    policy = tiny_policy("tdmpc", STATE, target_model_momentum=0.9)
    target, model = (next(each.parameters()) for each in (policy.model_target, policy.model))
    expected = 0.9 * target + 0.1 * model.detach()
    policy.update()
    torch.testing.assert_close(target, expected)
