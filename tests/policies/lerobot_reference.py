"""The cases that are compared with LeRobot 0.7.1, and the script that stores its results for them:

    python -m tests.policies.lerobot_reference LEROBOT_PYTHON

Weights and inputs come from seeded NumPy generators, so they do not depend on the CPU or on torch's version. A
gradient is stored as a count sketch of a few numbers, because a ResNet's gradients alone would take 45 MB.
"""

import subprocess
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.lerobot.export import export_policy
from lerobot_like.policies.lerobot.names import lerobot_names
from lerobot_like.utils.settings import build

STORED_FILE = Path(__file__).with_name("lerobot_0_7_1.npz")
SKETCH_SIZE = 16
N_STEPS = 6

STATE = {"observation.state": {"type": "STATE", "shape": [3]}}
ENV_STATE = {"observation.environment_state": {"type": "ENV", "shape": [4]}}
CAMERAS = {f"observation.images.{name}": {"type": "VISUAL", "shape": [3, 48, 80]} for name in "ab"}
SQUARE_CAMERA = {"observation.image": {"type": "VISUAL", "shape": [3, 48, 48]}}
ACT = {
    "type": "act",
    "pretrained_backbone_weights": None,
    "dim_model": 16,
    "n_heads": 2,
    "dim_feedforward": 32,
    "n_encoder_layers": 1,
    "n_vae_encoder_layers": 1,
    "latent_dim": 4,
    "chunk_size": 8,
    "n_action_steps": 4,
    "dropout": 0,
    "kl_weight": 0.5,  # So that the KL term does not hide the rest of the loss.
}
DIFFUSION = {
    "type": "diffusion",
    "crop_shape": [41, 67],
    "crop_is_random": False,
    "spatial_softmax_num_keypoints": 4,
    "down_dims": [16, 24],
    "n_groups": 2,
    "diffusion_step_embed_dim": 8,
    "horizon": 8,
    "n_action_steps": 4,
    "noise_scheduler_type": "DDIM",
    "num_inference_steps": 3,
}
TDMPC = {
    "type": "tdmpc",
    "image_encoder_hidden_dim": 4,
    "state_encoder_hidden_dim": 8,
    "latent_dim": 6,
    "mlp_dim": 16,
    "q_ensemble_size": 3,
    "horizon": 3,
    "use_mpc": False,
}
CASES = {
    "act": ACT | {"input_features": STATE | ENV_STATE | CAMERAS},
    "act-other-options": {
        **ACT,
        "input_features": STATE | ENV_STATE,
        "normalization_mapping": {"STATE": "QUANTILES", "ENV": "QUANTILE10", "ACTION": "QUANTILES"},
        "pre_norm": True,
        "feedforward_activation": "gelu",
        "n_decoder_layers": 2,
        "n_action_steps": 1,
        "temporal_ensemble_coeff": 0.3,
    },
    "diffusion": DIFFUSION | {"input_features": ENV_STATE | CAMERAS | STATE, "down_dims": [8, 16, 24]},
    "diffusion-other-options": {
        **DIFFUSION,
        "input_features": STATE | CAMERAS,
        "use_separate_rgb_encoder_per_camera": True,
        "use_group_norm": False,
        "use_film_scale_modulation": False,
        "resize_shape": [44, 90],
        "crop_ratio": 0.85,
        "prediction_type": "sample",
        "beta_schedule": "linear",
        "do_mask_loss_for_padding": True,
        "n_obs_steps": 3,
        "kernel_size": 3,
        "gradient_checkpointing": True,
    },
    "diffusion-state": DIFFUSION | {"input_features": STATE | ENV_STATE, "n_obs_steps": 1, "clip_sample_range": 0.8},
    "tdmpc": TDMPC | {"input_features": STATE | ENV_STATE},
    "tdmpc-camera": TDMPC | {"input_features": STATE | SQUARE_CAMERA, "q_ensemble_size": 2},
}


class Case(NamedTuple):
    policy: torch.nn.Module
    observations: dict  # (N_STEPS, B, ...) for each key.
    batch: dict


class Results(NamedTuple):
    actions: torch.Tensor
    loss: float
    gradients: dict  # Under LeRobot's names.


