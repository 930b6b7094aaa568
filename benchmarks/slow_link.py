"""Local SGD against ddp on the quickstart, between two hosts over a slow link: python -m benchmarks.slow_link

Speed is compared over the link. Local SGD then trains to the end over it. ddp's result does not depend on the link,
so its full run is on one host, to save time.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.hosts import train_on, two_hosts

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--round_trip_ms", type=float, default=50)
parser.add_argument("--sync_every", type=int, default=10)
options, more_flags = parser.parse_known_args()
QUICKSTART = ["--preset=quickstart", "--eval.n_videos=0", *more_flags]


def steps_per_s(run):
    """Return the sorted rates of all logging intervals but the first."""
    batch_size = json.loads((run / "checkpoints/last/pretrained_model/train_config.json").read_text())["batch_size"]
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return sorted(row["samples_per_s"] / batch_size for row in rows[1:])


def report(name, run):
    rates = steps_per_s(run)
    text = f"{name}: {rates[len(rates) // 2]:.1f} steps/s ({rates[0]:.1f} to {rates[-1]:.1f})"
    for path in run.glob("eval/*/eval_info.json"):
        overall = json.loads(path.read_text())["overall"]
        text += ", success {:.0f}% ({:.0f} to {:.0f})".format(overall["pc_success"], *overall["pc_success_ci95"])
    print(text, flush=True)
    return rates[len(rates) // 2]


with tempfile.TemporaryDirectory() as name:
    runs = Path(name)
    train = [sys.executable, "-m", "lerobot_like.scripts.train"]
    subprocess.run([*train, *QUICKSTART, f"--output_dir={runs}/one_host"], check=True, stdout=subprocess.DEVNULL)
    report("ddp on one host", runs / "one_host")
    with two_hosts(options.round_trip_ms / 2000) as hosts:
        short = ["--steps=100", "--log_freq=20", "--eval_freq=0"]
        train_on(hosts, [*QUICKSTART, *short, f"--output_dir={runs}/ddp"], timeout_s=600)
        ddp = report("ddp over the link", runs / "ddp")
        local = ["--backend.type=local_sgd", f"--backend.sync_every={options.sync_every}"]
        train_on(hosts, [*QUICKSTART, *local, f"--output_dir={runs}/local"], timeout_s=3600)
        print(f"local SGD is {report('local SGD over the link', runs / 'local') / ddp:.1f} times as fast")
