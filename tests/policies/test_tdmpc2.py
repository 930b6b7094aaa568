"""TD-MPC with TD-MPC2's options. tests/integration has them on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from lerobot_like.errors import InputError
from lerobot_like.policies.lerobot.export import export_policy
from lerobot_like.policies.tdmpc.layers import TwoHotRegression, sample_squashed_gaussian, symexp, symlog
from tests.helpers import random_batch, random_observation, tiny_policy
from tests.integration.conformance import TDMPC2

STATE = {"observation.state": [3]}


def gradients(policy, loss):
    policy.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in policy.named_parameters() if p.grad is not None}


@given(st.floats(-1000, 1000, width=32))
def test_the_best_two_hot_prediction_decodes_to_its_target_within_the_bins(target):
    regression, logits = TwoHotRegression(9, -2.0, 6.0), torch.zeros(9, requires_grad=True)
    regression.loss(logits, torch.tensor(target)).backward()
    two_hot = (logits.softmax(-1) - logits.grad).detach().clamp(min=0)  # The cross-entropy's gradient gives it away.
    assert 1 <= (two_hot > 1e-6).sum() <= 2
    expected = min(max(target, 1 - torch.e**2), torch.e**6 - 1)
    assert regression.value(two_hot.log()).item() == pytest.approx(expected, rel=1e-4, abs=1e-4)


@given(st.floats(1, 3, width=32))
def test_a_smoothed_target_has_its_mean_at_the_value_and_the_deviation_asked_for(position):
    regression = tiny_policy("tdmpc", STATE, num_bins=17, vmin=-2.0, vmax=6.0, bin_smoothing=1.5).model.regression
    logits, target = torch.zeros(17, requires_grad=True), symexp(torch.tensor(position))
    regression.loss(logits, target).backward()
    histogram = (logits.softmax(-1) - logits.grad).detach().clamp(min=0)
    assert regression.value(histogram.log()).item() == pytest.approx(target.item(), rel=1e-3)
    assert (histogram @ (regression.bins - position).square()).sqrt().item() == pytest.approx(0.75, rel=1e-2)


def test_symlog_has_a_slope_of_1_at_0():
    x = torch.tensor([-3.0, 0.0, 3.0], requires_grad=True)
    symlog(x).sum().backward()
    assert x.grad.tolist() == pytest.approx([0.25, 1, 0.25])


def test_the_priors_density_is_that_of_a_gaussian_through_a_tanh_and_stays_finite():
    mean, noise = torch.randn(2, 5, 3)
    action, log_density = sample_squashed_gaussian(torch.cat([mean, torch.zeros(5, 3)], -1), noise)
    expected = TransformedDistribution(Normal(mean, torch.e**-2), TanhTransform()).log_prob(action).sum(-1)
    torch.testing.assert_close(log_density, expected, rtol=0, atol=1e-2)
    assert sample_squashed_gaussian(torch.tensor([[200.0, 50], [-200, -50]]), torch.ones(2, 1))[1].isfinite().all()


def test_a_simnorm_latent_is_groups_that_each_sum_to_1():
    policy = tiny_policy("tdmpc", STATE, **TDMPC2)
    z = policy.model.encode(random_observation(policy))
    for latent in z, policy.model.next(z, torch.zeros(3, 2)):
        torch.testing.assert_close(latent.view(3, 3, 2).sum(1), torch.ones(3, 2))


@pytest.mark.parametrize("name", TDMPC2)
def test_each_option_works_alone_and_is_not_exported_to_lerobot(name, tmp_path):
    policy = tiny_policy("tdmpc", STATE, **{name: TDMPC2[name]})
    trained = gradients(policy, policy(random_batch(policy))["loss"])
    assert trained.keys() == {f"model.{name}" for name, _ in policy.model.named_parameters()}
    assert policy.select_action(random_observation(policy)).shape == (3, 2)
    with pytest.raises(InputError, match=f"--policy.{name}="):
        export_policy(policy, tmp_path / "exported")
    assert not list(tmp_path.iterdir())


def test_the_prior_learns_alone_and_ascends_the_target_q():
    policy = tiny_policy("tdmpc", STATE, **TDMPC2, entropy_coeff=0)
    batch = random_batch(policy)
    assert all(name.startswith("model.policy_head.") for name in gradients(policy, policy(batch)["pi_loss"]))
    policy.model_target.q = lambda z, action: 50 * (action[..., :1] - action[..., 1:]).expand(-1, -1, 3)
    bias = gradients(policy, policy(batch)["pi_loss"])["model.policy_head.6.bias"]
    assert bias[0] < 0 < bias[1]


def test_the_td_target_is_the_smaller_of_two_target_heads_except_at_a_terminal_state():
    policy = tiny_policy("tdmpc", STATE, use_max_entropy_prior=True, discount=0.5)
    policy.model_target.q = lambda z, action: torch.tensor([2.0, 8.0, 4.0]).expand(*z.shape[:2], 3)
    targets = []
    policy.model.q_loss = lambda z, action, target: targets.append(target) or target
    batch = random_batch(policy)
    batch["noise.q_pairs"][:] = torch.tensor([1, 2])
    batch["next.terminal"][:, 2] = True
    policy(batch)
    torch.testing.assert_close(targets[0] - batch["next.reward"], torch.tensor([2.0, 2, 0]).expand(4, 3))


def test_the_gradient_does_not_depend_on_how_the_batch_is_split():
    policy = tiny_policy("tdmpc", STATE, **TDMPC2)
    batch = random_batch(policy)
    parts = [{key: values[part] for key, values in batch.items()} for part in (slice(0, 1), slice(1, 4))]
    split = gradients(policy, 0.25 * policy(parts[0])["loss"] + 0.75 * policy(parts[1])["loss"])
    torch.testing.assert_close(split, gradients(policy, policy(batch)["loss"]))


def test_a_full_turn_of_an_angle_changes_nothing_and_is_not_exported_to_lerobot(tmp_path):
    modes = {"STATE": "MEAN_STD"}
    policy = tiny_policy("tdmpc", STATE, angle_dims=[1], normalization_mapping=modes, use_mpc=False, n_action_repeats=1)
    policy.normalizer.stats("observation.state")["std"].fill_(3.0)
    batch = random_batch(policy)

    def outputs(*turns):
        state = batch["observation.state"] + 2 * torch.pi * torch.tensor(turns)
        action = policy.select_action({"observation.state": state[:, 0]})
        return pytest.approx([policy(batch | {"observation.state": state})["loss"].item(), *action[0].tolist()], 1e-4)

    assert outputs(0, 0, 0).expected == outputs(0, -2, 0)
    assert outputs(0, 0, 0).expected not in (outputs(0, 0.5, 0), outputs(1, 0, 0))
    with pytest.raises(InputError, match="angle_dims"):
        export_policy(policy, tmp_path / "exported")


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({"simnorm_dim": 4}, "latent_dim=8"),
        ({"vmin": 10}, "not below"),
        ({"bin_smoothing": 1.0}, "needs bins"),
        *(({"angle_dims": dims}, "different dimensions") for dims in ([3], [-1], [0, 0])),
    ],
)
def test_settings_that_do_not_fit_are_refused(settings, fix):
    with pytest.raises(InputError, match=fix):
        tiny_policy("tdmpc", STATE, **settings)
