"""The flags of a policy that can read language, and what it remembers of its encoder. Imports no torch."""

import json
import re
from dataclasses import dataclass, field

from lerobot_like.errors import InputError
from lerobot_like.features import KNOWN_TASK, Windows
from lerobot_like.policies.config import PolicyConfig
from lerobot_like.utils.files import MAX_JSON_BYTES
from lerobot_like.utils.settings import remembered, sparse_setting

MAX_EMBEDDING_DIM = 8192
MAX_TASKS = 200_000
_MAX_TASK_BYTES = MAX_JSON_BYTES // 2  # Of all sentences together, so that the checkpoint's JSON can be read back.


@dataclass(frozen=True)
class Language:
    """The revision of a policy's encoder, and the sentences that it was trained on."""

    name: str = ""  # As --policy.language_encoder gave it.
    location: str = ""  # OWNER/NAME@COMMIT, or an absolute path.
    digest: str = ""  # Of the encoder's files, wherever they lie.
    dim: int = remembered(1, at_least=1, at_most=MAX_EMBEDDING_DIM)
    tasks: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[0-9a-f]{16}", self.digest):  # It names a file in the cache.
            raise InputError("the policy's language.digest is not 16 hexadecimal digits. Restore its config.json.")
        if len(self.tasks) > MAX_TASKS:
            raise InputError(
                f"there are {len(self.tasks):,} distinct sentences, and a policy holds at most {MAX_TASKS:,}. "
                "Select fewer episodes."
            )
        if (size := len(json.dumps(self.tasks))) > _MAX_TASK_BYTES:
            raise InputError(
                f"the distinct sentences take {size / 2**20:.1f} MiB, and a policy holds at most "
                f"{_MAX_TASK_BYTES >> 20}. Select fewer episodes, or shorten the sentences."
            )


@dataclass(kw_only=True)
class LanguagePolicyConfig(PolicyConfig):
    """The base of the policies that can be told their task in words."""

    language_encoder: str | None = sparse_setting(
        None,
        "Condition on each frame's task through this frozen sentence encoder: a folder, or a hub id such as "
        "sentence-transformers/all-MiniLM-L6-v2.",
    )
    snap_to_known_task: bool | None = sparse_setting(
        None,
        "Read a new wording as the nearest sentence that was trained on. By default true, unless there were more "
        "sentences than the embedding has dimensions.",
    )
    language: Language | None = field(default=None, metadata={"hidden": True, "sparse": True})

    @property
    def uses_language(self) -> bool:
        return self.language_encoder is not None

    def task_window(self) -> Windows:
        """A sample is conditioned on the task of its own frame."""
        return {KNOWN_TASK: None} if self.uses_language else {}


def known_sentences(policy: PolicyConfig) -> list[str]:
    return policy.language.tasks if isinstance(policy, LanguagePolicyConfig) and policy.language else []
