"""What the server needs of a policy, whether torch or onnxruntime runs it."""

import abc
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lerobot_like.features import Arrays
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.policies.onnx.description import Description
from lerobot_like.policies.onnx.runner import ExportedPolicy
from lerobot_like.policies.realtime.overlap import Overlap
from lerobot_like.utils.observations import Input


@dataclass
class Session:
    """All that is kept of a client between its requests. It never holds an observation."""

    client: str
    state: Any = None  # A predictor's own, such as TD-MPC's plan.


@dataclass
class Request:
    """One robot's checked request. Its arrays have no batch axis."""

    session: Session
    observation: Arrays  # With a history axis if the policy has one, and with any noise and task embedding.
    seed: int | None = None
    resets: bool = False
    new_wording: str | None = None  # A prompt whose embedding the observation still lacks.
    overlap: Overlap | None = None  # As a batch of one.
    previous_action: np.ndarray | None = None

    @property
    def n_bytes(self) -> int:
        return sum(values.nbytes for values in self.observation.values())

    @property
    def batch_key(self) -> tuple:
        """Requests can share a batch if these are equal."""
        arrays = [(key, values.shape, values.dtype) for key, values in self.observation.items()]
        overlap = self.overlap and (self.overlap.n_committed, self.overlap.actions.shape)
        return arrays, overlap


class Predictor(abc.ABC):
    description: Description
    known_tasks: KnownTasks | None = None
    remembered: dict[str, Any]  # The settings that `eval` takes from a checkpoint, such as its environment.
    can_batch = True
    uses_torch = False
    inpaints = False  # Whether it fits a chunk to a request's overlap itself. Otherwise the chunk is blended in.

    def inputs(self, available: Iterable[str]) -> dict[str, Input]:
        """Return the keys to read from an observation that has the `available` ones."""
        return self.description.inputs

    @abc.abstractmethod
    def predict(self, requests: Sequence[Request]) -> np.ndarray:
        """Return finite actions, (B, steps, A). A failure must change no session."""


class ExportPredictor(Predictor):
    def __init__(self, folder: Path, n_threads: int | None) -> None:
        self._policy = ExportedPolicy(folder, n_threads)
        self.description, self.remembered = self._policy.description, self._policy.description.remembered
        self.known_tasks = self._policy.known_tasks

    def predict(self, requests: Sequence[Request]) -> np.ndarray:
        return self._policy.predict_action_chunk(as_batch(requests))


def as_batch(requests: Sequence[Request]) -> dict[str, Any]:
    return {key: np.stack([each.observation[key] for each in requests]) for key in requests[0].observation}
