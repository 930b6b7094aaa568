"""From a client's message to a checked request."""

import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from lerobot_like.errors import InputError
from lerobot_like.features import STATE, TASK_EMBEDDING, Arrays, renamed
from lerobot_like.policies.realtime.overlap import checked_overlap
from lerobot_like.serving import protocol
from lerobot_like.serving.config import ServeConfig
from lerobot_like.serving.notices import Notices
from lerobot_like.serving.predictor import Predictor, Request, Session
from lerobot_like.serving.protocol import COMMITTED_ACTIONS, PLANNED_ACTIONS, PREVIOUS_ACTION, PROMPT, RESET, SEED
from lerobot_like.utils import sentences
from lerobot_like.utils.observations import SINGLE, Input, as_numbers, check_observation, chosen_noise

_MAX_LISTED_KEYS = 20


class RequestReader:
    def __init__(self, predictor: Predictor, config: ServeConfig, notices: Notices) -> None:
        self._predictor, self._config, self._notices = predictor, config, notices
        self._description = description = predictor.description
        self._action = Input("vector", (len(description.joint_names),))
        self._sentences = frozenset(predictor.known_tasks.sentences if predictor.known_tasks else ())
        self._robot_keys = {key: robot_key for robot_key, key in config.rename_map.items()}
        readable = predictor.inputs(self._robot_keys)
        for robot_key, key in config.rename_map.items():
            if key not in readable:
                raise InputError(
                    f"--rename_map renames {robot_key} to {key}, but the policy reads {', '.join(readable)}."
                )
        if config.default_prompt is not None:
            sentences.checked(config.default_prompt, "--default_prompt")
            if predictor.known_tasks is None:
                raise InputError("this policy reads no language, so --default_prompt would do nothing. Drop it.")
        if config.limits.from_state and (STATE not in readable or readable[STATE].shape != self._action.shape):
            raise InputError(f"--limits.from_state needs an {STATE} of the action's size, in its units. Drop it.")

    def inputs(self) -> dict[str, Input]:
        """Return what the policy reads, under the robot's keys."""
        return renamed(self._predictor.inputs(self._robot_keys), self._robot_keys)

    def read(self, message: bytes | str, session: Session) -> Request:
        """Raise an InputError that names the key at fault. An optional key that is null counts as absent."""
        values = {
            key: value for key, value in protocol.flattened(protocol.unpack(message)).items() if value is not None
        }
        observation, seed = self._observation(values), _seed(values)
        embedding, new_wording = self._task(values)
        overlap = {key: _numbers(key, values[key]) for key in (COMMITTED_ACTIONS, PLANNED_ACTIONS) if key in values}
        chunk_shape = 1, self._description.chunk_size * self._description.n_action_repeats, self._action.shape[0]
        return Request(
            session,
            observation | self._noise(values, seed) | embedding,
            seed,
            _resets(values),
            new_wording,
            checked_overlap(overlap, None, None, chunk_shape, is_single=True),
            self._previous_action(values, observation),
        )

    def _observation(self, values: Mapping[str, Any]) -> Arrays:
        n_steps, observation, repeated = self._description.n_obs_steps, {}, []
        sent_keys = renamed({key: key for key in values}, self._config.rename_map)
        for key, each in self._predictor.inputs(sent_keys).items():
            if key not in sent_keys:
                given = ", ".join(protocol.quoted(name) for name in [*values][:_MAX_LISTED_KEYS]) or "nothing"
                raise InputError(
                    f"the request has no {self._robot_keys.get(key, key)}, only {given}. Send it, or give the server "
                    "a --rename_map."
                )
            layouts = [(n_steps,), SINGLE] if n_steps > 1 else [SINGLE, (1,)]
            array, leading = _checked(sent_keys[key], values, each, *layouts)
            if n_steps > 1 and not leading:
                repeated.append(sent_keys[key])
                array = np.broadcast_to(array, (n_steps, *array.shape))
            observation[key] = array[0] if n_steps == 1 and leading else array
        if repeated:
            self._notices.warn(
                "history",
                f"a request has no history for {', '.join(repeated)}, so its one step is repeated, as at an episode's "
                f"start. The policy reads {n_steps} steps, and needs them to see motion: send them on a leading axis.",
            )
        return observation

    def _noise(self, values: Mapping[str, Any], seed: int | None) -> Arrays:
        """Each request has its own, so that its batch does not change what it gets."""
        if not self._description.noise:
            return {}
        given = {name: _numbers(name, values[name])[None] for name in self._description.noise if name in values}
        noise = chosen_noise({}, given, [secrets.randbits(63) if seed is None else seed], self._description.noise, 1)
        return {name: array[0].astype(np.float32, copy=False) for name, array in noise.items()}

    def _task(self, values: Mapping[str, Any]) -> tuple[Arrays, str | None]:
        """Return the task's embedding by its key, or else a sentence that only the encoder can embed."""
        key = next((key for key in protocol.TASK_KEYS if key in values), None)
        if (known := self._predictor.known_tasks) is None:
            if key:
                self._notices.warn("prompt", f"this policy reads no language, so {key} has no effect.", repeats=False)
            return {}, None
        if TASK_EMBEDDING in values:
            embedding, _ = _checked(TASK_EMBEDDING, values, Input("vector", (known.language.dim,)), SINGLE)
            return {TASK_EMBEDDING: embedding}, None
        prompt = values[key] if key else self._config.default_prompt
        if prompt is None and len(known.sentences) > 1:
            choices = sentences.listed(known.sentences)
            raise InputError(f"the request has no {PROMPT} to say which task to do. The policy knows {choices}.")
        if isinstance(prompt, bytes):
            prompt = prompt.decode(errors="replace")
        sentence = known.sentences[0] if prompt is None else sentences.checked(prompt, key or PROMPT)
        return ({TASK_EMBEDDING: known.embed(sentence)}, None) if sentence in self._sentences else ({}, sentence)

    def _previous_action(self, values: Mapping[str, Any], observation: Arrays) -> np.ndarray | None:
        if PREVIOUS_ACTION in values:
            return _checked(PREVIOUS_ACTION, values, self._action, SINGLE)[0]
        if not self._config.limits.from_state or COMMITTED_ACTIONS in values or STATE not in observation:
            return None
        state = observation[STATE][-1] if self._description.n_obs_steps > 1 else observation[STATE]
        return _checked(STATE, {STATE: state}, self._action, SINGLE)[0]  # With the dimensions that the policy skips.


