"""Print the scripted experts' success rates, and the time of a step with and without rendering."""

import argparse
import itertools
import timeit

from lerobot_like import make_env

TASKS = "AlohaTransferCube-v0", "AlohaInsertion-v0"


def score_expert(task: str, seeds: range) -> None:
    env = make_env("aloha", task=task, obs_type="environment_state_agent_pos")
    succeeded = held = 0
    for seed in seeds:
        env.start(seed)
        goal_met = [env.advance(action).success for action in itertools.islice(env.expert(), env.config.episode_length)]
        succeeded, held = succeeded + any(goal_met), held + goal_met[-1]
    print(f"{task}: the expert succeeded in {succeeded} of {len(seeds)} seeds, and held the goal in {held}")


def time_step(label: str, env) -> None:
    env.reset(seed=0)
    action = env.action_space.sample() * 0
    seconds = sorted(timeit.repeat(lambda: env.step(action), number=1, repeat=31))[15]
    print(f"{label}: {1000 * seconds:.1f} ms per step (median of 31)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--n_seeds", type=int, default=200)
    n_seeds = parser.parse_args().n_seeds
    for task in TASKS:
        score_expert(task, range(n_seeds))
    time_step("state only", make_env("aloha", task=TASKS[0], obs_type="environment_state_agent_pos"))
    for quality, (height, width) in itertools.product(("stock", "fast"), ((480, 640), (96, 128))):
        size = {"observation_height": height, "observation_width": width}
        time_step(f"{quality} {height}x{width}", make_env("aloha", task=TASKS[0], render_quality=quality, **size))

    from gym_aloha.env import AlohaEnv  # Imported after make_env has selected the OpenGL backend.

    upstream = AlohaEnv("transfer_cube", obs_type="pixels_agent_pos")
    time_step("gym-aloha itself", upstream)
    upstream._env.physics.free()


if __name__ == "__main__":
    main()
