"""What holds for every policy."""

import pytest
import torch
from safetensors.torch import load_file

from lerobot_like import load_policy
from lerobot_like.backends.config import OptimizerConfig
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.updater import Updater, UpdateRule
from lerobot_like.policies.common.chunk_player import ChunkPlayer
from lerobot_like.policies.common.episode_noise import EpisodeNoise
from lerobot_like.policies.policy import ChunkingPolicy
from tests.helpers import (
    ALOHA,
    SHORT_EVAL,
    TINY_POLICIES,
    assert_same_bits,
    largest_gap,
    random_batch,
    random_observation,
    read_json,
    run_here,
    tiny_policy,
    train_toy,
    weights,
)

INPUTS = {"observation.state": [3], "observation.image": [3, 16, 24]}
FROM_STATE = [*ALOHA, "--env.obs_type=environment_state_agent_pos"]


@pytest.fixture(scope="module")
def aloha_state_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("aloha") / "data"
    assert run_here("record", *FROM_STATE, "--n_episodes=1", f"--output_dir={root}") == 0
    return root


@pytest.fixture
def take_actions(monkeypatch):
    """A function that returns, as one vector, all the actions that any policy has chosen since its last call."""
    actions = []
    pop_action = ChunkPlayer.pop_action

    def recording_pop_action(self):
        actions.append(pop_action(self))
        return actions[-1]

    def take():
        taken = torch.cat(actions).flatten()
        actions.clear()
        return taken

    monkeypatch.setattr(ChunkPlayer, "pop_action", recording_pop_action)
    return take


@pytest.mark.slow
@pytest.mark.parametrize("kind", TINY_POLICIES)
@pytest.mark.parametrize(("data", "env"), [("aloha_data", ALOHA), ("aloha_state_data", FROM_STATE)])
def test_a_checkpoint_acts_on_aloha_as_the_policy_did_in_training(request, tmp_path, take_actions, kind, data, env):
    """Episodes this short end before any contact and score 0 with any weights, so their actions are compared."""
    flags = [*env, *SHORT_EVAL, "--eval.n_videos=0", "--steps=2", "--save_freq=1", "--ema.decay=0.5"]
    run = train_toy(request.getfixturevalue(data), tmp_path / "run", *flags, policy=kind)
    in_training = take_actions()
    assert len(in_training) == 3 * 12 * 14  # Episodes, steps and joints.

    def evaluate(checkpoint):
        flags = ["--eval.n_episodes=3", "--eval.batch_size=2", "--eval.n_videos=0"]
        policy_path = f"--policy.path={run}/checkpoints/{checkpoint}"
        assert run_here("eval", policy_path, *flags, f"--output_dir={tmp_path}/{checkpoint}") == 0
        return take_actions()

    assert torch.equal(evaluate("000002"), in_training)
    assert not torch.equal(evaluate("000001"), in_training)
    episodes = read_json(tmp_path / "000002/eval_info.json")["per_episode"]
    assert episodes == read_json(run / "eval/000002/eval_info.json")["per_episode"]


@pytest.mark.parametrize("kind", TINY_POLICIES)
def test_predicting_a_chunk_has_no_state(kind):
    policy = tiny_policy(kind, INPUTS).eval()
    history = [policy.normalized_inputs(random_observation(policy)) for _ in range(policy.config.n_obs_steps)]
    first = policy.predict_chunk(history, EpisodeNoise([1, 2, 3]))
    assert policy.needs_observation
    policy.select_action(random_observation(policy))
    assert torch.equal(policy.predict_chunk(history, EpisodeNoise([1, 2, 3])).actions, first.actions)


@pytest.mark.parametrize("kind", ["diffusion", "flow", "tdmpc"])
def test_an_episodes_noise_follows_from_its_seed_alone(kind):
    policy = tiny_policy(kind, INPUTS).eval()
    observation = random_observation(policy)

    def actions(seeds, rows):
        policy.reset(seeds)
        return torch.stack([policy.select_action({k: v[rows] for k, v in observation.items()}) for _ in range(6)], 1)

    together = actions([7, 8, 9], [0, 1, 2])
    torch.testing.assert_close(actions([8], [1]), together[1:2], rtol=0, atol=1e-4)
    assert (actions([5], [1]) - together[1:2]).abs().max() > 1e-2


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_the_target_network_and_the_ema_move_once_per_step_at_their_own_rates(micro_batch_size):
    policy = tiny_policy("tdmpc", INPUTS)
    rule = UpdateRule(OptimizerConfig(lr=0.1), micro_batch_size=micro_batch_size, ema_decay=0.75)
    updater = Updater(policy, DeviceEnv(torch.device("cpu")), rule)
    for _ in range(3):
        before = updater.weights()
        updater.step(random_batch(policy))
        after = updater.weights()
        assert largest_gap(before, after) > 1e-2
        for name, online in policy.model.named_parameters():
            target, average = f"model_target.{name}", f"model.{name}"
            torch.testing.assert_close(after[target], 0.9 * before[target] + 0.1 * online, rtol=0, atol=1e-6)
            torch.testing.assert_close(after[average], 0.75 * before[average] + 0.25 * online, rtol=0, atol=1e-6)


def test_a_step_that_fp16_skips_moves_neither_the_target_network_nor_the_ema():
    policy = tiny_policy("tdmpc", {"observation.state": [3]})
    updater = Updater(
        policy, DeviceEnv(torch.device("cpu")), UpdateRule(OptimizerConfig(lr=0.1), precision="fp16", ema_decay=0.5)
    )
    before, batch = updater.weights(), random_batch(policy)
    assert not updater.step(batch | {"next.reward": batch["next.reward"] * 1e4})["grad_norm"].isfinite()
    assert largest_gap(before, updater.weights()) == 0


@pytest.mark.slow
def test_the_ema_is_what_is_loaded_and_evaluated_and_does_not_affect_training(aloha_data, tmp_path, monkeypatch):
    evaluated = []
    reset = ChunkingPolicy.reset
    monkeypatch.setattr(ChunkingPolicy, "reset", lambda self, seeds: evaluated.append(self) or reset(self, seeds))
    flags = [*ALOHA, *SHORT_EVAL, "--eval.n_videos=0", "--steps=2", "--save_freq=1"]
    plain = train_toy(aloha_data, tmp_path / "plain", *flags, policy="act")
    averaged = train_toy(aloha_data, tmp_path / "averaged", *flags, "--ema.decay=0.9", policy="act")
    name = "model.action_head.weight"
    assert torch.equal(
        load_file(averaged / "checkpoints/last/training_state/updater.safetensors")[f"weights/{name}"],
        weights(plain)[name],
    )
    for policy in load_policy(averaged), evaluated[-1]:
        torch.testing.assert_close(
            policy.state_dict()[name], 0.9 * weights(averaged, "000001")[name] + 0.1 * weights(plain)[name]
        )


@pytest.mark.parametrize("kind", ["diffusion", "flow", "tdmpc"])
@pytest.mark.slow
def test_resuming_is_exact_with_an_ema(toy_data, tmp_path, kind):
    flags = ["--ema.decay=0.8", "--log_freq=2", "--scheduler.num_decay_steps=6"]
    uninterrupted = train_toy(toy_data, tmp_path / "uninterrupted", *flags, "--steps=6", policy=kind)
    resumed = train_toy(toy_data, tmp_path / "resumed", *flags, "--steps=3", policy=kind)
    assert run_here("train", "--resume=true", f"--output_dir={resumed}", "--steps=6") == 0
    assert_same_bits(uninterrupted, resumed)
