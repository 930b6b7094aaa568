"""H.264 encoding in memory, so that any rank can encode a video while only one writes files."""

import io
from fractions import Fraction
from typing import Self

import av
import numpy as np


def exact_rate(fps: float) -> Fraction:
    """Return the frame rate as a fraction. NTSC rates such as 30000/1001 have the largest usual denominator."""
    return Fraction(fps).limit_denominator(1001)


class VideoEncoder:
    """Encodes uint8 frames (H, W, 3), added one by one, into the bytes of an MP4 file."""

    def __init__(self, fps: float, pixel_format: str, options: dict[str, str]) -> None:
        self._file = io.BytesIO()
        self._container = av.open(self._file, "w", format="mp4")
        # The same frames must give the same file. x264's output varies with threads or its macroblock tree.
        deterministic = {"x264-params": "threads=1:mbtree=0:cpu-independent=1"}
        self._stream = self._container.add_stream("libx264", rate=exact_rate(fps), options=options | deterministic)
        self._stream.codec_context.pix_fmt = pixel_format
        self._n_frames = 0

    @classmethod
    def for_dataset(cls, fps: float) -> Self:
        """Return a nearly lossless encoder for any image size, with a keyframe every second frame for fast seeks.

        It does not subsample chroma, because an object in a small image is only a few pixels wide.
        """
        return cls(fps, "yuv444p", {"crf": "12", "g": "2", "bf": "0", "preset": "veryfast"})

    @classmethod
    def for_watching(cls, fps: int) -> Self:
        """Return an encoder whose videos play in any browser. The height and width must be even."""
        return cls(fps, "yuv420p", {"crf": "23", "preset": "veryfast"})

    def add(self, frame: np.ndarray) -> None:
        if self._n_frames == 0:
            codec = self._stream.codec_context
            codec.height, codec.width = frame.shape[:2]
        video_frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
        video_frame.pts = self._n_frames
        self._container.mux(self._stream.encode(video_frame))
        self._n_frames += 1

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()
