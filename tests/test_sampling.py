import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import load_dataset
from lerobot_like.datasets.order import SampleOrder
from lerobot_like.datasets.windows import window_rows
from lerobot_like.policies import ACTConfig
from lerobot_like.training.batches import Batches
from tests.helpers import TINY_ACT


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.integers(-12, 3), st.integers(1, 15), st.integers(1, 3))
def test_a_window_never_crosses_an_episode(lengths, first, size, stride):
    offsets = range(first, first + size * stride, stride)
    starts = np.cumsum([0, *lengths])
    rows, is_pad = window_rows(np.arange(starts[-1]), offsets, starts)
    for start, length in zip(starts, lengths, strict=False):
        for frame in range(length):
            assert rows[start + frame].tolist() == [start + min(max(frame + o, 0), length - 1) for o in offsets]
            assert is_pad[start + frame].tolist() == [frame + o not in range(length) for o in offsets]


@given(st.integers(1, 30), st.integers(1, 40), st.integers(0, 2**70))
def test_each_pass_holds_every_row_once(n_rows, batch_size, seed):
    order = SampleOrder(n_rows, batch_size, seed)
    passes = np.concatenate([order.at(step) for step in range(1, n_rows + 1)]).reshape(batch_size, n_rows)
    assert (np.sort(passes) == np.arange(n_rows)).all()


@given(st.integers(1, 30), st.integers(1, 40), st.lists(st.integers(1, 10**9), min_size=1, max_size=5))
def test_a_steps_rows_do_not_depend_on_what_was_asked_before(n_rows, batch_size, steps):
    used = SampleOrder(n_rows, batch_size, seed=1)
    for step in steps:
        assert (used.at(step) == SampleOrder(n_rows, batch_size, seed=1).at(step)).all()


def test_seeds_and_passes_shuffle_differently():
    assert len({tuple(SampleOrder(50, 50, seed).at(step)) for seed in (0, 1) for step in (1, 2)}) == 4


@pytest.fixture(scope="module")
def dataset_and_policy(toy_data):
    dataset = load_dataset(toy_data)
    return dataset, ACTConfig(**TINY_ACT).fitted_to(dataset.features, "the dataset")


@given(world_size=st.integers(1, 5), share=st.integers(1, 4), step=st.integers(1, 1000))
def test_the_ranks_slices_make_up_one_process_batch(dataset_and_policy, world_size, share, step):
    size = world_size * share
    whole = Batches(*dataset_and_policy, size, seed=3).at(step)
    slices = [Batches(*dataset_and_policy, size, 3, rank, world_size).at(step) for rank in range(world_size)]
    torch.testing.assert_close({key: torch.cat([each[key] for each in slices]) for key in whole}, whole, rtol=0, atol=0)
    assert whole["action_valid_steps"].sum().item() == pytest.approx((~whole["action_is_pad"]).sum().item())


def test_noise_differs_between_steps_and_slots(dataset_and_policy):
    batches = Batches(*dataset_and_policy, 4, seed=3)
    noise = torch.cat([batches.at(step)["noise.latent"] for step in (1, 2)])
    assert len(noise.unique(dim=0)) == 8
