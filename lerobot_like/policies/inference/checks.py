"""The checks of `utils/observations.py`, for a torch policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lerobot_like.features import TASK_EMBEDDING, Batch
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.policies.inference.inputs import describe_inputs
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.utils.observations import (
    BATCH,
    NOISE,
    SINGLE,
    STEP_NOISE,
    check_actions,
    check_observation,
    chosen_noise,
)


def checked_steps(
    observation: Mapping[str, Any], config: PolicyConfig, n_steps: int, tasks: KnownTasks | None = None
) -> tuple[list[dict], bool]:
    """Return a batched observation for each step, oldest first, and whether the batch axis had to be added.

    With several steps the values are (B, n_steps, ...). Keys that are no input features are passed on as they are.
    With `tasks`, each step also has its `task_embedding`.
    """
    inputs = describe_inputs(config, observation if isinstance(observation, Mapping) else ())
    layouts = [(None, n_steps)] if n_steps > 1 else [BATCH, SINGLE]
    arrays, leading = check_observation(observation, inputs, *layouts)
    batch = {key: as_tensor(values) if leading else as_tensor(values)[None] for key, values in arrays.items()}
    if tasks:
        embedding = tasks.for_observation(observation, leading[0] if leading else 1)
        observation = {**observation, TASK_EMBEDDING: as_tensor(embedding)}
    if n_steps == 1:
        return [{**observation, **batch}], not leading
    return [{**observation, **{key: batch[key][:, step] for key in batch}} for step in range(n_steps)], False


def noise_options(
    observation: Mapping[str, Any],
    noise: Any,
    step_noise: Any,
    seeds: Sequence[int] | None,
    shapes: Mapping[str, tuple[int, ...]],
    inputs: Batch,
) -> Batch:
    """Return the noise that was given or seeded, as `predict_chunk`'s options, on the device of `inputs`."""
    like = next(iter(inputs.values()))
    given = {NOISE: noise, STEP_NOISE: step_noise}
    arrays = chosen_noise(observation, given, seeds, shapes, len(like))
    options = {NOISE: "initial_sample", STEP_NOISE: "step_noise"}
    return {options[name]: as_tensor(values).to(like) for name, values in arrays.items()}


def as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """torch takes no read-only buffer, no other byte order, and no reversed view such as BGR to RGB."""
    if isinstance(values, Tensor):
        return values
    if not (values.flags.writeable and values.dtype.isnative) or min(values.strides, default=0) < 0:
        values = values.astype(values.dtype.newbyteorder("="))
    return torch.from_numpy(values)


def checked_actions(actions: Tensor) -> Tensor:
    """This waits for the device once for each chunk, as the caller must anyway to use the actions."""
    if actions.device.type == "xla":
        import torch_xla
        import torch_xla.distributed.spmd as xs

        if torch_xla.runtime.is_spmd():  # If the compiler sharded them, each copy to the host would compile a program.
            xs.mark_sharding(actions, xs.get_1d_mesh("devices"), (None,) * actions.ndim)
        torch_xla.sync()  # Otherwise the pending graph would run for this read, and again for the caller's.
    check_actions(actions.cpu().float().numpy())
    return actions
