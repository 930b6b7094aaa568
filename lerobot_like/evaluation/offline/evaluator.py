"""The `eval` command on a dataset, with the episodes shared among the ranks."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

from lerobot_like.backends.device_env import DeviceEnv, set_arithmetic
from lerobot_like.backends.factory import watched_devices
from lerobot_like.config.commands import EvalCommandConfig
from lerobot_like.config.train import FIRST_EVAL_SEED, EvalConfig
from lerobot_like.datasets.source import Source
from lerobot_like.evaluation.offline import results
from lerobot_like.evaluation.offline.episodes import EpisodeBatch
from lerobot_like.evaluation.offline.playback import play
from lerobot_like.evaluation.offline.scores import EpisodeScore, Scores, trace, worth_plotting
from lerobot_like.evaluation.offline.selection import Selection, restrict, select
from lerobot_like.evaluation.provenance import describe_policy
from lerobot_like.evaluation.rollout import deterministic_kernels
from lerobot_like.features import ACTION
from lerobot_like.fitting.sources import open_as_trained
from lerobot_like.policies.policy import Policy
from lerobot_like.policies.storage import restore_policy
from lerobot_like.runs.folder import EVAL_FILE, FORMAT_VERSION, PREDICTIONS_FILE, RunFolder, choose_output_dir
from lerobot_like.runs.report.page import write_report
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.utils import console, files, heartbeat
from lerobot_like.utils.console import log
from lerobot_like.utils.heartbeat import Liveness
from lerobot_like.utils.text import plural

Traces = dict[EpisodeScore, dict[str, Any]]

# What it writes, and what would make the report take the folder for a run's.
_MUST_LACK = (EVAL_FILE, PREDICTIONS_FILE, "report.html", "run.json", "metrics.jsonl", "checkpoints", "eval")
_SELECTIONS = {"held_out": "held out in training", "listed": "as asked", "all": "as none is known to be held out"}
_BATCHES_SORTED_TOGETHER = 4
_RATE_TOLERANCE = 0.01


def evaluate_offline(config: EvalCommandConfig, policy_folder: Path) -> None:
    """Run the command on this rank."""
    set_arithmetic(tf32=False, deterministic=False)
    with watched_devices(config.backend, config.policy.device, StopRequest()) as devices:
        folder = devices.on_main(lambda: choose_output_dir(config.output_dir, "eval", "offline", _MUST_LACK))
        policy = devices.place(restore_policy(config.policy, policy_folder)).eval()
        started = time.perf_counter()
        with heartbeat.activity("opening the dataset", Liveness.SHARED_WORK):
            source = _open(config)
            chosen = devices.on_main(lambda: select(source, config.policy, policy_folder))
            if not devices.is_main:
                restrict(source, chosen.episodes)
        log.info(f"evaluation: {plural(len(chosen.episodes), 'episode')} of {source.name}, {_SELECTIONS[chosen.kind]}")
        for warning in results.leakage_warnings(chosen):
            log.warning(warning)

        seed = FIRST_EVAL_SEED if config.eval.seed is None else config.eval.seed
        scores, traces = _score(policy, devices, source, chosen, config.eval, seed)
        info = results.describe(scores, chosen, _action_names(config, source), config.policy.steps_per_plan())
        info["overall"]["eval_s"] = time.perf_counter() - started
        if len(info["per_task"]) > 1:
            for own in info["per_task"].values():
                own["eval_s"] = info["overall"]["eval_s"]
        if config.eval.instruction:
            info["offline"]["instruction"] = config.eval.instruction
        info["offline"] |= {"datasets": [str(location) for location in config.dataset.locations()], "seed": seed}
        info["policy"] = describe_policy(config.policy, policy_folder)
        devices.on_main(lambda: _write(folder, info, traces))
        log.info(f"{results.summary(info)}\nsee {RunFolder(folder).report}")


def _open(config: EvalCommandConfig) -> Source:
    policy = config.policy
    if len(config.dataset.locations()) == 1:  # The policy resizes the frames itself then, as it does on the robot.
        policy = dataclasses.replace(policy, resize_inputs=False)
    source = open_as_trained(config.dataset, policy)
    source.check_renaming(config.rename_map)
    if policy.trained_on and abs(source.fps / policy.trained_on.fps - 1) > _RATE_TOLERANCE:
        log.warning(
            f"the policy was trained at {policy.trained_on.fps:g} Hz, but this data runs at {source.fps:g} Hz, so its "
            "chunks are compared with actions at another pace. For HDF5 or zarr, --dataset.fps gives the true rate."
        )
    if (stride := getattr(policy, "action_stride", 1)) > 1:
        log.warning(
            f"the policy moves {stride} times as fast as its data, which counts as an error here. To compare it with "
            "the recorded actions at their own pace, add --policy.action_stride=1."
        )
    return source


def _action_names(config: EvalCommandConfig, source: Source) -> list[str]:
    """A policy that remembers no names gets the dataset's."""
    return source.layout.names.get(ACTION) or config.policy.action_names


def _score(
    policy: Policy, devices: DeviceEnv, source: Source, chosen: Selection, config: EvalConfig, seed: int
) -> tuple[Scores, Traces]:
    """The batches and the order of the sums depend on the data alone, so any number of ranks gives the same bits."""
    batches = devices.deal(list(enumerate(_batches(source, chosen.episodes, config.batch_size))))
    scored: list[tuple[int, Scores]] = []
    traces: Traces = {}
    progress = console.Progress("evaluating", len(batches), "batches")
    with heartbeat.activity("evaluating", Liveness.WORK), deterministic_kernels(), progress:
        for index, episodes in batches:
            batch = EpisodeBatch(source, episodes, policy.config, chosen.already_read)
            playback = play(policy, devices, batch, seed, config.instruction)
            scores = Scores.of(batch, playback, chosen.mean_action)
            scored.append((index, scores))
            plotted = worth_plotting([*traces, *scores.episodes])
            traces = {score: traces.get(score) or trace(batch, playback, score.episode) for score in plotted}
            progress.advance()

    total, *rest = (scores for _, scores in sorted(devices.collect(scored), key=lambda pair: pair[0]))
    for scores in rest:
        total.merge(scores)
    traces = dict(devices.collect(list(traces.items())))
    return total, {score: traces[score] for score in worth_plotting(list(traces))}


def _batches(source: Source, episodes: list[int], size: int) -> list[list[int]]:
    """Episodes of similar length waste little on padding. Only neighbours are sorted, since they share files."""
    batches = []
    for start in range(0, len(episodes), size * _BATCHES_SORTED_TOGETHER):
        group = sorted(episodes[start : start + size * _BATCHES_SORTED_TOGETHER], key=source.length)
        batches += [sorted(group[first : first + size]) for first in range(0, len(group), size)]
    return batches


def _write(folder: Path, info: dict[str, Any], traces: Traces) -> None:
    version = {"format_version": FORMAT_VERSION}
    files.write_text(folder / PREDICTIONS_FILE, json.dumps(version | {"episodes": list(traces.values())}))
    files.write_json(folder / EVAL_FILE, version | info)
    write_report([RunFolder(folder)], RunFolder(folder).report)
