"""Reading all of a dataset, to summarise it and to list every problem in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from lerobot_like.datasets.selection import evenly_spaced
from lerobot_like.datasets.source import Source, describe_missing, format_ranges
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, BOOKKEEPING, REWARD, is_feature
from lerobot_like.inspection import thumbnails
from lerobot_like.inspection.finding import Finding
from lerobot_like.inspection.measures import CameraWatcher
from lerobot_like.inspection.running_stats import RunningStats
from lerobot_like.inspection.suspects import SuspectFinder
from lerobot_like.utils import console

_MAX_FROZEN_FRACTION = 0.5  # Of an episode. A real scene may well be still for less.
_SHEET_EPISODES = 6


class Inspection:
    """Call `read_all`, and then `summary` and `contact_sheet`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.finder = SuspectFinder(source.fps)
        self.findings: dict[int, list[Finding]] = {}
        self._lengths: dict[int, int] = {}
        self._stats: dict[str, RunningStats] = {}
        self._camera_shapes: dict[str, tuple[int, ...]] = {}
        self._problems: dict[str, list[int]] = {}  # Description -> the episodes that have the problem.
        self._missing_files: dict[str, list[int]] = {}  # File -> the episodes that need it.
        self._thumbnails: dict[str, list[Image.Image]] = {}  # Label -> one row of the contact sheet.

    def read_all(self) -> None:
        source = self.source
        complete = [episode for episode in source.episodes if not source.missing_files(episode)]
        on_sheet = evenly_spaced(complete, _SHEET_EPISODES)
        with console.Progress("inspecting", len(source.episodes), "episodes") as progress:
            for episode in source.episodes:
                self._read_episode(episode, is_on_sheet=episode in on_sheet)
                progress.advance()
        self.findings = self.finder.findings()

    def summary(self) -> dict[str, Any]:
        """Return the contents of inspect.json."""
        source = self.source
        features = {key: {"dtype": "picture", "shape": shape} for key, shape in self._camera_shapes.items()}
        for key, stats in self._stats.items():
            features[key] = {"dtype": stats.dtype, "shape": stats.shape, **stats.to_dict()}
        faulty = _all_episodes(self._problems) | _all_episodes(self._missing_files) | self.findings.keys()
        return {
            "dataset": source.name,
            "format": " and ".join(reader.format for reader in source.readers),
            "fps": source.fps,
            "frames_found_by": source.frame_rules,
            "tasks": list(source.tasks.values()),
            "episodes": source.episodes,
            "episode_lengths": self._lengths,
            "sound_episodes": [episode for episode in source.episodes if episode not in faulty],
            "features": features,
            "missing_files": list(self._missing_files),
            "problems": self._describe_problems(),
            "suspect_episodes": [
                {"episode": episode, "reason": "; ".join(finding.reason for finding in findings)}
                | {"findings": [finding.to_dict() for finding in findings]}
                for episode, findings in self.findings.items()
            ],
        }

    def exclusion_flag(self) -> str | None:
        """Return the flag that leaves out the suspects, and what is left out already, unless nothing would remain."""
        if not 0 < len(self.findings) < len(self.source.episodes):
            return None
        return self.source.exclusion_flag(self.findings)

    def contact_sheet(self) -> Image.Image | None:
        """Return a grid of thumbnails: a row for each camera in a few episodes, from the first frame to the last."""
        return thumbnails.contact_sheet(self._thumbnails) if self._thumbnails else None

    def _describe_problems(self) -> list[str]:
        lines = [message for reader in self.source.readers for message in reader.notes.values()]
        for problem, episodes in self._problems.items():
            lines.append(f"{problem} (episodes {format_ranges(sorted(set(episodes)))})")
        if self._missing_files:
            affected = format_ranges(sorted(_all_episodes(self._missing_files)))
            lines.append(f"{describe_missing(list(self._missing_files))} (episodes {affected})")
        for key, stats in self._stats.items():
            constant = np.flatnonzero(stats.min == stats.max).tolist()
            if constant and (is_feature(key) or key == REWARD):
                lines.append(f"{key} is constant in columns {format_ranges(constant)}")
        return [*self._describe_absent_features(), *lines]

    def _describe_absent_features(self) -> Iterator[str]:
        if not self._lengths:  # No table could be read, and the other problems say why.
            return
        keys = [*self._stats, *self.source.camera_keys]
        found = f"It has only {', '.join(keys) or 'bookkeeping columns'}"
        if ACTION not in keys:
            fix = "See --rename_map and --dataset.columns"
            yield f"the dataset has no {ACTION}, so no policy can train on it as it is. {found}. {fix}"
        if not self.source.camera_keys and not any(key.startswith("observation.") for key in keys):
            yield f"the dataset has no camera and no observation.* column. {found}. See --rename_map"

    def _add_problem(self, problem: str, episode: int) -> None:
        self._problems.setdefault(problem, []).append(episode)

    @contextmanager
    def _collecting_errors(self, episode: int, missing_files: list[str]) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if not any(file in str(error) for file in missing_files):  # Those are listed already.
                self._add_problem(str(error).rstrip("."), episode)
                self.finder.add_unreadable(episode, str(error).rstrip("."))

    def _read_episode(self, episode: int, is_on_sheet: bool) -> None:
        missing_files = self.source.missing_files(episode)
        for file in missing_files:
            self._missing_files.setdefault(file, []).append(episode)
        with self._collecting_errors(episode, missing_files):
            self._read_columns(episode)
        if missing_files or episode not in self._lengths:  # It has no length if its table is unreadable.
            return
        for key in self.source.camera_keys:
            with self._collecting_errors(episode, missing_files):
                self._read_camera(key, episode, is_on_sheet)

    def _read_columns(self, episode: int) -> None:
        columns = self.source.columns(episode)
        self._lengths[episode] = self.source.length(episode)
        self.finder.add_columns(episode, columns, self.source.layout.names)
        for key in self._stats.keys() - columns.keys():
            self._add_problem(f"{key} is absent", episode)
        for key, values in columns.items():
            if key in BOOKKEEPING:
                continue
            stats = self._stats.setdefault(key, RunningStats(values.shape[1:], values.dtype.name))
            if values.shape[1:] != stats.shape:
                self._add_problem(f"{key} has size {values.shape[1:]}, not {stats.shape}", episode)
                continue
            stats.update(values)
            if not np.isfinite(values).all():
                self._add_problem(f"{key} has NaN or infinite values", episode)

    def _read_camera(self, key: str, episode: int, is_on_sheet: bool) -> None:
        self.source.check_frames(key, episode)
        length = self._lengths[episode]
        sheet_rows = evenly_spaced(range(length), thumbnails.PER_ROW) if is_on_sheet else []
        watcher = CameraWatcher()
        for row, frame in enumerate(self.source.frames(key, episode, range(length))):
            self._camera_shapes[key] = frame.shape
            watcher.add(frame)
            if row in sheet_rows:
                self._thumbnails.setdefault(f"episode {episode}, {key}", []).append(thumbnails.thumbnail(frame))
        footage = self.finder.add_camera(episode, key, watcher)
        if footage.n_black:
            self._add_problem(f"{key} has black frames", episode)
        # Black frames are frozen too.
        if len(footage.longest_still) > max(4, _MAX_FROZEN_FRACTION * length, footage.n_black):
            self._add_problem(f"{key} is frozen for more than half of the time", episode)


def _all_episodes(episodes_by_name: dict[str, list[int]]) -> set[int]:
    return {episode for episodes in episodes_by_name.values() for episode in episodes}
