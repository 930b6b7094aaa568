"""Encoding frames as H.264 in memory, so that any rank can encode and only one writes."""

import io
from fractions import Fraction
from typing import Self

import av
import numpy as np


def exact_rate(fps: float) -> Fraction:
    return Fraction(fps).limit_denominator(1001)


class VideoEncoder:
    """Takes (height, width, 3) uint8 frames one by one, and gives the bytes of an mp4 file."""

    def __init__(self, fps: float, pixel_format: str, options: dict[str, str]) -> None:
        self._file = io.BytesIO()
        self._container = av.open(self._file, "w", format="mp4")
        # The same frames must give the same file. With threads, or its macroblock tree, x264's output varies.
        repeatable = {"x264-params": "threads=1:mbtree=0:cpu-independent=1"}
        self._stream = self._container.add_stream("libx264", rate=exact_rate(fps), options=options | repeatable)
        self._stream.pix_fmt = pixel_format
        self._count = 0

    @classmethod
    def for_dataset(cls, fps: float) -> Self:
        """Nearly lossless, at any size, with a keyframe near every row.

        Colour keeps its full resolution: in a small picture an object is only a few pixels wide.
        """
        return cls(fps, "yuv444p", {"crf": "12", "g": "2", "bf": "0", "preset": "veryfast"})

    @classmethod
    def for_watching(cls, fps: int) -> Self:
        """Plays in any browser. Height and width must be even."""
        return cls(fps, "yuv420p", {"crf": "23", "preset": "veryfast"})

    def add(self, frame: np.ndarray) -> None:
        if self._count == 0:
            self._stream.height, self._stream.width = frame.shape[:2]
        picture = av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")
        picture.pts = self._count
        self._container.mux(self._stream.encode(picture))
        self._count += 1

    def finish(self) -> bytes:
        self._container.mux(self._stream.encode())
        self._container.close()
        return self._file.getvalue()
