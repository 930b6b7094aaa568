"""Limits on the sizes that a file declares. A small file can declare any size, so check before allocating."""

import math
from collections.abc import Sequence

from lerobot_like.errors import InputError
from lerobot_like.features import MAX_IMAGE_SIDE

MAX_ROWS = 10**7  # In an episode.
MAX_ELEMENTS = 2**30  # In one read: an episode's array, a zarr chunk or a parquet row group.


def check_rows(count: int, where: str) -> int:
    if not 0 <= count <= MAX_ROWS:
        raise InputError(f"{where} declares {count:,} rows, but an episode may have {MAX_ROWS:,}. Fix the metadata.")
    return count


def check_elements(shape: Sequence[int], where: str) -> None:
    count = math.prod(map(int, shape))
    if count > MAX_ELEMENTS:
        raise InputError(
            f"{where} declares {count:,} values that must be read at once, but the limit is {MAX_ELEMENTS:,}. "
            "Store it in smaller chunks."
        )


def check_image_size(shape: Sequence[int]) -> None:
    """Raise ValueError for an oversized image. The caller adds the file's name."""
    if max(shape, default=0) > MAX_IMAGE_SIDE:
        raise ValueError(f"its images are {max(shape)} pixels across, but the limit is {MAX_IMAGE_SIDE}")
