"""Against ourselves: scaling, the loop's overhead and a save's stall. python -m benchmarks.own_speed"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

QUICKSTART = ["--preset=quickstart", "--record.n_episodes=10", "--num_processes=1"]
# A ResNet on small images: seconds of arithmetic for each step, and 12M parameters to exchange.
COMPUTE_BOUND = ["--policy.vision_backbone=resnet18", "--batch_size=128", "--optimizer.lr=1e-5", "--eval_freq=0"]
PUBLISHED_SIZE = ["--policy.vision_backbone=resnet18", "--policy.dim_model=512", "--policy.dim_feedforward=3200"]
PUBLISHED_SIZE += ["--policy.n_encoder_layers=4", "--policy.use_vae=true", "--policy.n_vae_encoder_layers=4"]


def command(verb, *flags):
    """On one thread for each process."""
    arguments = [sys.executable, "-m", f"lerobot_like.scripts.{verb}", *flags]
    variables = os.environ | {"OMP_NUM_THREADS": "1", "LP_NUM_THREADS": "1"}
    return subprocess.run(arguments, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout


def rows(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def report(name, values, form):
    low, middle, high = (format(value, form) for value in (min(values), statistics.median(values), max(values)))
    print(f"{name}: {middle} ({low} to {high})", flush=True)


def scaling(folder, repeats):
    def training(n, run, *more):
        flags = [*QUICKSTART, *COMPUTE_BOUND, "--steps=6", "--log_freq=1", f"--num_processes={n}", *more]
        command("train", *flags, f"--output_dir={run}")
        return statistics.median(row["samples_per_s"] for row in rows(run)[2:])

    def evaluation(n, run):
        flags = [f"--policy.path={folder}/training-0-1", "--eval.n_episodes=20", "--eval.n_videos=0"]
        command("eval", *flags, "--num_sim_workers=0", f"--num_processes={n}", f"--output_dir={run}")
        return 1 / json.loads((run / "eval_info.json").read_text())["overall"]["eval_s"]

    def apart(turn):
        """What the two cores can give: two runs at once, of half the batch each, that exchange nothing."""
        with ThreadPoolExecutor() as pool:
            return sum(pool.map(lambda n: training(1, folder / f"apart-{turn}-{n}", "--batch_size=64"), (0, 1)))

    turns = range(repeats)
    rates = [[*(training(n, folder / f"training-{turn}-{n}") for n in (1, 2)), apart(turn)] for turn in turns]
    report("training, 2 processes against 1", [two / one for one, two, _ in rates], ".2f")
    report("two separate runs of half the batch, against 1", [both / one for one, _, both in rates], ".2f")
    rates = [[evaluation(n, folder / f"evaluation-{turn}-{n}") for n in (1, 2)] for turn in turns]
    report("evaluation, 2 processes against 1", [two / one for one, two in rates], ".2f")


def overhead(folder, repeats, period=20):
    """A bare loop takes turns with the real one inside one run, since the machine's speed drifts."""
    import copy

    import torch

    from lerobot_like.backends import Updater
    from lerobot_like.scripts import cli
    from lerobot_like.training.trainer import Trainer
    from lerobot_like.utils import console

    latest, bare_s, step, log = {}, [], Updater.step, Trainer.log

    def remember(updater, batch, lr_scale):
        latest["batch"] = batch
        if "policy" not in latest:
            latest["policy"] = copy.deepcopy(updater._model)
            latest["optimizer"] = torch.optim.AdamW(latest["policy"].parameters(), 1e-4, fused=True)
        return step(updater, batch, lr_scale)

    def log_and_run_bare_loop(trainer, step):
        log(trainer, step)
        with trainer.metrics.paused():
            bare_loop()

    def bare_loop():
        policy, optimizer, started = latest["policy"], latest["optimizer"], time.perf_counter()
        for _ in range(period):
            policy(latest["batch"])["loss"].backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        bare_s.append((time.perf_counter() - started) / period)

    torch.set_num_threads(1)
    flags = [*QUICKSTART, f"--steps={period * (7 * repeats + 1)}", f"--log_freq={period}", "--eval_freq=0"]
    with (
        mock.patch.object(Updater, "step", remember),
        mock.patch.object(Trainer, "log", log_and_run_bare_loop),
        console.muted(),
    ):
        assert cli.main(["train", *flags, "--optimizer.lr=1e-4", f"--output_dir={folder}/overhead"]) == 0
    steps = [(24 / row["samples_per_s"], row["data_wait_s"]) for row in rows(folder / "overhead")[1:]]
    extra = [(total - wait) / bare - 1 for (total, wait), bare in zip(steps, bare_s[1:], strict=True)]
    report("the loop's overhead over a bare one", extra, ".1%")
    report("the wait for data, of a step", [wait / total for total, wait in steps], ".1%")


def saving(folder, repeats):
    flags = [*QUICKSTART, *PUBLISHED_SIZE, "--batch_size=2", "--eval_freq=0", "--optimizer.lr=1e-5", "--log_freq=1"]
    printed = command("train", *flags, f"--steps={10 * repeats + 5}", "--save_freq=10", f"--output_dir={folder}/saves")
    stalls = [float(seconds) for seconds in re.findall(r"training waited (\S+) s", printed)]
    report("seconds that training waits for a save of ACT at its published size", stalls[:-1], ".2f")
    step_s = {row["step"]: 2 / row["samples_per_s"] for row in rows(folder / "saves")}
    report("seconds for a step just after it", [s for step, s in step_s.items() if step > 10 and step % 10 == 1], ".2f")
    report("and just before it", [s for step, s in step_s.items() if step % 10 == 0], ".2f")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (scaling, saving, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        for part in options.only:
            parts[part](Path(name), options.repeats)
