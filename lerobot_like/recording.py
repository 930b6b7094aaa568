"""Recording a scripted expert, with the episodes shared among the ranks and their workers."""

import contextlib
import functools
import itertools
import json
import math
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from operator import methodcaller
from pathlib import Path

from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.config.train import DemonstrationsConfig
from lerobot_like.datasets.io.store import Store
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.tools.episode import Episode
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.envs import EnvConfig, opengl
from lerobot_like.envs.recording import RECORDING_FILE, Recording, cached_recording, parse_recording
from lerobot_like.errors import InputError
from lerobot_like.runtime.simulator_pool import Pool
from lerobot_like.simulation.expert import Expert
from lerobot_like.simulation.pace import Pace, pays_off, time_with_workers
from lerobot_like.simulation.simulators import Simulators
from lerobot_like.simulation.workers import Workers
from lerobot_like.utils import console, files, heartbeat
from lerobot_like.utils.console import log
from lerobot_like.utils.heartbeat import Liveness
from lerobot_like.utils.settings import MAX_SEED, to_dict
from lerobot_like.utils.text import plural

_MAX_FAILURES_IN_A_ROW = 10


class _WorkersWouldPayOff(Exception):
    """Ends the attempt that is being timed. A worker makes it again."""


def record(
    env: EnvConfig, config: DemonstrationsConfig, devices: DeviceEnv, root: Path | None, n_workers: int | None = None
) -> Recording:
    """Call it on every rank. Those that give a `root` write the dataset there, atomically."""
    simulators, recording = Simulators(env), Recording(env, [], [])
    with simulators.borrowed() as simulator:
        column_names = simulator.column_names
    log.info(f"recording: {env.task}, seeds from {config.seed}{opengl.renderer_note()}")
    episodes = _successful_episodes(simulators, config, devices, recording, Workers(n_workers, env, devices))
    with heartbeat.activity("recording", Liveness.SHARED_WORK), contextlib.closing(episodes):
        if root is None:
            for _ in episodes:
                pass
            return recording
        with files.atomic_folder(root, seal="meta") as partial:
            writer = DatasetWriter(partial, env.fps, to_dict(env)["type"], column_names)
            for episode in _taking_turns(episodes, recording, partial) if len(simulators.tasks) > 1 else episodes:
                writer.add(episode)
            writer.finish()
            recording.write(partial)
    n_failed = len(recording.failed_seeds)
    failures = f"left out {plural(n_failed, 'failed episode')}" if n_failed else "no episode failed"
    log.info(f"recorded {plural(len(recording.seeds), 'episode')} in {root}; {failures}")
    return recording


def find_or_record(
    env: EnvConfig, config: DemonstrationsConfig, devices: DeviceEnv, n_workers: int | None = None
) -> Path:
    """Return the cached dataset for these settings. Each host gets a copy, so they need not share a disk."""
    root = cached_recording(env, to_dict(config))
    is_cached = (root / RECORDING_FILE).exists()
    if all(devices.gather(is_cached)):
        log.info(f"reusing the demonstrations in {root}")
        return root
    env.check_machine(devices.gpu)
    files.check_can_create(root, "LEROBOT_LIKE_CACHE")
    tasks = env.task if len(env.task_names()) == 1 else f"each task in {env.task}"
    log.info(f"no dataset was given, so recording {plural(config.n_episodes, 'demonstration')} of {tasks} first")
    with contextlib.suppress(FileExistsError):  # Another host or run has just put the same episodes there.
        record(env, config, devices, root if devices.local_rank == 0 and not is_cached else None, n_workers)
    devices.barrier()
    return root


def read_recording(store: Store) -> Recording | None:
    """Return the note that `record` has left with a dataset, if it made it."""
    if RECORDING_FILE not in store.files("meta"):
        return None
    return parse_recording(store.read_json(RECORDING_FILE), store.where(RECORDING_FILE))


def copy_recording(source: Source, root: Path) -> None:
    """Write the note for a dataset at `root` that holds the episodes of `source`, or warn that there can be none."""
    used = [
        (reader, episodes, read_recording(reader.store))
        for reader, episodes in zip(source.readers, source.local_episodes(), strict=True)
        if episodes
    ]
    recordings = [recording for _, _, recording in used if recording]
    if not recordings:
        return
    env, seeds = recordings[0].env, []
    for reader, episodes, recording in used:
        if not recording or recording.env != env or episodes[-1] >= len(recording.seeds):
            spans = json.dumps([each.seed_span for each in recordings], separators=(",", ":"))
            render_flags = "".join(f" --env.{name}={getattr(env.first_task(), name)}" for name in env.render_fields)
            log.warning(
                f"{RECORDING_FILE} is lost, because no single recording covers {reader.store.name} and the rest. To "
                "evaluate as the episodes were recorded, and on other seeds, train with "
                f"--eval.seen_seeds={spans}{render_flags}."
            )
            return
        seeds += [recording.seeds[episode] for episode in episodes]
    Recording(env, seeds, [seed for recording in recordings for seed in recording.failed_seeds]).write(root)


