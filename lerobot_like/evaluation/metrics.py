"""An evaluation's results, their confidence intervals, and eval_info.json."""

import math
import re
import statistics
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lerobot_like.envs import EnvConfig
from lerobot_like.evaluation.perturbations import Perturbations
from lerobot_like.runs.folder import EVAL_FILE
from lerobot_like.utils import files
from lerobot_like.utils.settings import to_dict

if TYPE_CHECKING:
    from lerobot_like.config.train import EvalConfig

_FORMAT_VERSION = 1
_LOGGED_FOR_EACH_TASK = ("pc_success", "avg_max_reward", "avg_sum_reward")
_Z_95 = statistics.NormalDist().inv_cdf(0.975)


class EpisodeKey(NamedTuple):
    """Every task is run on the same seeds."""

    task: int  # An index into `env.each_task()`.
    seed: int


@dataclass
class Trace:
    """What it takes to run an episode again without its policy."""

    perturbations: Perturbations | None
    observes_at_start: bool
    moves: list[tuple[np.ndarray, bool]] = field(default_factory=list)  # Actions, and whether it observed after them.
    last_state: bytes = b""  # The vectors in the last observation. A GPU may render the same scene in other bits.


@dataclass
class EpisodeResult:
    """The fields of one entry of "per_episode", and a trace."""

    seed: int
    success: bool = False
    max_reward: float = 0.0
    sum_reward: float = 0.0
    length: int = 0  # Steps until the simulator ended the episode.
    held: bool | None = None  # Whether the goal is still met at the time limit, where the simulator can tell.
    unstable: bool = False  # The physics diverged, as it does on absurd actions, or an action was not finite.
    has_goal: bool = False  # Whether the simulator defines success.
    start: dict[str, list[float]] = field(default_factory=dict)  # The simulator's `places` at the first step.
    video: bytes | None = None
    trace: Trace | None = field(default=None, compare=False)
    task: int = 0

    @property
    def key(self) -> EpisodeKey:
        return EpisodeKey(self.task, self.seed)


