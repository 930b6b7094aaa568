from hypothesis import given
from hypothesis import strategies as st

from lerobot_like.utils.seeding import Stream, derived_seed, generator
from lerobot_like.utils.settings import MAX_SEED

KEYS = st.tuples(
    st.integers(0, 3) | st.integers(0, MAX_SEED), st.sampled_from(Stream), st.lists(st.integers(0, 3), max_size=2)
)


@given(KEYS, KEYS)
def test_two_streams_are_equal_exactly_if_their_seed_purpose_and_position_are(first, second):
    def draws(seed, stream, position):
        return generator(seed, stream, *position).integers(2**62), derived_seed(seed, stream, *position)

    assert draws(*first) == draws(*first)
    for one, other in zip(draws(*first), draws(*second), strict=True):
        assert (one == other) == (first == second)


@given(KEYS)
def test_a_derived_seed_fits_a_signed_64_bit_integer(key):
    seed, stream, position = key
    assert 0 <= derived_seed(seed, stream, *position) < 2**63


def test_the_streams_keep_their_released_numbers():
    released = ["WEIGHTS", "ORDER", "NOISE", "DROPOUT", "ACTING", "REPLAY", "EXPLORATION", "STREAM", "AUGMENTATION"]
    assert [Stream[name] for name in released] == list(range(1, 10))
    assert len(Stream) == len(Stream.__members__), "two purposes share a number"
