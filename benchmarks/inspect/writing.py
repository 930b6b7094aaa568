"""Writing episodes as a LeRobot dataset quickly, with their timestamps as they are."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.inspect.planting import ACTION, CAMERA, STATE
from lerobot_like.utils.video import VideoEncoder


def to_table(episode, index):
    length = len(episode[ACTION])
    columns = {
        key: pa.FixedSizeListArray.from_arrays(episode[key].astype(np.float32).ravel(), episode[key].shape[1])
        for key in (STATE, ACTION)
    }
    columns |= {"timestamp": episode["timestamp"], "frame_index": np.arange(length)}
    return pa.table(columns | {"episode_index": np.full(length, index), "task_index": np.zeros(length, int)})


def write_v2(root, episodes, fps, task="move", names=None):
    """Write a table and, for an episode with a camera, a lossy video for each of the episodes."""
    lines = []
    for index, episode in enumerate(episodes):
        chunk, name = f"chunk-{index // 1000:03d}", f"episode_{index:06d}"
        pq.write_table(to_table(episode, index), _new(root / f"data/{chunk}/{name}.parquet"))
        if CAMERA in episode:
            encoder = VideoEncoder(fps, "yuv420p", {"crf": "28", "g": "2", "preset": "veryfast"})
            for frame in episode[CAMERA]:
                encoder.add(frame)
            _new(root / f"videos/{chunk}/{CAMERA}/{name}.mp4").write_bytes(encoder.finish())
        lines.append(json.dumps({"episode_index": index, "length": len(episode[ACTION])}))
    _new(root / "meta/episodes.jsonl").write_text("\n".join(lines))
    _write_meta(root, "v2.1", episode, fps, task, names)


def write_v3(root, episodes, fps, per_file=2000):
    """Write episodes without cameras. 2,000 of 400 rows and 28 values fill one of LeRobot's files of 100 MB."""
    entries, tables = [], []

    def flush():
        path = root / f"data/chunk-000/file-{entries[-1]['data/file_index']:03d}.parquet"
        pq.write_table(pa.concat_tables(tables), _new(path), use_dictionary=False)
        tables.clear()

    for index, episode in enumerate(episodes):
        tables.append(to_table(episode, index))
        entry = {"episode_index": index, "length": len(episode[ACTION])}
        entries.append(entry | {"data/chunk_index": 0, "data/file_index": index // per_file})
        if len(tables) == per_file:
            flush()
    if tables:
        flush()
    pq.write_table(pa.Table.from_pylist(entries), _new(root / "meta/episodes/chunk-000/file-000.parquet"))
    _write_meta(root, "v3.0", episode, fps, "move", None)


def _write_meta(root, version, episode, fps, task, names):
    features = {key: {"dtype": "float32", "shape": [episode[key].shape[1]], "names": names} for key in (STATE, ACTION)}
    if CAMERA in episode:
        features[CAMERA] = {"dtype": "video", "shape": episode[CAMERA].shape[1:]}
    (root / "meta/info.json").write_text(json.dumps({"codebase_version": version, "fps": fps, "features": features}))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": task}))


def _new(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
