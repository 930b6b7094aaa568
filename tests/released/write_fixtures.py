"""Write a release's fixtures. Run it once, with that release's package first on the path, in an empty folder:

PYTHONPATH=RELEASE_CHECKOUT:THIS_REPOSITORY python -m tests.released.write_fixtures COMMIT
"""

import importlib
import json
import shutil
import sys
import tarfile
from pathlib import Path

import lerobot_like
from lerobot_like.scripts.cli import VERBS, main
from tests.released.flags import flag_table
from tests.released.pinned_runs import ALOHA, PINNED, train_flags

CURVES = ("loss", "grad_norm", "lr")


def first_actions(run, n_steps=5):
    """What the policy does with the dataset's first frames, or online with a pendulum's first observation."""
    import torch

    policy = lerobot_like.load_policy(run)
    policy.reset([0])
    if "online" in str(run):
        frames = [{"observation.state": torch.tensor([0.6, 0.8, -1.0])}] * n_steps
    else:
        dataset = lerobot_like.load_dataset(Path(run).parent / "dataset", cache=False)
        frames = [dataset[50 * step] for step in range(n_steps)]
    return [policy.select_action({key: value[None] for key, value in frame.items()})[0].tolist() for frame in frames]


def curves(run):
    rows = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return {name: [row[name] for row in rows] for name in CURVES}


def config_class(verb):
    """The dataclass of a verb's flags: the third argument of its `run_command`."""
    module, seen = importlib.import_module(f"lerobot_like.scripts.{verb}"), []
    original, module.run_command = module.run_command, lambda *arguments: seen.append(arguments[2])
    try:
        module.main([])
    finally:
        module.run_command = original
    return seen[0]


def write(commit):
    def run(*arguments):
        assert main(list(arguments)) == 0

    run("record", *ALOHA.split(), "--n_episodes=3", "--output_dir=dataset")
    expected = {}
    for name in PINNED:
        run("train", *train_flags(name), f"--output_dir=full/{name}")
        run("train", *train_flags(name), "--steps=4")
        expected[name] = {"curves": curves(f"full/{name}"), "actions_at_step_4": first_actions(name)}
    shutil.copytree(Path(lerobot_like.__file__).parents[1] / "examples", "examples")

    folder = Path(__file__).with_name(commit)
    folder.mkdir(exist_ok=True)
    with tarfile.open(folder / "files.tar.xz", "w:xz") as archive:
        for name in "dataset", *PINNED, "examples":
            archive.add(name)
    flags = {f"{verb} {flag}": entry for verb in VERBS for flag, entry in flag_table(config_class(verb)).items()}
    for name, table in {"expected": expected, "flags": flags}.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()]
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(sys.argv[1])
