"""A small file can state any size. What it states is checked before anything of that size is made."""

import math
from collections.abc import Sequence

from lerobot_like.errors import InputError
from lerobot_like.features import MOST_PICTURE_SIDE

MOST_ROWS = 10**7  # In an episode.
MOST_NUMBERS = 2**30  # In what is read at once: an episode's array, a zarr chunk or a parquet row group.


def check_rows(count: int, where: str) -> int:
    if not 0 <= count <= MOST_ROWS:
        raise InputError(f"{where} is said to have {count:,} rows, but an episode may have {MOST_ROWS:,}. Mend it.")
    return count


def check_numbers(shape: Sequence[int], where: str) -> None:
    if (count := math.prod(map(int, shape))) > MOST_NUMBERS:
        raise InputError(
            f"{where} is said to hold {count:,} numbers in one piece; the most is {MOST_NUMBERS:,}. Split it."
        )


def check_picture(shape: Sequence[int]) -> None:
    """Raises ValueError, for the reader to say which file."""
    if max(shape, default=0) > MOST_PICTURE_SIDE:
        raise ValueError(f"its pictures are {max(shape)} pixels across, and the most is {MOST_PICTURE_SIDE}")
