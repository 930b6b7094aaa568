"""The sentences that a policy was trained on, and what it makes of any other. Imports no torch."""

import functools
import logging
import math
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lerobot_like.errors import InputError
from lerobot_like.features import TASK, TASK_EMBEDDING
from lerobot_like.policies.language import encoder
from lerobot_like.policies.language.config import Language
from lerobot_like.utils import sentences as text
from lerobot_like.utils.console import log
from lerobot_like.utils.observations import as_numbers, check_finite

_MAX_REMEMBERED = 1024  # New wordings.
_WORD_WEIGHT = 0.5  # Of the shared words' similarity, beside the embeddings'.
# A cosine similarity. With MiniLM, other requests fall below it, and so do the paraphrases that are misread most.
_MIN_SIMILARITY = 0.45
_STOP_WORDS = frozenset(("a", "an", "and", "it", "of", "please", "the", "to", "with"))
_ENDING = re.compile(r"(?<=\w\w)(wards?|ing|ed|e|s)$")


class Reading(NamedTuple):
    """What a policy makes of a sentence."""

    sentence: str
    embedding: np.ndarray  # Its `task_embedding`.
    read_as: str | None  # The known sentence that stands for it, or None if it keeps its own embedding.
    similarity: float = 1.0  # The cosine of its own embedding and the closest known one.

    @property
    def is_unrelated(self) -> bool:
        return self.similarity < _MIN_SIMILARITY

    def notice(self) -> str | None:
        """Return what the user should be told, if anything."""
        said, read_as = text.quoted(self.sentence), self.read_as
        if self.is_unrelated:
            outcome = f"reads it as {text.quoted(read_as)}, and will do that" if read_as else "acts on it all the same"
            return (
                f"{said} is unlike every sentence that the policy was trained on (similarity {self.similarity:.2f}). "
                f"It {outcome}. If that is not meant, use words closer to those of its data."
            )
        if read_as is None or read_as.casefold() == self.sentence.casefold():
            return None
        return f"the policy reads {said} as {text.quoted(read_as)}"

    def announce(self) -> None:
        if notice := self.notice():
            log.log(logging.WARNING if self.is_unrelated else logging.INFO, notice)


class KnownTasks:
    """`embeddings` is (len(sentences), dim), as the encoder gave them. Only a new wording needs the encoder."""

    def __init__(
        self, language: Language, embeddings: np.ndarray, snaps: bool, encoder_name: str | None = None
    ) -> None:
        self.language, self.embeddings, self.snaps = language, embeddings, snaps
        self.sentences = language.tasks
        self._encoder_name = encoder_name
        self._new_wordings: dict[str, np.ndarray] = {}

    def for_observation(self, observation: Mapping[str, Any], n_rows: int) -> Any:
        """Return (n_rows, dim): the observation's own `task_embedding`, checked, or else that of its `task`."""
        if observation.get(TASK_EMBEDDING) is None:
            sentences = text.for_each_row(observation.get(TASK), n_rows, self.sentences)
            return np.stack([self.embed(sentence) for sentence in sentences])
        given, shape = as_numbers(TASK_EMBEDDING, observation[TASK_EMBEDDING]), (n_rows, self.language.dim)
        if tuple(given.shape) != shape and (1, *given.shape) != shape:
            raise InputError(f"{TASK_EMBEDDING} must have shape {shape}, but has {tuple(given.shape)}.")
        check_finite(TASK_EMBEDDING, given)
        return given.reshape(shape)

    def embed(self, sentence: str) -> np.ndarray:
        """Return the `task_embedding`, (dim,), for one sentence in any wording."""
        sentence = text.checked(sentence, "the task")
        if (row := self._row_of(sentence)) is not None:
            return self.embeddings[row]
        if (embedding := self._new_wordings.get(sentence)) is None:
            if len(self._new_wordings) >= _MAX_REMEMBERED:
                self._new_wordings = {}
            reading = self.read(sentence)
            reading.announce()
            embedding = self._new_wordings[sentence] = reading.embedding
        return embedding

    def read(self, sentence: str) -> Reading:
        """Return what `embed` would make of a sentence, and log nothing."""
        return self.read_all([text.checked(sentence, "the task")])[0]

    def read_all(self, sentences: list[str]) -> list[Reading]:
        """Read tidied sentences, with one call to the encoder for those that are new."""
        rows = {sentence: self._row_of(sentence) for sentence in sentences}
        found = {
            sentence: Reading(sentence, self.embeddings[row], self.sentences[row])
            for sentence, row in rows.items()
            if row is not None
        }
        if new := [sentence for sentence in rows if sentence not in found]:
            found |= zip(new, map(self._read_new, new, self._encode(new)), strict=True)
        return [found[sentence] for sentence in sentences]

    def _read_new(self, sentence: str, embedding: np.ndarray) -> Reading:
        similarity = float((self._unit_embeddings @ _unit(embedding)).max())
        if not self.snaps:
            return Reading(sentence, embedding, None, similarity)
        row = self._nearest(sentence, embedding)
        return Reading(sentence, self.embeddings[row], self.sentences[row], similarity)

    @functools.cached_property
    def _unit_embeddings(self) -> np.ndarray:
        return _unit(self.embeddings)

    def _row_of(self, sentence: str) -> int | None:
        return self._rows.get(sentence, self._rows.get(sentence.casefold()))

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        exact = {sentence: row for row, sentence in enumerate(self.sentences)}
        return {sentence.casefold(): row for sentence, row in exact.items()} | exact

    def _encode(self, sentences: list[str]) -> np.ndarray:
        try:
            return encoder.embed(sentences, self.language, self._encoder_name)
        except InputError as error:
            raise InputError(
                f"the policy was not trained on {text.quoted(sentences[0])}, so it needs its encoder, but "
                f"{str(error).rstrip('.')}. Without one it knows {text.listed(self.sentences)}."
            ) from error

    def _nearest(self, sentence: str, embedding: np.ndarray) -> int:
        """Add two cosine similarities, as hybrid search does. To an encoder alone, "right" is much like "left"."""
        mean, directions = self._centered
        by_meaning = directions @ _unit(embedding - mean)
        words = self._weighted_words(sentence)
        by_words = [sum(weight * known.get(word, 0) for word, weight in words.items()) for known in self._known_words]
        return int(np.argmax(by_meaning + _WORD_WEIGHT * np.array(by_words)))

    @functools.cached_property
    def _centered(self) -> tuple[np.ndarray, np.ndarray]:
        mean = self.embeddings.mean(0, dtype=np.float64)
        return mean, _unit(self.embeddings - mean)

    @functools.cached_property
    def _idf(self) -> dict[str, float]:
        """Each known word's inverse document frequency. One that every sentence has counts for nothing."""
        counts = Counter(word for sentence in self.sentences for word in _stems(sentence))
        return {word: math.log(len(self.sentences) / count) for word, count in counts.items()}

    @functools.cached_property
    def _known_words(self) -> list[dict[str, float]]:
        return [self._weighted_words(sentence) for sentence in self.sentences]

    def _weighted_words(self, sentence: str) -> dict[str, float]:
        weights = {word: self._idf[word] for word in _stems(sentence) if self._idf.get(word)}
        norm = math.hypot(*weights.values())
        return {word: weight / norm for word, weight in weights.items()}


def _stems(sentence: str) -> list[str]:
    words = set(re.findall(r"\w+", sentence.casefold())) - _STOP_WORDS
    return sorted({_ENDING.sub("", word) for word in words})


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)
