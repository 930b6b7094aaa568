"""The part of a policy that turns a task's embedding into features for its network."""

import dataclasses
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lerobot_like.errors import InputError
from lerobot_like.features import KNOWN_TASK, TASK_EMBEDDING, Batch
from lerobot_like.policies.language.config import Language, LanguagePolicyConfig
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.policies.language.whitening import Whitening, fit_whitening

_FEW_TASKS = 64  # Projecting all of them costs less than projecting a batch.


class TaskConditioning(nn.Module):
    """It holds the known sentences' embeddings, so that they are saved with the weights and need no encoder."""

    embeddings: Tensor
    mean: Tensor
    whitening: Tensor
    whitened: Tensor

    def __init__(self, config: LanguagePolicyConfig, out_features: int) -> None:
        super().__init__()
        if config.language is None:
            raise InputError(
                "this policy was trained without language, so --policy.language_encoder cannot apply. To add it, "
                "fine-tune the policy: give both flags to train."
            )
        self._config = config
        dim = config.language.dim
        self.projection = nn.Linear(dim, out_features)
        self.register_buffer("embeddings", torch.zeros(len(config.language.tasks), dim))
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("whitening", torch.zeros(dim, dim))
        self._know(config.language)

    def forward(self, inputs: Batch) -> Tensor:
        """Map `task_embedding`, (B, dim), or else a training batch's `known_task`, (B,), to (B, out_features)."""
        if TASK_EMBEDDING not in inputs:
            if len(self.whitened) <= _FEW_TASKS:
                return F.embedding(inputs[KNOWN_TASK], self.projection(self.whitened))
            return self.projection(self.whitened[inputs[KNOWN_TASK]])
        embedding = inputs[TASK_EMBEDDING]
        if self.known.snaps and not self.training:
            embedding = self._nearest_known(embedding)
        return self.projection((embedding - self.mean) @ self.whitening)

    def whitening_with(self, embeddings: np.ndarray) -> Whitening:
        """Return the whitening to `add_tasks` with. It leaves the known sentences' features as they are."""
        return fit_whitening(embeddings, self.known.embeddings, Whitening(self.mean.numpy(), self.whitening.numpy()))

    def add_tasks(self, sentences: list[str], embeddings: np.ndarray, whitening: Whitening) -> Language:
        """Call it before training, on the CPU. Return what the policy's config has to remember from now on."""
        self.embeddings = torch.cat([self.embeddings, torch.tensor(embeddings)])
        self.mean, self.whitening = torch.tensor(whitening.mean), torch.tensor(whitening.matrix)
        self._know(dataclasses.replace(self.known.language, tasks=[*self.known.sentences, *sentences]))
        return self.known.language

    def _nearest_known(self, embedding: Tensor) -> Tensor:
        """A network that has seen a few embeddings does not know what to do between them."""
        center = self.embeddings.mean(0)
        similarities = (embedding - center) @ F.normalize(self.embeddings - center, dim=1).T
        return self.embeddings[similarities.argmax(1)]

    def _know(self, language: Language) -> None:
        """Keep a copy of the embeddings on the host, so that looking a sentence up never waits for the device."""
        snaps = self._config.snap_to_known_task
        snaps = len(language.tasks) <= language.dim if snaps is None else snaps
        self.known = KnownTasks(language, self.embeddings.cpu().numpy().copy(), snaps, self._config.language_encoder)
        whitened = (self.embeddings - self.mean).cpu().double() @ self.whitening.cpu().double()
        self.register_buffer("whitened", whitened.to(self.embeddings), persistent=False)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._know(self.known.language)
