"""The layout of a run's folder. Imports no torch."""

import fcntl
import importlib.metadata
import itertools
import json
import platform
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import IO, Any

from lerobot_like.errors import InputError, RunError
from lerobot_like.policies.locate import checkpoints_of
from lerobot_like.utils import files
from lerobot_like.utils.console import log
from lerobot_like.utils.settings import user_path

FORMAT_VERSION = 1
TRAIN_CONFIG_FILE = "train_config.json"
STATE_FOLDER = "training_state"
PROGRESS_FILE = "progress.json"
EVAL_FILE = "eval_info.json"
PREDICTIONS_FILE = "predictions.json"  # Of an offline evaluation.

_MAX_NAME_BYTES = 180  # A file's name holds 255, of which a time and a temporary suffix take some.
_PACKAGES = (
    *("lerobot_like", "torch", "numpy", "timm", "diffusers", "av", "accelerate", "deepspeed", "torch_xla"),
    *("gymnasium", "gym-aloha", "mujoco", "gym-pusht", "pymunk", "dm_control", "metaworld", "wandb"),
    *("sentence-transformers", "transformers", "tokenizers"),
)


def package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        for installed in importlib.metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    return versions


def default_output_dir(verb: str, name: str) -> Path:
    name = re.sub(r"[^\w.\u0300-\U0010ffff-]+", "_", name)[:100]  # `\w` alone lacks many alphabets' vowel signs.
    name = name.encode(errors="ignore")[:_MAX_NAME_BYTES].decode(errors="ignore")
    stem = Path("outputs", verb, f"{datetime.now():%Y-%m-%d/%H-%M-%S}_{name}")
    candidates = (stem.with_name(f"{stem.name}_{n}") if n > 1 else stem for n in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def choose_output_dir(asked: Path | None, verb: str, name: str, must_lack: tuple[str, ...]) -> Path:
    """Return a folder that can be written, and that holds nothing that matches the patterns in `must_lack`."""
    folder = asked or default_output_dir(verb, name)
    files.check_can_create(folder, "--output_dir")
    for pattern in must_lack:
        if found := files.finished_entries(folder, pattern):
            raise InputError(f"{folder} already holds {found[0].name}. Choose another --output_dir.")
    return folder


def find_runs(named: str | list[str]) -> list[Path]:
    """Return the folders that --runs names. A folder of runs or of evaluations stands for all that it holds."""

    def holds_results(folder: Path) -> bool:
        return RunFolder(folder).holds_run() or (folder / EVAL_FILE).is_file()

    def natural_order(folder: Path) -> list[int | str]:
        return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", folder.name))]

    found = []
    for folder in map(user_path, [named] if isinstance(named, str) else named):
        inside = [] if holds_results(folder) else filter(holds_results, files.finished_entries(folder))
        if not (runs := sorted(inside, key=natural_order)) and not holds_results(folder):
            raise InputError(f"{folder} holds no run. Set --runs to the --output_dir of `train`, `eval` or `sweep`.")
        found += runs or [folder]
    return found


class RunFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.info = root / "run.json"
        self.metrics = root / "metrics.jsonl"
        self.checkpoints = root / "checkpoints"
        self.evaluations = root / "eval"
        self.predictions = root / "validation.json"
        self.report = root / "report.html"
        # A long run asks for these after every evaluation, so each file or line is parsed only once.
        self._parsed_evaluations: dict[int, dict[str, Any]] = {}
        self._parsed_metrics: list[dict[str, Any]] = []
        self._parsed_metrics_bytes = 0
        self._parsing = threading.Lock()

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
                f"{self.root} already holds a run. Choose another --output_dir, or add --resume=auto to continue it."
            )

    def lock(self, job: str = "") -> IO[str]:
        """Keep other runs out until the returned file is closed, or this process ends.

        An elastic `job` takes the lock over from its own earlier attempt, since a lost host may never release it.
        """
        self.root.mkdir(parents=True, exist_ok=True)
        path = self.root / ".lock"
        if job and path.is_file() and path.read_text(errors="replace") == job:
            path.unlink()
        file = path.open("a")
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, loader workers do not inherit it.
        except (BlockingIOError, PermissionError):
            file.close()
            raise InputError(
                f"another run is writing to {self.root}. Stop it, or choose another --output_dir."
            ) from None
        except OSError as error:
            log.warning(f"{self.root} cannot be locked ({error.strerror}), so take care that no other run uses it.")
        file.truncate(0)
        file.write(job)
        file.flush()
        return file

    def read_info(self) -> dict[str, Any]:
        return files.read_versioned(self.info, FORMAT_VERSION) if self.info.exists() else {}

    def write_predictions(self, content: dict[str, Any]) -> None:
        with self.writing(self.predictions):
            files.write_text(self.predictions, json.dumps({"format_version": FORMAT_VERSION, **content}))

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics.is_file():
            return []
        with self._parsing, self.metrics.open("rb") as file:
            file.seek(self._parsed_metrics_bytes)
            *lines, unfinished = file.read().split(b"\n")
            self._parsed_metrics += filter(None, map(_parse_row, lines))
            self._parsed_metrics_bytes = file.tell() - len(unfinished)
            return [*self._parsed_metrics, *filter(None, [_parse_row(unfinished)])]

    def read_evaluation(self, step: int) -> dict[str, Any] | None:
        path = self.evaluation(step) / EVAL_FILE
        return files.read_json(path) if path.is_file() else None

    def read_evaluations(self) -> dict[int, dict[str, Any]]:
        """Return each step's eval_info.json, in order. Only the last one keeps its "per_episode"."""
        with self._parsing:
            parsed = self._parsed_evaluations
            for folder in self.evaluations.glob("*"):
                if folder.name.isdecimal() and int(folder.name) not in parsed and (folder / EVAL_FILE).is_file():
                    parsed[int(folder.name)] = files.read_json(folder / EVAL_FILE)
            steps = sorted(parsed)
            for step in steps[:-1]:
                parsed[step].pop("per_episode", None)
                parsed[step].pop("failures", None)
            return {step: dict(parsed[step]) for step in steps}

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        """Turn a failed write into an error that names the newest valid checkpoint."""
        try:
            yield
        except OSError as error:
            safe = "".join(f" {newest} is valid." for newest in checkpoints_of(self.root)[-1:])
            raise RunError(
                f"cannot write {path}: {error.strerror or error}.{safe} Free some space, and run the same command with "
                "--resume=auto; --keep_last bounds what checkpoints use."
            ) from error

    def write_info(self, info: dict[str, Any]) -> None:
        files.write_json(self.info, {"format_version": FORMAT_VERSION, **info})

    def rewind_to(self, step: int) -> None:
        """Restore the folder to its state after `step`. What came later moves to superseded/, and is not lost."""
        for folder in self.root, self.checkpoints, self.evaluations:
            for unfinished in folder.glob(f".*{files.PARTIAL_SUFFIX}"):
                if unfinished.is_dir():
                    shutil.rmtree(unfinished, ignore_errors=True)
                else:
                    unfinished.unlink()
        numbered = [*self.checkpoints.glob("*"), *self.evaluations.glob("*")]
        later = [path for path in numbered if path.name.isdecimal() and int(path.name) > step]
        lines = self._lines()
        kept = [line for line in lines if (row := _parse_row(line)) and row["step"] <= step]
        if later or kept != lines:
            aside = next(path for n in itertools.count(1) if not (path := self.root / "superseded" / str(n)).exists())
            aside.mkdir(parents=True)
            for path in later:
                (aside / path.parent.name).mkdir(exist_ok=True)
                path.rename(aside / path.parent.name / path.name)
            files.write_text(aside / self.metrics.name, "".join(f"{line}\n" for line in lines[len(kept) :]))
            log.info(f"moved what came after step {step} to {aside}")
        files.write_text(self.metrics, "".join(f"{line}\n" for line in kept))
        self._parsed_evaluations, self._parsed_metrics, self._parsed_metrics_bytes = {}, [], 0
        for link in self.checkpoints.glob("*"):
            if link.is_symlink() and not link.exists():
                link.unlink()
        self.link_last()

    def best_step(self) -> int | None:
        link = self.checkpoints / "best"
        name = link.readlink().name if link.is_symlink() else ""
        return int(name) if name.isdecimal() else None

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


def _parse_row(line: str | bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        return row if isinstance(row["step"], int) else None
    except (ValueError, KeyError, TypeError, RecursionError):  # A kill can leave half a line.
        return None
