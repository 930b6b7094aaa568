"""Concatenating several datasets."""

import pytest

from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.source import Source
from tests import handmade
from tests.datasets.test_faults import column


@pytest.fixture(scope="module")
def roots(tmp_path_factory, toy_data):
    """Three episodes of the task "count", and then four of "wiggle"."""
    return [str(handmade.v2(tmp_path_factory.mktemp("first"), handmade.pngs)), str(toy_data)]


def test_each_row_keeps_its_own_task_and_gets_a_global_index(roots):
    source = Source(DatasetConfig(root=roots, cameras=[]))
    dataset = Dataset(source, source.episodes)
    assert [dataset.tasks[int(frame["task_index"])] for frame in dataset] == ["count"] * 24 + ["wiggle"] * 32
    assert [int(frame["index"]) for frame in dataset] == list(range(56))


@pytest.mark.parametrize("order", [1, -1])
def test_an_episode_without_a_task_gets_none_from_another_dataset(roots, tmp_path, order):
    undefined = handmade.v2(tmp_path / "undefined", handmade.pngs)
    column("task_index", lambda table: [1] * len(table))(undefined)
    tasks = {str(handmade.hdf5(tmp_path / "hdf5")): "", str(undefined): "", roots[0]: "count", roots[1]: "wiggle"}
    source = Source(DatasetConfig(root=list(tasks)[::order], cameras=[]))
    found = [
        {source.tasks[index] for episode in episodes for index in source.columns(episode)["task_index"].tolist()}
        for episodes in source.by_dataset(source.episodes)
    ]
    assert found == [{task} for task in tasks.values()][::order]


def test_the_last_episodes_of_each_dataset_are_held_out(roots):
    assert Source(DatasetConfig(root=roots, cameras=[], eval_split=0.3)).split() == ([0, 1, 3, 4], [2, 5, 6])
