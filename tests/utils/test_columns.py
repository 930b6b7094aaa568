"""The language of --dataset.columns."""

import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like.errors import InputError
from lerobot_like.utils.column_tensors import build_inputs, unbuild_inputs
from lerobot_like.utils.columns import Column, TrainedOn, names_of, select

RECORDED = {
    "state": Column((4,), ["pan.pos", "lift", "tip[0]", "a, b"]),
    "effort": Column((4,), ["pan.pos", "lift", "3", "lift"]),
    "observation.plain": Column((2, 3)),
    "odd[0]": Column((1,)),
}


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        ("state", [0, 1, 2, 3]),
        ("state[pan.pos]", [0]),
        ("state[tip[0]]", [2]),
        ("state[a, b]", [3]),
        (" state [ lift, 0, -2: ] ", [1, 0, 2, 3]),
        ("state[-1]", [3]),
        ("plain[1:6:2]", [1, 3, 5]),
        ("odd[0]", [0]),
    ],
)
def test_a_part_selects_its_dimensions_and_survives_being_stored(text, indices):
    part = select(text, RECORDED, "the data")
    assert part.indices == indices and select(str(part), RECORDED, "the data") == part


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("state[0:5]", "reaches past the end. In the data, state has 4 dimensions: 0 to 3, or the slice [0:4], named"),
        ("state[2:2]", "is empty"),
        ("state[4]", "no dimension 4"),
        ("state[0:2:0]", "cannot be zero"),
        ("state[0:x]", "a slice is START:STOP"),
        ("state[]", "no dimension is named ''"),
        ("state[lif]", "did you mean lift?"),
        ("plain[lift]", "with no names"),
        ("effort[lift]", "more than one"),
        ("effort[3]", "more than one"),
        ("stat[0]", "Did you mean state? It has state (4), effort (4), observation.plain (2x3)"),
    ],
)
def test_a_wrong_part_is_refused_with_the_choices(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        select(text, RECORDED, "the data")


bounds = st.none() | st.integers(-8, 8)


@given(bounds, bounds, st.none() | st.sampled_from([-2, -1, 1, 3]))
def test_a_slice_is_pythons_or_is_refused(start, stop, step):
    text = f"plain[{start}:{stop}:{step}]".replace("None", "")
    expected = list(range(6))[start:stop:step]
    if expected and max(abs(start or 0), abs(stop or 0)) <= 6:
        assert select(text, RECORDED, "").indices == expected
    else:
        with pytest.raises(InputError):
            select(text, RECORDED, "")


def test_every_built_dimension_has_a_name_of_its_own():
    parts = [select(text, RECORDED, "") for text in ("state[:2]", "effort[0]", "plain[5]", "odd[0]")]
    assert names_of(parts, RECORDED) == ["pan.pos", "lift", "effort.pan.pos", "observation.plain.5", "odd[0]"]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.lists(st.integers(0, 5), min_size=1, max_size=5))
def test_building_takes_the_listed_values_and_can_be_undone(first, second):
    data = TrainedOn(10, columns={"state": [f"state{first}", f"observation.plain{second}"]}, recorded=RECORDED)
    raw = {"state": torch.randn(3, 4), "observation.plain": torch.randn(3, 2, 3)}
    built = build_inputs(raw, ["state"], data)["state"]
    assert torch.equal(built, torch.cat([raw["state"][:, first], raw["observation.plain"].flatten(1)[:, second]], 1))
    assert torch.equal(build_inputs(unbuild_inputs({"state": built}, data), ["state"], data)["state"], built)
