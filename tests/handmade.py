"""The same small episodes in every format, written without the package's own writer."""

import io
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

CAMERA = "observation.images.top"
LENGTHS = 12, 3, 9
STARTS = np.cumsum([0, *LENGTHS]).tolist()
ROWS = [range(start, start + length) for start, length in zip(STARTS, LENGTHS, strict=False)]
FPS = 10


def counter_image(number):
    """Return an image of eight stripes that spell `number` in binary, lowest bit on the left, above a red band."""
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:24] = np.repeat([255 * (number >> bit & 1) for bit in range(8)], 8)[:, None]
    pixels[24:] = 255, 0, 0
    return pixels


def shown_number(image):
    """Read the number from a counter image of any size, given as a (3, height, width) tensor."""
    _, height, width = image.shape
    red, green, blue = image[:, -2, width // 2].tolist()
    assert red > 200 and green < 60 and blue < 60
    return sum(int(image[1, height // 4, (2 * bit + 1) * width // 16] > 127) << bit for bit in range(8))


def encoded(pixels, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, kind, quality=95)
    return file.getvalue()


def state(rows):
    return np.float32([[row, row / 2, 7] for row in rows])


def action(rows):
    return np.float32([[row, -row] for row in rows])


def write_video(*arguments, **options):
    """Encode in a separate thread: as root, SVT-AV1 gives its caller real-time priority, which starves other tests."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(encode_video, *arguments, **options).result()


def encode_video(path, numbers, rate=FPS, codec="libx264rgb", options=None, times=None, **container):
    """Write a video of counter images. The default codec is lossless."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container) as video:
        stream = video.add_stream(codec, rate=rate, options=options or {"crf": "0", "g": "2"})
        stream.height, stream.width, stream.pix_fmt = 32, 64, "rgb24" if codec == "libx264rgb" else "yuv420p"
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index, number in enumerate(numbers):
            frame = av.VideoFrame.from_ndarray(counter_image(number), format="rgb24")
            frame.pts = index if times is None else round(1000 * times[index])
            video.mux(stream.encode(frame))
        video.mux(stream.encode())


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(columns if isinstance(columns, pa.Table) else pa.table(columns), path)


def table(episode, cell=None):
    """Return an episode's table. `cell` turns its images into a column; without it, the images are in videos."""
    rows = ROWS[episode]
    steps = np.arange(LENGTHS[episode])
    vectors = {"observation.state": state(rows), "action": action(rows)}
    columns = {key: pa.array(values.tolist(), pa.list_(pa.float32())) for key, values in vectors.items()}
    columns |= {"timestamp": np.float32(steps / FPS), "frame_index": steps, "episode_index": steps * 0 + episode}
    columns |= {"index": np.array(rows), "task_index": steps * 0}
    return pa.table(columns | ({CAMERA: cell([counter_image(row) for row in rows])} if cell else {}))


def pngs(images):
    return pa.array([{"bytes": encoded(each), "path": "unused.png"} for each in images])


def nested(images, kind="uint8"):
    item = pa.from_numpy_dtype(np.dtype(kind))
    return pa.array(np.stack(images).tolist(), pa.list_(pa.list_(pa.list_(item))))


def write_info(root, version, cell, data_path, video_path):
    features = {"observation.state": {"dtype": "float32", "shape": [3]}, "action": {"dtype": "float32", "shape": [2]}}
    features[CAMERA] = {"dtype": "image" if cell else "video", "shape": [32, 64, 3]}
    info = {"codebase_version": version, "fps": FPS, "features": features, "total_frames": STARTS[-1]}
    (root / "meta/info.json").write_text(
        json.dumps(info | {"data_path": data_path, "video_path": video_path}, indent=1)
    )
    (root / "meta/stats.json").write_text("{}")
    return root


def v2(root, cell=None):
    data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    videos = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    for episode, rows in enumerate(ROWS):
        write_table(root / data.format(episode_chunk=0, episode_index=episode), table(episode, cell))
        if not cell:
            write_video(root / videos.format(episode_chunk=0, episode_index=episode, video_key=CAMERA), rows)
    (root / "meta").mkdir()
    lines = [json.dumps({"episode_index": episode, "length": length}) for episode, length in enumerate(LENGTHS)]
    (root / "meta/episodes.jsonl").write_text("\n".join(lines) + "\n")
    (root / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "count"}\n')
    return write_info(root, "v2.1", cell, data, videos)


def v3(root, cell=None):
    """Write a dataset whose first two episodes share their files, and where the index has a file for each episode."""
    data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    videos = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    for file, episodes in enumerate([(0, 1), (2,)]):
        file_id = {"chunk_index": 0, "file_index": file}
        write_table(root / data.format(**file_id), pa.concat_tables(table(episode, cell) for episode in episodes))
        if not cell:
            write_video(root / videos.format(video_key=CAMERA, **file_id), [n for each in episodes for n in ROWS[each]])
        for episode in episodes:
            first = STARTS[episode] - STARTS[episodes[0]]
            span = {"from_timestamp": first / FPS, "to_timestamp": (first + LENGTHS[episode]) / FPS}
            row = {"episode_index": episode, "length": LENGTHS[episode]} | {f"data/{k}": v for k, v in file_id.items()}
            row |= {f"videos/{CAMERA}/{name}": value for name, value in (file_id | span).items()}
            write_table(root / f"meta/episodes/chunk-000/file-{episode:03d}.parquet", pa.Table.from_pylist([row]))
    write_table(root / "meta/tasks.parquet", {"task_index": [0], "__index_level_0__": ["count"]})
    return write_info(root, "v3.0", cell, data, videos)


def hdf5(root, compress=False):
    root.mkdir()
    for episode, rows in enumerate(ROWS):
        with h5py.File(root / f"episode_{episode}.hdf5", "w") as file:
            file["observations/qpos"], file["action"] = state(rows).astype(np.float64), action(rows)
            images = np.stack([counter_image(row) for row in rows])
            if compress:  # As OpenCV encodes an RGB frame that it assumes is BGR.
                jpegs = [encoded(each[..., ::-1], "JPEG") for each in images]
                file.attrs["compress"], file["compress_len"] = True, [list(map(len, jpegs))]
                images = np.stack([np.frombuffer(each.ljust(4000, b"\0"), np.uint8) for each in jpegs])
            file["observations/images/top"] = images
    return root


def replay_buffer(root, zipped=False):
    rows = range(STARTS[-1])
    arrays = {"data/state": state(rows), "data/action": action(rows), "meta/episode_ends": np.array(STARTS[1:])}
    arrays["data/top"] = np.float32([counter_image(row) for row in rows])
    group = zarr.open_group(root, mode="w", zarr_format=2)
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(5, *values.shape[1:]))
    return type(root)(shutil.make_archive(str(root), "zip", root.parent, root.name)) if zipped else root


LOSSLESS = {
    "v2 video": v2,
    "v2 images": lambda root: v2(root, pngs),
    "v2 arrays": lambda root: v2(root, nested),
    "v3 video": v3,
    "v3 images": lambda root: v3(root, pngs),
    "v3 arrays": lambda root: v3(root, nested),
    "hdf5": hdf5,
    "zarr": replay_buffer,
    "zip": lambda root: replay_buffer(root, zipped=True),
}