def _successful_episodes(
    simulators: Simulators, config: DemonstrationsConfig, devices: DeviceEnv, recording: Recording, workers: Workers
) -> Generator[Episode, None, None]:
    """Yield each task's first successful episodes in seed order, the same for any number of ranks and workers."""
    n_tasks = len(simulators.tasks)

    def n_wanted(n_tasks: int) -> int:
        """Return this rank's share of the episodes that the first `n_tasks` still lack."""
        return math.ceil((n_tasks * config.n_episodes - len(recording.seeds)) / devices.world_size)

    own_seeds = range(config.seed + devices.rank, MAX_SEED + 1, devices.world_size)
    expert = Expert(simulators, config.seed, config.action_noise, config.max_episode_steps)
    attempts = _Attempts(expert, workers, lambda: n_wanted(n_tasks))
    with console.Progress("recording", n_tasks * config.n_episodes, "episodes") as progress, attempts:
        for task, env in enumerate(simulators.tasks):
            own = attempts.of(task, own_seeds, functools.partial(n_wanted, task + 1))
            everyones = itertools.chain.from_iterable(devices.gather(next(own, None)) for _ in itertools.count())
            for episode in itertools.islice(_successes(everyones, env, config, recording), config.n_episodes):
                yield episode
                progress.advance()


def _successes(
    attempts: Iterable[Episode | None], env: EnvConfig, config: DemonstrationsConfig, recording: Recording
) -> Iterator[Episode]:
    """Note each of one task's seeds in `recording`, and leave out the failures."""
    n_failed = 0
    for seed, episode in enumerate(attempts, config.seed):
        if seed > MAX_SEED:
            raise InputError(f"the recording's seeds would pass {MAX_SEED}, the largest there is. Lower the first.")
        n_failed = n_failed + 1 if episode is None else 0
        (recording.failed_seeds if episode is None else recording.seeds).append(seed)
        if episode is not None:
            yield episode
        elif n_failed == _MAX_FAILURES_IN_A_ROW:
            limit = f"--env.episode_length={env.episode_length}"
            if config.max_episode_steps and config.max_episode_steps < env.time_limit:
                limit = f"the recording's max_episode_steps={config.max_episode_steps}"
            raise InputError(
                f"in {env.task}, the expert failed {n_failed} times in a row within {limit}. "
                f"Give it more steps{', or less noise' if config.action_noise else ''}."
            )


class _Attempts(contextlib.ExitStack):
    """Runs the expert in this process at first, and in workers if they pay off. Those then serve all later tasks."""

    def __init__(self, expert: Expert, workers: Workers, n_wanted_in_all: Callable[[], int]) -> None:
        super().__init__()
        self._expert, self._workers, self._n_wanted_in_all = expert, workers, n_wanted_in_all
        self._pace, self._n_timed = Pace(), 0
        self._pool: Pool | None = None

    def of(self, task: int, seeds: range, n_wanted: Callable[[], int]) -> Iterator[Episode | None]:
        """Yield the attempt at each of `seeds`, in order."""
        workers = self._workers
        if workers.may_pay_off and not self._pool:
            with contextlib.suppress(_WorkersWouldPayOff):
                while seeds:
                    episode, seeds = self._expert.attempt(task, seeds[0], self._on_step), seeds[1:]
                    self._n_timed += 1
                    yield episode
        if seeds and not self._pool and (workers.requested or workers.may_pay_off):
            self._pool = self.enter_context(workers.started(self._expert, self._n_wanted_in_all(), "recording"))
        if self._pool:
            yield from self._pool.map((methodcaller("attempt", task, seed) for seed in seeds), n_wanted)
        else:
            yield from (self._expert.attempt(task, seed) for seed in seeds)

    def _on_step(self, share: float) -> None:
        if cost := self._pace.tick(self._n_timed + share):
            n_wanted, start_s = self._n_wanted_in_all(), self._expert.simulators.first_make_s
            work_s = n_wanted * cost.total_s
            with_workers_s = time_with_workers(work_s, n_wanted, self._workers.n_cores, start_s)
            if pays_off(with_workers_s, work_s - share * cost.total_s):
                raise _WorkersWouldPayOff


def _taking_turns(episodes: Iterable[Episode], recording: Recording, folder: Path) -> Iterator[Episode]:
    """Reorder episodes that come task by task, so that any range of them, as --dataset.eval_split takes, has all."""
    tasks = recording.env.task_names()
    with tempfile.TemporaryFile(dir=folder) as spool:  # With cameras they may not fit in memory.
        offsets, sentences = [], []
        for episode in episodes:
            offsets.append(spool.tell())
            sentences.append(frozenset(episode.tasks))
            pickle.dump(episode, spool)
        n_each = len(offsets) // len(tasks)
        if len(set(sentences[::n_each])) < len(tasks):
            log.warning("some tasks have the same sentence, so no policy can be told which to do. Give each its own.")
        order = sorted(range(len(offsets)), key=lambda index: index % n_each)
        recording.seeds = [recording.seeds[index] for index in order]
        for index in order:
            spool.seek(offsets[index])
            heartbeat.beat()
            yield pickle.load(spool)
