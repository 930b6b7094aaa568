"""Train and evaluate from Python, and then roll out the policy by hand. No optional dependency is needed.

python examples/from_python.py [STEPS]
"""

import sys

import torch

from lerobot_like import evaluate, load_policy, make_env, train

# Keyword arguments are the command's flags, and a group is a dict.
run = train(
    "outputs/from_python",
    preset="tdmpc-pendulum",
    steps=int(sys.argv[1]) if sys.argv[1:] else 6000,
    eval_freq=0,
)
result = evaluate(run, run / "score", eval={"n_episodes": 2, "n_videos": 0})
print(f"average return {result['overall']['avg_sum_reward']:.0f}")

policy = load_policy(run)
env = make_env("gym", task="Pendulum-v1")
policy.reset()
observation, _ = env.reset(seed=0)
episode_return = 0.0
done = False
while not done:
    action = policy.select_action({key: torch.from_numpy(value)[None] for key, value in observation.items()})
    observation, reward, terminated, truncated, _ = env.step(action[0].numpy())
    episode_return += reward
    done = terminated or truncated
print(f"by hand: return {episode_return:.0f}")
