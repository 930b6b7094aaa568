"""An export's files. It imports no NumPy, so that checking flags stays quick."""

import os
from pathlib import Path

from lerobot_like.utils.settings import user_path

GRAPH_FILE = "policy.onnx"
DESCRIPTION_FILE = "policy.json"


def find_export(path: str | os.PathLike) -> Path | None:
    """Return the export's folder if `path` is one, or one of its two files."""
    path = user_path(path)
    folder = path.parent if path.name in (GRAPH_FILE, DESCRIPTION_FILE) else path
    return folder if (folder / GRAPH_FILE).exists() or (folder / DESCRIPTION_FILE).exists() else None
