"""Windows, the sample order, and each rank's slice of a batch."""

import functools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from lerobot_like import load_dataset
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import DatasetConfig, ImageTransformsConfig
from lerobot_like.datasets.dataset import Rows
from lerobot_like.datasets.sampling.order import SampleOrder, feistel_permute, rank_sizes, rank_slice, rows_of_samples
from lerobot_like.datasets.sampling.stream_order import StreamOrder
from lerobot_like.datasets.sampling.windows import window_rows
from lerobot_like.policies import ACTConfig
from lerobot_like.training.data_loader import BatchBuilder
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
def test_each_epoch_holds_every_row_once(n_rows, batch_size, seed):
    order = SampleOrder(n_rows, batch_size, seed)
    epochs = np.concatenate([order.at(step) for step in range(1, n_rows + 1)]).reshape(batch_size, n_rows)
    assert (np.sort(epochs) == np.arange(n_rows)).all()


@given(st.integers(1, 30), st.integers(1, 40), st.lists(st.integers(1, 10**9), min_size=1, max_size=5))
def test_a_steps_rows_do_not_depend_on_what_was_read_before(n_rows, batch_size, steps):
    used = SampleOrder(n_rows, batch_size, seed=1)
    for step in steps:
        assert (used.at(step) == SampleOrder(n_rows, batch_size, seed=1).at(step)).all()


def test_seeds_and_epochs_shuffle_differently():
    assert len({tuple(SampleOrder(50, 50, seed).at(step)) for seed in (0, 1) for step in (1, 2)}) == 4


@given(st.integers(1, 3000), st.integers(0, 2**32))
def test_the_feistel_shuffle_is_a_permutation(size, seed):
    keys = np.random.default_rng(seed).integers(2**63, size=6)
    assert (np.sort(feistel_permute(np.arange(size), size, keys)) == np.arange(size)).all()


def test_a_large_dataset_is_well_shuffled():
    first, second = (SampleOrder(300_000, 300_000, seed=1).at(step) for step in (1, 2))
    assert len(np.unique(first)) == 300_000
    correlations = np.corrcoef([first[1:], first[:-1], second[1:], np.arange(299_999)])
    assert np.abs(correlations - np.eye(4)).max() < 0.01


@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=80),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(0, 9),
    st.integers(1, 60),
)
def test_a_stream_gives_no_sample_twice_in_an_epoch_and_each_worker_buffers_what_it_serves(
    counts, world, workers, extra, buffer
):
    batch_size = world + extra
    assume(sum(counts) >= batch_size * workers)
    make = functools.partial(StreamOrder, np.array(counts), batch_size, 5, world, workers, buffer)
    order, n_steps = make(), sum(counts) // (batch_size * workers) * workers
    for first in 1, n_steps + 1:
        batches = {step: order.at(step) for step in range(first, first + n_steps)}
        served = np.concatenate(list(batches.values()))
        assert len(set(served)) == n_steps * batch_size > sum(counts) - batch_size * workers
        assert set(served) <= set(range(sum(counts)))
    for step, batch in list(batches.items())[::7]:
        assert (make().at(step) == batch).all()  # As after a resume.
        assert len(batch) == batch_size
        for rank in range(world):
            local_batch, block = batch[rank_slice(batch_size, rank, world)], order.block(step, rank)
            assert set(local_batch) <= set(block)
            assert len(block) <= max(buffer, len(local_batch))


def test_a_stream_is_reshuffled_in_each_epoch_and_for_each_seed():
    def epoch_samples(seed, epoch):
        order = StreamOrder(np.full(8, 16), batch_size=16, seed=seed, world_size=1, n_workers=1, buffer_size=16)
        return tuple(np.concatenate([order.at(8 * epoch + step) for step in range(1, 9)]))

    assert len({epoch_samples(seed, epoch) for seed in (0, 1) for epoch in (0, 1)}) == 4


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(0, 10))
def test_an_episodes_last_rows_start_no_sample_but_its_first_always_does(lengths, skipped):
    rows = SimpleNamespace(starts=np.cumsum([0, *lengths]))
    sample_starts = np.cumsum([0, *Rows.sample_counts(rows, skipped)])
    expected = [
        start + row for start, n in zip(rows.starts, lengths, strict=False) for row in range(max(1, n - skipped))
    ]
    assert rows_of_samples(np.arange(sample_starts[-1]), sample_starts, rows.starts).tolist() == expected


def batch_builder(dataset, policy, batch_size, rank=0, world_size=1):
    augmented = DatasetConfig(image_transforms=ImageTransformsConfig(enable=True))
    config = TrainConfig(policy=policy, batch_size=batch_size, seed=3, dataset=augmented)
    return BatchBuilder(dataset, config, rank, world_size)


@pytest.fixture(scope="module")
def dataset_and_policy(toy_data):
    dataset = load_dataset(toy_data)
    return dataset, ACTConfig(**TINY_ACT).fitted_to(dataset.features, "the dataset")


@given(world_size=st.integers(1, 5), extra=st.integers(0, 15), step=st.integers(1, 1000))
@pytest.mark.slow
def test_the_ranks_slices_make_up_one_process_batch(dataset_and_policy, world_size, extra, step):
    size = world_size + extra
    global_batch = batch_builder(*dataset_and_policy, size).batch_at(step)
    slices = [batch_builder(*dataset_and_policy, size, rank, world_size).batch_at(step) for rank in range(world_size)]
    sizes = [len(each["action"]) for each in slices]
    assert sizes == rank_sizes(size, world_size)
    assert max(sizes) - min(sizes) <= 1
    torch.testing.assert_close(
        {key: torch.cat([each[key] for each in slices]) for key in global_batch}, global_batch, rtol=0, atol=0
    )
    assert global_batch["action_valid_steps"].sum().item() == pytest.approx(
        (~global_batch["action_is_pad"]).sum().item()
    )


def test_noise_differs_between_steps_and_samples(dataset_and_policy):
    builder = batch_builder(*dataset_and_policy, 4)
    noise = torch.cat([builder.batch_at(step)["noise.latent"] for step in (1, 2)])
    assert len(noise.unique(dim=0)) == 8
