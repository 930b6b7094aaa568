"""Streaming and the frame cache from a real S3 server, which is killed and restarted in mid-run."""

import os
import subprocess
from contextlib import suppress

import fsspec
import numpy as np
import pytest
import torch

from lerobot_like import InputError, load_dataset
from lerobot_like.datasets.tools.synthetic import write_synthetic_dataset
from tests.cluster.servers import S3_VARIABLES, SeaweedFS, wait_until
from tests.handmade import CAMERA, LOSSLESS
from tests.helpers import REPOSITORY, assert_same_bits, command, toy_flags, train_toy

pytestmark = pytest.mark.cluster

N_EPISODES = 48  # More than a stream's group of 32, so that it still needs new ones late in its epoch.
FLAGS = ["--batch_size=16", "--log_freq=1", "--dataset.resize=[16,24]"]
STREAMED = [*FLAGS, "--steps=96", "--dataset.streaming=true", "--dataset.buffer_size=32", "--num_workers=1"]


def connect():
    return fsspec.filesystem("s3", skip_instance_cache=True)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def takes_writes():
        with suppress(Exception):
            connect().makedirs("bucket", exist_ok=True)
            connect().pipe("bucket/ready", b"yes")
            return True

    with pytest.MonkeyPatch.context() as patch:
        for name, value in S3_VARIABLES.items():
            patch.setenv(name, value)
        server = SeaweedFS(tmp_path_factory.mktemp("seaweedfs"))
        server.start()
        try:
            wait_until(takes_writes, server.log, 90)
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def noise(server, tmp_path_factory):
    """A local dataset, with its copy at s3://bucket/noise. Its images do not compress, so it takes many requests."""
    generator = np.random.default_rng(0)

    def make_row(frame_index):
        numbers = {key: generator.random(2, np.float32) for key in ("observation.state", "action")}
        return {CAMERA: generator.integers(256, size=(64, 64, 3), dtype=np.uint8), **numbers}

    root = tmp_path_factory.mktemp("noise") / "data"
    write_synthetic_dataset(root, [32] * N_EPISODES, make_row, fps=50)
    connect().put(str(root), "bucket/noise", recursive=True)
    return root


@pytest.mark.parametrize("name", ["v2 video", "v3 images", "hdf5", "zarr"])
def test_each_format_reads_as_from_a_folder(server, name, tmp_path):
    root, url = LOSSLESS[name](tmp_path / "data"), f"s3://bucket/{name.replace(' ', '-')}"
    connect().put(str(root), url, recursive=True)
    torch.testing.assert_close(list(load_dataset(url)), list(load_dataset(root, cache=False)), rtol=0, atol=0)


def test_a_wrong_key_is_refused_at_once(noise, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match=r"cannot list s3://bucket/noise: .*credentials"):
        load_dataset("s3://bucket/noise")


def train_through_a_restart(server, flags, log, is_under_way):
    """Kill the server once the run `is_under_way`, and start it again only when boto's own retries have run out."""
    on_one_core = ["taskset", "--cpu-list", str(max(os.sched_getaffinity(0)))]  # Many would be done before the kill.
    with log.open("w") as file:
        job = subprocess.Popen([*on_one_core, *command("train", *flags)], stdout=file, stderr=file, cwd=REPOSITORY)
    try:
        wait_until(lambda: is_under_way() or job.poll() is not None, log.read_text)
        server.kill()
        wait_until(lambda: "is unavailable" in log.read_text() or job.poll() is not None, log.read_text)
        server.start()
        assert job.wait(300) == 0 and "s3://bucket/noise is unavailable" in log.read_text(), log.read_text()
        assert "Traceback" not in log.read_text()
    finally:
        job.kill()


def test_a_stream_outlasts_a_restart(server, noise, cache, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    flags = toy_flags("s3://bucket/noise", run, *STREAMED)
    train_through_a_restart(server, flags, log, lambda: "step 2" in log.read_text())
    assert not cache.exists()
    assert_same_bits(run, train_toy(noise, tmp_path / "local", *STREAMED))


def test_filling_the_cache_outlasts_a_restart_and_the_next_run_reuses_it(server, noise, cache, tmp_path, capsys):
    run, flags = tmp_path / "run", [*FLAGS, "--steps=5"]
    remote_flags = toy_flags("s3://bucket/noise", run, *flags)
    train_through_a_restart(server, remote_flags, tmp_path / "log", lambda: any(cache.glob("frames/*")))
    again = train_toy("s3://bucket/noise", tmp_path / "again", *flags)
    assert f"reusing {CAMERA}" in capsys.readouterr().out
    local = train_toy(noise, tmp_path / "local", *flags)
    assert_same_bits(run, local)
    assert_same_bits(again, local)
