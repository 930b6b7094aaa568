"""Running either project's commands and probes, and reading its training log line by line."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Run:
    seconds: float = 0.0
    peak_gb: float = 0.0  # The largest resident set of any one process.
    steps: list[tuple[float, float]] = field(default_factory=list)  # Each one's end time, and its time minus data wait.
    output: str = ""


def run(command, step_time=lambda line: None, stop_after=None, status=0, timeout_s=3600, **variables):
    started = time.perf_counter()
    result = Run()
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
    process = subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **pipes)
    timer = threading.Timer(timeout_s, os.killpg, [process.pid, signal.SIGKILL])
    timer.start()
    try:
        for line in process.stdout:
            result.output += line
            if (seconds := step_time(line)) is not None:
                result.steps.append((time.perf_counter() - started, seconds))
                if len(result.steps) == stop_after:
                    process.kill()
                    break
        _, wait_status, usage = os.wait4(process.pid, 0)
    finally:
        timer.cancel()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    result.seconds = time.perf_counter() - started
    result.peak_gb = usage.ru_maxrss * 1024 / 1e9
    if len(result.steps) != stop_after and os.waitstatus_to_exitcode(wait_status) != status:
        raise subprocess.SubprocessError(f"{' '.join(map(str, command))} failed:\n{result.output[-3000:]}")
    return result


class Ours:
    name = "ours"
    python = sys.executable
    probes = "benchmarks.versus.ours"
    eval_freq = "eval_freq"

    def __init__(self, device="cpu"):
        self.device = device

    def program(self):
        return [Path(self.python).with_name("lerobot-like"), "train"]

    def extra_flags(self):
        return ["--eval.n_videos=4"]  # As many as LeRobot records.

    def step_time(self, line, batch_size):
        if found := re.search(r"data_wait_s (\S+).*samples_per_s (\S+)", line):
            return batch_size / float(found[2]) - float(found[1])

    def train(self, data, policy, batch_size, run_dir, *flags, stop_after=None, **variables):
        shared = ["--dataset.repo_id=local/data", f"--dataset.root={data}", f"--policy.path={policy}", "--log_freq=1"]
        shared += [f"--policy.device={self.device}", f"--batch_size={batch_size}", f"--output_dir={run_dir}"]
        command = [*self.program(), *shared, *self.extra_flags(), *flags]
        return run(command, lambda line: self.step_time(line, batch_size), stop_after, **variables)

    def probe(self, probes, **variables):
        done = run([self.python, "-m", self.probes, json.dumps(probes, default=str)], **variables)
        return json.loads(next(line for line in reversed(done.output.splitlines()) if line.startswith("{")))

    def torch_version(self):
        return run([self.python, "-c", "import importlib.metadata as m; print(m.version('torch'))"]).output.strip()


class Theirs(Ours):
    name = "LeRobot"
    probes = "benchmarks.versus.theirs"
    eval_freq = "env_eval_freq"

    def __init__(self, python, device="cpu"):
        super().__init__(device)
        self.python = python

    def program(self):
        return [Path(self.python).with_name("lerobot-train")]

    def extra_flags(self):
        return ["--policy.push_to_hub=false", "--trackio.enable=false", "--eval.use_async_envs=false"]

    def step_time(self, line, batch_size):
        # LeRobot normalizes outside its update and we do so inside ours, so its preprocessing is added.
        if found := re.search(r"prep_s:(\S+) updt_s:(\S+)", line):
            return float(found[1]) + float(found[2])
