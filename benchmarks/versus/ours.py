"""Our side of what is timed inside one process."""

import contextlib

from benchmarks.versus.probing import BATCH, observation_for, seconds_per_call, seconds_per_sample, serve
from lerobot_like import load_dataset, load_policy
from lerobot_like.backends import open_devices
from lerobot_like.envs import AlohaConfig
from lerobot_like.settings import build
from lerobot_like.training.batches import Batches
from lerobot_like.training.config import EvalConfig, TrainConfig
from lerobot_like.training.evaluation import Evaluator


def loading(root, n_batches, n_moments, n_workers, cache):
    policy = {"type": "act"} if n_moments == 1 else {"type": "diffusion", "n_obs_steps": n_moments, "horizon": 100}
    config = build(TrainConfig, {"policy": policy, "batch_size": BATCH, "num_workers": n_workers})
    dataset = load_dataset(root, cache=cache)
    config.policy = config.policy.fitted_to(dataset.features, "the dataset")
    dataset.fill_cache(config.policy.input_features)
    with contextlib.closing(Batches(dataset, config).stream(range(1, 10**6), open_devices(device="cpu"))) as batches:
        return seconds_per_sample(batches, n_batches)


def acting(folder):
    policy = load_policy(folder)
    observation = observation_for(policy.config.input_features)

    def plan():
        policy.reset()
        policy.select_action(observation)

    return seconds_per_call(plan)


def evaluation(folder, task):
    env, policy = AlohaConfig(task=task), load_policy(folder)
    evaluator = Evaluator(env, EvalConfig(n_episodes=1, batch_size=1, n_videos=0), open_devices(device="cpu"))
    actions, choose = [], policy.select_action
    policy.select_action = lambda observation: actions.append(choose(observation)) or actions[-1]
    return {"seconds": evaluator.score(policy).seconds, "actions": [action[0].tolist() for action in actions]}


serve({"loading": loading, "acting": acting, "evaluation": evaluation})
