"""Saying which recorded columns a run uses, and how to use those that it would otherwise lose."""

import re
import shlex

from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.layout import flag
from lerobot_like.datasets.source import Source
from lerobot_like.errors import InputError, nearest
from lerobot_like.features import ACTION, BOOKKEEPING, ENV_STATE, STATE, camera_keys, is_feature
from lerobot_like.policies import ACTConfig, PolicyConfig
from lerobot_like.utils.columns import Column, size_of
from lerobot_like.utils.console import log
from lerobot_like.utils.text import plural

_NOT_DATA = re.compile(r"^(next\.|annotation\.)|(_is_pad|timestamps?|_index)$")
_ACTION = re.compile(r"(?<![a-z])(action|command|cmd)", re.IGNORECASE)
_STATE = re.compile(r"state|qpos|proprio", re.IGNORECASE)
_BODY = re.compile(r"joint|grip|hand|finger|wrist|arm|eef|pos|vel|effort|torque|force|obs", re.IGNORECASE)


def check_standard_keys(source: Source) -> None:
    """Refuse data with no action, and warn of data whose state has another name. Offer the flag that fixes both."""
    present = [*source.layout.recorded, *source.layout.parts]
    candidates = _robot_columns(source)
    guesses = {}
    if ACTION not in present:
        typos = list(filter(None, [nearest(ACTION, present)]))
        actions = [key for key in candidates if _ACTION.search(key)]
        guesses[ACTION] = [key for key in actions if not is_feature(key)] or actions or typos
    if STATE not in present:
        rest = [key for key in candidates if not _ACTION.search(key) and "environment" not in key]
        guesses[STATE] = [key for key in rest if _STATE.search(key)] or [key for key in rest if _BODY.search(key)]
    guesses = {key: parts for key, parts in guesses.items() if parts}
    fix = f"Perhaps use {flag(_as_asked(source) | guesses)}"
    if all(len(parts) == 1 for parts in guesses.values()):  # A renaming would lose all parts but one.
        pairs = ", ".join(f"{parts[0]}: {key}" for key, parts in guesses.items())
        fix += f", or --rename_map={shlex.quote(f'{{{pairs}}}')}"
    if ACTION not in present:
        if ACTION not in guesses:
            fix = f"Build it from those that the robot was sent, as in {flag({ACTION: ['FIRST', 'SECOND']})}"
        raise InputError(f"{source.name} has no '{ACTION}' to learn, only {', '.join(present)}. {fix}.")
    if guesses:
        log.warning(f"{source.name} has no {STATE}, so the policy will not read the robot's state. {fix}.")


def check_each_dataset(source: Source) -> None:
    """Refuse datasets whose state or action differs in size. A stream may reach a small one only hours in."""
    for key in (key for key in (STATE, ACTION) if key not in source.layout.parts):
        sizes = {name: own[key].size_text if key in own else "absent" for name, own in source.layout.datasets.items()}
        if len(set(sizes.values())) > 1:
            found = ", and ".join(f"{size} in {name}" for name, size in sizes.items())
            raise InputError(f"{key} is {found}. Match the datasets with --rename_map or --dataset.columns.")


def check_has_cameras(policy: PolicyConfig, source: Source) -> None:
    """Refuse to fine-tune on data that lacks one of the policy's cameras, and say what would work.

    A policy that reads language is expected to move between robots, and takes the new one's cameras.
    """
    expected, offered = camera_keys(policy.input_features), source.camera_keys
    if policy.path and not policy.uses_language and (missing := [key for key in expected if key not in offered]):
        fixes = ["match the keys with --rename_map"] if set(offered) - set(expected) else []
        raise InputError(
            f"the policy expects {', '.join(missing)}, but the dataset gives only "
            f"{', '.join([*offered, *_robot_columns(source)])}. "
            f"To go on, {', or '.join([*fixes, _how_to_read(offered, policy)])}."
        )


def report_columns(policy: PolicyConfig, config: TrainConfig, source: Source) -> None:
    """Name what is built from what, and every camera and column of the robot's that the policy does not use."""
    layout = source.layout
    for key, parts in layout.parts.items():
        described = [f"{part} ({len(part.indices)} of {layout.recorded[part.key].size_text})" for part in parts]
        unused_own = f"; the recorded {key} is not used" if key in layout.recorded.keys() - layout.sources else ""
        log.info(f"{key}: {plural(size_of(parts), 'dimension')}, from {', '.join(described)}{unused_own}")

    read = {*policy.features, *policy.windows()}
    used = {part.key for key in read & layout.parts.keys() for part in layout.parts[key]} | read
    unused = {key: column for key, column in _robot_columns(source).items() if key not in used}
    unused |= {key: Column((size_of(parts),)) for key, parts in layout.parts.items() if key not in used}
    cameras = [key for key in source.all_camera_keys if key not in used]
    # Inputs that were listed, or that the environment limits, are no surprise. A part of the action always is.
    is_chosen = bool(config.env or (config.policy.input_features and not policy.path))

    if actions := {key: column for key, column in unused.items() if _ACTION.search(key)}:
        fix = flag(_as_asked(source) | {ACTION: [*_parts_of(ACTION, source), *actions]})
        log.warning(f"the policy does not learn {_listed(actions)}. If that is part of the action, use {fix}.")
    if states := {key: column for key, column in unused.items() if key not in actions}:
        message = f"the policy does not read {_listed(states)}"
        addable = [key for key in states if key not in (STATE, ENV_STATE, *layout.parts)]
        if is_chosen or not addable:
            (log.info if is_chosen else log.warning)(message)
        else:
            fix = flag(_as_asked(source) | {STATE: [*_parts_of(STATE, source), *addable]})
            log.warning(f"{message}. To add that to its state, use {fix}.")
    if cameras:
        message = f"the policy does not read the {'cameras' if len(cameras) > 1 else 'camera'} {', '.join(cameras)}"
        if policy.path and config.dataset.cameras is None:
            log.warning(f"{message}. To change that, {_how_to_read(source.all_camera_keys, policy)}.")
        else:
            log.info(message)


def _robot_columns(source: Source) -> dict[str, Column]:
    """Return the recorded columns that look like state or action."""
    return {
        key: column
        for key, column in source.layout.recorded.items()
        if key not in BOOKKEEPING and not _NOT_DATA.search(key)
        if is_feature(key) or column.size > 1 or any(pattern.search(key) for pattern in (_ACTION, _STATE, _BODY))
    }


def _how_to_read(cameras: list[str], policy: PolicyConfig) -> str:
    n_trained = len(camera_keys(policy.input_features))
    if len(cameras) == n_trained or (isinstance(policy, ACTConfig) and cameras and n_trained):  # One shared backbone.
        return "read the dataset's own cameras with --policy.input_features={}"
    return (
        "read the dataset's own cameras with --policy.input_features={}, which starts afresh the layers that were "
        f"made for {plural(n_trained, 'camera')}"
    )


def _as_asked(source: Source) -> dict[str, list[str]]:
    return {key: _parts_of(key, source) for key in source.layout.parts}


def _parts_of(key: str, source: Source) -> list[str]:
    if key in source.layout.parts:
        return list(map(str, source.layout.parts[key]))
    return [key] if key in source.layout.recorded else []


def _listed(columns: dict[str, Column]) -> str:
    return ", ".join(f"{key} ({column.size_text})" for key, column in columns.items())
