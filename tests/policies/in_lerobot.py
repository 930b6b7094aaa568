"""Run exported policies in LeRobot itself: LEROBOT_PYTHON in_lerobot.py FOLDER...

Each folder holds a policy in `exported`. From `observations.safetensors` this writes `actions.safetensors`, and from
`batch.safetensors`, if there is one, it writes the loss and the gradients to `gradients.safetensors`.
"""

import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from safetensors.torch import load_file, save_file


def as_floats(tensors):
    return {key: values / 255 if values.dtype == torch.uint8 else values for key, values in tensors.items()}


def select_actions(policy, preprocessor, postprocessor, observations):
    options = {"noise": observations.pop("noise")} if "noise" in observations else {}
    policy.reset()
    actions = []
    for step in range(len(next(iter(observations.values())))):
        observation = as_floats({key: values[step] for key, values in observations.items()})
        actions.append(postprocessor(policy.select_action(preprocessor(observation), **options)))
    return torch.stack(actions)


def random_draws(batch, config):
    """Yield each random function that LeRobot's loss calls, with the results that reproduce our batch's noise."""
    if "noise.latent" in batch:
        yield "torch.randn_like", [batch["noise.latent"]]
    if "noise.action" in batch:
        yield "torch.randn", [batch["noise.action"]]
        yield "torch.randint", [batch["noise.timestep"]]
    if "noise.q_pairs" in batch:
        yield "numpy.random.choice", batch["noise.q_pairs"][0].tolist()
    if "noise.shift" in batch:
        max_shift = round(config.max_random_shift_ratio * batch["observation.image"].shape[-1])
        shifts = batch["noise.shift"].transpose(0, 1).flip(-1) + max_shift
        yield "torch.randint", [shifts.reshape(-1, 1, 1, 2).float()]


def loss_and_gradients(policy, preprocessor, batch):
    features = as_floats({key: batch[key] for key in (*policy.config.input_features, "action")})
    inputs = batch | {key: values for key, values in preprocessor(features).items() if key in features}
    inputs = {key: values for key, values in inputs.items() if "noise" not in key and "_valid_steps" not in key}
    with ExitStack() as patches:
        for function, results in random_draws(batch, policy.config):
            patches.enter_context(mock.patch(function, side_effect=results))
        loss, _ = policy.train()(inputs | {"index": torch.arange(len(batch["action"]))})
    loss.backward()
    gradients = {name: p.grad.contiguous() for name, p in policy.named_parameters() if p.grad is not None}
    return {"loss": loss.detach(), **gradients}


for folder in map(Path, sys.argv[1:]):
    print(folder, flush=True)
    config = PreTrainedConfig.from_pretrained(folder / "exported")
    policy = get_policy_class(config.type).from_pretrained(folder / "exported", config=config, strict=True)
    preprocessor, postprocessor = make_pre_post_processors(config, folder / "exported")
    actions = select_actions(policy, preprocessor, postprocessor, load_file(folder / "observations.safetensors"))
    save_file({"action": actions}, folder / "actions.safetensors")
    if (folder / "batch.safetensors").exists():
        gradients = loss_and_gradients(policy, preprocessor, load_file(folder / "batch.safetensors"))
        save_file(gradients, folder / "gradients.safetensors")
