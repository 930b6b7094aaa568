"""The server's warnings. Clients cause them, so they must not be able to flood the log."""

import time
from collections import Counter

from lerobot_like.utils.console import log

_SECONDS_BETWEEN_REPEATS = 60.0


class Notices:
    """Each kind is logged at once, and then at most once a minute. A kind is never text that a client chose."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}
        self._n_skipped: Counter[str] = Counter()

    def warn(self, kind: str, text: str, repeats: bool = True) -> None:
        now = time.monotonic()
        if kind in self._logged_at and not (repeats and now - self._logged_at[kind] >= _SECONDS_BETWEEN_REPEATS):
            self._n_skipped[kind] += 1
            return
        self._logged_at[kind], n_skipped = now, self._n_skipped.pop(kind, 0)
        log.warning(f"{text} (And {n_skipped} more of this kind since the last.)" if n_skipped else text)