def _checked(key: str, values: Mapping[str, Any], each: Input, *layouts: Any) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return float32, or uint8 for an image of whole numbers, and the leading axes that it came with."""
    arrays, leading = check_observation({key: _numbers(key, values[key])}, {key: each}, *layouts)
    dtype = np.uint8 if each.type == "image" and arrays[key].dtype.kind != "f" else np.float32
    with np.errstate(over="ignore"):  # A dimension that the policy does not read may hold anything.
        return arrays[key].astype(dtype, copy=False), leading


def _numbers(key: str, value: Any) -> np.ndarray:
    """NumPy would pad a list's texts to the longest, which can take thousands of times the message's size."""

    def is_numeric(item: Any) -> bool:
        return all(map(is_numeric, item)) if isinstance(item, list) else isinstance(item, int | float | np.ndarray)

    if not is_numeric(value):
        raise InputError(f"{key} must be an array of numbers, but holds something else, such as text or raw bytes.")
    return as_numbers(key, value)


def _seed(values: Mapping[str, Any]) -> int | None:
    seed = _scalar(values.get(SEED))
    if seed is not None and not (type(seed) is int and seed >= 0):
        raise InputError(f"{SEED} must be one whole number, 0 or more.")
    return seed


def _resets(values: Mapping[str, Any]) -> bool:
    resets = _scalar(values.get(RESET, False))
    if not (isinstance(resets, int) and resets in (0, 1)):
        raise InputError(f"{RESET} must be true or false.")
    return bool(resets)


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
