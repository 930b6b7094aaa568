"""From pictures as people store them to (height, width, 3) uint8."""

import io
import warnings
from collections.abc import Iterable

import numpy as np
from PIL import Image

from lerobot_like.datasets import limits

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
_NOT_COLOUR = ("I", "F")  # How the modes of depth maps start.


def is_picture_shape(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and 3 in (shape[0], shape[2]) and sorted(shape)[1] > 4


def _open(encoded: bytes) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            picture = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        limits.check_picture(picture.size)
    except (Image.DecompressionBombError, ValueError) as error:
        raise OSError(str(error)) from error
    return picture


def decode_picture(encoded: bytes) -> np.ndarray:
    picture = _open(encoded)
    if picture.mode.startswith(_NOT_COLOUR):
        raise ValueError("it is a depth map, not a colour picture")
    return np.asarray(picture.convert("RGB"))


def is_depth_map(encoded: bytes) -> bool:
    return _open(encoded).mode.startswith(_NOT_COLOUR)


def full_scale(samples: Iterable[np.ndarray]) -> int:
    """What white is in a camera's arrays, judging by the first sample that is not all black."""
    for sample in samples:
        if sample.dtype.kind != "f" or sample.any():
            return 1 if sample.dtype.kind == "f" and sample.max() <= 1 else 255
    return 255


def as_levels(pictures: np.ndarray, white: int) -> np.ndarray:
    """For arrays with the channels first or last, after any other axes."""
    if pictures.shape[-1] != 3:
        pictures = np.moveaxis(pictures, -3, -1)
    if pictures.dtype == np.uint8:
        return pictures
    if not (pictures.min() >= 0 and pictures.max() <= white):
        raise ValueError(f"its pixels run from {pictures.min()} to {pictures.max()}, and not from 0 to {white}")
    return np.rint(pictures * (255 / white)).astype(np.uint8)
