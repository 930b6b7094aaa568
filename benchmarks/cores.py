"""Time `record` and `eval` with no flag against an earlier commit, as whole commands, and compare what they write.

python -m benchmarks.cores [--commit=6a73b72] [--repeats=1]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.same_bits import REPOSITORY, contents

TARGET = 1.6
# A small ACT on aloha's state. So few steps do not solve the task, but every episode runs to the time limit anyway.
POLICY = ["--preset=act-aloha-insertion-small", "--record.n_episodes=4", "--steps=200", "--eval_freq=0"]
JOBS = {
    "recording 40 quickstart episodes": ["record", "--preset=quickstart", "--n_episodes=40"],
    "evaluating 150 state episodes": ["eval", "--policy.path=policy", "--eval.n_episodes=150"],
}


def run(package: Path, folder: Path, verb: str, *flags: str) -> tuple[float, list[int]]:
    """Return the command's seconds, and the most private memory that each of its workers had."""
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    variables |= {"PYTHONPATH": str(package), "LEROBOT_LIKE_CACHE": str(folder / "cache")}
    command, memory = [sys.executable, "-m", f"lerobot_like.scripts.{verb}", *flags], {}
    started = time.perf_counter()
    job = psutil.Popen(command, cwd=folder, env=variables, stdout=subprocess.DEVNULL)
    while job.poll() is None:
        with suppress(psutil.Error):
            for child in job.children():
                if "lerobot_like.runtime.simulator_worker" in child.cmdline():
                    usage = child.memory_info()
                    memory[child.pid] = max(memory.get(child.pid, 0), usage.rss - usage.shared)
        with suppress(psutil.TimeoutExpired):
            job.wait(0.5)
    if job.returncode:
        sys.exit(f"{' '.join(command)} ended with status {job.returncode}")
    return time.perf_counter() - started, list(memory.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="6a73b72")
    parser.add_argument("--repeats", type=int, default=1)
    options = parser.parse_args()
    has_passed = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (source := folder / "source").mkdir()
        archive = subprocess.run(["git", "archive", options.commit], cwd=REPOSITORY, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        run(source, folder, "train", *POLICY, "--output_dir=policy")
        for turn in range(options.repeats):
            for label, job in JOBS.items():
                earlier, now = (folder / f"{job[0]}-{turn}-{side}" for side in ("earlier", "now"))
                earlier_s, _ = run(source, folder, *job, f"--output_dir={earlier}")
                now_s, memory = run(REPOSITORY, folder, *job, f"--output_dir={now}")
                written = contents(now)
                changed = [name for name, value in contents(earlier).items() if written.get(name) != value]
                print(
                    f"{label}: {earlier_s:.1f} s at {options.commit}, {now_s:.1f} s now, {earlier_s / now_s:.2f}x; "
                    f"differences: {changed[:5] or 'none'}; workers of {[round(n / 1e6) for n in memory]} MB",
                    flush=True,
                )
                has_passed &= not changed and earlier_s >= TARGET * now_s
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main())
