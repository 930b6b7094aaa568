from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError
from lerobot_like.utils.flag_text import FlagText
from lerobot_like.utils.settings import build, flatten, setting


@dataclass
class Config:
    closed: int = setting(2, "", at_least=2, at_most=5)
    open: float = setting(0.5, "", above=0, below=1)
    fixed: int = setting(1, "", at_least=1, at_most=1)
    sizes: list[int] = setting([1], "", at_least=1)


def accepts(name, value):
    try:
        config = build(Config, {name: FlagText(value)})
    except InputError:
        return False
    assert getattr(config, name) == value
    return True


@given(st.integers(-10, 10))
def test_at_least_and_at_most_include_their_limits(value):
    assert accepts("closed", value) == (2 <= value <= 5)


@given(st.sampled_from([0.0, 1.0]) | st.floats(-1, 2) | st.floats())
def test_above_and_below_exclude_their_limits(value):
    assert accepts("open", value) == (0 < value < 1)


@given(st.lists(st.integers(-1, 3), max_size=4))
def test_a_range_applies_to_every_item_of_a_list(values):
    assert accepts("sizes", values) == all(value >= 1 for value in values)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("fixed", "2", "--group.fixed=2 is out of range: it must be 1."),
        ("closed", "6", "--group.closed=6 is out of range: it must be at least 2 and at most 5."),
        ("sizes", "[1,0]", "--group.sizes=[1,0] is out of range: each item must be at least 1."),
        ("closed", "2.5", "--group.closed=2.5 is not valid: it takes an integer."),
        ("closed", "true", "--group.closed=true is not valid: it takes an integer."),
        ("colsed", "2", "unknown flag --group.colsed. Did you mean --group.closed?"),
    ],
)
def test_an_error_names_the_flag_and_what_it_accepts(name, text, message):
    with pytest.raises(InputError) as raised:
        build(Config, {name: FlagText(text)}, "group.")
    assert str(raised.value) == message


def test_configs_do_not_share_a_mutable_default():
    Config().sizes.append(2)
    assert Config().sizes == [1]


def test_flatten_gives_dotted_names_in_order():
    values = {"a": {"b": {"c": 1}, "d": [2]}, "e": None}
    assert list(flatten(values, "--")) == [("--a.b.c", 1), ("--a.d", [2]), ("--e", None)]
