"""Starting `lerobot-like serve`, and a small policy for it."""

import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CAMERA, STATE, N_JOINTS = "observation.images.top", "observation.state", 14


@contextmanager
def served(policy: Path, *flags: str) -> Iterator[tuple[str, int]]:
    """Yield the server's URL and its process id. It must stop cleanly afterwards."""
    command = [sys.executable, "-m", "lerobot_like.scripts.serve", f"--policy.path={policy}", "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = next(filter(None, (re.search(r"ws://[\d.:]+", line) for line in server.stdout)), None)
            if found is None:
                sys.exit("the server did not start")
            yield found[0], server.pid
        finally:
            server.terminate()
    if server.returncode != 128 + signal.SIGTERM:
        sys.exit(f"the server ended with status {server.returncode}")


def save_small_policy(folder: Path, image_size: tuple[int, int], **settings: object):
    """Save and return an ACT with one camera and random weights, whose own time hides little of the server's."""
    import torch

    from lerobot_like.policies import PolicyConfig
    from lerobot_like.policies.storage import save_policy
    from lerobot_like.utils.settings import build

    inputs = {CAMERA: {"type": "VISUAL", "shape": [3, *image_size]}, STATE: {"type": "STATE", "shape": [N_JOINTS]}}
    features = {"input_features": inputs, "output_features": {"action": {"type": "ACTION", "shape": [N_JOINTS]}}}
    sizes = {"dim_model": 16, "n_heads": 2, "dim_feedforward": 32, "n_encoder_layers": 1, "use_vae": False}
    backbone = {"vision_backbone": "light", "pretrained_backbone_weights": None}
    torch.manual_seed(0)
    policy = build(PolicyConfig, features | sizes | backbone | settings).make().eval()
    save_policy(folder, policy.config, {name: each.contiguous() for name, each in policy.state_dict().items()})
    return policy
