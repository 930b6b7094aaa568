"""The checks on what goes into a policy and what comes out, for a torch policy and an ONNX export alike.

It imports no torch. A tensor is checked through the methods that it shares with NumPy's arrays, on its own device.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lerobot_like.errors import InputError, RunError, first_line
from lerobot_like.features import MAX_IMAGE_SIDE, Arrays
from lerobot_like.utils import seeding
from lerobot_like.utils.text import plural

NOISE = "noise"  # Where denoising starts.
STEP_NOISE = "step_noise"  # What DDPM adds at each denoising step.
NOT_FINITE = "holds a NaN or an infinite value"  # By this a server's client tells that refusal from others.

Axes = tuple[int | None, ...]  # The axes before one observation step's own. None is the batch, of any size.
BATCH: Axes = (None,)
SINGLE: Axes = ()

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_PIXEL_SLACK = 1e-3  # A resize's rounding can leave a float image just outside [0, 1].
_MAX_LISTED_KEYS = 20
_needs_finite = ContextVar("needs_finite", default=True)


@dataclass(frozen=True)
class Input:
    """One key of a raw observation, for one robot at one step."""

    type: Literal["image", "vector"]
    shape: tuple[int, ...]  # An image's is (3, height, width).
    any_size: bool = False  # An image that the policy resizes.
    # Of a recorded column that --dataset.columns selects from, in flattened order. It may also come flattened.
    used_dimensions: list[int] | None = None


class Checked(NamedTuple):
    values: dict[str, Any]  # Each is (*leading, *Input.shape), and a view of what was given where possible.
    leading: tuple[int, ...]


def check_observation(observation: Mapping[str, Any], inputs: Mapping[str, Input], *layouts: Axes) -> Checked:
    """Return the keys of `inputs`, with images channels first, or raise an InputError that names the bad key.

    All keys must have the same leading axes, which are one of `layouts`. The first that fits is taken.
    """
    if not isinstance(observation, Mapping):
        raise InputError(f"an observation is a dict of {', '.join(inputs)}, not a {type(observation).__name__}.")
    for key in inputs:
        if key not in observation:
            given = [str(name)[:100] for name in observation][:_MAX_LISTED_KEYS]
            raise InputError(f"the policy reads {', '.join(inputs)}, but the observation has no {key}, only {given}.")
    arrays = {key: as_numbers(key, observation[key]) for key in inputs}
    n_leading = len(_common_layout(arrays, inputs, layouts))
    values = {key: _in_standard_shape(arrays[key], each, n_leading) for key, each in inputs.items()}
    first_key, leading = next((key, tuple(array.shape[:n_leading])) for key, array in values.items())
    for key, each in inputs.items():
        if tuple(values[key].shape[:n_leading]) != leading:
            raise InputError(f"the batch size is {leading[0]} in {first_key}, but {len(values[key])} in {key}.")
        if each.type == "image":
            _check_pixels(key, values[key])
        elif each.used_dimensions is None:
            check_finite(key, values[key])
        else:
            check_finite(key, values[key].reshape(*leading, -1)[..., each.used_dimensions])
    return Checked(values, leading)


def as_numbers(key: str, values: Any) -> Any:
    """Return a tensor as it is, and anything else as an array of real numbers."""
    if not _is_tensor(values):
        try:
            values = np.asarray(values)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(f"{key} must be an array of numbers: {first_line(error)}.") from None
    if not _dtype(values).startswith(("float", "bfloat", "int", "uint", "bool")):
        raise InputError(f"{key} must hold real numbers, but its type is {_dtype(values)}.")
    return values


@contextmanager
def passing_non_finite() -> Iterator[None]:
    """For a caller that checks each row's action itself, so that one diverged episode does not end a whole batch."""
    token = _needs_finite.set(False)
    try:
        yield
    finally:
        _needs_finite.reset(token)


def check_finite(key: str, values: Any) -> None:
    # A NaN makes the maximum NaN.
    if _needs_finite.get() and "float" in _dtype(values) and not abs(values).max().item() <= _FLOAT32_MAX:
        raise InputError(f"{key} {NOT_FINITE}, which the policy cannot act on. Check its source.")


def check_actions(actions: np.ndarray) -> None:
    if _needs_finite.get() and not np.isfinite(actions).all():
        raise RunError(
            "the policy gave a NaN or infinite action. Either its training diverged, so use an earlier checkpoint, "
            "or the observation is far outside the range of its data."
        )


