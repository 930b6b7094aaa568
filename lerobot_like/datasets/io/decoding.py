"""Decoding a video's frames by their exact presentation timestamps (pts), which count ticks of its time base."""

import os
import struct
import weakref
from collections.abc import Iterator
from typing import IO, Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from lerobot_like.datasets.io import limits
from lerobot_like.datasets.io.lru_cache import LRUCache
from lerobot_like.datasets.io.remote_file import RemoteFile
from lerobot_like.datasets.io.store import Store
from lerobot_like.errors import InputError

# Other container formats, such as playlists, can make FFmpeg open further files.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "none"}
_MAX_REORDERING_S = 2.0  # Far more than any encoder moves a frame from its presentation order.
_CODECS_WITHOUT_REORDERING = ("av1", "vp9")  # Their packets are stored in presentation order.
_DEMUXER_BUFFER_BYTES = 2**16
_DECODER_DELAY = 4  # Packets that a decoder may read past the frame that it returns.
# One for each process. PyAV's default reformatter has threads, which would deadlock a forked worker.
_REFORMATTER = LRUCache(1)


class VideoFile:
    def __init__(self, store: Store, file: str) -> None:
        self._store = store
        self.file = file
        self._opened = opened = store.open(file)
        with store.reading(file):
            if _is_truncated(opened):
                raise InputError(f"{store.where(file)} is truncated. Copy or download it again.")
            self._container = av.open(opened, "r", container_options=dict(_CONTAINER_OPTIONS))
            # PyAV's objects form reference cycles, so their buffers would wait for a full garbage collection.
            weakref.finalize(self, self._container.close).atexit = False
            self._stream = stream = self._container.streams.video[0]
            # Ranks and workers already decode in parallel, and frame threads would decode past a single frame.
            stream.codec_context.thread_count = 1
            limits.check_image_size([stream.codec_context.width, stream.codec_context.height])
            assert stream.time_base is not None
            self.time_base = float(stream.time_base)  # Seconds per tick.
            self.fps = float(stream.average_rate or stream.guessed_rate or 1)
            self.n_frames = stream.frames  # From the header, where some videos have 0.
            self.end_s = ((stream.start_time or 0) + (stream.duration or 0)) * self.time_base
            self.codec = stream.codec_context.codec.canonical_name
            self.pix_fmt = str(stream.codec_context.pix_fmt)
        self._n_seeks = 0

    def pts_between(self, start_s: float, stop_s: float) -> np.ndarray:
        """Return the sorted pts of the frames in [start_s, stop_s). This demuxes, but decodes nothing."""
        found = []
        margin_s = 0 if self.codec in _CODECS_WITHOUT_REORDERING else _MAX_REORDERING_S
        with self._store.reading(self.file):
            first = max(0, start_s - margin_s) / self.time_base
            self._prefetch(first, (stop_s + margin_s) / self.time_base)
            self._seek(first)
            for packet in self._container.demux(self._stream):
                pts = packet.dts if packet.pts is None else packet.pts
                if pts is None or not packet.size or packet.is_discard:
                    continue
                if pts * self.time_base > stop_s + margin_s:
                    break
                found.append(pts)
        all_pts = np.sort(np.array(found, np.int64))
        times = all_pts * self.time_base
        return all_pts[(times >= start_s) & (times < stop_s)]

    def decode(self, frame_pts: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the frames with these pts, as (height, width, 3) uint8. Increasing pts need only one seek."""
        frame = None
        last_own_seek = None
        for pts in frame_pts.tolist():
            with self._store.reading(self.file):
                if frame is None or pts < frame.pts or last_own_seek != self._n_seeks:
                    self._prefetch(pts, frame_pts[-1])
                    frames, frame = self._decode_from(pts)
                    last_own_seek = self._n_seeks
                while frame is not None and frame.pts < pts:
                    frame = next(frames, None)
                if frame is None or frame.pts != pts or frame.is_corrupt:
                    raise ValueError(f"its frame at {pts * self.time_base:.3f} s is missing or corrupt")
                reformatter = _REFORMATTER.get("", VideoReformatter)
                image = reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
            yield image

    def _decode_from(self, pts: int) -> tuple[Iterator[Any], Any]:
        """Seek to `pts` or earlier. Return the iterator of frames, and the first frame, already taken from it."""
        # With B-frames a seek can land on a keyframe after the target, so try further back.
        for target in pts, pts - _MAX_REORDERING_S / self.time_base, 0:
            self._seek(target)
            frames = self._container.decode(self._stream)
            frame = next(frames, None)
            if frame is not None and (frame.pts or 0) <= pts:
                break
        return frames, frame

    def _prefetch(self, first_pts: float, last_pts: float) -> None:
        """Have a remote file fetch these frames' packets in one request. The container's index says where they are."""
        index = self._stream.index_entries
        if isinstance(self._opened, RemoteFile) and len(index):
            first = index.search_timestamp(int(first_pts))  # The keyframe at or before it.
            last = index.search_timestamp(int(min(last_pts, index[-1].timestamp)), any_frame=True)
            last_entry = index[min(last + _DECODER_DELAY, len(index) - 1)]
            self._opened.prefetch(index[max(0, first)].pos, last_entry.pos + last_entry.size + _DEMUXER_BUFFER_BYTES)

    def _seek(self, pts: float) -> None:
        self._n_seeks += 1  # A suspended `decode` sees this, and seeks back to its own position.
        self._container.seek(max(0, int(pts)), stream=self._stream)


def _is_truncated(file: IO[bytes]) -> bool:
    """Check an mp4's size against those of its boxes. With its index at the front, a truncated one still opens."""
    file_size = file.seek(0, os.SEEK_END)
    offset = 0
    while offset + 16 <= file_size:
        file.seek(offset)
        box_size, box_type, large_size = struct.unpack(">I4sQ", file.read(16))
        if box_size == 1:
            box_size = large_size
        if box_size < 8 or (offset == 0 and box_type != b"ftyp"):  # The box runs to the end, or this is not an mp4.
            break
        offset += box_size
    file.seek(0)
    return offset > file_size
