"""ACT at its published size and batch 8 on one GPU, against a plain eager fp32 loop: `make benchmark-gpu`.

It makes its own data and needs no network. With LEROBOT_PYTHON set, LeRobot's own command is timed too.
`--rehearse` runs a tiny model on the CPU, to check the benchmark itself: its figures mean nothing.
"""

import argparse
import functools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.versus.material import TOP, export
from benchmarks.versus.sides import Theirs
from lerobot_like import load_dataset, load_policy
from lerobot_like.backends.device_env import set_arithmetic
from lerobot_like.datasets.episode import EpisodeBuilder
from lerobot_like.datasets.writer import DatasetWriter
from lerobot_like.training.batches import Batches
from lerobot_like.training.config import TrainConfig

BATCH, WHOLE_S = 8, 450
BF16 = ["--precision=bf16"]
RECIPES = {
    "fp32": [],
    "tf32": ["--precision=tf32"],
    "bf16": BF16,
    "bf16, pictures sent batch by batch": [*BF16, "--dataset.on_device=false"],
    "bf16, compiled, CUDA graphs": [*BF16, "--compile=true", "--cuda_graphs=true"],  # Last, as it may take minutes.
}
TINY = {"dim_model": 16, "dim_feedforward": 16, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}


def write_data(root, size):
    generator, writer = np.random.default_rng(0), DatasetWriter(root, 50, None, {})
    scene = generator.integers(256, size=(size[0] // 16, size[1] // 16, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
    for _ in range(2):
        builder = EpisodeBuilder("drift", 50)
        for row in range(150):
            joints = generator.normal(size=(2, 14)).astype(np.float32)
            builder.add({TOP: np.roll(scene, row, axis=1), "observation.state": joints[0], "action": joints[1]})
        writer.add(builder.finish())
    writer.finish()


def busy_share(trace):
    """Of the time from the first kernel's start to the last one's end. Tracing slows the host, so it errs low."""
    events = json.loads(trace.read_text())["traceEvents"]
    spans = sorted((each["ts"], each["ts"] + each["dur"]) for each in events if each.get("cat") == "kernel")
    if not spans:
        return None
    busy, reached = 0.0, spans[0][0]
    for start, stop in spans:
        busy, reached = busy + max(0, stop - max(start, reached)), max(reached, stop)
    return busy / (reached - spans[0][0])


def plain_loop(folder, device, period):
    """Our network with none of the above: float pictures, channels first, blocking copies and torch's default AdamW."""
    set_arithmetic(tf32=False, deterministic=False)
    policy = load_policy(folder / "act", device).to(memory_format=torch.contiguous_format).train()
    batch = Batches(load_dataset(folder / "data"), TrainConfig(policy=policy.config, batch_size=BATCH)).at(1)
    batch[TOP] = (batch[TOP] / 255).contiguous()
    optimizer = torch.optim.AdamW(policy.parameters(), 1e-5)

    def steps(count):
        started = time.perf_counter()
        for _ in range(count):
            loss = policy({key: values.to(device) for key, values in batch.items()})["loss"]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 10.0)
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        return count / (time.perf_counter() - started)

    rate = statistics.median([steps(period) for _ in range(4)][1:])
    with torch.profiler.profile() as profile:
        steps(3)
    profile.export_chrome_trace(str(folder / "plain.json"))
    return rate, busy_share(folder / "plain.json")


def ours(folder, run, device, period, flags, timeout_s):
    given = [f"--dataset.root={folder}/data", f"--policy.path={folder}/act", f"--policy.device={device}"]
    given += [f"--batch_size={BATCH}", f"--steps={6 * period}", f"--log_freq={period}", "--profile=true"]
    command = [sys.executable, "-m", "lerobot_like.scripts.train", *given, f"--output_dir={run}", *flags]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=timeout_s)
    rates = [json.loads(line)["samples_per_s"] / BATCH for line in (run / "metrics.jsonl").read_text().splitlines()]
    return statistics.median(rates[2:]), busy_share(run / "profile/rank0.json")


def lerobots(folder, device, period, timeout_s):
    """With its defaults, which include TF32 and four workers."""
    side = Theirs(os.environ["LEROBOT_PYTHON"], device)
    given = folder / "data", folder / "act", BATCH, folder / "lerobot", f"--log_freq={period}"
    done = side.train(*given, stop_after=4, timeout_s=timeout_s / 3)
    return 1 / statistics.median(map(float, re.findall(r"step_s:(\S+)", done.output)[1:])), None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearses, started = parser.parse_args().rehearse, time.monotonic()
    if not (rehearses or torch.cuda.is_available()):
        sys.exit("There is no CUDA GPU here.")
    device, period, recipes = ("cpu", 2, {"fp32": []}) if rehearses else ("cuda", 30, RECIPES)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(LEROBOT_LIKE_CACHE=f"{folder}/cache", HF_HUB_OFFLINE="1", KINETO_LOG_LEVEL="6")
        write_data(folder / "data", (32, 32) if rehearses else (480, 640))
        export("act", folder / "data", [TOP], folder / "act", **(TINY if rehearses else {}))
        print(f"{'The CPU' if rehearses else torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        print("| Loop | Steps per second | Against the plain loop | GPU busy |\n|---|---|---|---|")
        plain = plain_loop(folder, device, period)

        def show(name, rate, busy):
            print(
                f"| {name} | {rate:.1f} | {rate / plain[0]:.2f}× | {'' if busy is None else f'{busy:.0%}'} |",
                flush=True,
            )

        show("Plain, eager, fp32", *plain)
        rows = {
            f"Ours, {name}": functools.partial(ours, folder, folder / str(index), device, period, flags)
            for index, (name, flags) in enumerate(recipes.items())
        }
        if "LEROBOT_PYTHON" in os.environ:
            rows = {"LeRobot": functools.partial(lerobots, folder, device, period), **rows}
        failures = []
        for name, measure in rows.items():
            try:
                show(name, *measure(WHOLE_S - (time.monotonic() - started)))
            except subprocess.SubprocessError as error:
                failures.append(f"{name} was not measured: {error}")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
