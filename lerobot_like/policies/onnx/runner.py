"""Running an ONNX export with onnxruntime and NumPy, behind the same checks as a torch policy."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lerobot_like.errors import InputError, first_line, require_extra
from lerobot_like.features import ACTION, TASK_EMBEDDING, Arrays
from lerobot_like.policies.onnx.description import read_description
from lerobot_like.policies.onnx.folder import DESCRIPTION_FILE, GRAPH_FILE, find_export
from lerobot_like.runtime.launcher import usable_cores
from lerobot_like.utils.observations import (
    BATCH,
    NOISE,
    SINGLE,
    STEP_NOISE,
    check_actions,
    check_observation,
    chosen_noise,
)

_FATAL_ONLY = 4  # onnxruntime would also print each error that it raises.


class ExportedPolicy:
    """It keeps no state. Only a sentence that is not among the known ones needs torch, for its encoder."""

    def __init__(self, path: str | os.PathLike, n_threads: int | None = None) -> None:
        require_extra("onnx", "onnxruntime", "running an ONNX export")
        import onnxruntime

        if (folder := find_export(path)) is None:
            raise InputError(f"{path} holds no {GRAPH_FILE}. Give the --output_dir of `export --format=onnx`.")
        self.description = description = read_description(folder)
        self.known_tasks = description.known_tasks()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = n_threads or usable_cores()  # Its default ignores this process's affinity.
        options.log_severity_level = _FATAL_ONLY
        try:
            self.session = onnxruntime.InferenceSession(folder / GRAPH_FILE, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's errors share no base class.
            raise InputError(
                f"cannot load {folder / GRAPH_FILE}: {first_line(error)}. Copy the whole folder, or export again."
            ) from error
        if {each.name for each in self.session.get_inputs()} != description.input_keys:
            raise InputError(f"in {folder}, {DESCRIPTION_FILE} is not that of {GRAPH_FILE}. Export the policy again.")

    def predict_action_chunk(
        self,
        observation: Mapping[str, Any],
        noise: Any = None,
        *,
        step_noise: Any = None,
        seeds: Sequence[int] | None = None,
    ) -> np.ndarray:
        """Take and return what a torch policy's method does. The same seeds give both the same noise."""
        description = self.description
        layouts = [(None, description.n_obs_steps)] if description.n_obs_steps > 1 else [BATCH, SINGLE]
        values, leading = check_observation(observation, description.inputs, *layouts)
        batch_size = leading[0] if leading else 1
        feed: Arrays = {}
        for key, each in description.inputs.items():
            array = np.asarray(values[key] if leading else values[key][None])
            feed[key] = _as_uint8(array) if each.type == "image" else array.astype(np.float32)
        if self.known_tasks:
            feed[TASK_EMBEDDING] = np.asarray(self.known_tasks.for_observation(observation, batch_size), np.float32)
        if seeds is None and description.noise:
            seeds = np.random.default_rng().integers(2**63, size=batch_size).tolist()
        given = chosen_noise(observation, {NOISE: noise, STEP_NOISE: step_noise}, seeds, description.noise, batch_size)
        feed |= {name: np.asarray(array, np.float32) for name, array in given.items()}
        (actions,) = self.session.run([ACTION], feed)
        check_actions(actions)
        return actions if leading else actions[0]


def _as_uint8(images: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray((images * 255).round() if images.dtype.kind == "f" else images, np.uint8)
