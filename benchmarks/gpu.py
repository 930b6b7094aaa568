"""ACT at its published size and batch 8 on one GPU, against a plain eager fp32 loop: `make benchmark-gpu`.

It makes its own data and needs no network. With LEROBOT_PYTHON set, LeRobot's own command is timed too.
A profiler slows everything that follows it in its process, so each process times all its loops before it traces any.
"""

import argparse
import json
import os
import re
import shutil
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
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.tools.synthetic import write_synthetic_dataset
from lerobot_like.scripts import cli
from lerobot_like.training.data_loader import BatchBuilder
from lerobot_like.utils import cuda

BATCH = 8
PLAIN, LEROBOT = "Plain, eager, fp32", "LeRobot"
FP32, BF16, COMPILED = "Ours, fp32", "Ours, bf16", "Ours, bf16, compiled, CUDA graphs"
FLAGS = {
    FP32: [],
    "Ours, tf32": ["--precision=tf32"],
    BF16: ["--precision=bf16"],
    "Ours, bf16, images copied with each batch": ["--precision=bf16", "--dataset.on_device=false"],
    COMPILED: ["--precision=bf16", "--compile=true", "--cuda_graphs=true"],
}
TRACED = (PLAIN, FP32, BF16, COMPILED)
# The loops of each process. Compiling comes last, as it may take minutes.
PROCESSES = {"cuda": [[PLAIN, *(name for name in FLAGS if name != COMPILED)], [COMPILED]], "cpu": [[PLAIN, FP32]]}
PERIOD_STEPS = {"cuda": 25, "cpu": 1}
WARMUP_PERIODS, TIMED_PERIODS = 2, 4
TINY = {"dim_model": 16, "dim_feedforward": 16, "n_encoder_layers": 1, "n_vae_encoder_layers": 1}