def chosen_noise(
    observation: Mapping[str, Any],
    given: Mapping[str, Any],
    seeds: Sequence[int] | None,
    shapes: Mapping[str, Sequence[int]],
    batch_size: int,
) -> dict[str, Any]:
    """Return each noise from `given`, or else from `observation`, or else from `seeds`, or else not at all.

    `shapes` has the noise that the policy takes, without the batch axis.
    """
    noise: dict[str, Any] = {} if seeds is None else seeded_noise(shapes, seeds, batch_size)
    offered = {name: observation[name] for name in shapes if name in observation}
    for name, values in (offered | {name: each for name, each in given.items() if each is not None}).items():
        if name not in shapes:
            raise InputError(f"this policy takes no {name}. Leave it out.")
        noise[name] = as_numbers(name, values)
        if (shape := tuple(noise[name].shape)) != (expected := (batch_size, *shapes[name])):
            raise InputError(f"the {name} must have shape {expected}, but has {shape}.")
        check_finite(name, noise[name])
    return noise


def seeded_noise(shapes: Mapping[str, Sequence[int]], seeds: Sequence[int], batch_size: int) -> Arrays:
    """Draw each row's noise from its own seed. NumPy draws it, so that a policy and its export get the same."""
    if len(seeds) != batch_size:
        raise InputError(f"got {plural(len(seeds), 'seed')} for a batch of {batch_size}. Give one for each row.")
    if not all(isinstance(seed, int | np.integer) and seed >= 0 for seed in seeds):
        raise InputError("a seed must be a whole number, 0 or more.")
    generators = [seeding.generator(int(seed), seeding.Stream.ACTING) for seed in seeds]
    return {
        name: np.stack([generator.standard_normal(shape, np.float32) for generator in generators])
        for name, shape in shapes.items()
    }


def _common_layout(arrays: Mapping[str, Any], inputs: Mapping[str, Input], layouts: Sequence[Axes]) -> Axes:
    fitting = {key: [axes for axes in layouts if _fits(arrays[key].shape, inputs[key], axes)] for key in inputs}
    for axes in layouts:
        if all(axes in own for own in fitting.values()):
            return axes
    # Blame a key that fits no layout, or else one that lacks the first layout's axes.
    key = min(inputs, key=lambda key: (bool(fitting[key]), layouts[0] in fitting[key]))
    raise InputError(
        f"the policy expects {key} as {_shape_text(inputs[key], layouts[0])}, but got {tuple(arrays[key].shape)}."
        + _advice(inputs[key], layouts[0], has_other_axes=bool(fitting[key]))
    )


def _fits(shape: Sequence[int], each: Input, axes: Axes) -> bool:
    if len(shape) < len(axes) or any(size != (axis or size or 1) for size, axis in zip(shape, axes, strict=False)):
        return False
    row = tuple(shape[len(axes) :])
    if each.type == "image":
        return _is_channels_first(row, each) or _is_channels_first((*row[-1:], *row[:-1]), each)
    if each.used_dimensions is None:
        return row == each.shape
    return (row or (1,)) in (each.shape, (math.prod(each.shape),))


def _is_channels_first(row: tuple[int, ...], each: Input) -> bool:
    if not each.any_size:
        return row == each.shape
    return len(row) == 3 and row[0] == each.shape[0] and all(1 <= side <= MAX_IMAGE_SIDE for side in row[1:])


def _in_standard_shape(values: Any, each: Input, n_leading: int) -> Any:
    if each.type == "vector":
        return values.reshape(*values.shape[:n_leading], *each.shape)
    if _is_channels_first(tuple(values.shape[n_leading:]), each):
        return values
    return values.swapaxes(-1, -2).swapaxes(-2, -3)


def _check_pixels(key: str, images: Any) -> None:
    dtype = _dtype(images)
    if dtype == "uint8":
        return
    low, high = images.min().item(), images.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        check_finite(key, images)
    limit = 1 if "float" in dtype else 255
    if dtype == "bool" or low < -_PIXEL_SLACK or high > limit + _PIXEL_SLACK:
        raise InputError(
            f"{key} is {dtype} with values from {low:g} to {high:g}, but an image must be uint8 from 0 to 255, or "
            "float from 0 to 1. Give the camera's uint8 frame; the policy normalizes it."
        )


def _shape_text(each: Input, axes: Axes) -> str:
    row = (each.shape[0], "height", "width") if each.any_size else each.shape
    text = f"({', '.join(str(size or 'batch') for size in (*axes, *row))})"
    return text if each.used_dimensions is None else f"it was recorded, {text}"


def _advice(each: Input, axes: Axes, has_other_axes: bool) -> str:
    advice = []
    if has_other_axes:
        advice.append("All keys need the same leading axes.")
    elif each.used_dimensions is not None:
        advice.append("It applies --dataset.columns itself.")
    elif each.type == "image":
        limit = f", and a side may have up to {MAX_IMAGE_SIDE} pixels" if each.any_size else ""
        advice.append(f"The channels may also come last{limit}.")
    if axes and (axes[-1] or 0) > 1:
        advice.append(f"The axis of {axes[-1]} holds the latest observation steps, oldest first.")
    return "".join(f" {sentence}" for sentence in advice)


def _is_tensor(values: Any) -> bool:
    return hasattr(values, "is_floating_point")


def _dtype(values: Any) -> str:
    return str(values.dtype).removeprefix("torch.") if _is_tensor(values) else values.dtype.name
