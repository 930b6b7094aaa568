"""Scoring a policy in simulation, with the episodes shared among processes."""

import dataclasses
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lerobot_like import console, files, pulse
from lerobot_like.backends.device_env import DeviceEnv, set_arithmetic
from lerobot_like.backends.factory import watched_devices
from lerobot_like.envs import EnvConfig
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.storage import restore_policy
from lerobot_like.settings import to_dict
from lerobot_like.training.checks import count_videos
from lerobot_like.training.config import EvalConfig, ScoreConfig
from lerobot_like.training.rollout import CutShort, EpisodeResult, roll_out
from lerobot_like.training.run_folder import EVAL_FILE, choose_output_dir

_FORMAT_VERSION = 1
_Z_95 = statistics.NormalDist().inv_cdf(0.975)


@dataclass
class Score:
    env: EnvConfig
    episodes: list[EpisodeResult]
    seconds: float

    def overall(self) -> dict[str, Any]:
        episodes, n = self.episodes, len(self.episodes)
        successes = sum(episode.success for episode in episodes)
        overall = {
            "pc_success": 100 * successes / n,
            "pc_success_ci95": [100 * bound for bound in wilson_interval(successes, n)],
            **_mean_with_interval("avg_max_reward", [episode.max_reward for episode in episodes]),
            **_mean_with_interval("avg_sum_reward", [episode.sum_reward for episode in episodes]),
            "n_episodes": n,
            "n_unstable": sum(episode.unstable for episode in episodes),
            "eval_s": self.seconds,
        }
        if episodes[0].held is not None:
            overall["pc_held"] = 100 * sum(bool(episode.held) for episode in episodes) / n
        return overall

    def summary(self) -> str:
        overall = self.overall()
        if not any(episode.has_goal or episode.unstable for episode in self.episodes):
            return f"average return {overall['avg_sum_reward']:.1f} over {len(self.episodes)}, in {self.seconds:.0f} s"
        low, high = overall["pc_success_ci95"]
        text = f"success {overall['pc_success']:.0f}% of {overall['n_episodes']} (95% interval {low:.0f} to {high:.0f})"
        if "pc_held" in overall:
            text += f", {overall['pc_held']:.0f}% held to the end"
        if overall["n_unstable"]:
            text += f", {overall['n_unstable']} cut short by diverging physics"
        return f"{text}, average max reward {overall['avg_max_reward']:.2f}, in {self.seconds:.0f} s"

    def write(self, folder: Path) -> list[Path]:
        """Write the videos and then eval_info.json. Returns the videos, relative to `folder`."""
        folder.mkdir(parents=True, exist_ok=True)
        rows = []
        for episode in self.episodes:
            video = f"videos/seed_{episode.seed}.mp4" if episode.video else None
            if video and episode.video:
                with files.whole_file(folder / video) as partial:
                    partial.write_bytes(episode.video)
            rows.append(dataclasses.asdict(episode) | {"video": video})
        info = {
            "format_version": _FORMAT_VERSION,
            "overall": self.overall(),
            "env": to_dict(self.env),
            "per_episode": rows,
        }
        files.write_json(folder / EVAL_FILE, info)
        return [Path(row["video"]) for row in rows if row["video"]]


class Evaluator:
    """Which episodes share a batch depends on the config alone, so any number of processes scores alike."""

    def __init__(self, env: EnvConfig, config: EvalConfig, devices: DeviceEnv) -> None:
        self._env, self._devices = env, devices
        self._seeds, self._n_steps = config.seeds(), min(env.time_limit, config.max_episode_steps or env.time_limit)
        self._filmed = self._seeds[: count_videos(config, env)]
        console.say(f"evaluation: {env.task}, seeds {self._seeds[0]} to {self._seeds[-1]}")
        size = config.batch_size
        batches = [self._seeds[start : start + size] for start in range(0, len(self._seeds), size)]
        self._my_batches = devices.deal(batches)
        self._simulators = [env.make() for _ in range(max(map(len, self._my_batches), default=0))]

    def score(self, policy: Policy) -> Score | None:
        """Call it on every rank, with a plain copy of the policy. Each gets the whole score, or on a stop none."""
        started, mine = time.perf_counter(), []
        self._devices.place(policy).eval()
        progress = console.Progress("evaluating", len(self._my_batches), "batches")
        with pulse.doing("evaluating", pulse.Life.WORK), repeatable_kernels(), progress, suppress(CutShort):
            for seeds in self._my_batches:
                mine += roll_out(policy, self._devices, self._simulators, seeds, self._filmed, self._n_steps)
                progress.advance()
        episodes = self._devices.collect(mine)
        if len(episodes) < len(self._seeds):
            return None
        return Score(self._env, sorted(episodes, key=lambda episode: episode.seed), time.perf_counter() - started)


def evaluate(config: ScoreConfig, env: EnvConfig, policy_folder: Path) -> None:
    """The `eval` command, on every rank."""
    set_arithmetic(tf32=False, deterministic=False)
    with watched_devices(config.backend, config.policy.device) as devices:
        folder = devices.on_main(lambda: choose_output_dir(config.output_dir, "eval", env.task, (EVAL_FILE, "videos")))
        env.check_machine(devices.gpu)
        score = Evaluator(env, config.eval, devices).score(restore_policy(config.policy, policy_folder))
        assert score is not None  # Only training defers a stop.
        devices.on_main(lambda: score.write(folder))
        console.say(f"{score.summary()}; see {folder}")


def _mean_with_interval(name: str, values: list[float]) -> dict[str, Any]:
    """By the normal approximation, which needs a few dozen episodes. One episode gives no interval."""
    mean = statistics.fmean(values)
    if len(values) == 1 or not math.isfinite(mean):
        return {name: mean}
    half = _Z_95 * statistics.stdev(values) / math.sqrt(len(values))
    return {name: mean, f"{name}_ci95": [mean - half, mean + half]}


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a proportion. Unlike the normal approximation it stays honest near 0 and 1."""
    z = _Z_95
    centre = (successes + z**2 / 2) / (trials + z**2)
    half = z * math.sqrt(successes * (trials - successes) / trials + z**2 / 4) / (trials + z**2)
    return centre - half if successes else 0.0, centre + half if successes < trials else 1.0


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Rounding depends on the thread count and on cuDNN's timed choices, and contacts magnify it into other scores."""
    cudnn = torch.backends.cudnn
    threads, benchmark, deterministic = torch.get_num_threads(), cudnn.benchmark, cudnn.deterministic
    torch.set_num_threads(1)
    cudnn.benchmark, cudnn.deterministic = False, True
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        cudnn.benchmark, cudnn.deterministic = benchmark, deterministic
