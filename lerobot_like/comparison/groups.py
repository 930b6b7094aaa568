"""Putting runs that differ only in their training seed into one group."""

import json
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from lerobot_like.comparison.results import Result, Score

_MAX_SETTINGS_IN_NAME = 3
# Names, and what a run fills in by itself.
_NOT_SETTINGS = (
    *("seed", "format_version", "output_dir", "job_name", "resume", "wandb", "tensorboard", "recorded_env"),
    *("eval.seen_seeds", "policy.repo_id", "policy.input_features", "policy.output_features", "policy.trained_on"),
    "policy.language",
)
# These change a score by no more than rounding.
_INCIDENTAL = (
    *("log_freq", "save_freq", "save_every_s", "keep_last", "keep_best", "eval_freq", "eval_steps", "profile"),
    *("num_processes", "num_workers", "num_sim_workers", "micro_batch_size", "backend", "deterministic", "compile"),
    *("cuda_graphs", "policy.device", "eval.n_videos", "eval.replay_failures"),
    *("dataset.cache", "dataset.cache_limit_gb", "dataset.on_device"),
)


@dataclass(frozen=True)
class Group:
    name: str
    settings: dict[str, Any]  # Those that tell the groups apart.
    results: list[Result]
    scores: list[Score]


def is_incidental(flag: str) -> bool:
    return _is_among(flag, _INCIDENTAL) or _is_among(flag, ("wandb", "tensorboard", "job_name"))


def group_results(results: list[Result], metric: str) -> list[Group]:
    """Return the groups in the order of their first runs. No group has two runs of one training seed."""
    members: list[list[Result]] = []
    is_head_to_head = len(results) == 2 and all(result.run.is_evaluation for result in results)
    for alike in _partition(results, lambda result: _key(_settings(result, metric, with_incidental=False))):
        if is_head_to_head:  # The question is then which of these two checkpoints is better.
            members += [[result] for result in alike]
        elif _repeats_a_seed(alike):  # Then hardware is the question, or these are copies.
            for same in _partition(alike, lambda result: _key(_settings(result, metric, with_incidental=True))):
                members += _without_repeats(same)
        else:
            members.append(alike)
    members.sort(key=lambda group: results.index(group[0]))

    settings = [_settings(group[0], metric, with_incidental=False) for group in members]
    if len(set(map(_key, settings))) < len(members):
        settings = [_settings(group[0], metric, with_incidental=True) for group in members]
    flags = dict.fromkeys(flag for each in settings for flag in each)
    differing = [flag for flag in flags if len({_key({flag: each.get(flag)}) for each in settings}) > 1]
    own = [{flag: each.get(flag) for flag in differing} for each in settings]
    return [
        Group(name, each, group, [result.scores[metric] for result in group])
        for name, each, group in zip(_names(members, own), own, members, strict=True)
    ]


def _settings(result: Result, metric: str, with_incidental: bool) -> dict[str, Any]:
    ignored = _NOT_SETTINGS if with_incidental else (*_NOT_SETTINGS, *_INCIDENTAL)
    settings = {flag: value for flag, value in result.settings.items() if not _is_among(flag, ignored)}
    if result.settings.get("backend.type") == "local_sgd":  # Unlike the other backends, it is another algorithm.
        settings["backend.sync_every"] = result.settings.get("backend.sync_every")
    inputs = (re.fullmatch(r"policy\.input_features\.(.+)\.type", flag) for flag in result.settings)
    settings["policy.input_features"] = sorted(found[1] for found in inputs if found)
    step = result.scores[metric].step
    return settings if step == settings.get("steps") else settings | {"scored_step": step}


def _is_among(flag: str, names: Iterable[str]) -> bool:
    return any(flag == name or flag.startswith(f"{name}.") for name in names)


def _key(settings: dict[str, Any]) -> str:
    """A flag that is off counts as absent, since an older release may have lacked it."""

    def is_off(flag: str, value: Any) -> bool:
        return value is None or value is False or (flag.startswith("eval.") and flag != "eval.seed" and not value)

    return json.dumps({flag: value for flag, value in settings.items() if not is_off(flag, value)}, sort_keys=True)


def _partition(results: list[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    parts: dict[Hashable, list[Result]] = {}
    for result in results:
        parts.setdefault(key(result), []).append(result)
    return list(parts.values())


def _repeats_a_seed(results: list[Result]) -> bool:
    return len({str(result.settings.get("seed")) for result in results}) < len(results)


def _without_repeats(results: list[Result]) -> list[list[Result]]:
    """Put each seed's first run into the first group, its second into the second, and so on."""
    n_seen: Counter[str] = Counter()

    def occurrence(result: Result) -> int:
        n_seen.update([seed := str(result.settings.get("seed"))])
        return n_seen[seed]

    return _partition(results, occurrence)


def _names(members: list[list[Result]], settings: list[dict[str, Any]]) -> list[str]:
    """Name the groups by their settings if those are few and enough, and otherwise by their folders."""
    is_short = 0 < len(settings[0]) <= _MAX_SETTINGS_IN_NAME and "checkpoint" not in settings[0]
    names = [" ".join(f"{flag}={format_value(value)}" for flag, value in each.items()) for each in settings]
    if is_short and len(set(names)) == len(names):
        return names
    return [f"{first.run.name} and {len(others)} more" if others else first.run.name for first, *others in members]


def format_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