@dataclass
class EvalResult:
    env: EnvConfig
    episodes: list[EpisodeResult]
    seconds: float
    ladder: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # By flag, each strength's `overall`.

    @property
    def has_goal(self) -> bool:
        """If all episodes diverged at their first step, nothing tells, and they count as failures."""
        episodes = self.episodes
        return any(each.has_goal for each in episodes) or all(each.unstable and not each.length for each in episodes)

    def overall(self) -> dict[str, Any]:
        episodes, n_episodes = self.episodes, len(self.episodes)
        n_successes = sum(episode.success for episode in episodes)
        overall = {
            "pc_success": 100 * n_successes / n_episodes,
            "pc_success_ci95": [100 * bound for bound in wilson_interval(n_successes, n_episodes)],
            **_mean_with_interval("avg_max_reward", [episode.max_reward for episode in episodes]),
            **_mean_with_interval("avg_sum_reward", [episode.sum_reward for episode in episodes]),
            "n_episodes": n_episodes,
            "n_unstable": sum(episode.unstable for episode in episodes),
            "eval_s": self.seconds,
        }
        if all(episode.held is not None for episode in episodes):
            overall["pc_held"] = 100 * sum(bool(episode.held) for episode in episodes) / n_episodes
        return overall

    def by_task(self) -> dict[str, "EvalResult"]:
        """Return each task's results, if there are several. The tasks share the workers, and so the time."""
        if len(tasks := self.env.each_task()) == 1:
            return {}
        parts = [EvalResult(task, [], self.seconds) for task in tasks]
        for episode in self.episodes:
            parts[episode.task].episodes.append(episode)
        return {part.env.task: part for part in parts}

    def per_task(self) -> dict[str, dict[str, Any]]:
        """Return each task's `overall`. A lone task's lacks the time, so that nothing else differs between repeats."""
        alone = {self.env.task: {name: value for name, value in self.overall().items() if name != "eval_s"}}
        return {name: part.overall() for name, part in self.by_task().items()} or alone

    def scalars(self) -> dict[str, float]:
        """Return `overall` for a logger, with each interval as NAME_low and NAME_high, and NAME/TASK for each task."""
        scalars = {}
        for key, value in self.overall().items():
            if (name := key.removesuffix("_ci95")) == key:
                scalars[key] = value
            else:
                scalars[f"{name}_low"], scalars[f"{name}_high"] = value
        for task, part in self.by_task().items():
            scalars |= {f"{key}/{task}": value for key, value in part.overall().items() if key in _LOGGED_FOR_EACH_TASK}
        return scalars

    def summary(self) -> str:
        return f"{self._scores()}, in {self.seconds:.0f} s"

    def task_summaries(self) -> list[str]:
        """Return a line for each of several tasks."""
        parts = self.by_task()
        width = max(map(len, parts), default=0) + 1
        return [f"  {name + ':':<{width}} {part._scores()}" for name, part in parts.items()]

    def _scores(self) -> str:
        overall = self.overall()
        cut_short = f", {n} cut short by diverging physics or a NaN action" if (n := overall["n_unstable"]) else ""
        if not self.has_goal:
            return f"average return {overall['avg_sum_reward']:.1f} over {len(self.episodes)}{cut_short}"
        low, high = overall["pc_success_ci95"]
        text = f"success {overall['pc_success']:.0f}% of {overall['n_episodes']} (95% interval {low:.0f} to {high:.0f})"
        if "pc_held" in overall:
            text += f", {overall['pc_held']:.0f}% held to the end"
        return f"{text}{cut_short}, average max reward {overall['avg_max_reward']:.2f}"

    def failures(self) -> list[dict[str, Any]]:
        """Return each failed episode's seed, and the furthest of the task's stages that it reached."""
        if parts := self.by_task():
            return [
                {"task": task, **failure, "stage": failure["stage"] and f"{task}: {failure['stage']}"}
                for task, part in parts.items()
                for failure in part.failures()
            ]
        stages, failures = self.env.reward_stages(), []
        for episode in self.episodes if self.has_goal else []:
            if not episode.success:
                reached = [name for name, reward in stages.items() if episode.max_reward >= reward]
                failures.append({"seed": episode.seed, "stage": reached[-1] if reached else None})
        return failures

    def failure_summary(self) -> str:
        counts = Counter(failure["stage"] for failure in self.failures())
        return ", ".join(f"{name} ({counts[name]})" for name in self.env.reward_stages() if counts[name])

    def write(self, folder: Path, policy: dict[str, Any], config: "EvalConfig") -> list[Path]:
        """Write the videos and then eval_info.json. Return the videos' paths, relative to `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        rows, tasks = [], self.env.task_names()
        for episode in self.episodes:
            video, named = None, {"task": tasks[episode.task]} if len(tasks) > 1 else {}
            if episode.video:
                prefix = re.sub(r"[^\w.-]", "_", f"{episode.task}_{named['task'][:60]}_", flags=re.A) if named else ""
                video = f"videos/{prefix}seed_{episode.seed}.mp4"
                with files.atomic_file(folder / video) as partial:
                    partial.write_bytes(episode.video)
            fields = {name: value for name, value in vars(episode).items() if name not in ("trace", "task")}
            rows.append(named | fields | {"video": video})
        info = {
            "overall": self.overall(),
            "per_task": self.per_task(),
            "policy": policy,
            "env": to_dict(self.env),
            "eval": to_dict(config),
            **({"ladder": self.ladder} if self.ladder else {}),
            "stages": {name: float(reward) for name, reward in self.env.reward_stages().items()},
            "failures": self.failures(),
            "per_episode": rows,
        }
        files.write_json(folder / EVAL_FILE, {"format_version": _FORMAT_VERSION, **info})
        return [Path(row["video"]) for row in rows if row["video"]]


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Return a proportion's 95% interval (Wilson, 1927). Unlike the normal approximation, it holds near 0 and 1."""
    z = _Z_95
    centre = (successes + z**2 / 2) / (trials + z**2)
    half_width = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return centre - half_width if successes else 0.0, centre + half_width if successes < trials else 1.0


def _mean_with_interval(name: str, values: list[float]) -> dict[str, Any]:
    """The interval is the normal approximation's, which needs a few dozen episodes. One episode gives none."""
    mean = statistics.fmean(values)
    if len(values) == 1 or not math.isfinite(mean):
        return {name: mean}
    half_width = _Z_95 * statistics.stdev(values) / math.sqrt(len(values))
    return {name: mean, f"{name}_ci95": [mean - half_width, mean + half_width]}
