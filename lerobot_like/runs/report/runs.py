"""Reading the data that a report shows from the output folders of `train` and `eval`."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.policies.locate import POLICY_FOLDER, checkpoints_of
from lerobot_like.runs.folder import EVAL_FILE, FORMAT_VERSION, PREDICTIONS_FILE, TRAIN_CONFIG_FILE, RunFolder
from lerobot_like.runs.report.charts import N_COLOURS, Point
from lerobot_like.utils import files
from lerobot_like.utils.settings import flatten

Episode = dict[str, Any]  # An item of `per_episode` in eval_info.json.

_MAX_VIDEOS = 4
_MAX_VIDEO_BYTES = 2**24


@dataclass
class Run:
    name: str
    css_class: str  # It gives the run its colour.
    info: dict[str, Any]
    settings: dict[str, Any]  # By dotted flag name.
    metrics: list[dict[str, Any]]
    evaluations: dict[int, dict[str, Any]]  # By step, in ascending order.
    videos: list[tuple[Episode, bytes]]  # From the last evaluation.
    predictions: dict[str, Any]
    is_training: bool = True  # Otherwise it is the output of `eval`, whose step is 0 if it is not known.
    best_step: int | None = None

    @property
    def is_evaluation(self) -> bool:
        """Whether the folder is the output of `eval`, and not of `train`."""
        return not (self.info or self.metrics)

    @property
    def last_evaluation(self) -> dict[str, Any]:
        return next(reversed(self.evaluations.values()), {})

    @property
    def is_offline(self) -> bool:
        return "offline" in self.last_evaluation

    @property
    def last_episodes(self) -> list[Episode]:
        return self.last_evaluation.get("per_episode", [])

    @property
    def has_goal(self) -> bool:
        """Whether the run was evaluated on a task that defines success. Other tasks are scored by their return."""
        return any(episode.get("has_goal", True) for episode in self.last_episodes)

    @property
    def per_task(self) -> dict[str, dict[str, Any]]:
        return self.last_evaluation.get("per_task", {})

    @functools.cached_property
    def stages(self) -> dict[str, str | None]:
        """How far each failed episode of the last evaluation got, by its `seed_of`."""
        return {seed_of(failure): failure["stage"] for failure in self.last_evaluation.get("failures", [])}

    def curve(self, metric: str) -> list[Point]:
        return [(row["step"], row[metric]) for row in self.metrics if is_plottable(row.get(metric))]


def seed_of(episode: Episode) -> str:
    """Return an episode's seed as text, with its task where several share the seeds."""
    return f"{episode['seed']} of {episode['task']}" if "task" in episode else str(episode["seed"])


def is_plottable(value: object) -> bool:
    """Return whether `value` is a finite number that is small enough for a chart's arithmetic."""
    return isinstance(value, int | float) and abs(value) < 1e100


def read_runs(folders: list[RunFolder], with_videos: bool = True) -> list[Run]:
    """Read the runs, and name each by its path relative to their common parent."""
    paths = [folder.root.resolve() for folder in folders]
    if len(set(paths)) < len(paths):
        raise InputError("--runs lists the same run twice. List each once.")
    parent = Path(os.path.commonpath([path.parent for path in paths]))
    names = [str(path.relative_to(parent)) for path in paths]
    return [
        _read_run(folder, names[index], f"c{index % N_COLOURS}", with_videos) for index, folder in enumerate(folders)
    ]


def _read_run(folder: RunFolder, name: str, css_class: str, with_videos: bool) -> Run:
    root = folder.root
    if folder.holds_run():
        evaluations = folder.read_evaluations()
        eval_folder = folder.evaluation(max(evaluations, default=0))
    elif (root / EVAL_FILE).is_file():
        evaluation = files.read_json(root / EVAL_FILE)
        evaluations = {_step_of(evaluation, root.resolve()): evaluation}
        eval_folder = root
    else:
        raise InputError(f"{root} holds no run. Set --runs to the --output_dir of `train` or of `eval`.")

    info = folder.read_info()
    settings = (info.get("config") or _newest_train_config(root)) if folder.holds_run() else _settings_of(evaluation)
    run = Run(
        name=name,
        css_class=css_class,
        info=info,
        settings=dict(flatten(settings)),
        metrics=folder.read_metrics(),
        evaluations=evaluations,
        videos=[],
        is_training=folder.holds_run(),
        best_step=folder.best_step(),
        predictions=files.read_versioned(folder.predictions, FORMAT_VERSION) if folder.predictions.is_file() else {},
    )
    if run.is_offline and (root / PREDICTIONS_FILE).is_file():
        run.predictions = files.read_versioned(root / PREDICTIONS_FILE, FORMAT_VERSION)
    run.videos = _read_videos(eval_folder, run.last_episodes) if with_videos else []
    return run


def _step_of(evaluation: dict[str, Any], folder: Path) -> int:
    """An older evaluation does not name its policy, but one made in training is in a folder named by its step."""
    is_in_run = folder.name.isdecimal() and folder.parent.name == "eval" and RunFolder(folder.parents[1]).info.exists()
    return int(evaluation.get("policy", {}).get("step") or (folder.name if is_in_run else 0))


def _settings_of(evaluation: dict[str, Any]) -> dict[str, Any]:
    """The step is left out, since it is no flag."""
    policy = {name: value for name, value in evaluation.get("policy", {}).items() if name != "step"}
    if "offline" in evaluation:
        return {"policy": policy, "dataset": {"root": evaluation["offline"]["datasets"]}}
    return {"policy": policy, "env": evaluation.get("env") or {}, "eval": evaluation.get("eval") or {}}


def _newest_train_config(root: Path) -> dict[str, Any]:
    for checkpoint in reversed(checkpoints_of(root)):
        path = checkpoint / POLICY_FOLDER / TRAIN_CONFIG_FILE
        if path.is_file():
            return files.read_json(path)
    return {}


def _read_videos(eval_folder: Path, episodes: list[Episode]) -> list[tuple[Episode, bytes]]:
    videos = []
    with_video = sorted((each for each in episodes if each.get("video")), key=lambda each: each["success"])
    for episode in with_video[:_MAX_VIDEOS]:
        path = (eval_folder / episode["video"]).resolve()
        if not path.is_relative_to(eval_folder.resolve()):
            raise InputError(
                f"{eval_folder / EVAL_FILE} names {episode['video']}, which is outside its folder. Fix it."
            )
        if path.is_file() and path.stat().st_size <= _MAX_VIDEO_BYTES:
            videos.append((episode, path.read_bytes()))
    return videos
