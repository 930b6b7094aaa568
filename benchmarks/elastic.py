"""An elastic job loses a host at a random moment, gains a new one, and must end as a run that was left alone does.

python -m benchmarks.elastic [--trials=10] [--backend=ddp|fsdp|zero3]

Each host is a torchrun on this machine, and the rendezvous store runs apart from them. The trials lose each rank in
turn. The host is killed, or in every fourth trial frozen, as when its cable is pulled and no connection is closed.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import time
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

import psutil
from torch.distributed import TCPStore

from lerobot_like.runtime.elastic import SHARED_STORE_VARIABLE
from lerobot_like.utils import console
from tests.helpers import REPOSITORY, largest_gap, logged, run_here, toy_flags, weights, write_dataset

BACKENDS = {
    "ddp": ["--backend.type=ddp"],
    "fsdp": ["--backend.type=fsdp"],
    "zero3": ["--backend.type=deepspeed", "--backend.zero_stage=3"],
}
# Plain SGD, since Adam and clipping would hide a sample with the wrong weight. 7 splits evenly over neither 2 nor 3.
RECIPE = ["--batch_size=7", "--optimizer.type=sgd", "--optimizer.lr=1e-4", "--optimizer.grad_clip_norm=0"]
# At ReLU's kink, rounding alone can switch a unit on, and so move the weights as far as a wrong sample would.
RECIPE += ["--policy.feedforward_activation=gelu", "--log_freq=1", "--save_freq=0"]
MAX_GAP = 1e-5
_QUICK_RENDEZVOUS = "is_host=false,last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=4"
_TIMEOUT_S = 300


class Job:
    """It trains without end, so that no host is lost or gained too late. `close` stops it."""

    def __init__(self, folder, data, flags, variables):
        self.run, self._folder, self._variables = folder / "run", folder, variables
        self._store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=timedelta(seconds=60))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=5"]
        torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self._store.port}", "--rdzv-id=job"]
        torchrun += [f"--rdzv-conf={_QUICK_RENDEZVOUS}", "--local-addr=127.0.0.1", "-m", "lerobot_like.scripts.train"]
        endless = ["--steps=1000000", "--resume=auto", "--save_every_s=0.5", "--backend.connect_timeout_s=60"]
        self._command = [*torchrun, *toy_flags(data, self.run, *RECIPE, *endless, *flags, policy="act")]
        self.hosts, self._lost = [], []

    def add_host(self):
        variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""} | self._variables
        with tempfile.NamedTemporaryFile(dir=self._folder, suffix=".log", delete=False) as output:
            self.hosts.append(psutil.Popen(self._command, env=variables, cwd=REPOSITORY, stdout=output, stderr=output))

    def host_of_rank(self, rank):
        return next(host for host in self.hosts if any(w.environ().get("RANK") == str(rank) for w in host.children()))

    def lose(self, host, number):
        for process in host, *host.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        self.hosts.remove(host)
        self._lost.append(host)

    def wait_for_a_checkpoint_from(self, n_hosts):
        def has_saved():
            with suppress(OSError):
                progress = json.loads((self.run / "checkpoints/last/training_state/progress.json").read_text())
                return progress["world_size"] == n_hosts

        deadline = time.monotonic() + _TIMEOUT_S
        while not has_saved():
            if time.monotonic() > deadline or any(host.poll() is not None for host in self.hosts):
                raise RuntimeError("\n".join(path.read_text()[-3000:] for path in self._folder.glob("*.log")))
            time.sleep(0.02)

    def close(self):
        for host in self.hosts + self._lost:
            with suppress(psutil.NoSuchProcess):
                for process in host, *host.children(recursive=True):
                    process.kill()
            host.wait()


def trial(folder, data, backend, seed, gains_a_host=True):
    """Return the largest difference from one process's weights, and a description of what happened."""
    lost_rank, freezes = seed % 3, seed % 4 == 3
    flags = [*BACKENDS[backend], *(["--backend.timeout_s=15"] if freezes else [])]
    with closing(Job(folder, data, flags, {SHARED_STORE_VARIABLE: "1"} if gains_a_host else {})) as job:
        for _ in range(3):
            job.add_host()
        job.wait_for_a_checkpoint_from(3)
        time.sleep(random.Random(seed).uniform(0, 1.5))  # It may be in a step, a collective or a save.
        job.lose(job.host_of_rank(lost_rank), signal.SIGSTOP if freezes else signal.SIGKILL)
        lost_at = logged(job.run)[-1][0]
        job.wait_for_a_checkpoint_from(2)
        if gains_a_host:
            job.add_host()
            job.wait_for_a_checkpoint_from(3)

    steps = max(int(path.name) for path in job.run.glob("checkpoints/0*"))
    alone = folder / "alone"
    assert run_here("train", *toy_flags(data, alone, *RECIPE, f"--steps={steps}", policy="act")) == 0
    assert [step for (step,) in logged(job.run)[:steps]] == list(range(1, steps + 1))
    first = min(path.name for path in job.run.glob("checkpoints/0*"))
    assert largest_gap(weights(alone), weights(job.run, first)) > 10 * MAX_GAP, "still weights would prove nothing"
    gap = largest_gap(weights(alone), weights(job.run, f"{steps:06d}"))
    how = "froze" if freezes else "killed"
    return gap, f"{how} rank {lost_rank} at step {lost_at}; weights within {gap:.1e} at step {steps}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=10)
    parser.add_argument("--first_seed", type=int, default=0)
    parser.add_argument("--backend", choices=BACKENDS, default="ddp")
    options, n_passed = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as name, console.muted():
        os.environ["LEROBOT_LIKE_CACHE"] = f"{name}/cache"
        data = write_dataset(Path(name, "data"), [9, 3, 14, 6])
        for seed in range(options.first_seed, options.first_seed + options.trials):
            (folder := Path(name, str(seed))).mkdir()
            gap, description = trial(folder, data, options.backend, seed)
            n_passed += gap < MAX_GAP
            print(f"trial {seed}: {description}", flush=True)
    print(f"{options.backend}: {n_passed} of {options.trials} trials ended within {MAX_GAP:g}")
    return int(n_passed < options.trials)


if __name__ == "__main__":
    sys.exit(main())
