"""Access to the Hugging Face Hub, through `huggingface_hub` with its own cache, token and HF_* variables."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from lerobot_like.errors import InputError, RunError, first_line
from lerobot_like.utils import heartbeat, retry

T = TypeVar("T")

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)


def is_repo_id(text: str) -> bool:
    """Return whether `text` has the form OWNER/NAME or OWNER/NAME@REVISION."""
    return bool(_REPO_ID.fullmatch(text))


@contextmanager
def transferring(activity: str = "downloading", bars: bool = True) -> Iterator[None]:
    """A Hub transfer, during which the watchdog expects no heartbeat. The client's `bars` would flood a log file."""
    shows_bars = bars and sys.stderr.isatty()
    with nullcontext() if shows_bars else _without_bars(), heartbeat.activity(activity, heartbeat.Liveness.ALWAYS):
        yield


@contextmanager
def _without_bars() -> Iterator[None]:
    """The setting is the whole process's. Whoever turns the bars off turns them on again."""
    from huggingface_hub import utils

    were_on = not utils.are_progress_bars_disabled()
    if were_on:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if were_on:
            utils.enable_progress_bars()


def request(work: Callable[[], T], name: str, activity: str = "downloading") -> T:
    """Return `work()`, waiting out the Hub's rate limit. Any other failure is raised at once."""
    with transferring(activity):
        return retry.retrying(work, name, retry.is_rate_limit)


def download(repo_id: str, repo_type: str, wanted: list[str], unwanted: list[str] | None = None) -> Path:
    """Download the files that match `wanted` and not `unwanted`, unless cached, and return the snapshot's folder."""
    from huggingface_hub import snapshot_download

    name, _, revision = repo_id.partition("@")
    options: Any = {"revision": revision or None, "allow_patterns": wanted, "ignore_patterns": unwanted}
    try:
        folder = request(lambda: snapshot_download(name, repo_type=repo_type, **options), repo_id)
    except RunError:
        raise
    except Exception as error:  # The client raises many exception types, which differ between its versions.
        raise InputError(
            f"{repo_id} does not exist here, and cannot be downloaded from the Hub: {first_line(error)}. Check the "
            "path or the id; for a private repository, run: hf auth login"
        ) from error
    return Path(folder)
