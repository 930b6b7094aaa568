"""Giving each frame the embedding of its task's sentence."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np


class TaskTable:
    """`sentences` has the text of each task index, and `embeddings` a row for each of those, in the same order."""

    def __init__(self, sentences: Mapping[int, str], embeddings: np.ndarray, known: Sequence[str]) -> None:
        order = np.argsort(list(sentences))
        self._indices = np.array(list(sentences))[order]
        self.embeddings = embeddings[order]
        row_of = {text: row for row, text in enumerate(known)}
        self.known_rows = np.array([row_of.get(text, -1) for text in sentences.values()])[order]
        # They stand for the sentences in a dataset's fingerprint, whichever way its tasks are numbered.
        self.checksums = np.array([zlib.crc32(text.encode()) for text in sentences.values()], "<u4")[order]

    def positions(self, task_indices: np.ndarray) -> np.ndarray:
        """Return each index's row in the table, or -1 if it has no sentence."""
        positions = np.searchsorted(self._indices, task_indices).clip(max=len(self._indices) - 1)
        return np.where(self._indices[positions] == task_indices, positions, -1)
