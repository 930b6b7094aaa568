"""Defects found in public datasets. Each is read correctly with one warning, or refused with its file and cause."""

import json
import os
import re
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lerobot_like import InputError, load_dataset
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.source import Source
from tests import handmade
from tests.handmade import CAMERA, ROWS, hdf5, nested, pngs, replay_buffer, shown_number, v2, v3, write_video
from tests.helpers import contents, read_json, refusal, toy_flags, train_toy

VIDEO = f"videos/chunk-000/{CAMERA}/episode_000000.mp4"
TABLE = "data/chunk-000/episode_000000.parquet"
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def info(**changes):
    return lambda root: (root / "meta/info.json").write_text(json.dumps(read_json(root / "meta/info.json") | changes))


def feature(key, **entry):
    def edit(root):
        features = read_json(root / "meta/info.json")["features"]
        info(features=features | {key: features.get(key, {}) | entry})(root)

    return edit


def tables(change, pattern="data/*/*"):
    return lambda root: [pq.write_table(change(pq.read_table(path)), path) for path in root.glob(pattern)]


def column(key, values, pattern="data/*/*"):
    def change(table):
        rest = table.drop_columns([key] if key in table.column_names else [])
        return rest.append_column(key, pa.array(values(table)))

    return tables(change, pattern)


def videos(numbers=list, **options):
    def edit(root):
        for episode, rows in enumerate(ROWS):
            write_video(root / VIDEO.replace("0.mp4", f"{episode}.mp4"), numbers(rows), **options)

    return edit


def both(*edits):
    return lambda root: [edit(root) for edit in edits]


def remove(pattern):
    return lambda root: [path.unlink() for path in root.glob(pattern)]


def write(file, text):
    return lambda root: (root / file).write_text(text)


