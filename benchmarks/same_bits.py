"""Check that this checkout writes the same bits as an earlier commit does on this machine.

python -m benchmarks.same_bits [--commit=6a73b72] [--folder=outputs/same_bits]

The earlier commit's results are kept in the folder, and reused.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
RELEASED = REPOSITORY / "tests/released"
TIMINGS = {"samples_per_s", "data_wait_s", "eval_s"}
NOT_COMPARED = {"report.html", "checksums.json", ".lock"}  # The second covers files that hold paths.


def run_pinned(package: Path, folder: Path) -> None:
    shutil.rmtree(partial := folder.with_suffix(".partial"), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
    with tarfile.open(RELEASED / "6a73b72/files.tar.xz") as archive:
        archive.extractall(partial, [each for each in archive if each.name.startswith("dataset")], filter="data")
    variables = {"PYTHONPATH": str(package), "LEROBOT_LIKE_CACHE": str(partial / ".cache"), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, RELEASED / "pinned_runs.py"]
    subprocess.run(command, cwd=partial, env=os.environ | variables, stdout=subprocess.DEVNULL, check=True)
    shutil.rmtree(partial / ".cache")
    partial.rename(folder)


def leaves(value: object, where: str = "") -> dict[str, object]:
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict) or not value:
        return {where: value}
    return {
        path: leaf
        for key, item in value.items()
        if key not in TIMINGS | {"command", "versions"}
        for path, leaf in leaves(item, f"{where}/{key}").items()
    }


def contents(folder: Path) -> dict[str, object]:
    """Each file's bytes, or for JSON each of its values."""
    found: dict[str, object] = {}
    for path in [path for path in folder.rglob("*") if path.is_file() and path.name not in NOT_COMPARED]:
        name = str(path.relative_to(folder))
        if path.suffix in (".json", ".jsonl"):
            text = path.read_text().replace(str(folder.with_suffix(".partial")), "")
            found |= leaves(json.loads(text) if path.suffix == ".json" else [*map(json.loads, text.splitlines())], name)
        else:
            found[name] = path.read_bytes()
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="6a73b72")
    parser.add_argument("--folder", type=Path, default=Path("outputs/same_bits"))
    options = parser.parse_args()
    folder = options.folder.resolve()
    earlier, source = folder / options.commit, folder / f"{options.commit}-source"
    if not earlier.exists():
        source.mkdir(parents=True, exist_ok=True)
        archive = subprocess.run(["git", "archive", options.commit], cwd=REPOSITORY, capture_output=True, check=True)
        subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
        run_pinned(source, earlier)
    run_pinned(REPOSITORY, now := folder / f"now-{REPOSITORY.name}")
    before, after = contents(earlier), contents(now)
    changed = [name for name, value in before.items() if name not in after or after[name] != value]
    print(*(f"differs: {name}" for name in changed[:40]), sep="\n")
    print(f"{len(before) - len(changed)} of {len(before)} files and values are the same as at {options.commit}")
    return 1 if changed else 0


if __name__ == "__main__":
    sys.exit(main())
