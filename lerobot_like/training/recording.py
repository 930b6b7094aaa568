"""Recording a scripted expert, with the episodes shared among processes."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from lerobot_like import console, files
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.episode import Episode, EpisodeBuilder
from lerobot_like.datasets.writer import DatasetWriter
from lerobot_like.envs import EnvConfig
from lerobot_like.envs.simulator import Simulator, UnstableSimulation
from lerobot_like.errors import InputError
from lerobot_like.features import ACTION, DONE, REWARD, SUCCESS
from lerobot_like.settings import MAX_SEED, build, to_dict
from lerobot_like.training.config import DemonstrationsConfig

_NOTE_FILE = "meta/recording.json"
_NOTE_VERSION = 1
_EXPERTS_VERSION = 1  # Raise it when the same settings would give other episodes, so that none are reused.
_MOST_FAILURES_IN_A_ROW = 10


@dataclass
class Recording:
    """How a dataset was recorded. It is stored beside LeRobot's own metadata."""

    env: EnvConfig
    seeds: list[int]  # One for each episode.
    failed_seeds: list[int]

    @property
    def seed_span(self) -> tuple[int, int]:
        tried = self.seeds + self.failed_seeds
        return min(tried), max(tried)


def read_recording(root: Path) -> Recording | None:
    if not (root / _NOTE_FILE).exists():
        return None
    return build(Recording, files.read_versioned(root / _NOTE_FILE, _NOTE_VERSION), f"{_NOTE_FILE}:")


def record(env: EnvConfig, config: DemonstrationsConfig, devices: DeviceEnv, root: Path | None) -> Recording:
    """Call it on every rank. Those that give a `root` write the dataset, which appears there once whole."""
    simulator, recording = env.make(), Recording(env, [], [])
    episodes = _successes(simulator, config, devices, recording)
    if root is None:
        for _ in episodes:
            pass
        return recording
    with files.whole_folder(root, seal="meta") as partial:
        writer = DatasetWriter(partial, env.fps, env.get_choice_name(type(env)), simulator.column_names)
        for episode in episodes:
            writer.add(episode)
        writer.finish()
        files.write_json(partial / _NOTE_FILE, {"format_version": _NOTE_VERSION, **to_dict(recording)})
    console.say(
        f"recorded {len(recording.seeds)} episodes in {root}; {len(recording.failed_seeds)} failed and were left out"
    )
    return recording


def find_or_record(env: EnvConfig, config: DemonstrationsConfig, devices: DeviceEnv) -> Path:
    """The cached dataset for these settings. Each host gets one, so they need not share a disk."""
    settings = json.dumps([_EXPERTS_VERSION, to_dict(env), to_dict(config)], sort_keys=True)
    root = files.cache_home() / "recordings" / f"{env.task}-{hashlib.sha256(settings.encode()).hexdigest()[:12]}"
    is_here = (root / _NOTE_FILE).exists()
    if all(devices.gather(is_here)):
        console.say(f"reusing the demonstrations in {root}")
        return root
    env.check_machine(devices.gpu)
    files.check_can_create(root, "LEROBOT_LIKE_CACHE")
    console.say(f"no dataset was given, so {config.n_episodes} demonstrations of {env.task} are recorded first")
    with contextlib.suppress(FileExistsError):  # Another host or run has just put the same episodes there.
        record(env, config, devices, root if devices.local_rank == 0 and not is_here else None)
    devices.barrier()
    return root


def _successes(
    simulator: Simulator, config: DemonstrationsConfig, devices: DeviceEnv, recording: Recording
) -> Iterator[Episode]:
    """The first successful episodes in seed order, so the same ones for any number of processes."""
    with console.Progress("recording", config.n_episodes, "episodes") as progress:
        for first in itertools.count(config.seed, devices.world_size):
            mine = first + devices.rank
            for seed, episode in enumerate(
                devices.gather(_attempt(simulator, mine) if mine <= MAX_SEED else None), first
            ):
                if seed > MAX_SEED:
                    raise InputError(
                        f"the recording's seeds would pass {MAX_SEED}, the largest there is. Lower the first."
                    )
                if episode is None:
                    recording.failed_seeds.append(seed)
                    if seed - max(recording.seeds, default=config.seed - 1) == _MOST_FAILURES_IN_A_ROW:
                        raise InputError(
                            f"the expert failed {_MOST_FAILURES_IN_A_ROW} times in a row within "
                            f"--env.episode_length={simulator.config.episode_length}. Give it more steps."
                        )
                    continue
                recording.seeds.append(seed)
                yield episode
                progress.advance()
                if len(recording.seeds) == config.n_episodes:
                    return


def _attempt(simulator: Simulator, seed: int) -> Episode | None:
    """Rehearse unseen, and only then replay with the cameras on: a failure costs no rendering."""
    simulator.start(seed)
    actions, succeeded = [], False
    try:
        for action in itertools.islice(simulator.expert(), simulator.config.time_limit):
            actions.append(action)
            succeeded |= bool(simulator.advance(action).success)
    except UnstableSimulation:
        return None
    if not succeeded:
        return None
    simulator.start(seed)
    builder = EpisodeBuilder(simulator.instruction, simulator.config.fps)
    for step, action in enumerate(actions, 1):
        observation, outcome = simulator.observe(), simulator.advance(action)
        results = {
            REWARD: np.array(outcome.reward, np.float32),
            SUCCESS: np.array(outcome.success),
            DONE: np.array(step == len(actions)),
        }
        builder.add({**observation, ACTION: action, **results})
    return builder.finish()
