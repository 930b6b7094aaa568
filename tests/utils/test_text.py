import pytest

from lerobot_like.utils.text import plural


@pytest.mark.parametrize(
    ("count", "noun", "expected"),
    [
        (0, "task", "0 tasks"),
        (1, "process", "1 process"),
        (3, "process", "3 processes"),
        (2, "batch", "2 batches"),
        (2, "epoch", "2 epochs"),
        (2, "policy", "2 policies"),
        (2, "key", "2 keys"),
        (1000, "step", "1000 steps"),
    ],
)
def test_plural(count, noun, expected):
    assert plural(count, noun) == expected
