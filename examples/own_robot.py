"""Train on your own robot's data, with no simulator, and export the best checkpoint for LeRobot to run on the robot.

python examples/own_robot.py MY_DATASET

Run `lerobot-like inspect --dataset.root=MY_DATASET` first, to check the dataset for problems.
"""

import argparse

from lerobot_like import export, train

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset", help="LeRobot v2 or v3, ALOHA's HDF5, or Diffusion Policy's zarr")
parser.add_argument("--steps", type=int, default=50_000)
parser.add_argument("--size", type=int, nargs=2, default=[240, 320], help="The height and width to resize images to")
parser.add_argument(
    "--backbone_weights", default="ResNet18_Weights.IMAGENET1K_V1", help="null for random initialization"
)
options = parser.parse_args()

run = train(
    "outputs/own_robot",
    resume="auto",  # After any interruption, run this again.
    steps=options.steps,
    policy={"type": "act", "pretrained_backbone_weights": options.backbone_weights},
    dataset={
        "root": options.dataset,
        "resize": options.size,  # The policy will resize the robot's raw frames in the same way.
        "image_transforms": {"enable": True},
        "eval_split": 0.1,  # With no simulator, it is validated on held-out episodes.
    },
    eval_steps=2000,
    keep_last=2,
)
print(f"{run}/report.html shows the predicted actions beside the recorded ones")
export(run / "checkpoints" / "best", "outputs/own_robot_for_lerobot")
