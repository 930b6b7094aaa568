"""NCCL settings that some GPUs need."""

import os
import re
from pathlib import Path

_DRIVER_FILE = Path("/proc/driver/nvidia/version")
_FIRST_SOUND_DRIVER = (550, 40, 7)  # Older ones claim peer-to-peer support on RTX 40 cards, and then hang.


def needs_p2p_disabled(gpu_name: str) -> bool:
    """Where the driver's version cannot be read, an RTX 40 card is assumed to need it, which costs only speed."""
    if "RTX 40" not in gpu_name:
        return False
    found = re.search(r"\s(\d{3,}(?:\.\d+)+)\s", _DRIVER_FILE.read_text()) if _DRIVER_FILE.is_file() else None
    return found is None or tuple(map(int, found[1].split("."))) < _FIRST_SOUND_DRIVER


def disable_p2p() -> None:
    """Turn off NCCL's peer-to-peer and InfiniBand transports, unless the user has set these variables."""
    os.environ.setdefault("NCCL_P2P_DISABLE", "1")
    os.environ.setdefault("NCCL_IB_DISABLE", "1")
