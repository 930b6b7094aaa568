"""The note that `record` stores beside LeRobot's own metadata, to say how a dataset was recorded."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lerobot_like.envs.config import EnvConfig
from lerobot_like.utils import files
from lerobot_like.utils.settings import build, to_dict

RECORDING_FILE = "meta/recording.json"
_FORMAT_VERSION = 1
_EXPERTS_VERSION = 1  # Raise it when the same settings would give other episodes, so that none are reused.


@dataclass
class Recording:
    env: EnvConfig
    seeds: list[int]  # One for each episode.
    failed_seeds: list[int]

    @property
    def seed_span(self) -> tuple[int, int]:
        tried = self.seeds + self.failed_seeds
        return min(tried), max(tried)

    def write(self, root: Path) -> None:
        files.write_json(root / RECORDING_FILE, {"format_version": _FORMAT_VERSION, **to_dict(self)})


def cached_recording(env: EnvConfig, record_settings: dict[str, Any]) -> Path:
    """Return the folder in the cache that holds, or will hold, the demonstrations for these settings."""
    settings = json.dumps([_EXPERTS_VERSION, to_dict(env), record_settings], sort_keys=True)
    n_tasks = len(env.task_names())
    name = f"{n_tasks}-tasks" if n_tasks > 1 and "," in env.task else env.task  # A list could outgrow a file's name.
    return files.cache_home() / "recordings" / f"{name}-{hashlib.sha256(settings.encode()).hexdigest()[:12]}"


def parse_recording(content: dict[str, Any], source: str) -> Recording:
    return build(Recording, files.without_version(content, source, _FORMAT_VERSION), f"{RECORDING_FILE}:")
