"""Applying a policy's `--dataset.columns` to batched observations, and undoing it."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from lerobot_like.errors import InputError
from lerobot_like.features import Arrays, Batch
from lerobot_like.utils.columns import Column, TrainedOn, is_ready_made


def build_inputs(observation: Mapping[str, Any], keys: Iterable[str], data: TrainedOn | None) -> Mapping[str, Any]:
    """Return a renamed observation in which each of `keys` is built as it was in training."""
    if data is None or not data.columns:
        return observation
    built = {}
    for key in keys:
        parts = data.parts.get(key)
        if not parts or is_ready_made(key, parts, observation):
            continue
        if missing := [part.key for part in parts if part.key not in observation]:
            raise InputError(
                f"the policy builds {key} from {', '.join(map(str, parts))}, but the observation has no "
                f"{missing[0]}, only {list(observation)}."
            )
        pieces = [_flat(part.key, observation[part.key], data.recorded[part.key])[:, part.indices] for part in parts]
        if any(piece.shape[0] != pieces[0].shape[0] for piece in pieces):
            raise InputError(f"the batch size differs between {', '.join(map(str, parts))}.")
        built[key] = torch.cat([piece.to(pieces[0].device) for piece in pieces], dim=1)
    return {**observation, **built}


def build_row(observation: Arrays, keys: Iterable[str], data: TrainedOn | None) -> Arrays:
    """Do the same for one observation of arrays, with no batch axis."""
    if data is None or not data.columns:
        return observation
    batch = build_inputs({key: values[None] for key, values in observation.items()}, keys, data)
    return observation | {key: values[0].numpy() for key, values in batch.items() if isinstance(values, Tensor)}


def unbuild_inputs(inputs: Batch, data: TrainedOn | None) -> Batch:
    """Return an observation from which `build_inputs` gives `inputs`. Dimensions that are not read are zero."""
    if data is None:
        return inputs
    observation = {key: values for key, values in inputs.items() if key not in data.parts}
    for key in inputs.keys() & data.parts.keys():
        pieces = inputs[key].split([len(part.indices) for part in data.parts[key]], dim=1)
        for part, piece in zip(data.parts[key], pieces, strict=True):
            zeros = piece.new_zeros(len(piece), data.recorded[part.key].size)
            values = observation.get(part.key, zeros).clone()
            values.view(len(piece), -1)[:, part.indices] = piece
            observation[part.key] = values
    return observation


def _flat(key: str, values: Any, column: Column) -> Tensor:
    tensor = torch.as_tensor(values)
    if not tensor.ndim or (tuple(tensor.shape[1:]) or (1,)) not in (column.shape, (column.size,)):
        expected = ", ".join(map(str, column.shape))
        raise InputError(
            f"the policy expects {key} as it was recorded, (batch, {expected}), but got {tuple(tensor.shape)}. "
            "It applies --dataset.columns itself."
        )
    return tensor.reshape(tensor.shape[0], column.size).float()
