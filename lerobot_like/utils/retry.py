"""Waiting out a server's restart or its rate limit. The clients' own retries give up within seconds."""

import re
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import Any, TypeVar

from lerobot_like.errors import RunError, first_line
from lerobot_like.utils.console import log

T = TypeVar("T")

RETRY_FOR_S = 600  # Twice the window of the hub's rate limit.
_FIRST_WAIT_S, _MAX_WAIT_S = 0.5, 15
_HTTP_CLIENTS = ("aiobotocore", "aiohttp", "botocore", "httpx", "httpx2", "requests")


def is_rate_limit(error: BaseException) -> bool:
    return _http_status(error) == HTTPStatus.TOO_MANY_REQUESTS


def is_transient(error: BaseException) -> bool:
    """Whether the server is down, busy or cut off, rather than refusing the request."""
    if status := _http_status(error):
        return (
            status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.REQUEST_TIMEOUT or is_rate_limit(error)
        )
    return any(
        isinstance(cause, ConnectionError | TimeoutError) or type(cause).__module__.partition(".")[0] in _HTTP_CLIENTS
        for cause in _causes(error)
    )


def retrying(work: Callable[[], T], name: str, should_retry: Callable[[BaseException], bool] = is_transient) -> T:
    """Return `work()`, calling it again after such errors. `name` is what it asks for, for messages."""
    deadline, wait_s = time.monotonic() + RETRY_FOR_S, _FIRST_WAIT_S
    has_warned = False
    while True:
        try:
            return work()
        except Exception as error:
            if not should_retry(error):
                raise
            cause = "its server limits the rate of requests" if is_rate_limit(error) else first_line(error)[:200]
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                raise RunError(
                    f"{name} has been unavailable for {RETRY_FOR_S:g} s: {cause}. Run the command again when it is "
                    "back; a training run continues with --resume=auto."
                ) from error
            if not has_warned:
                log.warning(f"{name} is unavailable ({cause}). Trying again for up to {RETRY_FOR_S:g} s.")
            has_warned = True
            time.sleep(min(left_s, max(wait_s, _requested_wait_s(error))))
            wait_s = min(2 * wait_s, _MAX_WAIT_S)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _responses(error: BaseException) -> list[Any]:
    return [response for cause in _causes(error) if (response := getattr(cause, "response", None)) is not None]


def _http_status(error: BaseException) -> int | None:
    for response in _responses(error):
        if isinstance(response, dict):  # boto's.
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return getattr(response, "status_code", None)
    return next((cause.status for cause in _causes(error) if hasattr(cause, "status")), None)  # aiohttp's.


def _requested_wait_s(error: BaseException) -> int:
    """Return the wait that a response names. The hub's is as in `RateLimit: "resolvers";r=0;t=55`."""
    for response in _responses(error) if is_rate_limit(error) else []:
        headers = getattr(response, "headers", {})
        named = re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))
        if named := named or re.fullmatch(r"(\d+)", headers.get("Retry-After", "")):
            return int(named[1])
    return 0
