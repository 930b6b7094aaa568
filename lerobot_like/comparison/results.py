"""Reading a run's or an evaluation's final scores, and the settings that led to them."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lerobot_like.errors import InputError, first_line
from lerobot_like.runs.folder import TRAIN_CONFIG_FILE
from lerobot_like.runs.report.runs import Run
from lerobot_like.utils import files
from lerobot_like.utils.settings import flatten

# For each metric, its field in "per_episode" and that field's scale.
_EPISODE_FIELDS = {
    "pc_success": ("success", 100),
    "avg_max_reward": ("max_reward", 1),
    "avg_sum_reward": ("sum_reward", 1),
    "action_error": ("action_error", 1),
}
_LOGGED_METRICS = ("val_action_error", "val_loss", "loss")


@dataclass(frozen=True)
class Score:
    mean: float
    # By seed, or offline by index, and with several tasks by (task, that). A logged metric has none.
    episodes: dict[Any, float]
    step: int | None

    def numbers(self) -> frozenset[int]:
        """Return the episodes' seeds or indices."""
        return frozenset(key[1] if isinstance(key, tuple) else key for key in self.episodes)

    def by_task(self) -> dict[str, "Score"]:
        parts: dict[str, dict[int, float]] = {}
        for key, value in self.episodes.items():
            if isinstance(key, tuple):
                parts.setdefault(key[0], {})[key[1]] = value
        return {task: Score(statistics.fmean(own.values()), own, self.step) for task, own in parts.items()}


@dataclass(frozen=True, eq=False)
class Result:
    run: Run
    folder: Path
    settings: dict[str, Any]  # By dotted flag name.
    scores: dict[str, Score]  # By metric.

    @property
    def task(self) -> Any:
        """What the episodes' seeds or indices refer to."""
        evaluation = self.run.last_evaluation
        if "offline" in evaluation:
            return " and ".join(evaluation["offline"]["datasets"])
        if evaluation:
            return ",".join(sorted(evaluation["env"]["task"].split(",")))
        return str(self.settings.get("dataset.root") or self.settings.get("dataset.repo_id"))


def read_result(run: Run, folder: Path) -> Result:
    try:
        result = Result(run, folder, _settings(run, folder), _scores(run))
        _ = result.task
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"a file in {folder} has a missing or malformed value ({type(error).__name__}: {first_line(error)}). "
            "Restore it."
        ) from error
    return result


def _scores(run: Run) -> dict[str, Score]:
    """Return the last scores, never the best: a score that was picked is optimistic."""
    scores = {}
    rows = run.last_episodes
    step = run.last_evaluation.get("policy", {}).get("step") or max(run.evaluations, default=0) or None
    for metric, (field, scale) in _EPISODE_FIELDS.items():
        if rows and field in rows[0] and (metric != "pc_success" or run.has_goal):
            episodes = {_episode_key(row): scale * float(row[field]) for row in rows}
            scores[metric] = Score(statistics.fmean(episodes.values()), episodes, step)
    for metric in _LOGGED_METRICS:
        if curve := run.curve(metric):
            scores[metric] = Score(curve[-1][1], {}, int(curve[-1][0]))
    return {metric: score for metric, score in scores.items() if math.isfinite(score.mean)}


def _episode_key(row: dict[str, Any]) -> int | tuple[str, int]:
    number = row["seed" if "seed" in row else "episode"]
    return (row["task"], number) if "task" in row else number


def _settings(run: Run, folder: Path) -> dict[str, Any]:
    """An evaluation has its policy's training settings, where it can still find them, under its own."""
    if not run.is_evaluation:
        return run.settings
    evaluation = run.last_evaluation
    policy = dict(evaluation.get("policy") or {"path": str(folder.resolve())})
    path, _ = policy.pop("path"), policy.pop("step", None)
    train_config = Path(str(path), TRAIN_CONFIG_FILE)
    trained = files.read_json(train_config) if train_config.is_file() else {"checkpoint": path}
    own = {"env": evaluation.get("env") or {}, "eval": evaluation.get("eval") or {}}
    if "offline" in evaluation:
        own["offline"] = {"datasets": evaluation["offline"]["datasets"]}
        if instruction := evaluation["offline"].get("instruction"):
            own["eval"] = {"instruction": instruction}
    return dict(flatten(trained | own)) | dict(flatten(policy, "policy."))
