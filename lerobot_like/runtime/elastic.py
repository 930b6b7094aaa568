"""Recognising an elastic torchrun job, whose hosts may come and go. Imports no torch."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

SHARED_STORE_VARIABLE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
_DEFAULT_PORT = 29400  # The c10d rendezvous's.


@dataclass(frozen=True)
class ElasticJob:
    host: str  # Of torchrun's rendezvous store, which outlives every rank.
    port: int
    run_id: str

    def __str__(self) -> str:
        return f"{self.host}:{self.port}/{self.run_id}"


def elastic_job() -> ElasticJob | None:
    """Return the job, if `torchrun --nnodes=MIN:MAX --rdzv_backend=c10d` has started this process.

    torchrun does not tell its workers where its rendezvous is, so this reads its command line. That needs Linux.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    try:
        command = Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace").split("\0")
    except OSError:
        return None
    return parse_torchrun(command, os.environ["TORCHELASTIC_RUN_ID"])


def parse_torchrun(command: list[str], run_id: str) -> ElasticJob | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in "nnodes", "rdzv_backend", "rdzv_endpoint", "rdzv_conf":
        spellings = {f"--{name}", f"--{name.replace('_', '-')}"}
        parser.add_argument(*spellings, dest=name, default=os.environ.get(f"PET_{name.upper()}", ""))
    try:
        options, _ = parser.parse_known_args(command)
    except argparse.ArgumentError:
        return None
    if ":" not in options.nnodes or options.rdzv_backend != "c10d" or "store_type=file" in options.rdzv_conf:
        return None
    host, _, port = options.rdzv_endpoint.rpartition(":")
    if not port.isdecimal():
        host, port = options.rdzv_endpoint, str(_DEFAULT_PORT)
    return ElasticJob(host.strip("[]") or "localhost", int(port), run_id) if int(port) else None
