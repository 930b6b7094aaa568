"""The sentences that name tasks: one spelling for each, and the checks of those that a caller gives."""

import unicodedata
from collections.abc import Sequence
from typing import Any

from lerobot_like.errors import InputError
from lerobot_like.utils.text import plural

MAX_LENGTH = 10_000  # In characters. An encoder reads only the first few hundred tokens.
_MAX_LISTED, _MAX_QUOTED_LENGTH = 50, 120


def tidied(text: str) -> str:
    """Return `text` without the differences that no reader sees: spacing, and how an accent is encoded."""
    encodable = text.replace("\0", " ").encode(errors="replace").decode()
    return " ".join(unicodedata.normalize("NFC", encodable).split())


def checked(text: Any, where: str) -> str:
    """Return a tidied sentence, or raise an InputError that calls it `where`."""
    if not isinstance(text, str):
        raise InputError(f"{where} must be text, but is of type {type(text).__name__}.")
    if len(text) > MAX_LENGTH:
        raise InputError(f"{where} has {len(text):,} characters, and the limit is {MAX_LENGTH:,}. Shorten it.")
    if not (sentence := tidied(text)):
        raise InputError(f"{where} is an empty sentence. Say what the robot should do.")
    return sentence


def for_each_row(task: Any, n_rows: int, known: Sequence[str]) -> list[str]:
    """Return a sentence for each row, from an observation's `task`: a list of them, one for all rows, or None."""
    if task is None:
        if len(known) > 1:
            raise InputError(
                f"the policy was trained on {plural(len(known), 'task')}, but the observation has no 'task' to say "
                f"which to do. It knows {listed(known)}."
            )
        return [known[0]] * n_rows
    texts = task.tolist() if hasattr(task, "tolist") else task
    if not isinstance(texts, list | tuple):
        return [checked(texts, "the task")] * n_rows
    if len(texts) != n_rows:
        raise InputError(f"'task' has {plural(len(texts), 'text')} for a batch of {n_rows}. Give one for each row.")
    return [checked(text, f"the task of row {row}") for row, text in enumerate(texts)]


def quoted(sentence: str) -> str:
    return repr(sentence if len(sentence) <= _MAX_QUOTED_LENGTH else f"{sentence[:_MAX_QUOTED_LENGTH]}...")


def listed(sentences: Sequence[str], limit: int = _MAX_LISTED) -> str:
    text = ", ".join(map(quoted, sentences[:limit]))
    return f"{text} and {len(sentences) - limit:,} more" if len(sentences) > limit else text
