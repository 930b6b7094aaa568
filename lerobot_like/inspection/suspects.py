"""Collecting each episode's measures as it is read, and then running every check on them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lerobot_like.features import Arrays
from lerobot_like.inspection import checks
from lerobot_like.inspection.finding import Finding, in_frames
from lerobot_like.inspection.jumps import find_jumps
from lerobot_like.inspection.measures import CameraWatcher, Footage, Measures, measure_episode
from lerobot_like.inspection.repeats import RepeatFinder
from lerobot_like.inspection.signals import Signal, find_signals

_MIN_EPISODES_OF_TASK = 5  # A task with fewer is judged against the whole dataset.


class SuspectFinder:
    """Call `add_columns` and then `add_camera` for each episode, and `findings` at the end."""

    def __init__(self, fps: float) -> None:
        self._fps = fps
        self.signals: dict[str, Signal] = {}
        self.measures: dict[int, Measures] = {}
        self._repeats = RepeatFinder()
        self._faults: list[Finding] = []  # Those that need no comparison.
        self._robot: np.ndarray | None = None  # The latest episode's state, or else its action.

    def add_columns(self, episode: int, columns: Arrays, column_names: Mapping[str, Sequence[str]]) -> None:
        self.signals = find_signals(columns, column_names) | self.signals
        finite = {}
        for name, signal in self.signals.items():
            values = signal.read(columns)
            if values is None:
                continue
            if len(bad_rows := np.flatnonzero(~np.isfinite(values).all(1))):
                rows = range(bad_rows[0], bad_rows[-1] + 1)
                reason = f"the {name} has NaN or infinite values {in_frames(rows)}"
                self._faults.append(Finding(episode, "not finite", reason, rows, name))
            else:
                finite[name] = values
        task = int(np.nan_to_num(columns["task_index"].flat[0]))
        self.measures[episode] = measure_episode(episode, task, columns["timestamp"], finite)
        self._robot = next(iter(finite.values()), None)
        if finite:
            self._repeats.add(episode, np.hstack(list(finite.values())))

    def add_camera(self, episode: int, key: str, watcher: CameraWatcher) -> Footage:
        footage = self.measures[episode].cameras[key] = watcher.footage(self._robot)
        return footage

    def add_unreadable(self, episode: int, error: str) -> None:
        self._faults.append(Finding(episode, "unreadable", error))

    def findings(self) -> dict[int, list[Finding]]:
        """Return the findings of each suspect episode, in the episodes' order."""
        everything = list(self.measures.values())
        by_task = defaultdict(list)
        for each in everything:
            by_task[each.task].append(each)
        found = [*self._faults, *self._repeats.findings()]
        of_rare_tasks: set[int] = set()
        for peers in by_task.values():
            if len(peers) >= _MIN_EPISODES_OF_TASK:
                found += self._judge(peers)
            else:
                of_rare_tasks.update(each.episode for each in peers)
        if of_rare_tasks:
            found += [finding for finding in self._judge(everything) if finding.episode in of_rare_tasks]
        by_episode: dict[int, list[Finding]] = {}
        for finding in sorted(found, key=lambda finding: finding.episode):
            by_episode.setdefault(finding.episode, []).append(finding)
        return by_episode

    def _judge(self, peers: list[Measures]) -> Iterator[Finding]:
        yield from checks.find_short(peers)
        yield from checks.find_gaps(peers, self._fps)
        for name, signal in self.signals.items():
            if with_signal := [each for each in peers if name in each.motions]:
                yield from checks.find_freezes(with_signal, name, signal.joints, self._fps)
                yield from find_jumps(with_signal, name, signal.joints)
        for key in dict.fromkeys(key for each in peers for key in each.cameras):
            yield from checks.find_camera_faults([each for each in peers if key in each.cameras], key, self._fps)
