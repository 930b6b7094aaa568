"""`policy.json`: what a robot's code needs to know in order to run `policy.onnx`."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_like.errors import InputError, first_line
from lerobot_like.features import TASK_EMBEDDING
from lerobot_like.policies.language.config import Language
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.policies.onnx.folder import DESCRIPTION_FILE
from lerobot_like.utils import files
from lerobot_like.utils.observations import Input
from lerobot_like.utils.settings import build, to_dict

FORMAT_VERSION = 1


@dataclass(frozen=True)
class LanguageEncoder:
    """What embeds a sentence that is not among the known ones. The first four fields are those of `Language`."""

    name: str
    location: str
    digest: str
    dim: int
    snap_to_known_task: bool


@dataclass(frozen=True)
class Description:
    """Shapes are those of one robot at one observation step. The graph's have the batch, and any history, in front."""

    type: str
    fps: float | None  # None if the checkpoint does not say.
    inputs: dict[str, Input]
    n_obs_steps: int
    noise: dict[str, tuple[int, ...]]  # The graph's inputs of standard normal noise.
    joint_names: list[str]  # One for each of the action's dimensions.
    chunk_size: int  # The steps in the output.
    n_action_steps: int  # Those to execute before asking again.
    n_action_repeats: int = 1  # How many times to execute each.
    temporal_ensemble_coeff: float | None = None
    input_names: dict[str, list[str]] = field(default_factory=dict)  # Of the vectors' dimensions, where known.
    language_encoder: LanguageEncoder | None = None
    tasks: dict[str, list[float]] = field(default_factory=dict)  # Each known sentence's `task_embedding`.
    remembered: dict[str, Any] = field(default_factory=dict)  # The run's environment and training seeds, for `eval`.

    @property
    def input_keys(self) -> set[str]:
        """The names of all the graph's inputs."""
        return {*self.inputs, *self.noise, *([TASK_EMBEDDING] if self.language_encoder else [])}

    def known_tasks(self) -> KnownTasks | None:
        if (encoder := self.language_encoder) is None:
            return None
        language = Language(encoder.name, encoder.location, encoder.digest, encoder.dim, list(self.tasks))
        return KnownTasks(language, np.array(list(self.tasks.values()), np.float32), encoder.snap_to_known_task)

    def write(self, folder: Path) -> None:
        files.write_json(folder / DESCRIPTION_FILE, {"format_version": FORMAT_VERSION, **to_dict(self)})


def read_description(folder: Path) -> Description:
    path = folder / DESCRIPTION_FILE
    content = files.read_versioned(path, FORMAT_VERSION)
    tasks = content.pop("tasks", {})  # Too many numbers for `build`, which checks each by itself.
    try:
        description = dataclasses.replace(build(Description, content), tasks=tasks)
        if description.language_encoder:
            embeddings = np.array(list(dict(tasks).values()), np.float32)
            if embeddings.shape[1:] != (description.language_encoder.dim,) or not np.isfinite(embeddings).all():
                raise ValueError(f"each of its tasks needs {description.language_encoder.dim} finite numbers")
    except (InputError, TypeError, ValueError) as error:
        reason = first_line(error).replace("--", "")
        raise InputError(f"{path} is damaged: {reason}. Export the policy again.") from None
    return description
