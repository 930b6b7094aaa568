import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.backends import DeviceEnv
from lerobot_like.backends.split import BatchSizes, plan_micro_batches
from lerobot_like.runtime.launcher import World

SIZES = st.lists(st.integers(1, 12), min_size=1, max_size=5)
MAX_SIZES = st.none() | st.integers(1, 13)


@given(SIZES, MAX_SIZES, st.booleans())
def test_every_sample_of_the_global_batch_counts_the_same(sizes, max_size, pad):
    for size in sizes:
        shares = torch.zeros(size, dtype=torch.float64)
        for samples, weight in plan_micro_batches(size, sizes, max_size, pad):
            assert 0 < len(shares[samples]) <= (max_size or size)
            shares[samples] += weight / len(shares[samples]) / len(sizes)
        assert shares.tolist() == pytest.approx([1 / sum(sizes)] * size)


@given(SIZES, MAX_SIZES)
def test_only_padding_gives_all_ranks_as_many_passes(sizes, max_size):
    assert len({len(plan_micro_batches(size, sizes, max_size, pad=True)) for size in sizes}) == 1
    assert all(weight for size in sizes for _, weight in plan_micro_batches(size, sizes, max_size, pad=False))


@given(st.integers(1, 300), st.integers(1, 64), st.integers(1, 40))
def test_an_even_splits_weights_are_exactly_those_of_a_rank_on_its_own(size, world_size, max_size):
    alone = plan_micro_batches(size, [size], max_size, pad=False)
    assert plan_micro_batches(size, [size] * world_size, max_size, pad=True) == alone


def first_of_two_ranks(*other_sizes):
    """The other rank answers one gather for each of `other_sizes`, and no more."""
    devices, answers = DeviceEnv(torch.device("cpu"), World(0, size=2)), iter(other_sizes)
    devices.gather = lambda size: [size, next(answers)]
    return BatchSizes(devices)


def test_sizes_are_exchanged_once_and_only_if_they_are_not_given():
    assert first_of_two_ranks().resolve(3, [3, 4]) == [3, 4]
    uneven, even = first_of_two_ranks(4), first_of_two_ranks(4)
    assert [uneven.resolve(3, None) for _ in range(2)] == [[3, 4], [3, 4]]
    assert [even.resolve(size, None) for size in (4, 2)] == [[4, 4], [2, 2]]
    with pytest.raises(InputError, match=r"began with batches of \[3, 4\], but rank 0 now has 2. Pass batch_sizes"):
        uneven.resolve(2, None)


@pytest.mark.parametrize(("given", "message"), [([3], "rank order"), ([4, 3], "rank order"), ([3, 0], "one sample")])
def test_wrong_sizes_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        first_of_two_ranks().resolve(3, given)
