"""Two hosts, as network namespaces."""

import contextlib
import subprocess

import pytest

from benchmarks.hosts import train_on, two_hosts
from tests.conformance import BOUNDS, assert_same_run, flags_of
from tests.helpers import read_json


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        try:
            names = stack.enter_context(two_hosts(one_way_delay_s=0.0005))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root, iproute2 and /dev/net/tun: {error}")
        yield names


def test_two_hosts_of_two_processes_give_one_processes_run(hosts, data, reference, tmp_path):
    flags = flags_of(data, tmp_path / "run", "act", "sgd", "--backend.type=fsdp")
    train_on(hosts, flags, timeout_s=400, processes_per_host=2)
    assert_same_run(tmp_path / "run", reference("act", "sgd"), BOUNDS["sgd"])
    info = read_json(tmp_path / "run/run.json")
    assert (info["world_size"], info["backend_options"]["hybrid"]) == (4, True)
