"""Run `doctor`, the GPU tests, a small aloha training with an evaluation, and the benchmark, into one JSON file.

It installs nothing and needs no network. A stage that fails or passes its deadline does not stop the next.
"""

import argparse
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from lerobot_like.errors import InputError, stop_status
from lerobot_like.utils import files

FORMAT_VERSION = 1
REPOSITORY = Path(__file__).resolve().parents[2]
MINUTES_ON_ONE_GPU, MINUTES_OTHERWISE = 9, 20  # Several GPUs, or a rehearsal, also run the tests on 2 and 3 ranks.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KEPT_LINES = 60


def describe_machine(device):
    """Return the versions and the GPUs, or raise InputError if the check cannot run on `device`."""
    import torch

    from lerobot_like.runs.folder import package_versions
    from lerobot_like.runtime.launcher import usable_cores
    from lerobot_like.utils import cuda

    if device == "cuda" and not torch.cuda.is_available():
        problem = cuda.driver_problem() or "torch finds no CUDA GPU"
        raise InputError(f"{problem}. To rehearse on the CPU, run: make check-gpu DEVICE=cpu")
    n_gpus = torch.cuda.device_count() if device == "cuda" else 0
    return {
        "gpus": [torch.cuda.get_device_name(index) for index in range(n_gpus)],
        "cores": usable_cores(),
        "platform": platform.platform(),
        "versions": package_versions() | {"cuda": torch.version.cuda},
    }


def environment(stage):
    # Children may change their folder, and the project need not be installed.
    paths = [REPOSITORY, *(Path(path).resolve() for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path)]
    variables = {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "LEROBOT_LIKE_CACHE": str(stage.folder / "cache"),
        "LEROBOT_LIKE_TEST_DEVICE": stage.device,
    }
    if stage.device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""
    if stage.device == "cpu" or stage.name == "tests":
        variables["OMP_NUM_THREADS"] = "1"  # Threads only slow a tiny model down, and on a busy machine by far.
    return os.environ | variables


def run_until(deadline, command, log, variables):
    """Return the command's exit status, or None if it passed the deadline. It leaves no process of its group."""
    with log.open("w") as file:
        streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, cwd=REPOSITORY, env=variables, start_new_session=True, **streams)
    try:
        return process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_stage(stage, deadline, entry):
    """Fill in the stage's `entry` of the report. It gets the results so far even if the check is interrupted."""
    started, log = time.monotonic(), stage.folder / "log.txt"
    log.touch()
    command = [sys.executable, *stage.arguments(deadline - started)]
    try:
        exit_status = run_until(deadline, command, log, environment(stage))
    finally:
        output = log.read_text(errors="replace")
        entry |= {"status": "interrupted", "problem": None, "seconds": round(time.monotonic() - started, 1)}
        entry |= {"results": stage.results(output), "output": output.splitlines()[-_KEPT_LINES:]}
    if exit_status is None:
        entry |= {"status": "timed out", "problem": f"it was ended after {entry['seconds']:.0f} s. Raise --minutes"}
    else:
        problem = f"its exit status was {exit_status}" if exit_status else stage.problem(entry["results"])
        entry |= {"status": "failed" if problem else "passed", "problem": problem}


def run_stages(stages, report, path, started):
    """Run each stage, and write `report` before and after it. Return whether all passed."""
    report |= {"status": "running", "stages": {stage.name: {"status": "not started"} for stage in stages}}
    try:
        for stage in stages:
            entry = report["stages"][stage.name] = {"status": "running"}
            files.write_json(path, report)
            print(f"{stage.name}: ", end="", flush=True)
            stage.folder.mkdir()
            run_stage(stage, started + stage.ends_by * report["limit_s"], entry)
            print(f"{entry['status']} in {entry['seconds']:.0f} s", flush=True)
            if entry["problem"]:
                print(*entry["output"], f"{stage.name}: {entry['problem']}.", sep="\n", flush=True)
        has_problem = any(entry["problem"] for entry in report["stages"].values())
        report["status"] = "failed" if has_problem else "passed"
    finally:
        if report["status"] == "running":
            report["status"] = "interrupted"
        files.write_json(path, report | {"seconds": round(time.monotonic() - started, 1)})
    return report["status"] == "passed"


def check(device, minutes, path):
    started, now = time.monotonic(), datetime.now(UTC)
    path = path or Path(f"outputs/check-gpu/{now:%Y-%m-%d_%H-%M-%S}.json")
    if path.exists():
        raise InputError(f"{path} exists already. Give --output a new file's name.")
    files.check_can_create(path.parent, "--output")
    try:
        machine = describe_machine(device)
        from benchmarks.check_gpu.stages import STAGES
    except ModuleNotFoundError as error:
        raise InputError(f"{sys.executable} has no {error.name}. docs/gpu.md says what to install.") from error
    minutes = minutes or (MINUTES_ON_ONE_GPU if len(machine["gpus"]) == 1 else MINUTES_OTHERWISE)
    report = {
        "format_version": FORMAT_VERSION,
        "rehearsal": device == "cpu",
        "device": device,
        "started": now.isoformat(timespec="seconds"),
        "limit_s": 60 * minutes,
        "machine": machine,
    }
    subject = "the rehearsal on the CPU" if device == "cpu" else f"the check on {', '.join(machine['gpus'])}"
    print(f"{subject} takes at most {minutes:g} minutes, and writes {path}", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        has_passed = run_stages([stage(device, Path(folder, stage.name)) for stage in STAGES], report, path, started)
    print(f"{subject} {report['status']}; see {path}")
    return 0 if has_passed else 1


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses, at small sizes")
    parser.add_argument("--minutes", type=float, help="the time limit: by default 9 on one GPU, else 20")
    parser.add_argument("--output", type=Path, help="the JSON file: by default a new one in outputs/check-gpu")
    options = parser.parse_args(arguments)
    if options.minutes is not None and not 0 < options.minutes < 10**6:
        parser.error("--minutes must be above 0 and below a million")
    try:
        return check(options.device, options.minutes, options.output and options.output.expanduser())
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


def stop(number, frame):
    """Unwind, which ends the running stage and completes the report. make repeats the signal, so ignore the rest."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    sys.exit(stop_status(number))


if __name__ == "__main__":
    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    sys.exit(main())
