"""Quick changes to one uint8 image, (H, W, 3), in NumPy. Imports no torch."""

import numpy as np


def shifted(image: np.ndarray, down: int, right: int) -> np.ndarray:
    """Move an image (H, W, 3) by whole pixels, and repeat its edges into the gap."""
    if down == right == 0:
        return image
    height, width = image.shape[:2]
    down, right = max(1 - height, min(down, height - 1)), max(1 - width, min(right, width - 1))
    top, bottom, first, last = max(down, 0), height + min(down, 0), max(right, 0), width + min(right, 0)
    moved = np.empty_like(image)
    source, rows = image[top - down : bottom - down], moved[top:bottom]
    rows[:, first:last] = source[:, first - right : last - right]
    if right:
        gap, edge = (rows[:, :first], source[:, :1]) if right > 0 else (rows[:, last:], source[:, -1:])
        gap[:] = edge.repeat(abs(right), axis=1)  # Broadcasting would loop over each pixel's three channels.
    if down:
        gap, edge = (moved[:top], rows[0]) if down > 0 else (moved[bottom:], rows[-1])
        gap[:] = edge
    return moved


def brightness_table(gain: float | np.float32) -> bytes:
    """Return what each of the 256 values becomes when it is scaled by `gain`, in the precision of `gain`."""
    return (gain * np.arange(256, dtype=type(gain))).round().clip(0, 255).astype(np.uint8).tobytes()


def looked_up(image: np.ndarray, table: bytes) -> np.ndarray:
    """Replace each value by its entry in `table`. This is several times as fast as indexing a table with NumPy."""
    return np.frombuffer(image.tobytes().translate(table), np.uint8).reshape(image.shape)
