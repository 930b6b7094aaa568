import functools

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from lerobot_like import load_dataset
from lerobot_like.datasets.config import DatasetConfig, ImageTransformsConfig
from lerobot_like.datasets.dataset import Rows
from lerobot_like.datasets.order import SampleOrder, permuted, rows_of_samples
from lerobot_like.datasets.stream_order import StreamOrder
from lerobot_like.datasets.windows import window_rows
from lerobot_like.policies import ACTConfig
from lerobot_like.training.batches import Batches
from lerobot_like.training.config import TrainConfig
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


@given(st.integers(1, 3000), st.integers(0, 2**32))
def test_the_shuffle_with_no_table_is_a_permutation(size, seed):
    keys = np.random.default_rng(seed).integers(2**63, size=6)
    assert (np.sort(permuted(np.arange(size), size, keys)) == np.arange(size)).all()


def test_a_large_dataset_is_well_shuffled():
    first, second = (SampleOrder(300_000, 300_000, seed=1).at(step) for step in (1, 2))
    assert len(np.unique(first)) == 300_000
    correlations = np.corrcoef([first[1:], first[:-1], second[1:], np.arange(299_999)])
    assert np.abs(correlations - np.eye(4)).max() < 0.01


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=80),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 4),
    st.integers(1, 60),
)
def test_a_stream_gives_no_sample_twice_in_a_pass_and_each_lane_holds_what_it_serves(
    counts, world, workers, share, buffer
):
    assume(sum(counts) >= world * share * workers)
    make = functools.partial(StreamOrder, np.array(counts), world * share, 5, world, workers, buffer)
    order, n_steps = make(), sum(counts) // (world * share * workers) * workers
    for first in 1, n_steps + 1:
        batches = {step: order.at(step) for step in range(first, first + n_steps)}
        served = np.concatenate(list(batches.values()))
        assert len(set(served)) == len(served) > sum(counts) - world * share * workers
        assert set(served) <= set(range(sum(counts)))
    for step, batch in list(batches.items())[::7]:
        assert (make().at(step) == batch).all()  # As after a resume.
        for rank, mine in enumerate(batch.reshape(world, share)):
            assert set(mine) <= set(order.block(step, rank)) and len(order.block(step, rank)) <= max(buffer, share)


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 10))
def test_an_episodes_last_rows_start_no_sample_but_its_first_always_does(lengths, skipped):
    rows = Rows.__new__(Rows)
    rows.starts = np.cumsum([0, *lengths])
    sample_starts = np.cumsum([0, *rows.sample_counts(skipped)])
    expected = [
        start + row for start, n in zip(rows.starts, lengths, strict=False) for row in range(max(1, n - skipped))
    ]
    assert rows_of_samples(np.arange(sample_starts[-1]), sample_starts, rows.starts).tolist() == expected


def batches_of(dataset, policy, size, *place):
    varied = DatasetConfig(image_transforms=ImageTransformsConfig(enable=True))
    return Batches(dataset, TrainConfig(policy=policy, batch_size=size, seed=3, dataset=varied), *place)


@pytest.fixture(scope="module")
def dataset_and_policy(toy_data):
    dataset = load_dataset(toy_data)
    return dataset, ACTConfig(**TINY_ACT).fitted_to(dataset.features, "the dataset")


@given(world_size=st.integers(1, 5), share=st.integers(1, 4), step=st.integers(1, 1000))
def test_the_ranks_slices_make_up_one_process_batch(dataset_and_policy, world_size, share, step):
    size = world_size * share
    whole = batches_of(*dataset_and_policy, size).at(step)
    slices = [batches_of(*dataset_and_policy, size, rank, world_size).at(step) for rank in range(world_size)]
    torch.testing.assert_close({key: torch.cat([each[key] for each in slices]) for key in whole}, whole, rtol=0, atol=0)
    assert whole["action_valid_steps"].sum().item() == pytest.approx((~whole["action_is_pad"]).sum().item())


def test_noise_differs_between_steps_and_slots(dataset_and_policy):
    batches = batches_of(*dataset_and_policy, 4)
    noise = torch.cat([batches.at(step)["noise.latent"] for step in (1, 2)])
    assert len(noise.unique(dim=0)) == 8
