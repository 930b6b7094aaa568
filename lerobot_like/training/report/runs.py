"""What the page shows of one run, read from its folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lerobot_like import files
from lerobot_like.errors import InputError
from lerobot_like.policies.locate import POLICY_FOLDER, checkpoints_of
from lerobot_like.training.report.charts import N_COLOURS, Point
from lerobot_like.training.resolve.layers import flatten
from lerobot_like.training.run_folder import EVAL_FILE, FORMAT_VERSION, TRAIN_CONFIG_FILE, RunFolder

_MOST_VIDEOS, _MOST_VIDEO_BYTES = 4, 2**24


@dataclass
class Run:
    name: str
    style: str
    info: dict[str, Any]
    settings: dict[str, Any]  # By flag.
    metrics: list[dict[str, Any]]
    evaluations: dict[int, dict[str, Any]]
    videos: list[tuple[dict[str, Any], bytes]]  # Of the last evaluation, each with its episode.
    predictions: dict[str, Any]

    @property
    def last_evaluation(self) -> dict[str, Any]:
        return next(reversed(self.evaluations.values()), {})

    def curve(self, name: str) -> list[Point]:
        return [(row["step"], row[name]) for row in self.metrics if is_number(row.get(name))]


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e100


def read_runs(folders: list[Path]) -> list[Run]:
    """Each is named by as much of its path as tells it from the others."""
    paths = [folder.resolve() for folder in folders]
    if len(set(paths)) < len(paths):
        raise InputError("--runs names a run twice. Name each once.")
    shared = Path(os.path.commonpath([path.parent for path in paths]))
    return [_read(path, str(path.relative_to(shared)), f"c{n % N_COLOURS}") for n, path in enumerate(paths)]


def _read(root: Path, name: str, style: str) -> Run:
    folder = RunFolder(root)
    evaluations = folder.read_evaluations()
    filmed_in = folder.evaluation(max(evaluations, default=0))
    if not folder.holds_run():
        if not (root / EVAL_FILE).is_file():
            raise InputError(f"{root} holds no run. Give --runs the --output_dir of `train` or of `eval`.")
        evaluations, filmed_in = {0: files.read_json(root / EVAL_FILE)}, root
    configs = [path / POLICY_FOLDER / TRAIN_CONFIG_FILE for path in checkpoints_of(root)]
    info = folder.read_info()
    settings = info.get("config") or next((files.read_json(path) for path in reversed(configs) if path.is_file()), {})
    predictions = files.read_versioned(folder.predictions, FORMAT_VERSION) if folder.predictions.is_file() else {}
    run = Run(name, style, info, dict(flatten(settings)), folder.read_metrics(), evaluations, [], predictions)
    for episode in [each for each in run.last_evaluation.get("per_episode", []) if each.get("video")][:_MOST_VIDEOS]:
        path = (filmed_in / episode["video"]).resolve()
        if not path.is_relative_to(filmed_in.resolve()):
            raise InputError(f"{filmed_in / EVAL_FILE} names {episode['video']}, which is outside its folder. Mend it.")
        if path.is_file() and path.stat().st_size <= _MOST_VIDEO_BYTES:
            run.videos.append((episode, path.read_bytes()))
    return run
