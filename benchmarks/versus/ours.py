"""Our probes: the work that is timed inside one process."""

import contextlib
import dataclasses
import os

from benchmarks.onnx_latency import camera_observation
from benchmarks.versus.probing import (
    BATCH_SIZE,
    CHUNK_SIZE,
    random_observation,
    run_probes,
    seconds_per_call,
    seconds_per_sample,
)
from lerobot_like import load_dataset, load_policy
from lerobot_like.backends import open_devices
from lerobot_like.config.train import EvalConfig, TrainConfig
from lerobot_like.envs import AlohaConfig
from lerobot_like.evaluation.evaluator import Evaluator
from lerobot_like.policies.onnx.runner import ExportedPolicy
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.training.data_loader import DataLoader
from lerobot_like.utils.settings import build


def loading(root, n_batches, n_obs_steps, n_workers, cache):
    if n_obs_steps == 1:
        policy = {"type": "act", "chunk_size": CHUNK_SIZE}
    else:
        policy = {"type": "diffusion", "n_obs_steps": n_obs_steps, "horizon": CHUNK_SIZE}
    config = build(TrainConfig, {"policy": policy, "batch_size": BATCH_SIZE, "num_workers": n_workers})
    dataset = load_dataset(root, cache=cache)
    config = dataclasses.replace(config, policy=config.policy.fitted_to(dataset.features, "the dataset"))
    dataset.fill_cache(config.policy.input_features)
    loader = DataLoader(dataset, None, None, config, range(1, 10**6), open_devices(device="cpu"), StopRequest())
    with contextlib.closing(loader):
        return seconds_per_sample(loader, n_batches)


def inference(folder):
    policy = load_policy(folder)
    observation = random_observation(policy.config.input_features)

    def predict():
        policy.reset()
        policy.select_action(observation)

    return seconds_per_call(predict)


def exported_inference(folder):
    exported = ExportedPolicy(folder, n_threads=int(os.environ["OMP_NUM_THREADS"]))
    observation = camera_observation(exported.description)
    return seconds_per_call(lambda: exported.predict_action_chunk(observation))


def evaluation(folder, task):
    policy = load_policy(folder)
    config = EvalConfig(n_episodes=1, batch_size=1, n_videos=0)
    evaluator = Evaluator(AlohaConfig(task=task), config, open_devices(device="cpu"), StopRequest())
    actions = []
    select_action = policy.select_action

    def recording_select_action(observation):
        actions.append(select_action(observation))
        return actions[-1]

    policy.select_action = recording_select_action
    seconds = evaluator.evaluate(policy).seconds
    return {"seconds": seconds, "actions": [action[0].tolist() for action in actions]}


if __name__ == "__main__":
    run_probes(
        {"loading": loading, "inference": inference, "exported_inference": exported_inference, "evaluation": evaluation}
    )