def as_windows_saves_it(root):
    for path in root.glob("meta/*.json*"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


def rename_to_v3s_names(root):
    for path in root.glob("data/*/*"):
        path.rename(path.with_name(f"file-{path.stem[-3:]}.parquet"))
    info(data_path="data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet")(root)


def with_cells(cell):
    return lambda root: v2(root, cell)


def segments(change):
    def edit(table):
        (row,), names = table.to_pylist(), [f"videos/{CAMERA}/{end}_timestamp" for end in ("from", "to")]
        return pa.Table.from_pylist([row | dict(zip(names, change(*map(row.get, names)), strict=True))])

    return tables(edit, "meta/episodes/*/*")


def reencode(file, numbers, rate=10):
    return lambda root: write_video(root / f"videos/{CAMERA}/chunk-000/file-00{file}.mp4", numbers, rate)


def without_index_columns(*suffixes):
    def change(table):
        return table.drop_columns([name for name in table.column_names if name.endswith(suffixes)])

    return tables(change, "meta/episodes/*/*")


def merge_tables(root):
    first, second = sorted(root.glob("data/*/*"))
    pq.write_table(pa.concat_tables(map(pq.read_table, (first, second))), first)
    second.unlink()


def at_triple_rate(rows):
    return [number for row in rows for number in (row, 255, 255)]


DRIFT = column("timestamp", lambda table: 0.05 + 0.17 * table["frame_index"].to_numpy())
NO_TIMES = without_index_columns("_timestamp")
MERGED_VIDEOS = both(reencode(0, range(24)), remove("videos/*/*/file-001.mp4"))
# The format, the defect, and part of each warning. None means that there must be no warning.
READABLE = {
    "totals": (v2, info(total_frames=5, total_episodes=70), "total_frames is 5, not 24"),
    "splits": (v3, info(splits={"train": "0:100"}), "splits"),
    "v2 labelled v3": (v2, info(codebase_version="v3.0"), "laid out as LeRobot v2"),
    "v3 labelled v2": (v3, info(codebase_version="v2.1"), "laid out as LeRobot v3"),
    "codec": (v2, feature(CAMERA, info={"video.codec": "av1"}), "is h264"),
    "no statistics": (v2, remove("meta/stats.json"), "computed"),
    "no index columns": (v2, tables(lambda t: t.drop_columns(["index", "frame_index", "task_index"])), "filled in"),
    "no episode or time": (v3, tables(lambda t: t.drop_columns(["episode_index", "timestamp"])), "filled in"),
    "undeclared column": (v3, column("extra", lambda table: np.ones(len(table))), "extra"),
    "ragged column": (v2, column("extra", lambda table: [[1.0] * n for n in range(len(table))]), "left out"),
    "float64": (v2, column("action", lambda table: table["action"].to_pylist()), "float64"),
    "float fps": (v2, info(fps=10.0), None),
    "channels first": (v2, feature(CAMERA, shape=[3, 32, 64]), None),
    "wrong size": (v2, feature(CAMERA, shape=[480, 640, 3]), "is 32x64"),
    "nested names": (v2, feature("action", names=[["a"], ["b"]]), None),
    "names in a dict": (v2, feature("action", names={"motors": ["a", "b"]}), None),
    "pixels channels first": (with_cells(lambda ps: nested([p.transpose(2, 0, 1) for p in ps])), both(), None),
    "pixels as floats": (with_cells(lambda ps: nested([p / 255 for p in ps], "float32")), both(), None),
    "pixels flat": (with_cells(lambda ps: pa.array([p.ravel() for p in ps])), both(), None),
    "images called video": (with_cells(pngs), feature(CAMERA, dtype="video"), None),
    "v3's placeholders": (
        v2,
        info(data_path="data/chunk-{chunk_index:03d}/episode_{file_index:06d}.parquet"),
        "data_path",
    ),
    "v3's file names": (v2, rename_to_v3s_names, "data_path"),
    "v2's placeholders": (
        v3,
        info(data_path="data/chunk-{episode_chunk:03d}/file-{episode_index:03d}.parquet"),
        "data_path",
    ),
    "wrong template": (v2, info(video_path="videos/{video_key}/{episode_index:0999999999d}.mp4"), "video_path"),
    "wrong chunk size": (v2, info(chunks_size=1), None),
    "camera with no files": (v2, feature("observation.images.ghost", dtype="video"), "ghost"),
    "camera with no files in v3": (v3, feature("observation.images.ghost", dtype="video"), "ghost"),
    "no episode list": (v2, remove("meta/episodes.jsonl"), "does not list"),
    "wrong length": (
        v3,
        both(column("length", lambda _: [10], "meta/episodes/*/*0.parquet"), info(total_frames=22)),
        "own lengths",
    ),
    "wrong table": (
        v3,
        column("data/file_index", lambda _: [0], "meta/episodes/*/*"),
        "read from data/chunk-000/file-001.parquet",
    ),
    "shuffled rows": (v3, tables(lambda table: table.take(np.arange(len(table))[::-1].copy())), None),
    "av1": (v2, videos(codec="libsvtav1", options={"g": "2"}), None),
    "mpeg4": (v2, videos(codec="mpeg4", options={"g": "250", "bf": "2"}), None),
    "h264, far keyframes": (v2, videos(codec="libx264", options={"g": "250", "sc_threshold": "0"}), None),
    "h264, open GOPs": (
        v2,
        videos(codec="libx264", options={"x264-params": "keyint=4:open-gop=1:b-adapt=0:scenecut=0"}),
        None,
    ),
    "uneven frames": (v2, videos(times=np.cumsum([0, *[0.03, 0.2, 0.07] * 4])), None),
    "drift": (v2, DRIFT, "by row number"),
    "drift in v3": (v3, DRIFT, "by row number"),
    "rate mislabelled": (v2, videos(rate=30), None),
    "faster video": (v2, videos(at_triple_rate, rate=30), "by time"),
    "faster video, wall-clock timestamps": (
        v2,
        both(videos(at_triple_rate, rate=30), column("timestamp", lambda t: 1.7e9 + t["frame_index"].to_numpy() / 10)),
        "by time",
    ),
    "extra last frame": (v2, videos(lambda rows: [*rows, 255]), "by time"),
    "segments all at zero": (v3, segments(lambda first, last: (0.0, 0.0)), "split by the episodes' lengths"),
    "segments end on the last frame": (
        v3,
        segments(lambda first, last: (first, last - 0.1)),
        "split by the episodes' lengths",
    ),
    "v3 video at another rate": (
        v3,
        both(*(reencode(file, rows, 9) for file, rows in enumerate([range(15), ROWS[2]]))),
        "split by the episodes' lengths",
    ),
    "no video times": (v3, NO_TIMES, "no from_timestamp for episode 0"),
    "no video times, at another rate": (
        v3,
        both(NO_TIMES, reencode(0, at_triple_rate(range(15)), 30)),
        ["lasts exactly as long", "by time"],
    ),
    "NaN segment starts": (v3, segments(lambda first, last: (float("nan"), last)), "one frame for each row"),
    "no lengths": (v3, without_index_columns("length"), "rows are counted"),
    "no table numbers": (v3, without_index_columns("data/file_index"), "does not say which file"),
    "no video numbers": (v3, without_index_columns(f"{CAMERA}/chunk_index"), "does not say which file"),
    "merged tables": (v3, merge_tables, "file-001.parquet, which does not exist"),
    "merged tables without episode_index": (
        v3,
        both(merge_tables, tables(lambda table: table.drop_columns(["episode_index"]))),
        ["which does not exist", "filled in"],
    ),
    "renamed table": (
        v3,
        lambda root: (root / "data/chunk-000/file-000.parquet").rename(root / "data/chunk-000/file-007.parquet"),
        "read from data/chunk-000/file-007.parquet",
    ),
    "merged videos": (v3, MERGED_VIDEOS, ["file-001.mp4, which does not exist", "split by the episodes' lengths"]),
    "frames after the last episode": (v3, reencode(0, [*range(15), 255]), "16 frames, 1 more than"),
    "rows of an unlisted episode": (
        v3,
        tables(lambda t: pa.concat_tables([t, t.set_column(4, "episode_index", pa.array([9] * len(t)))])),
        "does not list, from episode 9",
    ),
    "undefined task": (v2, column("task_index", lambda table: [4] * len(table)), "have no task"),
    "null task": (v2, write("meta/tasks.jsonl", '{"task_index": 0, "task": null}'), "line 1 of"),
    "totals as text": (v2, info(total_frames="24"), None),
    "old Mac line ends": (
        v2,
        lambda root: write("meta/episodes.jsonl", (root / "meta/episodes.jsonl").read_text().replace("\n", "\r"))(root),
        None,
    ),
    "zarr with an unknown codec on a spare array": (
        replay_buffer,
        lambda root: [
            shutil.copytree(root / "data/state", root / "data/spare"),
            with_layout("data/spare", compressor={"id": "imagecodecs_zfp"})(root),
        ],
        "imagecodecs_zfp",
    ),
    "stray videos": (v3, lambda root: write_video(root / "videos/old/chunk-000/file-000.mp4", [1]), "left out"),
    "hidden index file": (v3, write("meta/episodes/chunk-000/._file-000.parquet", "no"), None),
    "camera spelled out in the template": (v2, info(video_path=VIDEO.replace("000000", "{episode_index:06d}")), None),
    "empty camera": (
        v2,
        both(feature("dead", dtype="image"), column("dead", lambda t: pa.nulls(len(t), pa.binary()))),
        "empty",
    ),
    "depth as arrays": (
        v2,
        both(feature("depth", dtype="image"), column("depth", lambda t: [[[[0.5]] * 8] * 8] * len(t))),
        "left out",
    ),
    "BOM and CRLF": (v2, as_windows_saves_it, None),
    "compressed hdf5": (lambda root: hdf5(root, compress=True), both(), "red and blue"),
}


@pytest.mark.parametrize("name", READABLE)
def test_a_recoverable_defect_is_read_correctly(tmp_path, capsys, name):
    make, damage, warning = READABLE[name]
    root = make(tmp_path / "data")
    damage(root)
    before = contents(root)
    for use_cache in True, False:
        dataset = load_dataset(root, cache=use_cache)
        assert len(dataset) == 24
        for index in np.random.default_rng(0).permutation(24):
            frame = dataset[index]
            assert shown_number(frame[CAMERA]) == frame["index"] == frame["action"][0] == index
            assert frame["frame_index"] == index - ROWS[frame["episode_index"]].start
        lines = capsys.readouterr().err.splitlines()
        warnings = [warning] if isinstance(warning, str) else warning or []
        assert len(lines) == len(warnings) and all(any(each in line for line in lines) for each in warnings)
    assert contents(root) == before


@pytest.mark.parametrize(
    ("n_frames", "warning"),
    [(17, "2 more than .* each of its 2 clips had 1 frame too many"), (13, "2 fewer than .* 1 frame too few")],
)
def test_a_video_that_the_index_does_not_account_for_is_named(tmp_path, capsys, n_frames, warning):
    root = v3(tmp_path)
    reencode(0, range(n_frames))(root)
    load_dataset(root, [0])
    assert re.search(f"file-000.mp4 has {n_frames} frames, {warning}", capsys.readouterr().err)


def test_zarr_arrays_that_outlast_the_episodes_are_named(tmp_path, capsys):
    root = replay_buffer(tmp_path / "data")
    with_layout("data/top", shape=[25, 32, 64, 3])(root)
    assert len(load_dataset(root)) == 24
    assert "data/top has 25 rows, but meta/episode_ends ends at row 24" in capsys.readouterr().err


def shorten_hdf5_camera(root):
    with h5py.File(root / "episode_1.hdf5", "a") as file:
        file["observations/images/top"] = file.pop("observations/images/top")[1:]


@pytest.mark.parametrize(
    ("make", "damage"),
    [
        (replay_buffer, lambda root: with_layout("data/top", compressor={"id": "imagecodecs_jpegxl"})(root)),
        (replay_buffer, lambda root: with_layout("data/top", shape=[20, 32, 64, 3])(root)),
        (replay_buffer, remove("data/top/1.0.0.0")),
        (hdf5, shorten_hdf5_camera),
        (v3, both(NO_TIMES, reencode(0, range(17)))),
    ],
)
def test_a_damaged_camera_matters_only_if_it_is_selected(tmp_path, make, damage):
    root = make(tmp_path / "data")
    damage(root)
    source = Source(DatasetConfig(root=str(root), cameras=[]))
    assert [frame["action"][0] for frame in Dataset(source, source.episodes)] == list(range(24))
    with pytest.raises(InputError, match=r"leave the camera out with --dataset\.cameras"):
        load_dataset(root)


def test_a_slower_video_gives_each_row_the_nearest_frame(tmp_path):
    root = v2(tmp_path)
    videos(lambda rows: rows[::2], rate=5)(root)
    assert [shown_number(frame[CAMERA]) for frame in load_dataset(root)] == [
        r - (r - rows[0]) % 2 for rows in ROWS for r in rows
    ]


def test_rows_that_were_trimmed_keep_their_frames_by_frame_index(tmp_path):
    root = v2(tmp_path)
    tables(lambda table: table.slice(2).drop_columns(["timestamp"]))(root)
    assert all(shown_number(frame[CAMERA]) == frame["action"][0] for frame in load_dataset(root))


def test_without_task_index_the_episodes_own_tasks_are_used(tmp_path):
    root = v2(tmp_path)
    tables(lambda table: table.drop_columns(["task_index"]))(root)
    remove("meta/tasks.jsonl")(root)
    lines = [json.dumps({"episode_index": episode, "tasks": [task]}) for episode, task in enumerate("aba")]
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    dataset = load_dataset(root)
    assert [dataset.tasks[int(dataset[rows[0]]["task_index"])] for rows in ROWS] == list("aba")


def test_float_pixels_may_start_with_a_black_frame(tmp_path):
    with h5py.File(hdf5(tmp_path / "data") / "episode_0.hdf5", "a") as file:
        images = file.pop("observations/images/top")[()] / 255
        file["observations/images/top"] = images * (np.arange(12) > 0)[:, None, None, None]
    assert shown_number(load_dataset(tmp_path / "data")[5][CAMERA]) == 5


def test_the_cache_is_rebuilt_when_an_image_file_changes(tmp_path):
    root = v2(tmp_path, lambda images: pa.array([{"path": "images/all.png"}] * len(images)))
    (root / "images").mkdir()
    for number in 3, 200:
        (root / "images/all.png").write_bytes(handmade.encoded(handmade.counter_image(number)))
        assert shown_number(load_dataset(root)[1][CAMERA]) == number


def truncate(file, fraction):
    return lambda root: os.truncate(root / file, int(fraction * (root / file).stat().st_size))


def in_hdf5(change):
    def edit(root):
        with h5py.File(root / "episode_1.hdf5", "a") as file:
            del file["observations/qpos"]
            change(file)

    return edit


def with_pickle_codec(root):
    layout = read_json(root / "data/action/.zarray")
    (root / "data/action/.zarray").write_text(json.dumps(layout | {"compressor": {"id": "pickle"}}))


def with_layout(array, **changes):
    def change(root):
        path = root / array / ".zarray"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def as_pipe(root):
    (root / TABLE).unlink()
    os.mkfifo(root / TABLE)


def wide_png(images):
    return pngs([np.zeros((1, 9000, 3), np.uint8) for _ in images])


REFUSED = {
    "a pipe": (v2, as_pipe, "not a regular file"),
    "deep metadata": (v2, write("meta/info.json", '{"a": ' * 40 + "1" + "}" * 40), "nested more than 32"),
    "an image 9,000 pixels wide": (lambda root: v2(root, wide_png), lambda root: None, "9000 pixels across"),
    "a huge zarr chunk": (handmade.replay_buffer, with_layout("data/action", chunks=[10**12, 2]), "read at once"),
    "a billion episodes": (handmade.replay_buffer, with_layout("meta/episode_ends", shape=[10**9]), "may have"),
    "a huge HDF5 array": (
        handmade.hdf5,
        in_hdf5(lambda file: file.create_dataset("x", (12, 10**10), "f4")),
        "read at once",
    ),
    "missing video": (v2, remove(VIDEO), r"episode_000000.mp4 is missing.*episodes=\[1,2\]"),
    "missing table": (v3, remove("data/*/*1.parquet"), r"file-001.parquet is missing.*episodes=\[0,1\]"),
    "truncated video": (v2, truncate(VIDEO, 0.5), "episode_000000.mp4 is truncated"),
    "truncated video, index first": (
        v2,
        both(videos(movflags="faststart"), truncate(VIDEO, 0.9)),
        "000000.mp4 is truncated",
    ),
    "one frame short": (v2, videos(lambda rows: rows[:-1]), "000000.mp4 does not fit episode 0: it has 11 frames"),
    "v3 video short": (v3, lambda root: write_video(next(root.rglob("*0.mp4")), range(14)), "does not fit episode 1"),
    "drift and a extra frame": (
        v2,
        both(videos(lambda rows: [*rows, 255]), column("timestamp", lambda t: 0.093 * t["frame_index"].to_numpy())),
        "no frame at",
    ),
    "segments overlap": (
        v3,
        both(segments(lambda first, last: (0.0, last - first)), reencode(0, range(20))),
        "overlapping segments",
    ),
    "NaN segment start": (
        v3,
        both(segments(lambda first, last: (float("nan"), last)), reencode(0, range(17))),
        "no from_timestamp .*file-000.mp4, and it has 17 frames for 15 rows",
    ),
    "no starts, and ends in another order": (
        v3,
        segments(lambda first, last: (None, 1.5 - first)),
        "the other times do not follow the lengths",
    ),
    "missing video in v3": (v3, remove("videos/*/*/file-001.mp4"), r"missing.*exclude_episodes=\[2\]"),
    "merged videos with a frame to spare": (v3, both(MERGED_VIDEOS, reencode(0, range(25))), "file-001.mp4 is missing"),
    "bad third line": (
        v2,
        write("meta/episodes.jsonl", '{"episode_index": 0}\n\n{"episode_index" 1}\n'),
        r"^line 3 of .*episodes.jsonl is not valid JSON: Expecting ':' delimiter: column 18",
    ),
    "no index on a line": (v2, write("meta/episodes.jsonl", '{"episode_index": 0}\n{}'), "line 2 .* no episode_index"),
    "bad task index": (v2, write("meta/tasks.jsonl", '\n{"task_index": "a"}'), "line 2 of .*tasks.jsonl has the task_"),
    "Latin-1": (v2, lambda root: (root / "meta/tasks.jsonl").write_bytes(b'{}\n{"task": "\xe9"}'), "UTF-8.* line 2"),
    "constant timestamps": (
        v2,
        both(videos(at_triple_rate, rate=30), column("timestamp", lambda t: [1.7e9] * len(t))),
        "do not increase",
    ),
    "mislabelled rate and a extra frame": (v2, videos(lambda rows: [*rows, 255], rate=5), "far longer"),
    "two episodes in a v2 table": (v2, column("episode_index", lambda table: [0, 1] * 6, TABLE), "several episodes"),
    "empty video": (v2, write(VIDEO, ""), "cannot read .*000000.mp4"),
    "playlist": (v2, write(VIDEO, "ffconcat version 1.0\nfile episode_000002.mp4\n"), "cannot read .*000000.mp4"),
    "corrupt table": (v2, truncate(TABLE, 0.7), "cannot read .*000000.parquet"),
    "LFS table": (v2, write(TABLE, LFS), "000000.parquet is a Git LFS pointer"),
    "LFS video": (v2, write(VIDEO, LFS), "000000.mp4 is a Git LFS pointer"),
    "LFS hdf5": (hdf5, write("episode_2.hdf5", LFS), "episode_2.hdf5 is a Git LFS pointer"),
    "template escapes": (v2, info(data_path="../other/{episode_index}.parquet"), "data_path.*outside the dataset"),
    "absolute template": (v3, info(video_path="/srv/{file_index}.mp4"), "video_path.*outside the dataset"),
    "image path escapes": (
        with_cells(lambda ps: pa.array([{"path": "../x.png"}] * len(ps))),
        both(),
        "outside the dataset",
    ),
    "corrupt image": (with_cells(lambda ps: pa.array([{"bytes": b"no"}] * len(ps))), both(), "000000.parquet"),
    "bad JSON": (v2, write("meta/episodes.jsonl", "{"), "episodes.jsonl is not valid JSON"),
    "no features": (v2, info(features=None), "metadata"),
    "no v3 index": (v3, remove("meta/episodes/*/*"), "no files under meta/episodes"),
    "action changes size": (
        v2,
        column("action", lambda table: [[1.0]] * len(table), TABLE),
        "action is size .*000000.parquet",
    ),
    "truncated hdf5": (hdf5, truncate("episode_1.hdf5", 0.5), "cannot read .*episode_1.hdf5"),
    "short hdf5 array": (
        hdf5,
        in_hdf5(lambda file: file.create_dataset("observations/qpos", (2, 3), "f")),
        "has 2 rows",
    ),
    "external hdf5 array": (
        hdf5,
        in_hdf5(lambda file: file.create_dataset("observations/qpos", (3, 3), "f", external=[("x", 0, 36)])),
        "outside",
    ),
    "missing chunk": (replay_buffer, remove("data/action/1.0"), "data/action lacks 1"),
    "bad chunk": (replay_buffer, write("data/top/1.0.0.0", "no"), "cannot read .*data/top"),
    "pickled chunk": (replay_buffer, with_pickle_codec, "codec pickle"),
    "one level down": (v2, lambda root: shutil.move(root / "meta", root / "inner/meta"), "Did you mean .*/inner"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_unrecoverable_defect_is_refused(tmp_path, name):
    make, damage, message = REFUSED[name]
    root = make(tmp_path / "data")
    damage(root)
    with pytest.raises(InputError, match=message):
        load_dataset(root).fill_cache([CAMERA])


@pytest.mark.parametrize("flags", [[], ["--dataset.streaming=true"]])
@pytest.mark.parametrize("bad", [float("nan"), None])
def test_a_nan_action_is_refused_with_its_row_and_file(tmp_path, capsys, flags, bad):
    root = v2(tmp_path / "data")
    column("action", lambda table: [[0.0, bad if row == 5 else 1.0] for row in range(12)], TABLE)(root)
    message = refusal(capsys, "train", *toy_flags(root, tmp_path / "run", *flags))
    assert "action has a NaN or infinite value at row 5 of episode 0" in message and TABLE in message


def test_unusual_keys_get_a_suggestion_that_works(tmp_path, capsys):
    names = {"action": "actions", "observation.state": "state", CAMERA: "image"}
    root = v2(tmp_path / "data", pngs)
    tables(lambda table: table.rename_columns(names))(root)
    renaming = "{actions: action, state: observation.state}"
    assert f"--rename_map='{renaming}'" in refusal(capsys, "train", *toy_flags(root, tmp_path / "run"))
    assert "Did you mean actions" in refusal(
        capsys, "train", *toy_flags(root, tmp_path / "run", "--rename_map={actons: action}")
    )
    run = train_toy(root, tmp_path / "run", f"--rename_map={renaming}", "--steps=1")
    assert read_json(run / "checkpoints/last/pretrained_model/config.json")["input_features"].keys() == {
        "image",
        "observation.state",
    }
