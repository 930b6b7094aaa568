"""Time one chunk from each run's ONNX export, from a camera's observation to checked actions.

python -m benchmarks.onnx_latency outputs/quickstart outputs/flow-pusht-small
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import lerobot_like
from lerobot_like.policies.onnx.folder import find_export
from lerobot_like.policies.onnx.runner import ExportedPolicy
from lerobot_like.runtime.launcher import usable_cores

TARGET_MS = 10
WARM_UP_CALLS = 20


def camera_observation(description):
    """Return a batch of one, with images as a camera gives them."""
    generator = np.random.default_rng(0)
    leading = (1, description.n_obs_steps) if description.n_obs_steps > 1 else (1,)
    return {
        key: generator.integers(256, size=(*leading, *each.shape[1:], 3), dtype=np.uint8)
        if each.type == "image"
        else generator.random((*leading, *each.shape), np.float32)
        for key, each in description.inputs.items()
    }


def milliseconds(exported, n_calls):
    observation, times = camera_observation(exported.description), []
    for _ in range(WARM_UP_CALLS + n_calls):
        started = time.perf_counter()
        exported.predict_action_chunk(observation)
        times.append(1000 * (time.perf_counter() - started))
    return times[WARM_UP_CALLS:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policies", nargs="+", type=Path, help="Runs, checkpoints or ONNX exports.")
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, usable_cores()}))
    options = parser.parse_args()
    print(f"| Policy | Threads | Median | 99th percentile | Under {TARGET_MS} ms |\n|---|---|---|---|---|")
    for path in options.policies:
        with tempfile.TemporaryDirectory() as scratch:
            folder = find_export(path) or lerobot_like.export(path, scratch, format="onnx")
            for n_threads in options.threads:
                median, tail = np.percentile(milliseconds(ExportedPolicy(folder, n_threads), options.calls), [50, 99])
                verdict = "yes" if tail < TARGET_MS else "no"
                print(f"| {path.name} | {n_threads} | {median:.2f} ms | {tail:.2f} ms | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
