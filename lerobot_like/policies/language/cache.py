"""The disk cache of sentence embeddings: one SQLite file for each revision of an encoder."""

import fcntl
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np

from lerobot_like.errors import first_line
from lerobot_like.utils import heartbeat
from lerobot_like.utils.console import log
from lerobot_like.utils.files import cache_home

_FORMAT_VERSION = 1
_MAX_ROWS = 500_000  # The oldest go first, so that a server's clients cannot fill the disk.


class EmbeddingCache:
    """It only saves time, so where it cannot be used it warns, and holds nothing."""

    def __init__(self, digest: str) -> None:
        self._path = cache_home() / "sentences" / f"{digest}.v{_FORMAT_VERSION}.sqlite"
        self._database: sqlite3.Connection | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Open it for one process at a time. The others wait, and then find what that one has encoded."""
        with ExitStack() as stack:
            with self._warning_on_failure():
                self._path.parent.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context(self._path.with_suffix(".lock").open("a"))
                with suppress(OSError), heartbeat.activity("waiting for the encoder", heartbeat.Liveness.ALWAYS):
                    fcntl.flock(lock, fcntl.LOCK_EX)  # Some file systems have no locks.
                self._database = stack.enter_context(closing(sqlite3.connect(self._path)))
                self._database.execute("CREATE TABLE IF NOT EXISTS embeddings (text TEXT UNIQUE, vector BLOB)")
            yield

    def read(self, sentences: Sequence[str]) -> dict[str, np.ndarray]:
        found = {}
        with self._warning_on_failure():
            for sentence in sentences if self._database else ():
                assert self._database is not None
                for (vector,) in self._database.execute("SELECT vector FROM embeddings WHERE text = ?", [sentence]):
                    found[sentence] = np.frombuffer(vector, "<f4")
        return found

    def write(self, embeddings: dict[str, np.ndarray]) -> None:
        if self._database is None:
            return
        rows = [(sentence, vector.astype("<f4").tobytes()) for sentence, vector in embeddings.items()]
        with self._warning_on_failure(), self._database as database:
            database.executemany("INSERT OR IGNORE INTO embeddings VALUES (?, ?)", rows)
            (newest,) = database.execute("SELECT max(rowid) FROM embeddings").fetchone()
            database.execute("DELETE FROM embeddings WHERE rowid <= ?", [newest - _MAX_ROWS])

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self._database = None
            log.warning(
                f"sentences are not cached, since {self._path} cannot be used: {first_line(error)}. Remove it, or "
                "set LEROBOT_LIKE_CACHE to another folder."
            )
