import pytest

from tests.language.material import DIRECTIONS, write_cached_encoder, write_tasks


@pytest.fixture(scope="package")
def cached_encoder(tmp_path_factory):
    return write_cached_encoder(tmp_path_factory.mktemp("encoder") / "cached", [*DIRECTIONS, "head left", "wait"])


@pytest.fixture(scope="package")
def two_tasks(tmp_path_factory):
    """The task changes within the third episode."""
    left, right = ["move left"] * 6, ["move right"] * 6
    return write_tasks(tmp_path_factory.mktemp("tasks") / "data", [left * 2, right * 2, left + right, right, left])
