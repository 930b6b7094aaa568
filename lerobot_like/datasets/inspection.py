"""Reading all of a dataset, to describe it and to find everything that is wrong with it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from lerobot_like import console
from lerobot_like.datasets.source import Source, missing_text, spans
from lerobot_like.datasets.stream import spread
from lerobot_like.errors import InputError
from lerobot_like.features import BOOKKEEPING, REWARD, is_feature

_BLACK = 12  # No level in a black frame is higher.
_STILL = 6  # A lossy codec changes a frozen picture by up to about so many levels.
_LONGEST_PAUSE = 0.5  # Of an episode. A scene may well be still for less.
_SHEET_EPISODES, _SHEET_MOMENTS, _THUMBNAIL, _LABEL = 6, 6, (160, 120), 14


@dataclass
class _Tally:
    """A column's running statistics, over its finite values."""

    shape: tuple[int, ...]
    dtype: str
    count: Any = 0
    mean: Any = 0.0
    squares: Any = 0.0  # Of the distances from the mean.
    low: Any = np.inf
    high: Any = -np.inf

    def add(self, values: np.ndarray) -> None:
        values = np.ma.masked_invalid(values.reshape(len(values), -1).astype(np.float64))
        count, mean = values.count(0), values.mean(0).filled(0)
        share = count / np.maximum(1, self.count + count)
        self.squares += values.var(0).filled(0) * count + (mean - self.mean) ** 2 * self.count * share
        self.mean, self.count = self.mean + (mean - self.mean) * share, self.count + count
        self.low = np.minimum(self.low, values.min(0).filled(np.inf))
        self.high = np.maximum(self.high, values.max(0).filled(-np.inf))

    def stats(self) -> dict[str, list[float | None]]:
        named = {"min": self.low, "max": self.high, "mean": self.mean}
        named["std"] = np.sqrt(self.squares / np.maximum(1, self.count))
        return {name: np.ma.masked_where(self.count == 0, values).tolist() for name, values in named.items()}


@dataclass
class Inspection:
    source: Source
    lengths: dict[int, int] = field(default_factory=dict)
    _tallies: dict[str, _Tally] = field(default_factory=dict)
    _cameras: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _found: dict[str, list[int]] = field(default_factory=dict)  # Each problem's episodes.
    _missing: dict[str, list[int]] = field(default_factory=dict)  # Likewise for each file.
    _strips: dict[str, list[Image.Image]] = field(default_factory=dict)

    def read_all(self) -> None:
        source = self.source
        whole = [episode for episode in source.episodes if not source.missing_files(episode)]
        shown = spread(whole, _SHEET_EPISODES)
        with console.Progress("inspecting", len(source.episodes), "episodes") as progress:
            for episode in source.episodes:
                missing = source.missing_files(episode)
                for file in missing:
                    self._missing.setdefault(file, []).append(episode)
                for key in [None] if missing else [None, *source.camera_keys]:
                    try:
                        self._read_camera(key, episode, episode in shown) if key else self._read_columns(episode)
                    except InputError as error:
                        if not any(file in str(error) for file in missing):
                            self._found.setdefault(str(error).rstrip("."), []).append(episode)
                progress.advance()

    def problems(self) -> list[str]:
        found = [message for reader in self.source.readers for message in reader.notes.values()]
        found += [f"{text} (episodes {spans(sorted(set(episodes)))})" for text, episodes in self._found.items()]
        if missing := list(self._missing):
            found.append(f"{missing_text(missing)} (episodes {spans(sorted(_all_of(self._missing)))})")
        for key, tally in self._tallies.items():
            if (is_feature(key) or key == REWARD) and (constant := np.flatnonzero(tally.low == tally.high).tolist()):
                found.append(f"{key} is constant in columns {spans(constant)}")
        return found

    def summary(self) -> dict[str, Any]:
        source = self.source
        features = {key: {"dtype": "picture", "shape": shape} for key, shape in self._cameras.items()}
        for key, tally in self._tallies.items():
            features[key] = {"dtype": tally.dtype, "shape": tally.shape, **tally.stats()}
        broken = _all_of(self._found) | _all_of(self._missing)
        return {
            "dataset": source.name,
            "format": " and ".join(reader.format for reader in source.readers),
            "fps": source.fps,
            "frames_found_by": source.frame_rules,
            "tasks": list(source.tasks.values()),
            "episodes": source.episodes,
            "episode_lengths": self.lengths,
            "sound_episodes": [episode for episode in source.episodes if episode not in broken],
            "features": features,
            "missing_files": list(self._missing),
            "problems": self.problems(),
        }

    def contact_sheet(self) -> Image.Image | None:
        """A row for each camera in a few episodes, from the first frame to the last."""
        if not self._strips:
            return None
        width, height = _THUMBNAIL[0] + 2, _THUMBNAIL[1] + _LABEL + 2
        sheet = Image.new("RGB", (width * _SHEET_MOMENTS, height * len(self._strips)), "white")
        for row, (label, pictures) in enumerate(self._strips.items()):
            ImageDraw.Draw(sheet).text((2, row * height + 1), label, fill="black")
            for column, picture in enumerate(pictures):
                sheet.paste(picture, (column * width, row * height + _LABEL))
        return sheet

    def _read_columns(self, episode: int) -> None:
        columns = self.source.columns(episode)
        self.lengths[episode] = self.source.length(episode)
        for key in self._tallies.keys() - columns.keys():
            self._found.setdefault(f"{key} is absent", []).append(episode)
        for key in [key for key in columns if key not in BOOKKEEPING]:
            values = columns[key]
            tally = self._tallies.setdefault(key, _Tally(values.shape[1:], values.dtype.name))
            if values.shape[1:] != tally.shape:
                self._found.setdefault(f"{key} has size {values.shape[1:]}, not {tally.shape}", []).append(episode)
                continue
            tally.add(values)
            if not np.isfinite(values).all():
                self._found.setdefault(f"{key} has NaN or infinite values", []).append(episode)

    def _read_camera(self, key: str, episode: int, is_shown: bool) -> None:
        if episode not in self.lengths:  # Its table is at fault, which has been noted.
            return
        self.source.check_frames(key, episode)
        length = self.lengths[episode]
        moments = spread(list(range(length)), _SHEET_MOMENTS) if is_shown else []
        n_black = pause = longest_pause = 0
        reference = None
        for row, picture in enumerate(self.source.frames(key, episode, range(length))):
            self._cameras[key], stride = picture.shape, max(1, min(picture.shape[:2]) // 48)
            coarse = picture[::stride, ::stride].astype(np.int16)
            n_black += coarse.max() <= _BLACK
            if reference is None or np.abs(coarse - reference).max() > _STILL:
                reference, pause = coarse, 0
            pause += 1
            longest_pause = max(longest_pause, pause)
            if row in moments:
                scale = min(_THUMBNAIL[0] / picture.shape[1], _THUMBNAIL[1] / picture.shape[0])
                size = max(1, round(picture.shape[1] * scale)), max(1, round(picture.shape[0] * scale))
                self._strips.setdefault(f"episode {episode}, {key}", []).append(Image.fromarray(picture).resize(size))
        if n_black:
            self._found.setdefault(f"{key} has black frames", []).append(episode)
        if n_black < longest_pause > max(4, _LONGEST_PAUSE * length):
            self._found.setdefault(f"{key} is frozen for more than half of the time", []).append(episode)


def _all_of(episodes_by_name: dict[str, list[int]]) -> set[int]:
    return {episode for episodes in episodes_by_name.values() for episode in episodes}
