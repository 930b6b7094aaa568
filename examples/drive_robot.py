"""Drive a simulated robot from a policy server, at the rate of the policy's dataset. It imports no torch.

python examples/drive_robot.py ws://127.0.0.1:8000 [--seconds=8] [--size HEIGHT WIDTH]

For a real robot, replace `robot` with your own driver. docs/deploying.md has the steps before this one.
"""

import argparse
import time

from lerobot_like import make_env
from lerobot_like.serving.client import PolicyClient, ServerLate

parser = argparse.ArgumentParser()
parser.add_argument("url")
parser.add_argument("--seconds", type=float, default=8)
parser.add_argument("--size", type=int, nargs=2, default=(96, 128), help="the camera's; by default the quickstart's")
arguments = parser.parse_args()

camera = {"observation_height": arguments.size[0], "observation_width": arguments.size[1], "render_quality": "fast"}
with make_env("aloha", task="AlohaTransferCube-v0", **camera) as robot, PolicyClient(arguments.url) as client:
    observation, _ = robot.reset(seed=0)
    action = client.select_action(observation)  # The first call waits for its chunk.
    n_steps, n_late, has_succeeded = round(arguments.seconds * client.fps), 0, False
    started = time.monotonic()
    for step in range(1, n_steps + 1):
        observation, _, _, _, info = robot.step(action)
        has_succeeded |= info["is_success"]
        try:
            action = client.select_action(observation)  # ServerGone ends the program. A real robot must stop safely.
        except ServerLate:
            n_late += 1
            action = observation["observation.state"]  # These actions are joint positions, so this holds still.
        time.sleep(max(0, started + step / client.fps - time.monotonic()))
    rate = n_steps / (time.monotonic() - started)

print(f"{n_steps} steps at {rate:.1f} Hz, of {client.fps:g}; {n_late} with no action; success: {has_succeeded}")
