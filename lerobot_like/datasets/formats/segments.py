"""Finding each episode's segment in a LeRobot v3.0 video, whose index may lack the times or have them wrong."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from lerobot_like.datasets.io.decoding import VideoFile
from lerobot_like.errors import InputError
from lerobot_like.utils.text import plural

# An episode's segment of a video: its start and stop in seconds, or a range of frame indices.
Segment = tuple[float, float] | range


class Declared(NamedTuple):
    """What the index says of an episode in one video."""

    length: int
    start_s: float | None
    stop_s: float | None


class VideoSplitter:
    """`where` and `index` name the video and the index in messages, and `note` reports a defect that is read past."""

    def __init__(self, video: VideoFile, where: str, index: str, fps: float, note: Callable[[str, str], None]) -> None:
        self._video, self._where, self._index, self._fps, self._note = video, where, index, fps, note
        self._tolerance = 0.5 / video.fps

    def split(self, episodes: dict[int, Declared]) -> dict[int, Segment]:
        """Use the declared times, unless they do not cover the video exactly and it has one frame for each row."""
        times = {
            episode: (start, stop if stop is not None and stop > start else start + length / self._fps)
            for episode, (length, start, stop) in episodes.items()
            if start is not None
        }
        if len(times) < len(episodes):
            return self._split_without_times(episodes, min(episodes.keys() - times.keys()))
        starts_are_distinct = len({start for start, _ in times.values()}) == len(episodes)
        ordered = sorted(episodes, key=times.__getitem__) if starts_are_distinct else list(episodes)
        gaps = [times[later][0] - times[earlier][1] for earlier, later in itertools.pairwise(ordered)]
        surplus_s = self._video.end_s - times[ordered[-1]][1]
        if all(abs(gap) < self._tolerance for gap in (*gaps, surplus_s)):
            return dict(times)
        rows = _consecutive_rows({episode: episodes[episode] for episode in ordered})
        n_rows = rows[ordered[-1]].stop
        if n_rows == self._video.n_frames:
            self._note(
                "segments",
                f"the times in {self._index} do not fit {self._where}. It has one frame for each row, so it is split "
                "by the episodes' lengths.",
            )
            return dict(rows)
        if any(gap < -self._tolerance for gap in gaps):
            raise InputError(
                f"{self._index} gives episodes overlapping segments of {self._where}. "
                "Fix their from_timestamp and to_timestamp."
            )
        self._check_end(times[ordered[-1]][1], len(episodes))
        return dict(times)

    def _split_without_times(self, episodes: dict[int, Declared], untimed: int) -> dict[int, Segment]:
        rows = _consecutive_rows(episodes)
        n_rows, n_frames = sum(map(len, rows.values())), count_frames(self._video)
        has_frame_per_row = n_frames == n_rows
        lasts_as_long = abs(n_frames / self._video.fps - n_rows / self._fps) < self._tolerance
        rate = self._video.fps if has_frame_per_row else self._fps
        times = {episode: (own.start / rate, own.stop / rate) for episode, own in rows.items()}
        agrees = all(
            declared is None or abs(declared - counted) < 3 * self._tolerance  # A stop may be the last frame's time.
            for episode, (_, *both) in episodes.items()
            for declared, counted in zip(both, times[episode], strict=True)
        )
        problem = f"{self._index} has no from_timestamp for episode {untimed} in {self._where}"
        if not (agrees and (has_frame_per_row or lasts_as_long)):
            doubt = f"it has {plural(n_frames, 'frame')} for {plural(n_rows, 'row')}"
            raise InputError(
                f"{problem}, and {doubt if agrees else 'the other times do not follow the lengths'}, so the episode's "
                "start is unknown. A converter probably left the times out. Add from_timestamp and to_timestamp, or "
                "leave the camera out with --dataset.cameras."
            )
        evidence = "has one frame for each row" if has_frame_per_row else "lasts exactly as long as its rows"
        self._note("no times", f"{problem}. The video {evidence}, so it is split by the episodes' lengths.")
        return dict(rows) if has_frame_per_row else dict(times)

    def _check_end(self, declared_end_s: float, n_episodes: int) -> None:
        """The files cannot show where a surplus or a shortfall lies, so the declared times stand."""
        video = self._video
        n_frames = count_frames(video)
        end_s = video.end_s or n_frames / video.fps  # Some containers do not state a stream's duration.
        surplus = round((end_s - declared_end_s) * video.fps)
        if not surplus:
            return
        amount, shift, harmless = "too many", "early", "If episodes were only removed from the end, all is well"
        if surplus < 0:
            amount, shift, harmless = "too few", "late", "If it was only cut short, just its last episodes are affected"
        each, rest = divmod(abs(surplus), n_episodes)
        cause = f"Probably each of its {n_episodes} clips had {plural(each, 'frame')}"
        if rest:
            cause = "Perhaps some of its clips had frames"
        advice = (
            f"{cause} {amount}, and the times were counted from the rows. Later episodes then get their frames "
            f"{shift}: fix from_timestamp and to_timestamp. {harmless}."
        )
        if n_episodes == 1:
            advice = "It holds one episode, whose frames are taken from its declared times."
        self._note(
            "surplus" if n_episodes > 1 else "harmless surplus",
            f"{self._where} has {plural(n_frames, 'frame')}, {abs(surplus)} {'more' if surplus > 0 else 'fewer'} than "
            f"{self._index} accounts for. {advice}",
        )


def count_frames(video: VideoFile) -> int:
    return video.n_frames or len(video.pts_between(-math.inf, math.inf))


def _consecutive_rows(episodes: dict[int, Declared]) -> dict[int, range]:
    starts = itertools.accumulate((declared.length for declared in episodes.values()), initial=0)
    return {episode: range(*ends) for episode, ends in zip(episodes, itertools.pairwise(starts), strict=True)}
