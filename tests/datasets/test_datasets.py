"""Reading frames and windows, the frame cache, and the writer."""

import gc
import os
import pickle
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import av
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from lerobot_like import load_dataset
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.formats.lerobot import LeRobotReader
from lerobot_like.datasets.io import cache_folder
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.tools import writer
from tests.handmade import shown_number
from tests.helpers import read_json, refusal, toy_flags, train_toy, write_dataset

TOP = "observation.images.top"
FRONT = "observation.images.front"
COUNTERS = [f"{version}-counter-{kind}" for version in ("v21", "v30") for kind in ("video", "images")]


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", COUNTERS)
def test_every_row_gets_its_own_frame(shared_data, cache, name, use_cache):
    root = shared_data / "lerobot-written" / name
    dataset = load_dataset(root, cache=use_cache)
    assert len(dataset) == read_json(root / "meta/info.json")["total_frames"]
    for index in np.random.default_rng(0).permutation(len(dataset)):
        frame = dataset[index]
        assert frame[TOP].dtype == torch.uint8
        assert shown_number(frame[TOP]) == frame["index"] == index
        assert frame["observation.state"].tolist() == [index, frame["episode_index"], 7]
        assert frame["action"].tolist() == [index, frame["frame_index"]]
    assert cache.exists() == use_cache


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", COUNTERS)
def test_windows_stay_inside_the_selected_episodes(shared_data, name, use_cache):
    dataset = load_dataset(shared_data / "lerobot-written" / name, episodes=[2, 0], cache=use_cache)
    assert {frame["episode_index"].item() for frame in dataset} == {0, 2}
    window = range(-2, 3)
    batch = dataset.read(np.arange(len(dataset)), {TOP: window, "observation.state": window, "index": None})
    indices, episodes, _ = batch["observation.state"].unbind(-1)
    assert [[shown_number(image) for image in sample] for sample in batch[TOP]] == indices.tolist()
    assert (episodes == episodes[:, :1]).all()
    assert torch.equal(batch[f"{TOP}_is_pad"], indices != batch["index"][:, None] + torch.tensor(window))


def test_statistics_agree_with_lerobots(shared_data):
    root = shared_data / "lerobot-written" / "v30-counter-video"
    stored = read_json(root / "meta/stats.json")
    for key, stats in load_dataset(root).stats(["observation.state", "action", TOP], use_imagenet_stats=False).items():
        for name in "min", "max", "mean", "std":
            np.testing.assert_allclose(stats[name], stored[key][name], atol=0.02 if key == TOP else 1e-6)


def test_a_second_reader_reuses_the_cached_frames(toy_data, cache, monkeypatch):
    load_dataset(toy_data).fill_cache([FRONT], part=1, parts=2)
    expected = torch.stack([frame[FRONT] for frame in load_dataset(toy_data, cache=False)])
    in_a_worker = pickle.loads(pickle.dumps(load_dataset(toy_data)))
    monkeypatch.setattr(LeRobotReader, "read_frames", None)
    assert torch.equal(torch.stack([frame[FRONT] for frame in in_a_worker]), expected)


def test_an_episode_whose_caching_was_interrupted_is_decoded_again(toy_data, cache, monkeypatch):
    dataset = load_dataset(toy_data)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Source, "frames", lambda *_: [np.full((16, 24, 3), 1, np.uint8)])
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        dataset.fill_cache([FRONT])
    assert torch.equal(load_dataset(toy_data)[0][FRONT], load_dataset(toy_data, cache=False)[0][FRONT])


