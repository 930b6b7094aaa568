"""Run by a Python that has LeRobot: for each folder, what LeRobot makes of the exported policy in it.

`observations.safetensors` gives `actions.safetensors`, and `batch.safetensors` gives `gradients.safetensors`.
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


def act(policy, before, after, observations):
    extra = {"noise": observations.pop("noise")} if "noise" in observations else {}
    policy.reset()
    steps = range(len(next(iter(observations.values()))))
    moments = [as_floats({key: values[step] for key, values in observations.items()}) for step in steps]
    return torch.stack([after(policy.select_action(before(moment), **extra)) for moment in moments])


def draws(batch, config):
    """The noise in our batch, as the answers to LeRobot's calls for random numbers."""
    if "noise.latent" in batch:
        yield "torch.randn_like", [batch["noise.latent"]]
    if "noise.action" in batch:
        yield "torch.randn", [batch["noise.action"]]
        yield "torch.randint", [batch["noise.level"]]
    if "noise.q_pairs" in batch:
        yield "numpy.random.choice", batch["noise.q_pairs"][0].tolist()
    if "noise.shift" in batch:
        reach = round(config.max_random_shift_ratio * batch["observation.image"].shape[-1])
        yield "torch.randint", [(batch["noise.shift"].transpose(0, 1).flip(-1) + reach).reshape(-1, 1, 1, 2).float()]


def learn(policy, before, batch):
    inputs = as_floats({key: batch[key] for key in (*policy.config.input_features, "action")})
    inputs = batch | {key: values for key, values in before(inputs).items() if key in inputs}
    inputs = {key: values for key, values in inputs.items() if "noise" not in key and "_valid_steps" not in key}
    with ExitStack() as patches:
        for target, answers in draws(batch, policy.config):
            patches.enter_context(mock.patch(target, side_effect=answers))
        loss, _ = policy.train()(inputs | {"index": torch.arange(len(batch["action"]))})
    loss.backward()
    return {"loss": loss.detach()} | {
        n: p.grad.contiguous() for n, p in policy.named_parameters() if p.grad is not None
    }


for folder in map(Path, sys.argv[1:]):
    print(folder, flush=True)
    config = PreTrainedConfig.from_pretrained(folder / "exported")
    policy = get_policy_class(config.type).from_pretrained(folder / "exported", config=config, strict=True)
    before, after = make_pre_post_processors(config, folder / "exported")
    actions = act(policy, before, after, load_file(folder / "observations.safetensors"))
    save_file({"action": actions}, folder / "actions.safetensors")
    if (folder / "batch.safetensors").exists():
        save_file(learn(policy, before, load_file(folder / "batch.safetensors")), folder / "gradients.safetensors")
