"""Helpers for both sides' probes. This runs in both environments, so it imports neither project."""

import itertools
import json
import sys
import time

import torch

CHUNK_SIZE = 100
BATCH_SIZE = 8


def seconds_per_sample(batches, n_batches):
    """Time `n_batches`, after a few warm-up batches that start the workers and open the files."""
    batches = iter(batches)
    for _ in itertools.islice(batches, 4):
        pass
    started = time.perf_counter()
    count = sum(len(batch["action"]) for batch in itertools.islice(batches, n_batches))
    return (time.perf_counter() - started) / count


def seconds_per_call(call, at_least_s=3.0):
    """Return the median time of a call. The first is a warm-up, unless it alone takes `at_least_s`."""
    times = []
    while sum(times) < at_least_s:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return sorted(times[1:] or times)[len(times[1:]) // 2]


def random_observation(features):
    generator = torch.Generator().manual_seed(0)
    return {key: torch.rand(1, *feature.shape, generator=generator) for key, feature in features.items()}


def run_probes(probes):
    """Run the probes that the command line lists as JSON, and print their results on the last line."""
    requests = json.loads(sys.argv[1])
    print(json.dumps({name: probes[probe](*arguments) for name, (probe, *arguments) in requests.items()}))
