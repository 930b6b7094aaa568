"""Checking that an export gives its policy's actions."""

import numpy as np
import torch
from torch import Tensor

from lerobot_like.errors import RunError
from lerobot_like.features import ACTION, MAX_IMAGE_SIDE, TASK_EMBEDDING, Batch
from lerobot_like.policies.onnx.description import Description
from lerobot_like.policies.onnx.runner import ExportedPolicy
from lerobot_like.policies.policy import ChunkingPolicy

TOLERANCE = 1e-4  # Of each action dimension's range.

# The batch size, and how much larger than in training the images are for a policy that resizes.
_CASES = ((1, 1.0), (2, 1.7), (1, 0.6))
_FLOAT32_ROUNDING = 5e-7  # Of a value's magnitude. It matters where a range is tiny beside its offset.


def check_agreement(policy: ChunkingPolicy, exported: ExportedPolicy) -> float:
    """Return the largest difference as a share of the action's range, or raise a RunError if it is too large."""
    description, worst = exported.description, 0.0
    resizes = any(each.any_size for each in description.inputs.values())
    for batch_size, image_scale in _CASES if resizes else _CASES[:2]:
        inputs = random_inputs(policy, description, batch_size, image_scale)
        expected = policy.predict_action_chunk(inputs).numpy()
        actions = exported.predict_action_chunk({name: values.numpy() for name, values in inputs.items()})
        ranges = np.maximum(_action_ranges(policy), np.abs(expected) * _FLOAT32_ROUNDING / TOLERANCE)
        worst = max(worst, float((np.abs(actions - expected) / ranges.clip(min=1e-30)).max()))
    if worst > TOLERANCE:
        raise RunError(
            f"the ONNX graph's actions differ from the policy's by {worst:.1e} of their range, and {TOLERANCE:.0e} "
            "is allowed, so nothing was written. Upgrade onnxscript and onnxruntime, or `serve` the run itself."
        )
    return worst


def random_inputs(policy: ChunkingPolicy, description: Description, batch_size: int, image_scale: float) -> Batch:
    """Return seeded values for the graph's inputs, with the vectors in the range of the policy's data."""
    generator = torch.Generator().manual_seed(batch_size)
    leading = (batch_size, description.n_obs_steps) if description.n_obs_steps > 1 else (batch_size,)
    n_rows = batch_size * description.n_obs_steps

    def random_vectors(key: str, shape: tuple[int, ...]) -> Tensor:
        normalized = 2 * torch.rand(n_rows, *shape, generator=generator) - 1
        return policy.normalizer.unnormalize(key, normalized)

    features = policy.config.input_features
    rows = {key: random_vectors(key, each.shape) for key, each in features.items() if each.type != "VISUAL"}
    vectors, inputs = policy.raw_observation(rows), {}
    for key, each in description.inputs.items():
        if each.type == "vector":
            inputs[key] = vectors[key].reshape(*leading, *each.shape)
            continue
        channels, *size = each.shape
        if each.any_size and image_scale != 1:
            size = [min(int(side * image_scale) + 2, MAX_IMAGE_SIDE) for side in size]
        inputs[key] = torch.randint(256, (*leading, channels, *size), generator=generator, dtype=torch.uint8)
    if known := policy.known_tasks:
        rows_of_tasks = (torch.arange(batch_size) + batch_size) % len(known.sentences)
        inputs[TASK_EMBEDDING] = torch.from_numpy(known.embeddings)[rows_of_tasks]
    for name, shape in description.noise.items():
        inputs[name] = torch.randn(batch_size, *shape, generator=generator)
    return inputs


def _action_ranges(policy: ChunkingPolicy) -> np.ndarray:
    """A checkpoint without a minimum and a maximum has -1 and 1. Twice its scale is then at most the range."""
    normalizer = policy.normalizer
    low, high = (normalizer.stats(ACTION)[name] for name in ("min", "max"))
    if normalizer.modes[ACTION] == "IDENTITY":
        return (high - low).numpy()
    return torch.where((low == -1) & (high == 1), 2 * normalizer.offset_and_scale(ACTION)[1], high - low).numpy()
