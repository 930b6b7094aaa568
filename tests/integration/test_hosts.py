"""Two hosts, simulated with network namespaces."""

import contextlib
import subprocess

import pytest

from benchmarks.hosts import train_on, two_hosts
from tests.helpers import read_json
from tests.integration.conformance import BOUNDS, assert_same_run, flags_of


@pytest.fixture
def hosts():
    with contextlib.ExitStack() as stack:
        try:
            names = stack.enter_context(two_hosts(one_way_delay_s=0.0005))
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces need root, iproute2 and /dev/net/tun: {error}")
        yield names


def test_two_hosts_of_two_ranks_shard_within_each_host_and_match_one_process(hosts, toy_data, reference, tmp_path):
    run = tmp_path / "run"
    single = reference("act", "sgd")
    train_on(hosts, flags_of(toy_data, run, "act", "sgd", "--backend.type=fsdp"), timeout_s=400, processes_per_host=2)
    assert_same_run(run, single, BOUNDS["sgd"])
    info = read_json(run / "run.json")
    assert (info["world_size"], info["backend_options"]["hybrid"]) == (4, True)
    assert info["config"]["backend"]["hybrid"] is None, "the config keeps what the user asked for"
    fraction_held = info["state_bytes_per_rank"] / read_json(single / "run.json")["state_bytes_per_rank"]
    assert 0.4 < fraction_held <= 0.6, "sharding over all four ranks would give a quarter"
