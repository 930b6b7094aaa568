from types import SimpleNamespace

import pytest

from lerobot_like.errors import RunError
from lerobot_like.utils import retry


@pytest.fixture
def waits(monkeypatch):
    """The waits so far, on a clock that only they advance."""
    waits = []
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=waits.append, monotonic=lambda: sum(waits)))
    return waits


def failing(status, headers, n_times):
    cause = OSError()
    cause.response = SimpleNamespace(status_code=status, headers=headers)
    errors = [cause] * n_times

    def work():
        if errors:
            raise FileNotFoundError("as the hub's client wraps it") from errors.pop()
        return "done"

    return work


@pytest.mark.parametrize("headers", [{"RateLimit": '"resolvers";r=0;t=55'}, {"Retry-After": "55"}])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_server_says(waits, headers):
    assert retry.retrying(failing(429, headers, 2), "it", retry.is_rate_limit) == "done"
    assert waits == [55, 55]


def test_a_server_that_stays_down_is_asked_less_and_less_often_until_the_deadline(waits):
    with pytest.raises(RunError, match="it has been unavailable for 600 s"):
        retry.retrying(failing(503, {}, 1000), "it")
    assert waits[:7] == [0.5, 1, 2, 4, 8, 15, 15] and sum(waits) == 600


@pytest.mark.parametrize("status", [401, 403, 404, 412])
def test_a_refusal_is_raised_at_once(waits, status):
    with pytest.raises(FileNotFoundError):
        retry.retrying(failing(status, {}, 1), "it")
    assert waits == []
