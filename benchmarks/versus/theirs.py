"""LeRobot's probes: the work that is timed inside one process, through its own classes and in its own Python."""

import itertools

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.datasets import LeRobotDataset, LeRobotDatasetMetadata
from lerobot.envs import make_env, make_env_config, make_env_pre_post_processors
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.scripts.lerobot_eval import eval_policy

from benchmarks.versus.probing import (
    BATCH_SIZE,
    CHUNK_SIZE,
    random_observation,
    run_probes,
    seconds_per_call,
    seconds_per_sample,
)


def loading(root, n_batches, n_obs_steps, n_workers, cache):
    meta = LeRobotDatasetMetadata("local/data", root=root)
    windows = {"action": range(1 - n_obs_steps, 1 - n_obs_steps + CHUNK_SIZE)}
    if n_obs_steps > 1:
        windows |= dict.fromkeys([*meta.camera_keys, "observation.state"], range(1 - n_obs_steps, 1))
    offsets = {key: [row / meta.fps for row in rows] for key, rows in windows.items()}
    dataset = LeRobotDataset("local/data", root=root, delta_timestamps=offsets, return_uint8=True)  # As in training.
    loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=n_workers)
    return seconds_per_sample(itertools.chain.from_iterable(itertools.repeat(loader)), n_batches)


def load(folder):
    config = PreTrainedConfig.from_pretrained(folder)
    policy = get_policy_class(config.type).from_pretrained(folder, config=config).eval()
    return policy, *make_pre_post_processors(config, folder)


def inference(folder):
    policy, preprocessor, postprocessor = load(folder)
    observation = random_observation(policy.config.input_features)

    def predict():
        policy.reset()
        with torch.inference_mode():
            postprocessor(policy.select_action(preprocessor(observation)))

    return seconds_per_call(predict)


def evaluation(folder, task):
    policy, preprocessor, postprocessor = load(folder)
    config = make_env_config("aloha", task=task)
    (env,) = [env for suite in make_env(config, n_envs=1, use_async_envs=False).values() for env in suite.values()]
    actions = []
    step = env.step

    def recording_step(action):
        actions.append(action[0].tolist())
        return step(action)

    env.step = recording_step
    env_processors = make_env_pre_post_processors(env_cfg=config, policy_cfg=policy.config)
    result = eval_policy(env, policy, *env_processors, preprocessor, postprocessor, n_episodes=1, start_seed=1000)
    return {"seconds": result["aggregated"]["eval_s"], "actions": actions}


if __name__ == "__main__":
    run_probes({"loading": loading, "inference": inference, "evaluation": evaluation})
