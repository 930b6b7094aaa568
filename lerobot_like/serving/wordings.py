"""Embedding the prompts that a policy was not trained on."""

import asyncio
import functools
import secrets
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lerobot_like.errors import InputError
from lerobot_like.policies.language.known_tasks import KnownTasks
from lerobot_like.serving.notices import Notices
from lerobot_like.serving.protocol import PROMPT
from lerobot_like.utils.console import log

_MAX_REMEMBERED = 1024


class NewWordings:
    """The encoder has a thread of its own, so that one robot's new prompt holds up no other's chunk."""

    def __init__(self, known: KnownTasks, notices: Notices) -> None:
        self._known, self._notices = known, notices
        self._thread = ThreadPoolExecutor(1, "encoder")
        self.embed = functools.lru_cache(_MAX_REMEMBERED)(self._embed)

    async def embed_aside(self, sentence: str) -> np.ndarray:
        return await asyncio.wrap_future(self._thread.submit(self.embed, sentence))

    def load_encoder(self) -> None:
        """That takes seconds. Only a sentence that is not in the disk cache makes it happen."""
        try:
            self._known.read(f"warm-up {secrets.token_hex(8)}")
        except InputError as error:
            log.warning(f"only the sentences that the policy knows can be served, since {error.__cause__}")

    def _embed(self, sentence: str) -> np.ndarray:
        try:
            reading = self._known.read(sentence)
        except InputError as error:
            raise InputError(f"the {PROMPT} cannot be read: {error}") from None
        if notice := reading.notice():
            self._notices.warn(f"read as {reading.read_as}, unrelated: {reading.is_unrelated}", notice)
        return reading.embedding