def write_data(root, size):
    generator = np.random.default_rng(0)
    scene = generator.integers(256, size=(size[0] // 16, size[1] // 16, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)

    def make_row(frame_index):
        state, action = generator.normal(size=(2, 14)).astype(np.float32)
        return {TOP: np.roll(scene, frame_index, axis=1), "observation.state": state, "action": action}

    write_synthetic_dataset(root, [150, 150], make_row, fps=50, task="drift")


def gpu_utilization(trace):
    """Return the busy fraction of the time from the first kernel to the last. Tracing slows the host, so it is low."""
    events = json.loads(trace.read_text())["traceEvents"]
    spans = sorted((each["ts"], each["ts"] + each["dur"]) for each in events if each.get("cat") == "kernel")
    if not spans:
        return None
    busy, reached = 0.0, spans[0][0]
    for start, stop in spans:
        busy, reached = busy + max(0, stop - max(start, reached)), max(reached, stop)
    return busy / (reached - spans[0][0])


class PlainLoop:
    """Our network without optimizations: float images, channels first, blocking copies and the default AdamW."""

    def __init__(self, folder, device):
        self._folder, self._device = folder, device
        self._policy = load_policy(folder / "act", device).to(memory_format=torch.contiguous_format).train()
        config = TrainConfig(policy=self._policy.config, batch_size=BATCH)
        self._batch = BatchBuilder(load_dataset(folder / "data"), config).batch_at(1)
        self._batch[TOP] = (self._batch[TOP] / 255).contiguous()
        self._optimizer = torch.optim.AdamW(self._policy.parameters(), 1e-5)

    def steps_per_s(self):
        rates = [self._run(PERIOD_STEPS[self._device]) for _ in range(WARMUP_PERIODS + TIMED_PERIODS)]
        return statistics.median(rates[WARMUP_PERIODS:])

    def trace(self):
        with torch.profiler.profile() as profile:
            self._run(3)
        profile.export_chrome_trace(str(self._folder / "plain.json"))
        return self._folder / "plain.json"

    def _run(self, n_steps):
        set_arithmetic(tf32=False, deterministic=False)
        started = time.perf_counter()
        for _ in range(n_steps):
            loss = self._policy({key: values.to(self._device) for key, values in self._batch.items()})["loss"]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self._policy.parameters(), 10.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
            loss.item()
        return n_steps / (time.perf_counter() - started)


class OurLoop:
    """The `train` command."""

    def __init__(self, folder, device, flags):
        self._folder, self._period = folder, PERIOD_STEPS[device]
        self._flags = [f"--dataset.root={folder}/data", f"--policy.path={folder}/act", f"--policy.device={device}"]
        self._flags += [f"--batch_size={BATCH}", "--dataset.on_device=true", *flags]

    def steps_per_s(self):
        run = self._train(f"--steps={(WARMUP_PERIODS + TIMED_PERIODS) * self._period}", f"--log_freq={self._period}")
        rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines()[WARMUP_PERIODS:])
        return statistics.median(row["samples_per_s"] for row in rows) / BATCH

    def trace(self):
        return self._train("--steps=8", "--profile=true") / "profile/rank0.json"

    def _train(self, *flags):
        run = Path(tempfile.mkdtemp(dir=self._folder))
        if status := cli.main(["train", *self._flags, *flags, f"--output_dir={run}"]):
            raise subprocess.SubprocessError(f"`train` ended with status {status}")
        shutil.rmtree(run / "checkpoints")  # Each takes 0.6 GB.
        return run


def lerobots_steps_per_s(folder, device, timeout_s):
    """Time LeRobot with its defaults, which include TF32 and four workers."""
    side = Theirs(os.environ["LEROBOT_PYTHON"], device)
    given = folder / "data", folder / "act", BATCH, folder / "lerobot", f"--log_freq={PERIOD_STEPS[device]}"
    done = side.train(*given, stop_after=4, timeout_s=timeout_s)
    return 1 / statistics.median(map(float, re.findall(r"step_s:(\S+)", done.output)[1:]))


def record(results, name, **figures):
    with results.open("a") as file:
        print(json.dumps({"loop": name, **figures}), file=file)


def measure(names, folder, device, results):
    """Time the loops and then trace them, in this process. One that fails does not stop the others."""
    timed = {}
    for name in names:
        try:
            loop = PlainLoop(folder, device) if name == PLAIN else OurLoop(folder, device, FLAGS[name])
            record(results, name, steps_per_s=loop.steps_per_s())
            timed[name] = loop
        except subprocess.SubprocessError as error:
            print(f"{name}: {error}", file=sys.stderr)
    for name, loop in timed.items():
        if name in TRACED:
            record(results, name, gpu_busy=gpu_utilization(loop.trace()))


def read_results(results):
    """Return each loop's figures so far, with its speed against the plain loop's."""
    loops = {}
    for figures in map(json.loads, results.read_text().splitlines() if results.exists() else []):
        loops.setdefault(figures.pop("loop"), {}).update(figures)
    if PLAIN in loops:
        for figures in loops.values():
            figures["speedup"] = figures["steps_per_s"] / loops[PLAIN]["steps_per_s"]
    return loops


def print_table(loops):
    print("| Loop | Steps per second | Against the plain loop | GPU busy |\n|---|---|---|---|")
    for name, figures in loops.items():
        speedup = f"{figures['speedup']:.2f}×" if "speedup" in figures else ""
        busy = "" if figures.get("gpu_busy") is None else f"{figures['gpu_busy']:.0%}"
        print(f"| {name} | {figures['steps_per_s']:.1f} | {speedup} | {busy} |")


def run_all(folder, device, results, deadline):
    """Return the names of the loops that should have been measured."""
    write_data(folder / "data", (32, 32) if device == "cpu" else (480, 640))
    export("act", folder / "data", [TOP], folder / "act", **(TINY if device == "cpu" else {}))
    expected = [name for names in PROCESSES[device] for name in names]
    if "LEROBOT_PYTHON" in os.environ:
        expected.append(LEROBOT)
        try:
            record(results, LEROBOT, steps_per_s=lerobots_steps_per_s(folder, device, (deadline - time.time()) / 3))
        except subprocess.SubprocessError as error:
            print(error, file=sys.stderr)
    for names in PROCESSES[device]:
        command = [sys.executable, "-m", "benchmarks.gpu", f"--folder={folder}", f"--results={results}"]
        command += ["--rehearse"] if device == "cpu" else []
        try:
            subprocess.run([*command, "--loops", *names], stdout=subprocess.DEVNULL, timeout=deadline - time.time())
        except subprocess.TimeoutExpired:
            print("The time ran out. Raise --seconds.", file=sys.stderr)
            break
    return expected


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model on the CPU: the figures mean nothing")
    parser.add_argument("--seconds", type=float, default=450, help="the time limit")
    parser.add_argument("--results", type=Path, help="a new file for the figures, as JSON lines")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # These two are for the measuring processes.
    parser.add_argument("--loops", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    device = "cpu" if options.rehearse else "cuda"
    if options.loops:
        return measure(options.loops, options.folder, device, options.results)
    if not (options.rehearse or torch.cuda.is_available()):
        parser.error(cuda.driver_problem() or "there is no CUDA GPU here")
    if options.results and options.results.exists():
        parser.error(f"{options.results} exists already")
    deadline = time.time() + options.seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        results = options.results or folder / "results.jsonl"
        os.environ.update(LEROBOT_LIKE_CACHE=f"{folder}/cache", HF_HUB_OFFLINE="1", KINETO_LOG_LEVEL="6")
        expected = run_all(folder, device, results, deadline)
        loops = read_results(results)
    print(f"{'The CPU' if options.rehearse else torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print_table(loops)
    sys.exit("\n".join(f"{name} was not measured." for name in expected if name not in loops) or None)


if __name__ == "__main__":
    main()
