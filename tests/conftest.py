import functools
import importlib.util
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import ALOHA, REPOSITORY, TEST_DEVICE, run_apart, run_here, write_dataset
from tests.hub_server import serve
from tests.integration.conformance import flags_of

if importlib.util.find_spec("hypothesis"):  # The GPU tests run without it.
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and TEST_DEVICE == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for variable in (
            "LEROBOT_LIKE_CACHE",
            "HF_LEROBOT_HOME",
            "WANDB_CACHE_DIR",
            "WANDB_CONFIG_DIR",
            "WANDB_DATA_DIR",
        ):
            patch.setenv(variable, str(tmp_path_factory.mktemp(variable.lower())))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.delenv("SLURM_PROCID", raising=False)  # The tests may themselves run in a SLURM job.
        yield


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def own_wandb_service(monkeypatch):
    """A command that ran in this process leaves its wandb service's address, which a later test's child would use."""
    monkeypatch.delenv("WANDB_SERVICE", raising=False)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of this test's own."""
    monkeypatch.setenv("LEROBOT_LIKE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(os.environ.get("LEROBOT_LIKE_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
    if not folder.is_dir():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"the test data is not at {folder}; set LEROBOT_LIKE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def pusht_zarr(shared_data):
    return shared_data / "recorded" / "pusht_cchi_v7_replay.zarr"


@pytest.fixture(scope="session")
def lerobot_python():
    return os.environ.get("LEROBOT_PYTHON") or pytest.skip("set LEROBOT_PYTHON to a Python that has LeRobot 0.7.1")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on loopback, for child processes. Its repositories are folders under `hub.root`."""
    with serve(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        for variable in "HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN":
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


@pytest.fixture(scope="session")
def plugin_folder(tmp_path_factory):
    """The example plug-in, installed by pip into a folder of its own."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(REPOSITORY / "examples/plugin", folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    run_apart([*pip, f"--target={folder}/installed", source])
    return folder / "installed"


@pytest.fixture
def plugin(plugin_folder, monkeypatch):
    monkeypatch.syspath_prepend(plugin_folder)
    monkeypatch.setenv("PYTHONPATH", str(plugin_folder), prepend=os.pathsep)


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory):
    """Random episodes, short and uneven, so that most windows are padded and ranks count differently."""
    return write_dataset(tmp_path_factory.mktemp("toy") / "data", lengths=[9, 3, 14, 6])


@pytest.fixture(scope="session")
def aloha_data(tmp_path_factory):
    root = tmp_path_factory.mktemp("aloha") / "data"
    assert run_here("record", *ALOHA, "--n_episodes=3", "--seed=1001", f"--output_dir={root}") == 0
    return root


@pytest.fixture(scope="session")
def data(toy_data, aloha_data):
    return toy_data, aloha_data


@pytest.fixture(scope="session")
def reference(data, tmp_path_factory):
    """A conformance case's run on one CPU process."""

    @functools.cache
    def reference(policy, recipe):
        run = tmp_path_factory.mktemp(f"{policy}-{recipe}")
        assert run_here("train", *flags_of(data, run, policy, recipe)) == 0
        return run

    return reference
