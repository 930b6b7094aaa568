"""Converting stored images, whether encoded or as arrays, to (height, width, 3) uint8."""

import io
import warnings
from collections.abc import Iterable

import numpy as np
from PIL import Image

from lerobot_like.datasets.io import limits

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")
_DEPTH_MODE_PREFIXES = ("I", "F")  # Pillow's integer and float modes.


def is_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether `shape` is that of an RGB image, channels first or last, and not of a small matrix."""
    return len(shape) == 3 and 3 in (shape[0], shape[2]) and sorted(shape)[1] > 4


def decode_image(encoded: bytes) -> np.ndarray:
    image = _open(encoded)
    if image.mode.startswith(_DEPTH_MODE_PREFIXES):
        raise ValueError("it is a depth map, not a colour image")
    return np.asarray(image.convert("RGB"))


def is_depth_map(encoded: bytes) -> bool:
    return _open(encoded).mode.startswith(_DEPTH_MODE_PREFIXES)


def infer_max_value(samples: Iterable[np.ndarray]) -> int:
    """Return the value of white in a camera's arrays, 1 or 255, judging by the first that is not all black."""
    for sample in samples:
        if sample.dtype.kind != "f":
            return 255
        if sample.any():
            return 1 if sample.max() <= 1 else 255
    return 255


def to_uint8(images: np.ndarray, max_value: int) -> np.ndarray:
    """Convert (..., 3, height, width) or (..., height, width, 3) images to channels-last uint8."""
    if images.shape[-1] != 3:
        images = np.moveaxis(images, -3, -1)
    if images.dtype == np.uint8:
        return images
    if not (images.min() >= 0 and images.max() <= max_value):
        raise ValueError(f"its pixel values range from {images.min()} to {images.max()}, not from 0 to {max_value}")
    return np.rint(images * (255 / max_value)).astype(np.uint8)


def _open(encoded: bytes) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        limits.check_image_size(image.size)
    except (Image.DecompressionBombError, ValueError) as error:
        raise OSError(str(error)) from error
    return image
