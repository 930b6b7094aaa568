"""Runs on data that the release misread, which must go on as they began. To write them, in an empty folder:

PYTHONPATH=RELEASE_CHECKOUT:THIS_REPOSITORY python -m tests.released.misread_runs
"""

import json
import tarfile
from pathlib import Path

import h5py
import numpy as np
import torch

import lerobot_like
from lerobot_like.scripts.cli import main
from tests.named_data import JOINTS, STATE, noise, write_joints, write_named
from tests.released import FIXTURES
from tests.released.pinned_runs import ACT

ARCHIVE = FIXTURES / "misread.tar.xz"
DEPTH = "observation.images.range"
# Each run's datasets, and its other flags.
RUNS = {
    "depth": ("with-depth", ["--dataset.resize=[16,16]"]),
    "joints": ("[one,two]", []),
    "quantiles": ("trigger", ["--policy.normalization_mapping.ACTION=QUANTILES"]),
    "renamed": ("parts", ["--rename_map={action.arm: action, action.hand: action}"]),
    "matrix": ("hdf5", []),
}


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def first_action(run):
    policy, generator = lerobot_like.load_policy(run), np.random.default_rng(0)
    features = policy.config.input_features
    observation = {key: generator.random((1, *feature.shape), np.float32) for key, feature in features.items()}
    return policy.select_action({key: torch.from_numpy(values) for key, values in observation.items()})[0].tolist()


def write_datasets():
    write_named(Path("with-depth"), cameras={DEPTH: ("gray12le", {"info": {"is_depth_map": True}})})
    write_joints(Path("one"), JOINTS)
    write_joints(Path("two"), JOINTS[::-1])
    action = noise(2, rows=400)
    action[:, 1] = np.isin(np.arange(400), [100, 101, 300])
    write_named(Path("trigger"), {STATE: noise(3, rows=400), "action": action})
    write_named(Path("parts"), {STATE: noise(3), "action.arm": noise(6), "action.hand": noise(1)})
    Path("hdf5").mkdir()
    with h5py.File("hdf5/episode_0.hdf5", "w") as file:
        file["observations/qpos"], file["observations/env_state"], file["action"] = noise(2, 7), noise(3), noise(2)


def write():
    write_datasets()
    expected = {}
    for name, (root, flags) in RUNS.items():
        train = ["train", *ACT.split(), f"--dataset.root={root}", *flags, "--policy.device=cpu", "--log_freq=1"]
        assert main([*train, "--steps=4", f"--output_dir=full/{name}"]) == 0
        assert main([*train, "--steps=2", f"--output_dir={name}"]) == 0
        expected[name] = {"losses": losses(f"full/{name}"), "action_at_step_2": first_action(name)}
    Path("expected.json").write_text(json.dumps(expected))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        for path in sorted(set(Path().iterdir()) - {Path("full")}):
            archive.add(path)


if __name__ == "__main__":
    write()
