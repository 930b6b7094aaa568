"""--dataset.weights, and validation for each of several datasets."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lerobot_like.config.train import OnlineConfig, TrainConfig
from lerobot_like.datasets import mixing, stream
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.dataset import Dataset
from lerobot_like.datasets.replay import ReplayBuffer
from lerobot_like.datasets.sampling.mixture import MixtureOrder, StreamMixtureOrder, drawn_before
from lerobot_like.datasets.sampling.order import rank_slice
from lerobot_like.datasets.source import Source
from lerobot_like.policies import ACTConfig
from lerobot_like.training.data_loader import BatchBuilder, OnlineBatchBuilder, StreamBatchBuilder
from tests.helpers import TINY_ACT, assert_same_bits, refusal, run_here, toy_flags, train_toy, weights, write_dataset

DATASETS = st.lists(
    st.tuples(st.lists(st.integers(5, 40), min_size=1, max_size=6), st.sampled_from([0, 0.1, 1, 2.5, 7])),
    min_size=1,
    max_size=4,
).filter(lambda datasets: any(weight for _, weight in datasets))


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """A small dataset (episodes 0 to 2) whose actions are all above 50, and a large one (3 to 6) near 0."""
    folder = tmp_path_factory.mktemp("mixed")
    small = write_dataset(folder / "small", [6, 5, 7], (), functools.partial(shifted, 100))
    return [str(small), str(write_dataset(folder / "large", [40, 30, 50, 20], (), functools.partial(shifted, 0)))]


def shifted(offset, row):
    return row | {"action": row["action"] + offset, "observation.environment_state": row["observation.state"]}


def as_flag(roots):
    return f"[{','.join(roots)}]"


@given(st.lists(st.floats(1e-9, 1e9), min_size=1, max_size=6), st.integers(0, 10**17))
def test_each_sample_comes_from_one_dataset_and_the_counts_follow_the_weights(shares, position):
    drawn = drawn_before(range(position, position + 20), shares)
    assert (np.sort(np.diff(drawn, axis=0)) == [0] * (len(shares) - 1) + [1]).all()
    assert drawn[0] == pytest.approx(np.array(shares) / sum(shares) * position, rel=1e-12, abs=len(shares) / 2)


def test_only_the_weights_ratio_matters():
    assert (drawn_before(range(99), [0.3, 0.1]) == drawn_before(range(99), [3, 1])).all()


def assert_follows_the_weights(samples, counts, shares):
    """Each dataset has its share, and all of its samples have come equally often."""
    ends = np.cumsum([each.sum() for each in counts])
    for own, share in zip(np.split(np.bincount(samples, minlength=ends[-1]), ends[:-1]), shares, strict=True):
        assert own.sum() == pytest.approx(len(samples) * share / sum(shares), abs=len(shares) if share else 0)
        assert np.ptp(own) <= 1


@settings(max_examples=25)
@given(DATASETS, st.integers(1, 3000), st.integers(1, 10**9))
def test_a_mixture_follows_the_weights_and_needs_no_state(datasets, batch_size, step):
    counts, shares = [np.array(lengths) for lengths, _ in datasets], [share for _, share in datasets]
    order = MixtureOrder(counts, shares, batch_size, seed=1)
    assert_follows_the_weights(np.concatenate([order.at(each) for each in range(1, 6)]), counts, shares)
    assert (order.at(step) == MixtureOrder(counts, shares, batch_size, seed=1).at(step)).all()


@settings(max_examples=25)
@given(DATASETS, st.integers(1, 3), st.integers(1, 3), st.integers(0, 9), st.integers(1, 60))
def test_a_mixed_stream_is_the_same_on_any_number_of_ranks(datasets, world, workers, extra, buffer):
    counts, shares = [np.array(lengths) for lengths, _ in datasets], [share for _, share in datasets]
    batch_size = world + extra
    make = functools.partial(StreamMixtureOrder, counts, shares, batch_size, 5, n_workers=workers, buffer_size=buffer)
    order = make(world_size=world)
    batches = {step: order.at(step) for step in range(1, 2 * workers * order.steps_per_block + 1)}
    assert_follows_the_weights(np.concatenate(list(batches.values())), counts, shares)
    for step, batch in list(batches.items())[::11]:
        assert (make(world_size=1).at(step) == batch).all()
        for rank in range(world):
            assert set(batch[rank_slice(batch_size, rank, world)]) <= set(order.block(step, rank))
            assert len(order.block(step, rank)) <= max(buffer, batch_size)


def test_seeds_shuffle_a_mixture_differently_and_no_position_belongs_to_one_dataset():
    counts = [np.array([50]), np.array([50])]
    first, second = (np.stack([MixtureOrder(counts, [3, 1], 8, seed).at(s) for s in range(1, 30)]) for seed in (0, 1))
    assert ((first < 50).sum(1) == 6).all()
    assert (first < 50).any(0).all() and (first >= 50).any(0).all()
    assert first[first < 50].tolist() != second[second < 50].tolist()


@pytest.mark.parametrize("kind", ["in place", "streamed", "online"])
def test_the_ranks_slices_make_up_one_weighted_batch(roots, kind):
    data = DatasetConfig(root=roots, weights=[3, 1], streaming=kind == "streamed", buffer_size=64)
    source = Source(data)
    dataset = (stream.Stream if data.streaming else Dataset)(source, source.episodes)
    policy = ACTConfig(**TINY_ACT).fitted_to(dataset.features, "")
    config = TrainConfig(policy=policy, dataset=data, batch_size=16, online=OnlineConfig(replay_share=0.5))
    buffer = ReplayBuffer(10)
    buffer.add({key: np.full((5, *feature.shape), -100, np.float32) for key, feature in policy.features.items()})
    make = {
        "in place": functools.partial(BatchBuilder, dataset, config),
        "streamed": functools.partial(StreamBatchBuilder, dataset, config, n_workers=0),
        "online": functools.partial(OnlineBatchBuilder, dataset, buffer, config),
    }[kind]

    def actions(rank, world_size):
        builder = make(rank, world_size)
        return torch.stack([builder.batch_at(step)["action"][:, 0, 0] for step in range(1, 41)])

    one = actions(0, 1)
    assert torch.equal(torch.cat([actions(rank, 3) for rank in range(3)], dim=1), one)
    recorded = one[one > -50]
    assert len(recorded) == (320 if kind == "online" else 640)
    assert (recorded > 50).double().mean() == pytest.approx(0.75, abs=0.05 if kind == "online" else 0)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_a_weighted_run_resumes_exactly_and_keeps_its_weights(roots, tmp_path, capsys, streaming):
    flags = ["--dataset.weights=[3,1]", f"--dataset.streaming={streaming}", "--dataset.buffer_size=24", "--log_freq=1"]
    whole = train_toy(as_flag(roots), tmp_path / "whole", *flags, "--steps=5")
    assert "small: 75% of the samples, from episodes 0 to 2" in capsys.readouterr().out
    parts = train_toy(as_flag(roots), tmp_path / "parts", *flags, "--steps=3")
    resume = ["train", "--resume=true", f"--output_dir={parts}", "--steps=5"]
    assert "--dataset.weights was [3.0, 1.0]" in refusal(capsys, *resume, "--dataset.weights=[1,1]")
    assert run_here(*resume) == 0
    assert_same_bits(whole, parts)


def last_metrics(run):
    return json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])


def test_each_dataset_is_validated_as_if_it_alone_were_held_out(roots, tmp_path, capsys):
    flags = ["--steps=1", "--dataset.weights=[0,1]"]
    both = train_toy(as_flag(roots), tmp_path / "both", *flags, "--dataset.eval_episodes=[1,6]")
    assert weights(both)["normalizer.action.mean"].abs().max() < 1, "a dataset of weight 0 gives no statistics"
    printed = capsys.readouterr().out
    assert "dataset: 3 episodes, 120 frames" in printed and "val_loss/small" in printed
    only_large = ["--dataset.eval_episodes=[6]", "--dataset.exclude_episodes=[0-2]"]
    alone = last_metrics(train_toy(as_flag(roots), tmp_path / "alone", *flags, *only_large))
    found = last_metrics(both)
    assert found["val_action_error/small"] == pytest.approx(100, abs=5)
    assert found["val_action_error/large"] == pytest.approx(alone["val_action_error"], rel=1e-6)
    assert found["val_loss/large"] == pytest.approx(alone["val_loss"], rel=1e-6)
    assert found["val_loss"] == pytest.approx((5 * found["val_loss/small"] + 20 * found["val_loss/large"]) / 25)
    n_small, n_large = (sum(min(8, left) for left in range(1, length + 1)) for length in (5, 20))
    total_error = n_small * found["val_action_error/small"] + n_large * found["val_action_error/large"]
    assert found["val_action_error"] == pytest.approx(total_error / (n_small + n_large))
    assert "val_loss/small" not in alone
    assert "Validation loss: small" in (both / "report.html").read_text()


def test_a_small_dataset_is_in_a_weighted_streams_statistics(roots, monkeypatch):
    monkeypatch.setattr(stream, "MAX_SAMPLED_EPISODES", 1)
    source = Source(DatasetConfig(root=roots[::-1], weights=[1, 1], streaming=True))
    assert stream.Stream(source, source.episodes).stats(["action"], True)["action"]["max"].min() > 50
    assert mixing.share_out(100, [500, 0, 10, 900]) == [45, 0, 10, 45]
    assert mixing.share_out(1, [5, 5]) == [1, 1]


def test_datasets_with_one_name_are_told_apart():
    assert mixing.short_names([Path("/a/b"), "team/c"]) == ["b", "c"]
    assert mixing.short_names([Path("/x/real/data"), "s3://x/sim/data/"]) == ["real/data", "sim/data"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("weights=[3,-1]", "negative weight -1. Give one number of at least 0 for each dataset"),
        ("weights=[1,2,3]", "3 weights for 2 datasets"),
        ("weights=[]", "0 weights for 2 datasets"),
        ("weights=[0,0]", "all 0"),
        ("weights=[1,.nan]", "each item a number"),
        ("weights=[1,1] exclude_episodes=[0-2]", "gives small the weight 1, but none of its episodes"),
        ("exclude_episodes=[5-7]", "small has episodes 0 to 2, and "),
    ],
)
def test_bad_weights_are_refused_before_anything_is_written(roots, tmp_path, capsys, flags, message):
    flags = [f"--dataset.{flag}" for flag in flags.split()]
    assert message in refusal(capsys, "train", *toy_flags(as_flag(roots), tmp_path / "run", *flags))
    assert not any(tmp_path.iterdir())
