"""Jobs that run beside training, one after another."""

import threading
from collections.abc import Callable


class Background:
    """The first failure is raised in the caller's thread, and no job runs after it."""

    def __init__(self) -> None:
        self._last: threading.Thread | None = None
        self._failure: Exception | None = None

    def add(self, job: Callable[[], None]) -> None:
        self._last = threading.Thread(target=self._run, args=[job, self._last])
        self._last.start()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wait(self) -> None:
        if self._last:
            self._last.join()
        self.check()

    def _run(self, job: Callable[[], None], previous: threading.Thread | None) -> None:
        if previous:
            previous.join()
        try:
            if not self._failure:
                job()
        except Exception as error:
            self._failure = error