def test_hosts_that_share_a_cache_folder_write_to_no_common_file_and_reuse_a_complete_one(toy_data, cache, monkeypatch):
    def open_on(host):
        monkeypatch.setattr("socket.gethostname", lambda: host)
        return load_dataset(toy_data)

    expected = torch.stack([frame[FRONT] for frame in load_dataset(toy_data, cache=False)])
    first = open_on("first")
    assert torch.equal(first[0][FRONT], expected[0])
    (half_filled,) = (cache / "frames").iterdir()
    content = half_filled.read_bytes()
    open_on("second").fill_cache([FRONT])
    assert half_filled.read_bytes() == content
    (shared,) = set((cache / "frames").iterdir()) - {half_filled}
    inode = shared.stat().st_ino

    monkeypatch.setattr("socket.gethostname", lambda: "first")
    first.fill_cache([FRONT])
    assert [path.stat().st_ino for path in (cache / "frames").iterdir()] == [inode]
    third = open_on("third")
    monkeypatch.setattr(third.source, "frames", None)  # It must decode nothing.
    for dataset in first, third:
        assert torch.equal(torch.stack([frame[FRONT] for frame in dataset]), expected)


def test_the_cache_is_rebuilt_when_the_dataset_changes(tmp_path, cache):
    for value in 50, 200:
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        image = {FRONT: np.full((16, 24, 3), value, np.uint8)}
        dataset = load_dataset(write_dataset(tmp_path / "data", [4], edit=lambda row, new=image: row | new))
        assert dataset[2][FRONT].float().mean() == pytest.approx(value, abs=2)
    assert len(list((cache / "frames").iterdir())) == 1


def test_without_disk_space_frames_are_decoded_on_demand_with_a_warning(toy_data, cache, monkeypatch, capsys):
    monkeypatch.setattr(cache_folder, "_MAX_FRACTION_OF_FREE_DISK", 0)
    assert torch.equal(load_dataset(toy_data)[5][FRONT], load_dataset(toy_data, cache=False)[5][FRONT])
    assert "decoded on demand" in capsys.readouterr().err


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_dataset_written_over_many_files_reads_back(tmp_path, monkeypatch, use_cache):
    monkeypatch.setattr(writer, "_FILE_SIZE_MB", 0.006)
    monkeypatch.setattr(writer, "_FILES_PER_CHUNK", 2)
    rows = []
    cameras = ("front", (15, 21)), ("side", (8, 8))
    root = write_dataset(tmp_path / "data", [5, 1, 7, 4, 6, 3], cameras, edit=lambda row: rows.append(row) or row)
    assert 2 < len(list(root.glob("data/*/*"))) < 6
    for row, frame in zip(rows, load_dataset(root, cache=use_cache), strict=True):
        for key, value in row.items():
            read = frame[key].permute(1, 2, 0).int() if value.ndim == 3 else frame[key]
            np.testing.assert_allclose(read, value, rtol=0, atol=6 if value.ndim == 3 else 0)


def test_a_dataset_is_found_in_lerobots_cache(toy_data, tmp_path, monkeypatch):
    shutil.copytree(toy_data, tmp_path / "team" / "toy")
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    assert len(load_dataset("team/toy")) == 32


def test_cameras_share_the_free_disk_space(tmp_path, cache, monkeypatch, capsys):
    root = write_dataset(tmp_path / "data", [10], cameras=[("front", (16, 24)), ("side", (16, 24))])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=15 * 16 * 24 * 3))
    dataset = load_dataset(root)
    dataset.fill_cache(dataset.keys)
    assert len(list((cache / "frames").iterdir())) == 1
    assert "side will be decoded on demand" in capsys.readouterr().err


def cached(root, **settings):
    source = Source(DatasetConfig(root=str(root), **settings))
    dataset = Dataset(source, source.episodes)
    dataset.fill_cache([FRONT])
    return dataset


