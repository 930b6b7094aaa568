"""Kill a two-process run at random times, resume it after each kill, and compare it with an uninterrupted run.

python -m benchmarks.kills --kills=30 [--backend.type=fsdp ...]
"""

import argparse
import collections
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.helpers import assert_same_bits, command, living, logged, read_json, toy_flags, write_dataset

RECIPE = ["--num_processes=2", "--resume=auto", "--log_freq=2", "--save_freq=3", "--ema.decay=0.9", "--keep_last=3"]
RECIPE += ["--env.type=gym", "--env.task=tests.unruly:Unruly-v0", "--eval_freq=12", "--eval.n_episodes=2"]
RECIPE += ["--eval.batch_size=1", "--eval.n_videos=0", "--policy.dropout=0.1"]
PHASE_WEIGHTS = {"training": 5, "a save": 4, "the start": 1}
TARGETS = ["every process", "the launcher", "rank 0", "rank 1"]


def kill_once(flags, run, rng, start_s, after_a_save):
    """Start the run and kill it. Return the phase, the target of the kill, and the start-up time."""
    (phase,) = rng.choices(list(PHASE_WEIGHTS), list(PHASE_WEIGHTS.values()))
    target = rng.choice(TARGETS)
    if phase == "the start" and (after_a_save or not start_s):
        phase = "training"
    delay = rng.random()
    started = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(command("train", *flags), start_new_session=True, **pipes) as job:
        if phase == "the start":
            time.sleep((0.3 + 0.7 * delay) * start_s)
        else:
            next(line for line in job.stdout if line.startswith("step"))
            start_s = time.monotonic() - started
            if after_a_save:
                next(line for line in job.stdout if " saved " in line)
            time.sleep(0.4 * delay)
        ranks = psutil.Process(job.pid).children()
        while phase == "a save" and job.poll() is None and not any(run.glob("checkpoints/.*.partial/*/*")):
            time.sleep(0.001)
        assert job.poll() is None, "the run has ended, so there is nothing to kill"
        if target == "every process":
            os.killpg(job.pid, signal.SIGKILL)
        elif target == "the launcher":
            job.kill()
        else:
            ranks[int(target[-1])].kill()
        job.wait(60)
    assert not living(ranks), "a rank has outlived its job"
    return phase, target, start_s


def eval_results(run):
    return {path.parent.name: read_json(path)["per_episode"] for path in run.glob("eval/*/*.json")}


def checkpoint_names(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def survive(folder, n_kills, seed, more_flags=()):
    data = write_dataset(folder / "data", [9, 3, 14, 6])
    killed, uninterrupted = folder / "killed", folder / "uninterrupted"
    rng = random.Random(seed)
    tally = []
    start_s = 0
    for index in range(n_kills):
        flags = toy_flags(data, killed, *RECIPE, *more_flags, "--steps=100000")
        # On a slow backend every kill could come before the first save, and nothing would ever be resumed.
        phase, target, start_s = kill_once(flags, killed, rng, start_s, after_a_save=index % 2 == 1)
        tally += [f"in {phase}", target]
        if any(killed.glob("checkpoints/.*.partial")):
            tally.append("left a partial checkpoint")
    saved = [int(path.name) for path in killed.glob("checkpoints/0*")]
    assert saved, "no checkpoint was finished, so nothing is resumed: use more kills"
    steps = max(saved) + 24
    for run in killed, uninterrupted:
        flags = toy_flags(data, run, *RECIPE, *more_flags, f"--steps={steps}")
        subprocess.run(command("train", *flags), check=True, stdout=subprocess.DEVNULL, timeout=900)
    assert_same_bits(killed, uninterrupted)
    assert [step for (step,) in logged(killed)] == list(range(2, steps + 1, 2))
    assert eval_results(killed) == eval_results(uninterrupted) != {}
    assert checkpoint_names(killed) == checkpoint_names(uninterrupted)
    return steps, dict(sorted(collections.Counter(tally).items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    options, more = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(Path(__file__).parents[1]):
        os.environ["LEROBOT_LIKE_CACHE"] = f"{name}/cache"
        steps, tally = survive(Path(name), options.kills, options.seed, more)
    print(f"After {options.kills} kills and {steps} steps, weights, optimizer state, losses and scores are identical.")
    print(tally, file=sys.stderr)
