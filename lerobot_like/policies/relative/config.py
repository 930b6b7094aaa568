"""The flags, and which dimension of the state each of the action's is relative to. Imports no torch."""

import shlex
from dataclasses import dataclass

from lerobot_like.errors import InputError, nearest
from lerobot_like.features import ACTION, STATE
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.utils.columns import list_names
from lerobot_like.utils.settings import sparse_setting

RELATIVE_FIELDS = ("use_relative_actions", "relative_exclude_joints", "relative_state_joints")

_GRIPPER = "gripper"
_MAX_DIMENSIONS = 4096  # The pairing is stored as a matrix.


@dataclass
class RelativeActionsConfig(PolicyConfig):
    """The base of the policies that can learn relative actions."""

    use_relative_actions: bool = sparse_setting(
        False, "Learn each chunk as offsets from the current observation.state. The policy still returns absolute ones."
    )
    relative_exclude_joints: tuple[str, ...] = sparse_setting(
        (_GRIPPER,), "The action's dimensions that stay absolute: by index, or by any part of their names."
    )
    relative_state_joints: tuple[str, ...] | None = sparse_setting(
        None,
        "For each relative dimension of the action, in order, the state's that it is relative to: by index or name. "
        "By default the one at the same position.",
    )

    def action_origins(self) -> dict[int, int]:
        """Return the state's dimension for each relative one of the action, or raise if the two do not line up."""
        if not self.use_relative_actions:
            return {}
        if STATE not in self.input_features:
            raise InputError(
                f"--policy.use_relative_actions needs {STATE}, but the policy reads only "
                f"{', '.join(self.input_features)}. Give it one with --rename_map or --dataset.columns."
            )
        if max(self._size(ACTION), self._size(STATE)) > _MAX_DIMENSIONS:
            raise InputError(f"--policy.use_relative_actions takes at most {_MAX_DIMENSIONS} dimensions. Drop it.")
        excluded = {index for joint in self.relative_exclude_joints for index in self._excluded_by(joint)}
        relative = [index for index in range(self._size(ACTION)) if index not in excluded]
        if not relative:
            raise InputError(
                f"--policy.relative_exclude_joints keeps all of {self._describe(ACTION)} absolute. Exclude fewer, "
                "or drop --policy.use_relative_actions."
            )
        if self.relative_state_joints is None:
            self._check_lined_up(relative)
            return {index: index for index in relative}
        if len(self.relative_state_joints) != len(relative):
            raise InputError(
                f"--policy.relative_state_joints lists {len(self.relative_state_joints)}, but {len(relative)} of "
                f"{self._describe(ACTION)} are relative. List one for each that is not excluded."
            )
        return dict(zip(relative, map(self._state_index, self.relative_state_joints), strict=True))

    def _excluded_by(self, joint: str) -> list[int]:
        """As in LeRobot, a word matches every name that contains it, in any letter case."""
        word, names = _plain(joint), [_plain(name) for name in self._names(ACTION)]
        if word.isdecimal():
            found = [index for index in range(self._size(ACTION)) if str(index) == word]
        else:
            found = [index for index, name in enumerate(names) if word and word in name]
        if not found and word != _GRIPPER:  # That is the default, and a robot need not have one.
            raise self._unknown_joint("relative_exclude_joints", joint, ACTION)
        return found

    def _state_index(self, joint: str) -> int:
        word, names = _plain(joint), [_plain(name) for name in self._names(STATE)]
        indices = [str(index) for index in range(self._size(STATE))]
        if word in indices:
            return int(word)
        if names.count(word) != 1:
            raise self._unknown_joint("relative_state_joints", joint, STATE)
        return names.index(word)

    def _check_lined_up(self, relative: list[int]) -> None:
        actions, states = self._recorded_names(ACTION), self._recorded_names(STATE)
        pairs = [(actions[index], states[index]) for index in relative if index < len(states)]
        if len(actions) != len(states):
            # A shorter state is unambiguous if its names show that it lacks only excluded joints.
            is_named_prefix = len(pairs) == len(relative) and all(ours and ours == theirs for ours, theirs in pairs)
            if len(states) < len(actions) and is_named_prefix:
                return
            problem = "their widths differ"
        elif any(ours and theirs and ours != theirs for ours, theirs in pairs):
            problem = "their names differ"
        else:
            return
        by_name = [states.index(name) for index in relative if (name := actions[index]) and states.count(name) == 1]
        if len(by_name) == len(relative):
            fix = f"To pair them by name, add --policy.relative_state_joints={shlex.quote(str(by_name))}."
        else:
            fix = (
                "If the action holds targets for the state, pair them with --policy.relative_state_joints=[0,1,...], "
                "and keep the rest absolute with --policy.relative_exclude_joints. Otherwise drop the flag."
            )
        raise InputError(
            f"--policy.use_relative_actions subtracts {self._describe(STATE)} from {self._describe(ACTION)}, but "
            f"they do not line up: {problem}. {fix}"
        )

    def _recorded_names(self, key: str) -> list[str | None]:
        """Return the names that the data itself gives, without those that --dataset.columns makes up."""
        data = self.trained_on
        if data is None or key not in data.parts:
            return [*map(_plain, self._names(key))] or [None] * self._size(key)
        dimensions = [(data.recorded[part.key].names, index) for part in data.parts[key] for index in part.indices]
        return [_plain(names[index]) if names else None for names, index in dimensions]

    def _unknown_joint(self, field: str, joint: str, key: str) -> InputError:
        guess = nearest(joint, self._names(key))
        return InputError(
            f"--policy.{field} has {joint!r}, which names no dimension of {self._describe(key)}. "
            + (f"Did you mean {guess}?" if guess else f"Give a name, or an index from 0 to {self._size(key) - 1}.")
        )

    def _describe(self, key: str) -> str:
        return f"{key} (width {self._size(key)}: {list_names(self._names(key)) or 'unnamed'})"

    def _names(self, key: str) -> list[str]:
        return self.trained_on.names.get(key, []) if self.trained_on else []

    def _size(self, key: str) -> int:
        return self.features[key].shape[0]


def _plain(name: str) -> str:
    return name.strip().casefold()
