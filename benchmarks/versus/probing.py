"""What the two probes share. It runs in both environments, so it imports neither project."""

import itertools
import json
import sys
import time

import torch

CHUNK, BATCH = 100, 8


def seconds_per_sample(batches, n_batches):
    """After a few batches, which start the workers and open the files."""
    batches = iter(batches)
    for _ in itertools.islice(batches, 4):
        pass
    started = time.perf_counter()
    count = sum(len(batch["action"]) for batch in itertools.islice(batches, n_batches))
    return (time.perf_counter() - started) / count


def seconds_per_call(call, at_least_s=3.0):
    """The first call warms up, unless it alone takes that long."""
    times = []
    while sum(times) < at_least_s:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return sorted(times[1:] or times)[len(times[1:]) // 2]


def observation_for(features):
    generator = torch.Generator().manual_seed(0)
    return {key: torch.rand(1, *feature.shape, generator=generator) for key, feature in features.items()}


def serve(probes):
    """Run the probes that the command line lists, as JSON, and print their results on the last line."""
    print(
        json.dumps({name: probes[probe](*arguments) for name, (probe, *arguments) in json.loads(sys.argv[1]).items()})
    )
