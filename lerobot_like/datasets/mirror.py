"""`--dataset.mirror`: a symmetry of the task, written as what it does to each key. Imports no torch."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lerobot_like.errors import InputError
from lerobot_like.features import TASK, Feature

if TYPE_CHECKING:
    import numpy as np

# For each flip of a camera's image: the axes that are reversed, and whether rows and columns are then swapped.
FLIPS: dict[str, tuple[tuple[int, ...], bool]] = {
    "none": ((), False),
    "left_right": ((-1,), False),
    "up_down": ((-2,), False),
    "diagonal": ((), True),
    "anti_diagonal": ((-2, -1), True),
}
_WORD = re.compile(r"[^\W_]+")
_TERM = re.compile(r"(?:(?P<offset>[+-]?\d*\.?\d+(?:e[+-]?\d+)?)(?=[+-]))?(?P<sign>[+-]?)x(?P<source>\d{1,7})")


@dataclass(frozen=True)
class VectorMirror:
    """Dimension i of the result is `offsets[i] + signs[i] * x[sources[i]]`."""

    sources: list[int]
    signs: list[int]
    offsets: list[float]

    @classmethod
    def parse(cls, key: str, text: str) -> "VectorMirror":
        sources, signs, offsets = [], [], []
        for term in text.split(","):
            match = _TERM.fullmatch("".join(term.lower().split()))
            if not match or not math.isfinite(offset := float(match["offset"] or 0)):
                raise InputError(
                    f"--dataset.mirror has {term.strip()!r} for {key}. Give a vector one term for each dimension, as "
                    f"in 'x1, x0, -x2, 512 - x3', and a camera one of: {', '.join(FLIPS)}."
                )
            sources.append(int(match["source"]))
            signs.append(-1 if match["sign"] == "-" else 1)
            offsets.append(offset)
        for index, source in enumerate(sources):
            if source >= len(sources):
                raise InputError(
                    f"--dataset.mirror reads x{source} of {key}, but has terms for x0 to x{len(sources) - 1}."
                )
            undoes = sources[source] == index and signs[source] == signs[index]
            if not (undoes and math.isclose(offsets[index], -signs[index] * offsets[source])):
                raise InputError(
                    f"--dataset.mirror is no mirror for {key}: applied twice, it does not give x{index} back. "
                    f"Check terms {index} and {source}, counting from 0."
                )
        return cls(sources, signs, offsets)

    def __call__(self, values: "np.ndarray") -> "np.ndarray":
        """Mirror `values`, (..., dimensions)."""
        return (values[..., self.sources] * self.signs + self.offsets).astype(values.dtype)


def parse_mirror(texts: Mapping[str, str] | None) -> tuple[dict[str, VectorMirror], dict[str, str]]:
    """Return each vector's mirror, and the name of each camera's flip."""
    parse_word_swaps(texts)
    texts = {key: text for key, text in (texts or {}).items() if key != TASK}
    names = {key: text.strip().lower() for key, text in texts.items()}
    flips = {key: name for key, name in names.items() if name in FLIPS}
    return {key: VectorMirror.parse(key, text) for key, text in texts.items() if key not in flips}, flips


def parse_word_swaps(texts: Mapping[str, str] | None) -> dict[str, str]:
    """Return each word's opposite, from a `task` such as 'left right, clockwise anticlockwise'."""
    if (text := (texts or {}).get(TASK, "none").strip().lower()) == "none":
        return {}
    swaps: dict[str, str] = {}
    for pair in text.split(","):
        words = pair.split()
        if len(words) != 2 or not all(map(_WORD.fullmatch, words)) or len(set(words) - swaps.keys()) != 2:
            raise InputError(
                f"--dataset.mirror has {pair.strip()!r} for {TASK}. Give pairs of words that change places, each word "
                "once, as in 'left right, leftmost rightmost', or none."
            )
        swaps |= zip(words, reversed(words), strict=True)
    return swaps


def mirrored_sentence(sentence: str, swaps: Mapping[str, str]) -> str:
    """Swap whole words, and keep their capitals."""

    def swapped(match: re.Match[str]) -> str:
        word = match[0]
        if (opposite := swaps.get(word.lower())) is None:
            return word
        return opposite.upper() if word.isupper() else opposite.capitalize() if word.istitle() else opposite

    return _WORD.sub(swapped, sentence)


def check_mirror(texts: Mapping[str, str] | None, features: Mapping[str, Feature]) -> None:
    """Every feature needs an entry: one that stayed as it was would contradict the others in half of the samples."""
    vectors, flips = parse_mirror(texts)
    for key, feature in features.items() if texts else ():
        if feature.type != "VISUAL":
            if key not in vectors or len(vectors[key].sources) != feature.shape[0]:
                found = len(vectors[key].sources) if key in vectors else "none"
                raise InputError(
                    f"--dataset.mirror needs a term for each of the {feature.shape[0]} dimensions of {key}, but has "
                    f"{found}. Write 'x0, x1, ...' for what does not change, or turn it off with --dataset.mirror=null."
                )
        elif key not in flips:
            raise InputError(
                f"--dataset.mirror does not say how to flip {key}. Give it one of: {', '.join(FLIPS)}. "
                "Or turn it off with --dataset.mirror=null."
            )
        elif FLIPS[flips[key]][1] and feature.shape[1] != feature.shape[2]:
            raise InputError(
                f"--dataset.mirror's {flips[key]} flip needs a square image, but {key} is {feature.size_text}. "
                "Use --dataset.resize."
            )
