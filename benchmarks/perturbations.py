"""What all perturbations at once add to an episode, in this process's CPU time, with and without them in turns.

python -m benchmarks.perturbations [--repeats=25]
"""

import argparse
import statistics
import sys
import time
from typing import Any

import torch

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.merge import read_preset
from lerobot_like.config.train import EvalConfig
from lerobot_like.envs import AlohaConfig, EnvConfig, PushTConfig
from lerobot_like.evaluation.evaluator import Evaluator
from lerobot_like.evaluation.strengths import perturbations_of
from lerobot_like.features import ACTION, camera_keys
from lerobot_like.policies import PolicyConfig
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.utils import console
from lerobot_like.utils.settings import build

TARGET = 0.05
# The environment, and the actions executed from each chunk. Observing at every step is the worst case.
CASES: dict[str, tuple[EnvConfig, int]] = {
    "the quickstart": (AlohaConfig("AlohaTransferCube-v0", 100, "pixels_agent_pos", 96, 128, "fast"), 50),
    "aloha's state, observed at every step": (AlohaConfig("AlohaInsertion-v0", 64, "environment_state_agent_pos"), 1),
    "PushT's pixels, observed at every step": (PushTConfig(episode_length=20), 1),
}


def overheads(env: EnvConfig, n_action_steps: int, repeats: int) -> list[float]:
    """The policy is the quickstart's network. It holds still, so that both sides simulate the same motion."""
    env.check_machine()
    settings = read_preset("quickstart")["policy"] | {"n_action_steps": n_action_steps}
    config: Any = build(PolicyConfig, settings)  # type: ignore[type-abstract]
    policy, simulator = config.fitted_to(env.features(), "the environment").make(), env.make()
    simulator.start(0)
    policy.normalizer.stats(ACTION)["mean"].copy_(torch.from_numpy(simulator.idle_action()))
    policy.normalizer.stats(ACTION)["std"].zero_()

    images: dict[str, Any] = {"image_shift": 3, "brightness": 0.25} if camera_keys(env.features()) else {}
    perturbations = perturbations_of(EvalConfig(state_noise=0.1, action_delay=1, **images), policy, env)
    with console.muted():
        evaluator = Evaluator(
            env, EvalConfig(n_episodes=5, n_videos=0), DeviceEnv(torch.device("cpu")), StopRequest(), 0
        )

    def seconds(is_perturbed: bool) -> float:
        started = time.process_time()
        evaluator.score(policy, perturbations if is_perturbed else None)
        return time.process_time() - started

    seconds(True)
    pairs = [{side: seconds(side) for side in (turn % 2 == 0, turn % 2 == 1)} for turn in range(repeats)]
    return [pair[True] / pair[False] - 1 for pair in pairs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=25)
    repeats, medians = parser.parse_args().repeats, []
    for name, (env, n_action_steps) in CASES.items():
        low, median, high = statistics.quantiles(overheads(env, n_action_steps, repeats))
        print(f"{name}: {median:+.1%} (quartiles {low:+.1%} to {high:+.1%}); the target is under {TARGET:.0%}")
        medians.append(median)
    return 0 if max(medians) < TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
