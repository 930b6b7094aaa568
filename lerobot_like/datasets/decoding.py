"""Finding frames in a video file by time."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np

from lerobot_like.errors import InputError, first_line


def decode_frames(path: Path, times: Sequence[float]) -> Iterator[np.ndarray]:
    """The frame nearest to each of the rising `times`, as (height, width, 3) uint8.

    A time with no frame within half a frame's duration is an error: a wrong frame is worse than none.
    """
    try:
        with av.open(str(path), format="mp4") as container:
            yield from _decode(container, path, times)
    except (av.FFmpegError, IndexError) as error:
        raise InputError(f"cannot decode {path}: {first_line(error)}. Copy or download it again.") from error


def _decode(container: av.container.InputContainer, path: Path, times: Sequence[float]) -> Iterator[np.ndarray]:
    stream = container.streams.video[0]
    # Ranks and workers already decode side by side, and threads would read ahead of a single frame.
    stream.codec_context.thread_count = 1
    assert stream.time_base is not None
    half_frame = 0.5 / float(stream.guessed_rate or 1)
    reach = half_frame * 1.001
    container.seek(int((times[0] + half_frame / 2) / stream.time_base), stream=stream)
    frames = container.decode(stream)
    frame = next(frames, None)
    for time in times:
        while frame is not None and frame.time < time - reach:
            frame = next(frames, None)
        if frame is None or frame.time > time + reach:
            raise InputError(f"{path} has no frame at {time:.3f} s, where a row needs one. Is it cut short?")
        yield frame.to_ndarray(format="rgb24")
