"""One video file, whose frames go by their exact time stamps."""

import os
import struct
import weakref
from collections.abc import Iterator
from typing import IO, Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from lerobot_like.datasets import limits
from lerobot_like.datasets.memo import Memo
from lerobot_like.datasets.store import Store
from lerobot_like.errors import InputError

# Only these may be opened: other kinds, such as playlists, can name further files.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_REORDERING_S = 2.0  # Far more than any encoder moves a frame by.
# PyAV's own converter has threads, which a forked worker would wait on for ever.
_CONVERTERS = Memo(1)


class VideoFile:
    def __init__(self, store: Store, file: str) -> None:
        self._store, self.file = store, file
        opened = store.open(file)
        with store.reading(file):
            if _is_cut_short(opened):
                raise InputError(f"{store.where(file)} is cut short. Copy or download it again.")
            self._container = av.open(opened, "r", container_options=dict(_CONTAINERS))
            # PyAV's objects refer to each other, so their buffers would wait for a full garbage collection.
            weakref.finalize(self, self._container.close).atexit = False
            self._stream = stream = self._container.streams.video[0]
            # Ranks and workers already decode side by side, and threads would read ahead of a single frame.
            stream.codec_context.thread_count = 1
            limits.check_picture([stream.width, stream.height])
            assert stream.time_base is not None
            self.tick_s = float(stream.time_base)
            self.rate = float(stream.average_rate or stream.guessed_rate or 1)
            self.n_frames = stream.frames  # As its header has it. Some have 0.
            self.end_s = ((stream.start_time or 0) + (stream.duration or 0)) * self.tick_s
            self.codec = stream.codec.canonical_name
        self._turns = 0

    def stamps(self, start_s: float, stop_s: float) -> np.ndarray:
        """The rising stamps, in ticks, of the frames from `start_s` up to `stop_s`. It decodes nothing."""
        found = []
        with self._store.reading(self.file):
            self._seek(max(0, start_s - _REORDERING_S) / self.tick_s)
            for packet in self._container.demux(self._stream):
                stamp = packet.dts if packet.pts is None else packet.pts
                if stamp is None or not packet.size or packet.is_discard:
                    continue
                if stamp * self.tick_s > stop_s + _REORDERING_S:
                    break
                found.append(stamp)
        stamps = np.sort(np.array(found, np.int64))
        return stamps[(stamps * self.tick_s >= start_s) & (stamps * self.tick_s < stop_s)]

    def decode(self, stamps: np.ndarray) -> Iterator[np.ndarray]:
        """The frames with these stamps, as (height, width, 3) uint8. Going forwards needs no second seek."""
        frame, turn = None, None
        for stamp in stamps.tolist():
            with self._store.reading(self.file):
                if frame is None or stamp < frame.pts or turn != self._turns:
                    frames, frame = self._frames_from(stamp)
                    turn = self._turns
                while frame is not None and frame.pts < stamp:
                    frame = next(frames, None)
                if frame is None or frame.pts != stamp or frame.is_corrupt:
                    raise ValueError(f"its frame at {stamp * self.tick_s:.3f} s is missing or damaged")
                picture = _CONVERTERS.get("", VideoReformatter).reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield picture

    def _frames_from(self, stamp: int) -> tuple[Iterator[Any], Any]:
        """Where frames are reordered, the keyframe that a seek finds may come after the one that is wanted."""
        for target in stamp, stamp - _REORDERING_S / self.tick_s, 0:
            self._seek(target)
            frames = self._container.decode(self._stream)
            frame = next(frames, None)
            if frame is not None and (frame.pts or 0) <= stamp:
                break
        return frames, frame

    def _seek(self, stamp: float) -> None:
        self._turns += 1  # Tells a `decode` that is under way that its place is lost.
        self._container.seek(max(0, int(stamp)), stream=self._stream)


def _is_cut_short(file: IO[bytes]) -> bool:
    """An mp4 file is a row of boxes that state their sizes. With its index in front, a cut one would still open."""
    size, place = file.seek(0, os.SEEK_END), 0
    while place + 16 <= size:
        file.seek(place)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        if length < 8 or (place == 0 and kind != b"ftyp"):  # A box that runs to the end, or another kind of file.
            break
        place += length
    file.seek(0)
    return place > size
