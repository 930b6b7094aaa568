import json
import os
import pickle
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from lerobot_like import InputError, load_dataset
from lerobot_like.datasets import frames, writer
from lerobot_like.datasets.lerobot_v3 import LeRobotV3Reader
from tests.helpers import read_json, write_dataset

TOP, FRONT = "observation.images.top", "observation.images.front"


def shown_number(image):
    """A counter frame shows its index as eight stripes, lowest bit on the left, over a red band."""
    _, height, width = image.shape
    red, green, blue = image[:, -2, width // 2].tolist()
    assert red > 200 and green < 60 and blue < 60
    return sum(int(image[1, height // 4, (2 * bit + 1) * width // 16] > 127) << bit for bit in range(8))


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("name", ["v30-counter-video", "v30-counter-images"])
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
@pytest.mark.parametrize("name", ["v30-counter-video", "v30-counter-images"])
def test_windows_of_chosen_episodes(shared_data, name, use_cache):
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
        for name, values in stats.items():
            np.testing.assert_allclose(values, stored[key][name], atol=0.02 if key == TOP else 1e-6)


def test_a_second_reader_finds_the_frames_decoded(toy_data, cache, monkeypatch):
    load_dataset(toy_data).fill_cache([FRONT], part=1, parts=2)
    expected = torch.stack([frame[FRONT] for frame in load_dataset(toy_data, cache=False)])
    in_a_worker = pickle.loads(pickle.dumps(load_dataset(toy_data)))
    monkeypatch.delattr(LeRobotV3Reader, "read_frames")
    assert torch.equal(torch.stack([frame[FRONT] for frame in in_a_worker]), expected)


def test_an_episode_that_was_cut_off_is_decoded_again(toy_data, cache, monkeypatch):
    dataset = load_dataset(toy_data)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(frames.CachedFrames, "_checked", lambda *_: np.full((16, 24, 3), 1, np.uint8))
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        dataset.fill_cache([FRONT])
    assert torch.equal(load_dataset(toy_data)[0][FRONT], load_dataset(toy_data, cache=False)[0][FRONT])


def test_the_cache_follows_a_changed_dataset(tmp_path, cache):
    for level in 50, 200:
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        picture = {FRONT: np.full((16, 24, 3), level, np.uint8)}
        dataset = load_dataset(write_dataset(tmp_path / "data", [4], edit=lambda row, new=picture: row | new))
        assert dataset[2][FRONT].float().mean() == pytest.approx(level, abs=2)
    assert len(list((cache / "frames").iterdir())) == 1


def test_without_room_for_a_cache_frames_are_decoded_and_the_user_is_told(toy_data, cache, monkeypatch, capsys):
    monkeypatch.setattr(frames, "_SHARE_OF_FREE_DISK", 0)
    assert torch.equal(load_dataset(toy_data)[5][FRONT], load_dataset(toy_data, cache=False)[5][FRONT])
    assert "decoded on demand" in capsys.readouterr().err


@pytest.mark.parametrize("use_cache", [True, False])
def test_what_is_written_over_many_files_reads_back(tmp_path, monkeypatch, use_cache):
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


def edit_info(**changes):
    def edit(root):
        (root / "meta/info.json").write_text(json.dumps(read_json(root / "meta/info.json") | changes))

    return edit


def edit_table(pattern, change):
    def edit(root):
        path = next(root.glob(pattern))
        pq.write_table(change(pq.read_table(path)), path)

    return edit


def shift_videos(table):
    name = f"videos/{FRONT}/from_timestamp"
    return table.set_column(table.column_names.index(name), name, [table[name].to_numpy() + 0.2])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit_info(codebase_version="v2.1"), "v2.1 dataset"),
        (edit_info(data_path="../../elsewhere.parquet"), "outside the dataset"),
        (edit_info(features=None), "metadata"),
        (edit_table("data/*/*", lambda table: table.slice(1)), "8 rows of episode 0"),
        (edit_table("meta/episodes/*/*", shift_videos), "no frame at 3.200 s"),
        (lambda root: next(root.rglob("*.mp4")).unlink(), "file-000.mp4 is missing"),
        (lambda root: os.truncate(next(root.rglob("*.mp4")), 500), "cannot decode"),
        (lambda root: next(root.glob("data/*/*")).write_text("not a table"), "cannot read"),
        (lambda root: (root / "meta/info.json").write_text("{"), "not valid JSON"),
    ],
)
def test_damage_is_named(toy_data, tmp_path, damage, message):
    damage(shutil.copytree(toy_data, tmp_path / "data"))
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "data").fill_cache([FRONT])


def test_cameras_share_the_room_for_the_cache(tmp_path, cache, monkeypatch, capsys):
    root = write_dataset(tmp_path / "data", [10], cameras=[("front", (16, 24)), ("side", (16, 24))])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2 * 10 * 16 * 24 * 3))
    load_dataset(root)
    assert len(list((cache / "frames").iterdir())) == 1
    assert "side will be decoded on demand" in capsys.readouterr().err