@pytest.mark.slow
def test_the_cache_holds_resized_frames_within_its_limit(toy_data, cache, capsys):
    def sizes():
        return sorted(path.stat().st_size - 4 for path in (cache / "frames").iterdir())

    limit = {"cache_limit_gb": 32 * 3 * 140 / 1e9}
    in_use = cached(toy_data, resize=(8, 8), **limit)
    cached(toy_data, resize=(8, 6), **limit)
    assert sizes() == [32 * 3 * 48, 32 * 3 * 64]
    gc.collect()
    cached(toy_data, resize=(6, 6), **limit)  # The oldest is in use, so the other one is evicted.
    assert sizes() == [32 * 3 * 36, 32 * 3 * 64] and "evicting" in capsys.readouterr().out
    too_large = cached(toy_data, resize=(10, 10), **limit)
    assert sizes() == [32 * 3 * 36, 32 * 3 * 64] and "--dataset.cache_limit_gb" in capsys.readouterr().err
    assert too_large[3][FRONT].shape == (3, 10, 10)
    assert torch.equal(in_use[3][FRONT], cached(toy_data, resize=(8, 8), cache=False)[3][FRONT])


@pytest.mark.slow
def test_concurrent_writers_leave_a_correct_cache_even_if_one_is_killed(shared_data, cache):
    root, key = shared_data / "recorded/v20-gr00t-h264", "observation.images.ego_view"
    script = f"from lerobot_like import load_dataset; load_dataset({str(root)!r}, [0, 1]).fill_cache([{key!r}])"
    processes = [subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) for _ in range(3)]
    while not any(path.stat().st_blocks for path in cache.glob("frames/*")):
        assert processes[0].poll() is None
        time.sleep(0.005)
    processes[0].kill()
    assert [process.wait() for process in processes] == [-9, 0, 0]
    with_cache, without = (load_dataset(root, [0, 1], cache=use) for use in (True, False))
    rows = np.arange(len(without))
    assert torch.equal(with_cache.read(rows, {key: None})[key], without.read(rows, {key: None})[key])


@pytest.mark.parametrize(
    ("name", "episodes", "n_warnings"),
    [
        ("recorded/v20-gr00t-h264", [1, 4], 4),
        ("recorded/v21-cr5-av1", [2], 1),
        ("lerobot-written/v30-aloha-transfer-cube", [1], 0),
    ],
)
@pytest.mark.slow
def test_real_datasets_equal_a_plain_decode_and_train(shared_data, cache, tmp_path, capsys, name, episodes, n_warnings):
    root = shared_data / name
    datasets = [load_dataset(root, episodes, cache=use) for use in (True, False)]
    assert capsys.readouterr().err.count("warning:") == 2 * n_warnings
    (key,) = datasets[0].source.camera_keys
    rows = [row for path in sorted(root.glob("data/*/*")) for row in pq.read_table(path).to_pylist()]
    videos = sorted(path for path in root.rglob("*.mp4") if key in str(path))
    frames = (frame for path in videos for frame in av.open(path).decode(video=0))
    chosen = ((row, frame) for row, frame in zip(rows, frames, strict=False) if row["episode_index"] in episodes)
    for index, (row, frame) in enumerate(chosen):
        image = frame.to_ndarray(format="rgb24")
        for dataset in datasets if index % 23 == 0 or index == len(datasets[0]) - 1 else datasets[:1]:
            read = dataset[index]
            assert np.array_equal(read[key].movedim(0, -1), image)
            for column, value in row.items():
                assert np.array_equal(read[column], np.asarray(value, read[column].numpy().dtype))
    assert index == len(datasets[0]) - 1
    train_toy(root, tmp_path / "run", f"--dataset.episodes={episodes}", "--steps=1", "--batch_size=2")


def test_missing_videos_and_the_complete_episodes_are_named(shared_data, tmp_path, capsys):
    root = shared_data / "recorded/v21-cr5-av1"
    message = refusal(capsys, "train", *toy_flags(root, tmp_path / "run"))
    assert "episode_000003.mp4 is missing" in message and "episode_000080.mp4" in message
    assert "--dataset.episodes=[0,1,2]" in message
    train_toy(root, tmp_path / "run", "--dataset.cameras=[]", "--steps=1")
