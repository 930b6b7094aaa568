"""One all-reduce across devices, in processes that start as a job's do. This module is also their program."""

import dataclasses
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Any

from lerobot_like.backends.config import BackendConfig
from lerobot_like.runtime.stop import StopRequest
from lerobot_like.scripts.common.command import Job, run_command
from lerobot_like.scripts.common.help import Usage
from lerobot_like.utils.settings import build

_CONNECT_TIMEOUT_S = 60
_STALL_TIMEOUT_S = 2 * _CONNECT_TIMEOUT_S


@dataclass(frozen=True)
class CollectiveConfig:
    num_processes: int = 1
    device: str = "cuda"
    backend: BackendConfig = field(default_factory=BackendConfig)


def collective_problem(n_processes: int, device: str) -> str | None:
    """Return None if the all-reduce works, or else a message that names the ranks and the settings to try."""
    flags = [f"--num_processes={n_processes}", f"--device={device}"]
    flags += [f"--backend.connect_timeout_s={_CONNECT_TIMEOUT_S}", f"--backend.timeout_s={_STALL_TIMEOUT_S}"]
    result = subprocess.run([sys.executable, "-m", __name__, *flags], capture_output=True, text=True)
    if result.returncode == 0:
        return None
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    return errors[0].removeprefix("error: ") if errors else f"its process ended with status {result.returncode}"


def prepare(flags: dict[str, Any]) -> Job:
    config = build(CollectiveConfig, flags)

    def work() -> None:
        from lerobot_like.backends.factory import watched_devices

        backend = dataclasses.replace(config.backend, type="local_sgd")  # A plain process group, with no extra.
        with watched_devices(backend, config.device, StopRequest()):
            pass  # Opening the group has done the all-reduce.

    return Job(work, config.num_processes)


if __name__ == "__main__":
    sys.exit(run_command("diagnostics.collective", None, CollectiveConfig, {}, prepare, Usage(flags=[], examples={})))
