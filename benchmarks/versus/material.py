"""The datasets and published-size policies that both sides are given. The weights are seeded and random."""

import json
import os
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import torch

from lerobot_like import load_dataset
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.lerobot.export import export_policy
from lerobot_like.scripts import cli
from lerobot_like.utils.settings import build

DATA = Path(os.environ.get("LEROBOT_LIKE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
TOP = "observation.images.top"


def two_cameras(source, folder):
    """Copy a dataset, and add its video again under a second camera key."""
    second = TOP.replace("top", "side")
    shutil.copytree(source, folder, copy_function=shutil.copyfile)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755)
    shutil.copytree(folder / "videos" / TOP, folder / "videos" / second)
    info, stats = (json.loads((folder / "meta" / name).read_text()) for name in ("info.json", "stats.json"))
    info["features"][second], stats[second] = info["features"][TOP], stats[TOP]
    for name, content in ("info.json", info), ("stats.json", stats):
        (folder / "meta" / name).write_text(json.dumps(content))
    for path in folder.glob("meta/episodes/*/*.parquet"):
        table = pq.read_table(path)
        for name in [name for name in table.schema.names if TOP in name]:
            table = table.append_column(name.replace(TOP, second), table[name])
        pq.write_table(table, path)


def export(kind, data, keys, folder, **settings):
    dataset = load_dataset(data, cache=False)
    config = build(PolicyConfig, {"type": kind, **settings})
    config = config.fitted_to({key: dataset.features[key] for key in (*keys, "observation.state", "action")}, "data")
    torch.manual_seed(0)
    policy = config.make()
    policy.normalizer.set_stats(dataset.stats(config.features, use_imagenet_stats=True))
    export_policy(policy, folder)


def make(folder):
    aloha = DATA / "lerobot-written" / "v30-aloha-transfer-cube"
    if not aloha.is_dir():
        sys.exit(f"there is no {aloha}. Set LEROBOT_LIKE_TEST_DATA.")
    (folder / "aloha").symlink_to(aloha.resolve())
    two_cameras(aloha, folder / "two_cameras")
    zarr, episodes = DATA / "recorded" / "pusht_cchi_v7_replay.zarr", f"--dataset.episodes={list(range(20))}"
    for name, flags in ("pusht", []), ("keypoints", ["--dataset.cameras=[]"]):
        assert cli.main(["convert", f"--dataset.root={zarr}", episodes, f"--output_dir={folder / name}", *flags]) == 0
    export("act", aloha, [TOP], folder / "act")
    export("diffusion", folder / "pusht", ["observation.image"], folder / "diffusion")
    export("tdmpc", folder / "keypoints", ["observation.environment_state"], folder / "tdmpc")


if __name__ == "__main__":
    make(Path(sys.argv[1]))
