"""A long run with frequent saves and filmed evaluations, and what it holds as time goes by.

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
    """Over all of the job's processes: private memory in MB, open files, threads and their number."""
    family = [job, *job.children(recursive=True)]
    memory = sum((info := each.memory_info()).rss - info.shared for each in family)
    return memory / 1e6, sum(each.num_fds() for each in family), sum(each.num_threads() for each in family), len(family)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--minutes", type=float, default=30)
options, more = parser.parse_known_args()
with tempfile.TemporaryDirectory() as name:
    run = Path(name, "run")
    train = [sys.executable, "-m", "lerobot_like.scripts.train", *RUN, f"--output_dir={run}", *more]
    job = psutil.Popen(train, stdout=subprocess.DEVNULL)
    try:
        while not any(run.glob("eval/0*")) and job.poll() is None:  # By then everything has been loaded.
            time.sleep(1)
        print("| Until minute | Step | Evaluations | Private memory, MB | Open files | Threads | Processes |")
        print("|---" * 7 + "|")
        for period in range(1, PERIODS + 1):
            samples, end = [], time.monotonic() + 60 * options.minutes / PERIODS
            while time.monotonic() < end:
                assert job.poll() is None, "the run has ended"
                with suppress(psutil.NoSuchProcess):
                    samples.append(sample(job))
                time.sleep(2)
            reached = [period * options.minutes / PERIODS, int((run / "checkpoints/last").readlink().name)]
            cells = [*reached, len(list(run.glob("eval/0*"))), *map(statistics.median, zip(*samples, strict=True))]
            print("| " + " | ".join(f"{cell:.0f}" for cell in cells) + " |", flush=True)
    finally:
        job.terminate()
        print(f"It stopped on SIGTERM with status {job.wait()}.")
