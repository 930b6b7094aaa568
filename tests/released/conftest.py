import shutil
import tarfile

import pytest

from tests.released import FIXTURES


@pytest.fixture(scope="session")
def released_files(tmp_path_factory):
    """A dataset, the first half of each pinned run, and the examples, as the release wrote them. Do not change them."""
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(FIXTURES / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture
def released(released_files, tmp_path, monkeypatch):
    """A copy of those files, as the working directory."""
    monkeypatch.chdir(shutil.copytree(released_files, tmp_path / "released", symlinks=True))
    return tmp_path / "released"
