"""The hub, S3 and streaming, against servers on loopback."""

import shutil
import sys

import pytest
import torch

from lerobot_like import load_dataset
from lerobot_like.backends.device_env import DeviceEnv
from lerobot_like.datasets.config import DatasetConfig, lerobot_home
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.stream import Stream
from lerobot_like.policies import DiffusionConfig
from lerobot_like.training.batches import StreamedBatches
from lerobot_like.training.config import TrainConfig
from tests import handmade
from tests.conformance import launch_cases, resume_flags
from tests.handmade import CAMERA, LOSSLESS
from tests.helpers import assert_same_bits, command, refusal, run_apart, run_here, toy_flags, train_toy
from tests.hub_server import S3Handler, serve

STREAMED = ["--dataset.streaming=true", "--dataset.buffer_size=4", "--batch_size=4", "--log_freq=1"]


@pytest.fixture
def s3(tmp_path, monkeypatch):
    (tmp_path / "s3/bucket").mkdir(parents=True)
    with serve(tmp_path / "s3", S3Handler) as server:
        settings = {"ENDPOINT_URL": server.url, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
        for name, value in (settings | {"DEFAULT_REGION": "us-east-1", "EC2_METADATA_DISABLED": "true"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield server


@pytest.mark.parametrize("name", [name for name in LOSSLESS if name != "zip"])
def test_a_stream_from_s3_gives_each_frame_once_with_its_windows(s3, cache, name):
    local = load_dataset(LOSSLESS[name](s3.root / "bucket/data"), cache=False)
    settings = DatasetConfig(root="s3://bucket/data", streaming=True, buffer_size=4)
    policy = DiffusionConfig(crop_shape=None, drop_n_last_frames=0).fitted_to(local.features, "")
    config, seen = TrainConfig(policy=policy, dataset=settings, batch_size=4), []
    for rank in 0, 1:
        config.num_workers = 2 * rank if name == "v3 video" else 0
        batches = StreamedBatches(Stream(Source(settings), [0, 1, 2]), config, rank, 2, n_workers=2)
        for batch in batches.stream(range(1, 7), DeviceEnv(torch.device("cpu"))):
            rows = batch["action"][:, 1, 0].long()
            expected = local.read(rows.numpy(), policy.windows())
            torch.testing.assert_close({key: batch[key] for key in expected}, expected, rtol=0, atol=0)
            seen += rows.tolist()
    assert sorted(seen) == list(range(24)) != seen and not cache.exists()


def test_streaming_on_two_processes_with_workers_resumes_exactly_and_is_the_same_from_s3(s3, tmp_path, capsys):
    root, flags = handmade.v2(s3.root / "bucket/data"), [*STREAMED, "--num_workers=2", "--dataset.eval_split=0.2"]
    cases = {
        "whole": toy_flags(root, tmp_path / "whole", *flags, "--steps=9", "--eval_steps=5"),
        "first": toy_flags("s3://bucket/data", tmp_path / "parts", *flags, "--steps=5", "--eval_steps=5"),
        "second": resume_flags(tmp_path / "parts", 9),
    }
    launch_cases(tmp_path, 2, cases)
    assert_same_bits(tmp_path / "whole", tmp_path / "parts")
    assert run_here("train", *resume_flags(tmp_path / "parts", 10, "--num_workers=0")) == 0
    assert "the stream is dealt anew" in capsys.readouterr().err
    assert "cannot list s3://absent/data" in refusal(capsys, "train", *toy_flags("s3://absent/data", tmp_path / "x"))


def test_only_the_needed_episodes_are_fetched_once_for_all_ranks_and_runs(hub, tmp_path):
    root = handmade.v2(hub.root / "datasets/lab/count/v2.1")
    flags = [
        "--dataset.repo_id=lab/count",
        "--dataset.revision=v2.1",
        "--dataset.episodes=[0,2]",
        "--steps=2",
        "--log_freq=1",
    ]
    run_apart(command("train", *toy_flags(None, tmp_path / "run", *flags, "--num_processes=2")))
    episodes = sorted(name.rpartition("_")[2] for name in hub.fetched if "episode_" in name)
    assert episodes == ["000000.mp4", "000000.parquet", "000002.mp4", "000002.parquet"]
    assert len(set(hub.fetched)) == len(hub.fetched)

    shutil.move(root, tmp_path / "moved")  # The hub no longer has it.
    again = run_apart(command("train", *toy_flags(None, tmp_path / "again", *flags)))
    assert "so the copy in" in again.stderr
    assert_same_bits(tmp_path / "again", train_toy(tmp_path / "moved", tmp_path / "local", *flags[2:]))


def test_streaming_from_the_hub_keeps_nothing(hub, tmp_path, cache):
    root = handmade.v3(hub.root / "datasets/lab/count/main")
    flags = [*STREAMED, "--steps=7", "--num_workers=1"]
    run_apart(command("train", *toy_flags(None, tmp_path / "run", "--dataset.repo_id=lab/count", *flags)))
    assert not list((tmp_path / "hf").rglob("*.mp4")) and not cache.exists()
    assert_same_bits(tmp_path / "run", train_toy(root, tmp_path / "local", *flags))


def test_other_formats_come_from_the_hub_too_and_a_wrong_id_is_named(hub):
    for name in "hdf5", "zarr":
        (hub.root / "datasets/lab" / name).mkdir(parents=True)
        LOSSLESS[name](hub.root / "datasets/lab" / name / "main")
    handmade.v2(hub.root / "datasets/lab/partial/main")
    shutil.rmtree(handmade.v2(lerobot_home() / "lab/partial") / "videos")
    script = f"""
from lerobot_like import InputError, load_dataset
for name in "lab/hdf5", "lab/zarr", "lab/partial", "lab/absent":
    try:
        print(tuple(load_dataset(name, [1])[2][{CAMERA!r}].shape))
    except InputError as error:
        print(error)
"""
    first, second, asked, third, last = run_apart([sys.executable, "-c", script]).stdout.splitlines()
    assert first == second == third == "(3, 32, 64)"
    assert "so the hub is asked" in asked and "lab/absent is neither a folder" in last
    assert [name for name in hub.fetched if "hdf5" in name] == ["episode_1.hdf5"]
