"""The layout of a run's folder. Imports no torch."""

import fcntl
import itertools
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from lerobot_like import console, files
from lerobot_like.errors import InputError, RunError
from lerobot_like.policies.locate import checkpoints_of

FORMAT_VERSION = 1
TRAIN_CONFIG_FILE = "train_config.json"
STATE_FOLDER = "training_state"
EVAL_FILE = "eval_info.json"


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
        self.predictions = root / "validation.json"
        self.report = root / "report.html"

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

    def write_predictions(self, content: dict[str, Any]) -> None:
        with self.writing(self.predictions):
            files.write_text(self.predictions, json.dumps({"format_version": FORMAT_VERSION, **content}))

    def read_metrics(self) -> list[dict[str, Any]]:
        return [row for line in self._lines() if (row := _row(line))]

    def read_evaluations(self) -> dict[int, dict[str, Any]]:
        paths = [path for path in self.evaluations.glob(f"*/{EVAL_FILE}") if path.parent.name.isdecimal()]
        return dict(sorted((int(path.parent.name), files.read_json(path)) for path in paths if path.is_file()))

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Turns a disk's refusal into a message that says what is safe."""
        try:
            yield
        except OSError as error:
            safe = "".join(f" {newest} is whole." for newest in checkpoints_of(self.root)[-1:])
            raise RunError(
                f"cannot write {path}: {error.strerror or error}.{safe} Make room, and run the same command with "
                "--resume=auto; --keep_last bounds what checkpoints take."
            ) from error

    def write_info(self, info: dict[str, Any]) -> None:
        files.write_json(self.info, {"format_version": FORMAT_VERSION, **info})

    def rewind_to(self, step: int) -> None:
        """Make the folder what it was after `step`. What came later is moved aside, not lost."""
        for folder in self.root, self.checkpoints, self.evaluations:
            for unfinished in folder.glob(f".*{files.PARTIAL_SUFFIX}"):
                shutil.rmtree(unfinished, ignore_errors=True) if unfinished.is_dir() else unfinished.unlink()
        numbered = [*self.checkpoints.glob("*"), *self.evaluations.glob("*")]
        later = [path for path in numbered if path.name.isdecimal() and int(path.name) > step]
        lines = self._lines()
        kept = [line for line in lines if (row := _row(line)) and row["step"] <= step]
        if later or kept != lines:
            aside = next(path for n in itertools.count(1) if not (path := self.root / "superseded" / str(n)).exists())
            aside.mkdir(parents=True)
            for path in later:
                (aside / path.parent.name).mkdir(exist_ok=True)
                path.rename(aside / path.parent.name / path.name)
            files.write_text(aside / self.metrics.name, "".join(f"{line}\n" for line in lines[len(kept) :]))
            console.say(f"moved what came after step {step} to {aside}")
        files.write_text(self.metrics, "".join(f"{line}\n" for line in kept))
        for link in self.checkpoints.glob("*"):
            if link.is_symlink() and not link.exists():
                link.unlink()
        self.link_last()

    def link_last(self) -> None:
        for newest in checkpoints_of(self.root)[-1:]:
            self.link("last", newest)

    def link(self, name: str, checkpoint: Path) -> None:
        path, link = self.checkpoints / name, self.checkpoints / f".{name}"
        if path.is_dir() and not path.is_symlink():  # A copy of the run that followed the link.
            path.rename(self.checkpoints / f"{name}-copied-{datetime.now():%Y%m%d-%H%M%S}")
        link.unlink(missing_ok=True)
        link.symlink_to(checkpoint.name)
        link.replace(path)

    def _lines(self) -> list[str]:
        return self.metrics.read_text(errors="replace").splitlines() if self.metrics.is_file() else []


def _row(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        return row if isinstance(row["step"], int) else None
    except (ValueError, KeyError, TypeError, RecursionError):  # Torn by a kill.
        return None
