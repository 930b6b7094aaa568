"""A soak test: the resource use over time of a long run with frequent checkpoints and evaluation videos.

python -m benchmarks.soak [--minutes=30] [flags for train]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

RUN = ["--preset=quickstart", "--record.n_episodes=10", "--steps=10000000", "--batch_size=8", "--num_workers=1"]
RUN += ["--log_freq=10", "--save_freq=25", "--keep_last=3", "--eval_freq=100", "--eval.n_episodes=4"]
RUN += ["--eval.batch_size=2", "--eval.n_videos=1", "--scheduler.type=constant", "--optimizer.lr=3e-4"]
PERIODS = 6


def sample(job):
    """Return the job's total private memory in MB, and its numbers of open files, threads and processes."""
    processes = [job, *job.children(recursive=True)]
    memory = [process.memory_info() for process in processes]
    private_mb = sum(info.rss - info.shared for info in memory) / 1e6
    n_files = sum(process.num_fds() for process in processes)
    n_threads = sum(process.num_threads() for process in processes)
    return private_mb, n_files, n_threads, len(processes)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=30)
options, train_flags = parser.parse_known_args()
with tempfile.TemporaryDirectory() as name:
    run = Path(name, "run")
    train = [sys.executable, "-m", "lerobot_like.scripts.train", *RUN, f"--output_dir={run}", *train_flags]
    job = psutil.Popen(train, stdout=subprocess.DEVNULL)
    try:
        while not any(run.glob("eval/0*")) and job.poll() is None:  # By then everything has been loaded.
            time.sleep(1)
        print("| Until minute | Step | Evaluations | Private memory, MB | Open files | Threads | Processes |")
        print("|---" * 7 + "|")
        for period in range(1, PERIODS + 1):
            samples = []
            end = time.monotonic() + 60 * options.minutes / PERIODS
            while time.monotonic() < end:
                assert job.poll() is None, "the run has ended"
                with suppress(psutil.NoSuchProcess):
                    samples.append(sample(job))
                time.sleep(2)
            minute = period * options.minutes / PERIODS
            step = int((run / "checkpoints/last").readlink().name)
            n_evaluations = len(list(run.glob("eval/0*")))
            cells = [minute, step, n_evaluations, *map(statistics.median, zip(*samples, strict=True))]
            print("| " + " | ".join(f"{cell:.0f}" for cell in cells) + " |", flush=True)
    finally:
        job.terminate()
        print(f"It stopped on SIGTERM with status {job.wait()}.")
