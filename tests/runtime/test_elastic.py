import subprocess
import sys

import pytest

from lerobot_like import InputError
from lerobot_like.runs.folder import RunFolder
from lerobot_like.runtime import nccl
from lerobot_like.runtime.elastic import ElasticJob, parse_torchrun


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--nnodes=2:3 --rdzv_backend=c10d --rdzv_endpoint=head:500", ("head", 500)),
        ("--nnodes 1:4 --rdzv-backend c10d --rdzv-endpoint head", ("head", 29400)),
        ("--nnodes=2:3 --rdzv-backend=c10d --rdzv-endpoint=[::1]:500", ("::1", 500)),
        ("--nnodes=2:3 --rdzv-backend=c10d --rdzv-endpoint=[::1]", ("::1", 29400)),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=head:500", None),
        ("--nnodes=2:3 --rdzv-backend=etcd --rdzv-endpoint=head:500", None),
        ("--nnodes=2:3 --rdzv-backend=c10d --rdzv-endpoint=/shared/file --rdzv-conf=store_type=file", None),
        ("--standalone --nnodes", None),
    ],
)
def test_an_elastic_job_is_recognised_from_torchruns_command_line(options, expected):
    command = f"python torchrun {options} -m lerobot_like.scripts.train --steps=3".split()
    assert parse_torchrun(command, "id") == (expected and ElasticJob(*expected, "id"))


def test_only_the_same_elastic_job_takes_over_a_lock_that_a_lost_host_holds(tmp_path):
    hold = (
        "import fcntl, sys; f = open(sys.argv[1], 'w'); fcntl.lockf(f, fcntl.LOCK_EX); f.write('head:1/a'); f.flush()"
    )
    script = f"{hold}; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script, tmp_path / ".lock"], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        for other in "", "head:1/b":
            with pytest.raises(InputError, match="another run is writing"):
                RunFolder(tmp_path).lock(other)
        RunFolder(tmp_path).lock("head:1/a").close()
        holder.kill()


@pytest.mark.parametrize(
    ("gpu", "driver", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", "535.183.01", True),
        ("NVIDIA GeForce RTX 4090", "550.40.07", False),
        ("NVIDIA GeForce RTX 4090", "580.65", False),
        ("NVIDIA GeForce RTX 4090", None, True),
        ("NVIDIA H100 80GB HBM3", "535.183.01", False),
    ],
)
def test_peer_to_peer_is_disabled_only_for_rtx_40_cards_on_old_drivers(tmp_path, monkeypatch, gpu, driver, expected):
    monkeypatch.setattr(nccl, "_DRIVER_FILE", tmp_path / "version")
    if driver:
        (tmp_path / "version").write_text(
            f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {driver}  Sun May 12 2024\n"
        )
    assert nccl.needs_p2p_disabled(gpu) is expected
