import pytest

from lerobot_like.serving import server
from lerobot_like.serving.protocol import KEY_VARIABLE


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")  # openpi's client would go through the machine's proxy.
    monkeypatch.setattr(server, "_STOP_POLL_S", 0.005)
