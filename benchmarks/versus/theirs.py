"""LeRobot's side of what is timed inside one process, through its own classes. Its Python runs this."""

import itertools

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata
from lerobot.envs import make_env, make_env_config, make_env_pre_post_processors
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.scripts.lerobot_eval import eval_policy

from benchmarks.versus.probing import BATCH, CHUNK, observation_for, seconds_per_call, seconds_per_sample, serve


def loading(root, n_batches, n_moments, n_workers, cache):
    meta = LeRobotDatasetMetadata("local/data", root=root)
    windows = {"action": range(1 - n_moments, 1 - n_moments + CHUNK)}
    if n_moments > 1:
        windows |= dict.fromkeys([*meta.camera_keys, "observation.state"], range(1 - n_moments, 1))
    offsets = {key: [row / meta.fps for row in rows] for key, rows in windows.items()}
    dataset = LeRobotDataset("local/data", root=root, delta_timestamps=offsets, return_uint8=True)  # As it trains.
    loader = torch.utils.data.DataLoader(dataset, BATCH, shuffle=True, num_workers=n_workers)
    return seconds_per_sample(itertools.chain.from_iterable(itertools.repeat(loader)), n_batches)


def load(folder):
    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, config=config).eval()
    return policy, *make_pre_post_processors(config, folder)


def acting(folder):
    policy, before, after = load(folder)
    observation = observation_for(policy.config.input_features)

    def plan():
        policy.reset()
        with torch.inference_mode():
            after(policy.select_action(before(observation)))

    return seconds_per_call(plan)


def evaluation(folder, task):
    policy, before, after = load(folder)
    config, actions = make_env_config("aloha", task=task), []
    (env,) = [env for suite in make_env(config, n_envs=1, use_async_envs=False).values() for env in suite.values()]
    step = env.step
    env.step = lambda action: actions.append(action[0].tolist()) or step(action)
    around_env = make_env_pre_post_processors(env_cfg=config, policy_cfg=policy.config)
    score = eval_policy(env, policy, *around_env, before, after, n_episodes=1, start_seed=1000)
    return {"seconds": score["aggregated"]["eval_s"], "actions": actions}


if __name__ == "__main__":
    serve({"loading": loading, "acting": acting, "evaluation": evaluation})