def generator_for(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def uniform(name, shape, bound=1.0):
    return torch.from_numpy(generator_for(name).random(tuple(shape), dtype=np.float32)).mul_(2).sub_(1).mul_(bound)


def make_case(name):
    action = {"action": {"type": "ACTION", "shape": [2]}}
    policy = build(PolicyConfig, CASES[name] | {"output_features": action}).make()
    set_weights(policy)
    config = policy.config
    observations = {key: random_values(key, feature, N_STEPS, 3) for key, feature in config.input_features.items()}
    if CASES[name]["type"] == "diffusion":
        observations["noise"] = uniform("noise", (3, config.horizon, 2), 2.0)
    return Case(policy, observations, make_batch(config))


def set_weights(policy):
    state = policy.state_dict()
    for ours, theirs in lerobot_names(policy).items():
        tensor = state[ours]
        if ours.endswith(("num_batches_tracked", "pos_enc")):
            continue
        if tensor.ndim > 1:
            tensor.copy_(uniform(theirs, tensor.shape, (3 / tensor[0].numel()) ** 0.5))
        else:
            is_scale = ours.endswith(("weight", "running_var"))
            tensor.copy_(uniform(theirs, tensor.shape, 0.2) + float(is_scale))
    for name, statistic in policy.normalizer.named_buffers():
        statistic += uniform(name, statistic.shape, 0.3)


def random_values(key, feature, *leading):
    shape = *leading, *feature.shape
    if feature.type == "VISUAL":
        return torch.from_numpy(generator_for(key).integers(256, size=shape, dtype=np.uint8))
    return uniform(key, shape, 1.5)


def make_batch(config):
    """Return four samples, of which two reach past the end of their episode."""
    steps_left = torch.tensor([[99], [1], [3], [99]])
    batch = {}
    for key, offsets in config.windows().items():
        leading = (4,) if offsets is None else (4, len(offsets))
        if key in config.features:
            batch[key] = random_values(key, config.features[key], *leading)
        elif key == "next.terminal":  # LeRobot has no terminal states.
            batch[key] = torch.zeros(leading, dtype=torch.bool)
        else:
            batch[key] = uniform(key, leading)
        if offsets is not None:
            is_pad = torch.tensor(offsets) >= steps_left
            batch[f"{key}_is_pad"] = is_pad
            batch[f"{key}_valid_steps"] = torch.full((4,), (~is_pad).sum() / 4)
    noise = config.draw_noise(np.random.default_rng(0), 4)
    return batch | {key: torch.from_numpy(values) for key, values in noise.items()}


def select_actions(policy, observations):
    """Play one batch of episodes. `observations` is (steps, B, ...) for each key, and may hold Diffusion's noise."""
    options = {"noise": observations["noise"]} if "noise" in observations else {}
    observations = {key: values for key, values in observations.items() if key.startswith("observation.")}
    policy.eval().reset()
    actions = []
    for step in range(len(next(iter(observations.values())))):
        actions.append(policy.select_action({key: values[step] for key, values in observations.items()}, **options))
    return torch.stack(actions)


def our_results(case):
    actions = select_actions(case.policy, case.observations)
    # In LeRobot's memory layout. Another one rounds differently, which flips a few ReLUs and so moves the gradient.
    loss = case.policy.to(memory_format=torch.contiguous_format).train()(case.batch)["loss"]
    loss.backward()
    names = lerobot_names(case.policy)
    gradients = {names[name]: p.grad for name, p in case.policy.named_parameters() if p.grad is not None}
    return Results(actions, loss.item(), gradients)


def run_in_lerobot(lerobot_python, folders):
    subprocess.run([lerobot_python, Path(__file__).with_name("in_lerobot.py"), *folders], check=True, timeout=900)


def lerobots_results(lerobot_python, root):
    """Export every case into `root`, run them in LeRobot, and yield each one's name and results."""
    for name in CASES:
        case = make_case(name)
        export_policy(case.policy, root / name / "exported")
        save_file(case.observations, root / name / "observations.safetensors")
        save_file(case.batch, root / name / "batch.safetensors")
    run_in_lerobot(lerobot_python, [root / name for name in CASES])
    for name in CASES:
        gradients = load_file(root / name / "gradients.safetensors")
        loss = gradients.pop("loss").item()
        yield name, Results(load_file(root / name / "actions.safetensors")["action"], loss, gradients)


def sketch(name, gradient):
    """Sum the elements, with random signs, into a few buckets. This roughly preserves norms and distances."""
    values = gradient.flatten().numpy()
    values = np.pad(values, (0, -len(values) % SKETCH_SIZE))
    signs = 2 * generator_for(f"sketch of {name}").integers(2, size=len(values), dtype=np.int8) - 1
    return (signs * values).reshape(SKETCH_SIZE, -1).sum(1)


def stored_results(name):
    """Return LeRobot's results for a case, with a sketch in place of each gradient."""
    with np.load(STORED_FILE) as stored:
        sketches = dict(zip(stored[f"{name}/names"].tolist(), stored[f"{name}/sketches"], strict=True))
        return Results(torch.from_numpy(stored[f"{name}/actions"]), stored[f"{name}/loss"].item(), sketches)


def main(lerobot_python):
    arrays = {}
    with tempfile.TemporaryDirectory() as root:
        for name, results in lerobots_results(lerobot_python, Path(root)):
            names = sorted(results.gradients)
            arrays[f"{name}/actions"] = results.actions.numpy()
            arrays[f"{name}/loss"] = np.float64(results.loss)
            arrays[f"{name}/names"] = np.array(names)
            arrays[f"{name}/sketches"] = np.stack([sketch(each, results.gradients[each]) for each in names])
    np.savez_compressed(STORED_FILE, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
