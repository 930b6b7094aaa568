"""Reading and writing safetensors files, which, unlike pickles, cannot run code."""

import os
import re
from pathlib import Path

import safetensors
import safetensors.torch

from lerobot_like.errors import InputError, first_line
from lerobot_like.features import Batch


def write_tensors(path: Path, tensors: Batch) -> None:
    try:
        safetensors.torch.save_file(tensors, path)
    except safetensors.SafetensorError as error:
        # Callers handle a full disk as an OSError, but safetensors gives the errno only in its message.
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes it readable by its owner only.


def read_tensors(path: Path) -> Batch:
    try:
        if not path.is_file():  # Reading a named pipe would block forever.
            raise OSError("there is no such file")
        return safetensors.torch.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}. Restore it, or use another checkpoint.") from error
