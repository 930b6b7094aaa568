"""The Hugging Face hub, with its client's own cache, token and HF_* settings."""

import re
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from lerobot_like import pulse
from lerobot_like.errors import InputError, first_line

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


def is_repo_id(text: str) -> bool:
    """OWNER/NAME, perhaps with @REVISION."""
    return bool(_REPO_ID.fullmatch(text))


def transferring(activity: str = "downloading") -> AbstractContextManager:
    if not sys.stderr.isatty():  # The client's bars would fill a log file.
        from huggingface_hub.utils import disable_progress_bars

        disable_progress_bars()
    return pulse.doing(activity, pulse.Life.ALWAYS)


def download(repo_id: str, repo_type: str, wanted: list[str], unwanted: list[str] | None = None) -> Path:
    """The cached folder that holds the files matching `wanted`. What is there already is not fetched again."""
    from huggingface_hub import snapshot_download

    name, _, revision = repo_id.partition("@")
    try:
        with transferring():
            place: Any = {"repo_type": repo_type, "revision": revision or None}
            return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=unwanted, **place))
    except Exception as error:  # The client raises many kinds, which differ between its versions.
        raise InputError(
            f"{repo_id} does not exist here, and the hub does not give it either: {first_line(error)}. Check the "
            "path or the id; for a private repository, run: hf auth login"
        ) from error
