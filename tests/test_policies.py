"""What holds for every policy."""

import pytest
import torch
from safetensors.torch import load_file

from lerobot_like import load_policy
from lerobot_like.backends.config import OptimizerConfig
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.backends.updater import Updater, UpdateRule
from lerobot_like.training.evaluation import Evaluator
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


@pytest.mark.parametrize("kind", TINY_POLICIES)
@pytest.mark.parametrize(("data", "env"), [("aloha_data", ALOHA), ("aloha_state_data", FROM_STATE)])
def test_it_trains_on_aloha_and_its_checkpoint_scores_as_it_did_then(request, tmp_path, kind, data, env):
    flags = [*env, *SHORT_EVAL, "--eval.n_videos=0", "--steps=2", "--ema.decay=0.5"]
    run = train_toy(request.getfixturevalue(data), tmp_path / "run", *flags, policy=kind)
    again = ["--eval.n_episodes=3", "--eval.batch_size=2", "--eval.n_videos=0", f"--output_dir={tmp_path}/score"]
    assert run_here("eval", f"--policy.path={run}", *again) == 0
    during, after = (
        read_json(path / "eval_info.json")["per_episode"] for path in (run / "eval/000002", tmp_path / "score")
    )
    assert during == after and len(after) == 3


@pytest.mark.parametrize("kind", ["diffusion", "tdmpc"])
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
def test_the_target_network_and_the_average_move_once_per_step_by_exactly_their_share(micro_batch_size):
    policy = tiny_policy("tdmpc", INPUTS)
    rule = UpdateRule(OptimizerConfig(lr=0.1), micro_batch_size=micro_batch_size, ema_decay=0.75)
    updater = Updater(policy, DeviceEnv(torch.device("cpu")), rule)
    for _ in range(3):
        before = updater.weights()
        updater.step(random_batch(policy))
        after = updater.weights()
        assert largest_gap(before, after) > 1e-2
        for name, live in policy.model.named_parameters():
            target, average = f"model_target.{name}", f"model.{name}"
            torch.testing.assert_close(after[target], 0.9 * before[target] + 0.1 * live, rtol=0, atol=1e-6)
            torch.testing.assert_close(after[average], 0.75 * before[average] + 0.25 * live, rtol=0, atol=1e-6)


def test_a_step_that_fp16_skips_moves_neither():
    policy = tiny_policy("tdmpc", {"observation.state": [3]})
    updater = Updater(
        policy, DeviceEnv(torch.device("cpu")), UpdateRule(OptimizerConfig(lr=0.1), precision="fp16", ema_decay=0.5)
    )
    before, batch = updater.weights(), random_batch(policy)
    assert not updater.step(batch | {"next.reward": batch["next.reward"] * 1e4})["grad_norm"].isfinite()
    assert largest_gap(before, updater.weights()) == 0


def test_the_average_is_what_is_loaded_and_evaluated_and_does_not_steer_training(aloha_data, tmp_path, monkeypatch):
    scored, score = [], Evaluator.score
    monkeypatch.setattr(Evaluator, "score", lambda self, policy: scored.append(policy) or score(self, policy))
    flags = [*ALOHA, *SHORT_EVAL, "--eval.n_videos=0", "--steps=2", "--save_freq=1"]
    plain = train_toy(aloha_data, tmp_path / "plain", *flags, policy="act")
    averaged = train_toy(aloha_data, tmp_path / "averaged", *flags, "--ema.decay=0.9", policy="act")
    name = "model.action_head.weight"
    assert torch.equal(
        load_file(averaged / "checkpoints/last/training_state/updater.safetensors")[f"weights/{name}"],
        weights(plain)[name],
    )
    for policy in load_policy(averaged), scored[-1]:
        torch.testing.assert_close(
            policy.state_dict()[name], 0.9 * weights(averaged, "000001")[name] + 0.1 * weights(plain)[name]
        )


@pytest.mark.parametrize("kind", ["diffusion", "tdmpc"])
def test_resuming_is_exact_with_an_average(toy_data, tmp_path, kind):
    flags = ["--ema.decay=0.8", "--log_freq=2", "--scheduler.num_decay_steps=6"]
    whole = train_toy(toy_data, tmp_path / "whole", *flags, "--steps=6", policy=kind)
    parts = train_toy(toy_data, tmp_path / "parts", *flags, "--steps=3", policy=kind)
    assert run_here("train", "--resume=true", f"--output_dir={parts}", "--steps=6") == 0
    assert_same_bits(whole, parts)
