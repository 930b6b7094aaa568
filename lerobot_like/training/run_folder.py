"""The layout of a run's folder. Imports no torch."""

import fcntl
import itertools
import json
import re
import shutil
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from lerobot_like import console, files
from lerobot_like.errors import InputError
from lerobot_like.policies.locate import checkpoints_of

FORMAT_VERSION = 1
TRAIN_CONFIG_FILE = "train_config.json"
STATE_FOLDER = "training_state"


def default_output_dir(verb: str, name: str) -> Path:
    stem = Path("outputs", verb, f"{datetime.now():%Y-%m-%d/%H-%M-%S}_" + re.sub(r"[^\w.-]+", "_", name)[:100])
    candidates = (stem.with_name(f"{stem.name}_{n}") if n > 1 else stem for n in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def choose_output_dir(asked: Path | None, verb: str, name: str, must_lack: tuple[str, ...]) -> Path:
    """A folder that can be written, and holds nothing that matches the patterns in `must_lack`."""
    folder = asked or default_output_dir(verb, name)
    files.check_can_create(folder, "--output_dir")
    for pattern in must_lack:
        for found in files.whole_entries(folder, pattern):
            raise InputError(f"{folder} already holds {found.name}. Choose another --output_dir.")
    return folder


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.info = root / "run.json"
        self.metrics = root / "metrics.jsonl"
        self.checkpoints = root / "checkpoints"
        self.evaluations = root / "eval"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"{step:06d}"

    def evaluation(self, step: int) -> Path:
        return self.evaluations / f"{step:06d}"

    def holds_run(self) -> bool:
        return any(path.exists() for path in (self.info, self.metrics, self.checkpoints, self.evaluations))

    def check_usable(self, may_hold_run: bool) -> None:
        files.check_can_create(self.root, "--output_dir")
        if self.holds_run() and not may_hold_run:
            raise InputError(
                f"{self.root} already holds a run. Choose another --output_dir, or add --resume=auto to go on with it."
            )

    def lock(self) -> IO[str]:
        """Keep other runs out until the returned file is closed, or this process ends."""
        self.root.mkdir(parents=True, exist_ok=True)
        file = (self.root / ".lock").open("a")
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, loader workers do not inherit it.
        except (BlockingIOError, PermissionError):
            file.close()
            raise InputError(
                f"another run is writing to {self.root}. Stop it, or choose another --output_dir."
            ) from None
        except OSError as error:
            console.warn(f"{self.root} cannot be locked ({error.strerror}), so take care that no other run uses it.")
        return file

    def read_info(self) -> dict[str, Any]:
        return files.read_versioned(self.info, FORMAT_VERSION) if self.info.exists() else {}

    def write_info(self, info: dict[str, Any]) -> None:
        files.write_json(self.info, {"format_version": FORMAT_VERSION, **info})

    def rewind_to(self, step: int) -> None:
        """Make the folder what it was after `step`. What came later is moved aside, not lost."""
        for folder in self.checkpoints, self.evaluations:
            for unfinished in folder.glob(f".*{files.PARTIAL_SUFFIX}"):
                shutil.rmtree(unfinished, ignore_errors=True)
        numbered = [*self.checkpoints.glob("*"), *self.evaluations.glob("*")]
        later = [path for path in numbered if path.name.isdecimal() and int(path.name) > step]
        lines = self.metrics.read_text(errors="replace").splitlines() if self.metrics.exists() else []
        kept = [line for line in lines if _is_logged_by(line, step)]
        if later or kept != lines:
            aside = next(path for n in itertools.count(1) if not (path := self.root / "superseded" / str(n)).exists())
            aside.mkdir(parents=True)
            for path in later:
                (aside / path.parent.name).mkdir(exist_ok=True)
                path.rename(aside / path.parent.name / path.name)
            files.write_text(aside / self.metrics.name, "".join(f"{line}\n" for line in lines[len(kept) :]))
            console.say(f"moved what came after step {step} to {aside}")
        files.write_text(self.metrics, "".join(f"{line}\n" for line in kept))
        self.link_last()

    def link_last(self) -> None:
        for newest in checkpoints_of(self.root)[-1:]:
            last, link = self.checkpoints / "last", self.checkpoints / ".last"
            if last.is_dir() and not last.is_symlink():  # A copy of the run that followed the link.
                last.rename(self.checkpoints / f"last-copied-{datetime.now():%Y%m%d-%H%M%S}")
            link.unlink(missing_ok=True)
            link.symlink_to(newest.name)
            link.replace(last)


def _is_logged_by(line: str, step: int) -> bool:
    try:
        return json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):  # Torn by a kill.
        return False
