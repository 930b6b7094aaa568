"""The hub, S3 and streaming, against servers on loopback."""

import pickle
import shutil
import sys

import numpy as np
import pytest
import s3fs
import torch

from lerobot_like import load_dataset
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import DatasetConfig, lerobot_home
from lerobot_like.datasets.io.store import open_store
from lerobot_like.datasets.source import Source
from lerobot_like.datasets.stream import Stream
from lerobot_like.datasets.tools.synthetic import write_synthetic_dataset
from lerobot_like.errors import InputError, RunError
from lerobot_like.policies import ACTConfig, DiffusionConfig
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.runtime.worker_pool import prefetch
from lerobot_like.training.data_loader import StreamBatchBuilder
from lerobot_like.utils import retry
from tests import handmade
from tests.handmade import CAMERA, LOSSLESS
from tests.helpers import assert_same_bits, command, refusal, run_apart, run_here, toy_flags, train_toy
from tests.hub_server import S3Handler, serve
from tests.integration.conformance import launch_cases, resume_flags

pytestmark = pytest.mark.slow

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
    s3fs.S3FileSystem.clear_instance_cache()  # zarr would reuse its connection to this server.


@pytest.mark.parametrize("name", [name for name in LOSSLESS if name != "zip"])
def test_a_stream_from_s3_gives_each_frame_once_with_its_windows(s3, cache, name):
    local = load_dataset(LOSSLESS[name](s3.root / "bucket/data"), cache=False)
    settings = DatasetConfig(root="s3://bucket/data", streaming=True, buffer_size=4)
    policy = DiffusionConfig(crop_shape=None, drop_n_last_frames=0).fitted_to(local.features, "")
    config = TrainConfig(policy=policy, dataset=settings, batch_size=4)
    steps = range(1, 7)
    seen = []
    for rank in 0, 1:
        builder = StreamBatchBuilder(Stream(Source(settings), [0, 1, 2]), config, rank, world_size=2, n_workers=2)
        batches = map(builder.batch_at, steps)
        if rank == 1 and name == "v3 video":  # Real workers, which must open their own connections and videos.
            batches = prefetch(builder.batch_at, steps, 2, builder.prefetch_factor, torch.device("cpu"), StopRequest())
        for batch in batches:
            rows = batch["action"][:, 1, 0].long()
            expected = local.read(rows.numpy(), policy.windows())
            torch.testing.assert_close({key: batch[key] for key in expected}, expected, rtol=0, atol=0)
            seen += rows.tolist()
    assert sorted(seen) == list(range(24)) != seen and not cache.exists()


def test_an_epoch_of_a_stream_fetches_each_byte_about_once_in_few_requests(s3):
    generator = np.random.default_rng(0)

    def noise(frame_index):
        return {CAMERA: generator.integers(256, size=(64, 64, 3), dtype=np.uint8), "action": np.float32([frame_index])}

    write_synthetic_dataset(s3.root / "bucket/data", [128] * 6, noise, fps=50)
    settings = DatasetConfig(root="s3://bucket/data", streaming=True, buffer_size=64)
    stream = Stream(Source(settings), list(range(6)))
    config = TrainConfig(policy=ACTConfig().fitted_to(stream.features, ""), dataset=settings, batch_size=64)
    builder = StreamBatchBuilder(stream, config, rank=0, world_size=1, n_workers=1)
    for step in range(1, 13):  # 48 runs of 16 frames.
        builder.batch_at(step)
    (video,) = s3.root.rglob("*.mp4")
    assert 3e6 < video.stat().st_size < sum(s3.sent) < 1.2 * video.stat().st_size
    assert s3.fetched.count(str(video.relative_to(s3.root))) <= 6 + 2  # One for each episode, and the file's two ends.


@pytest.mark.parametrize("name", ["v3 video", "hdf5", "zarr"])
def test_a_bucket_that_fails_is_asked_again_until_the_time_is_up(s3, name, monkeypatch, capfd):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")  # So that boto's own retries hide nothing.
    monkeypatch.setattr(retry, "_FIRST_WAIT_S", 0.01)
    local = load_dataset(LOSSLESS[name](s3.root / "bucket/data"), cache=False)
    s3.refusals += [(r"001\.mp4|_2\.hdf5|top/4", status) for status in (503, 500, 429)]
    assert torch.equal(load_dataset("s3://bucket/data", cache=False)[23][CAMERA], local[23][CAMERA])
    assert not s3.refusals and capfd.readouterr().err.count("s3://bucket/data is unavailable") == 1

    monkeypatch.setattr(retry, "RETRY_FOR_S", 0.1)
    s3.refusals += [(r"001\.mp4|_2\.hdf5|top/4", 503)] * 100
    with pytest.raises(RunError, match=r"s3://bucket/data has been unavailable for 0\.1 s"):
        load_dataset("s3://bucket/data", cache=False)[23]
    assert len(capfd.readouterr().err.splitlines()) <= 1  # FFmpeg did not ask again, and PyAV printed no traceback.


def test_a_file_that_is_forbidden_gone_or_changed_since_the_listing_is_named_at_once(s3, monkeypatch):
    monkeypatch.setattr(retry, "RETRY_FOR_S", 0)  # A retry would be a RunError.
    for name in "forbidden", "gone", "changed":
        (s3.root / "bucket" / name).write_bytes(b"before")
    store = pickle.loads(pickle.dumps(open_store("s3://bucket")))  # As a worker has it, with no connection.
    s3.refusals += [("forbidden", 403)] * 5
    (s3.root / "bucket/gone").unlink()
    (s3.root / "bucket/changed").write_bytes(b"afterwards")
    for name, cause in {"forbidden": "Forbidden", "gone": "", "changed": "has changed since"}.items():
        with pytest.raises(InputError, match=f"s3://bucket/{name}.*{cause}"):
            store.open(name)


def test_streaming_on_two_processes_with_workers_resumes_exactly_and_is_the_same_from_s3(s3, tmp_path, capsys):
    root, flags = handmade.v2(s3.root / "bucket/data"), [*STREAMED, "--num_workers=2", "--dataset.eval_split=0.2"]
    cases = {
        "uninterrupted": toy_flags(root, tmp_path / "uninterrupted", *flags, "--steps=9", "--eval_steps=5"),
        "first": toy_flags("s3://bucket/data", tmp_path / "resumed", *flags, "--steps=5", "--eval_steps=5"),
        "second": resume_flags(tmp_path / "resumed", 9),
    }
    launch_cases(tmp_path, 2, cases)
    assert_same_bits(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert run_here("train", *resume_flags(tmp_path / "resumed", 10, "--num_workers=0")) == 0
    assert "the stream is sharded differently" in capsys.readouterr().err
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


def test_streaming_from_the_hub_keeps_nothing_and_waits_out_its_rate_limit(hub, tmp_path, cache):
    root = handmade.v3(hub.root / "datasets/lab/count/main")
    flags = [*STREAMED, "--steps=7", "--num_workers=1"]
    hub.refusals += [("/api/datasets", 429), ("mp4", 429)]
    done = run_apart(command("train", *toy_flags(None, tmp_path / "run", "--dataset.repo_id=lab/count", *flags)))
    assert not hub.refusals and done.stderr.count("limits the rate of requests") == 2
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
    first, second, notice, third, last = run_apart([sys.executable, "-c", script]).stdout.splitlines()
    assert first == second == third == "(3, 32, 64)"
    assert "so it is read from the hub" in notice and "lab/absent is neither a folder" in last
    assert [name for name in hub.fetched if "hdf5" in name] == ["episode_1.hdf5"]
