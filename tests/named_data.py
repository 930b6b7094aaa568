"""Small LeRobot v2.1 datasets with any columns, names and cameras. Nothing here imports the package."""

import json

import av
import numpy as np
import pyarrow as pa

from tests.handmade import counter_image, write_table

STATE = "observation.state"
JOINTS = ["pan", "lift", "grip"]
N_ROWS = 24
DATA = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
VIDEOS = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"


def noise(*shape, rows=N_ROWS):
    return np.random.default_rng([rows, *shape]).normal(size=(rows, *shape)).astype(np.float32)


def joint_values(names):
    """Return a column in which each joint stays near its own level: 10 for pan, 20 for lift, 30 for grip, else 40."""
    levels = [10 * (JOINTS.index(name) + 1) if name in JOINTS else 40 for name in names]
    return np.float32(levels) + np.linspace(-1, 1, N_ROWS, dtype=np.float32)[:, None]


def write_named(root, columns=None, names=None, cameras=None, fps=10):
    """Write two episodes. `cameras` has each one's pixel format, and what info.json adds about it."""
    columns = columns or {STATE: noise(3), "action": noise(2)}
    length = len(next(iter(columns.values()))) // 2
    features = {
        key: {"dtype": values.dtype.name, "shape": list(values.shape[1:]) or [1], "names": (names or {}).get(key)}
        for key, values in columns.items()
    }
    for episode in range(2):
        steps, where = np.arange(length), {"episode_chunk": 0, "episode_index": episode}
        rows = steps + episode * length
        table = {key: _as_arrow(values[rows]) for key, values in columns.items()}
        table |= {"timestamp": np.float32(steps / fps), "frame_index": steps, "episode_index": steps * 0 + episode}
        write_table(root / DATA.format(**where), table | {"index": rows, "task_index": steps * 0})
        for key, (pix_fmt, declared) in (cameras or {}).items():
            features[key] = {"dtype": "video", "shape": [32, 64, 3]} | declared
            _write_video(root / VIDEOS.format(video_key=key, **where), rows, pix_fmt, fps)
    (root / "meta").mkdir()
    lines = [json.dumps({"episode_index": episode, "length": length, "tasks": ["wave"]}) for episode in range(2)]
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    (root / "meta/stats.json").write_text("{}")
    info = {"codebase_version": "v2.1", "fps": fps, "features": features, "data_path": DATA, "video_path": VIDEOS}
    (root / "meta/info.json").write_text(json.dumps(info))
    return root


def write_joints(root, names, declared=True, **options):
    keys = STATE, "action"
    columns = dict.fromkeys(keys, joint_values(names))
    return write_named(root, columns, dict.fromkeys(keys, names) if declared else None, **options)


def _as_arrow(values):
    if values.ndim == 1:
        return pa.array(values)
    return pa.FixedSizeListArray.from_arrays(_as_arrow(values.reshape(-1, *values.shape[2:])), values.shape[1])


def _write_video(path, numbers, pix_fmt, fps):
    path.parent.mkdir(parents=True, exist_ok=True)
    is_grey = pix_fmt.startswith("gray")
    with av.open(str(path), "w") as video:
        options = {"x265-params": "log-level=none:pools=none"} if is_grey else {}
        stream = video.add_stream("libx265" if is_grey else "libx264", rate=fps, options=options)
        stream.height, stream.width, stream.pix_fmt = 32, 64, pix_fmt
        for number in numbers:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(counter_image(number), format="rgb24")))
        video.mux(stream.encode())
