"""Exports. With LERENAME_MAP_PYTHON set, LeRobot itself runs them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lerobot_like import InputError, load_policy
from lerobot_like.policies.lerobot.export import export_policy
from tests.helpers import read_json, refusal, run_here, tiny_policy, train_toy, write_dataset
from tests.policies.lerobot_reference import run_in_lerobot, select_actions

STATE = {"observation.state": [3]}
ENV_STATE = {"observation.environment_state": [4]}
CAMERAS = {"observation.images.a": [3, 48, 80], "observation.images.b": [3, 48, 80]}
RESNET = {"vision_backbone": "resnet18"}
RENAME_MAP = {"observation.images.wrist_cam": "observation.images.front", "observation.joints": "observation.state"}
TRAINED = {
    "act": ["--policy.vision_backbone=resnet18"],
    "diffusion": ["--policy.vision_backbone=resnet18", "--policy.noise_scheduler_type=DDIM", "--ema.decay=0.5"],
    "tdmpc": ["--policy.use_mpc=false"],
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each policy, trained on renamed and resized data with a constant column, and exported."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("trained")

    def with_the_robots_keys(row):
        row["observation.joints"] = np.float32([*row.pop("observation.state")[:2], 7])
        return row

    data = write_dataset(root / "data", [9, 14], cameras=[("wrist_cam", (90, 120))], edit=with_the_robots_keys)
    for kind, flags in TRAINED.items():
        data_flags = [f"--rename_map={RENAME_MAP}", "--dataset.resize=[40,40]", "--optimizer.lr=1e-3"]
        train_toy(data, root / kind, *flags, *data_flags, "--steps=3", "--batch_size=4", policy=kind)
        assert run_here("export", f"--policy.path={root / kind}", f"--output_dir={root / kind}/exported") == 0
        observations = {
            "observation.images.wrist_cam": torch.randint(256, (6, 3, 3, 90, 120), dtype=torch.uint8),
            "observation.joints": torch.randn(6, 3, 3) + torch.tensor([0, 0, 7]),
        }
        if kind == "diffusion":
            observations["noise"] = torch.randn(3, 8, 2)
        save_file(observations, root / kind / "observations.safetensors")
    return root


@pytest.mark.slow
@pytest.mark.parametrize("kind", TRAINED)
def test_an_export_reads_back_and_acts_the_same_on_raw_frames(trained, kind):
    observations = load_file(trained / kind / "observations.safetensors")
    expected = select_actions(load_policy(trained / kind), observations)
    torch.testing.assert_close(
        select_actions(load_policy(trained / kind / "exported"), observations), expected, rtol=0, atol=1e-4
    )
    if kind != "tdmpc":  # LeRobot's commands would drop a renaming.
        assert "observation.images.wrist_cam" in read_json(trained / kind / "exported/config.json")["input_features"]


@pytest.mark.slow
def test_lerobot_runs_trained_exports_on_raw_frames(lerobot_python, trained):
    run_in_lerobot(lerobot_python, [trained / kind for kind in TRAINED])
    for kind in TRAINED:
        ours = select_actions(load_policy(trained / kind), load_file(trained / kind / "observations.safetensors"))
        theirs = load_file(trained / kind / "actions.safetensors")["action"]
        print(kind, (ours - theirs).abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 if kind == "diffusion" else 1e-4)


@pytest.mark.parametrize(
    ("kind", "inputs", "settings", "named"),
    [
        ("act", STATE | CAMERAS, {}, "vision_backbone=light"),
        ("act", STATE, {}, "neither a camera nor"),
        ("diffusion", ENV_STATE, {}, "without observation.state"),
        ("diffusion", STATE | ENV_STATE, {"horizon": 6}, "horizon=6"),
        ("diffusion", STATE | CAMERAS | {"observation.images.c": [3, 20, 20]}, RESNET, "different sizes"),
        ("diffusion", STATE | ENV_STATE, {"denoiser": "mlp"}, "denoiser=mlp"),
        ("flow", STATE | ENV_STATE, {}, "type=flow"),
        ("act", {"observation.state": [2]} | ENV_STATE, {"use_relative_actions": True}, "use_relative_actions"),
        ("tdmpc", STATE | CAMERAS, {}, "several cameras.*not square"),
        ("tdmpc", STATE, {"rename_map": {"state": "observation.state"}}, "the key state"),
    ],
)
def test_what_lerobot_cannot_express_is_refused_by_name(tmp_path, kind, inputs, settings, named):
    with pytest.raises(InputError, match=named):
        export_policy(tiny_policy(kind, inputs, **settings), tmp_path / "exported")
    assert not list(tmp_path.iterdir())


def test_an_export_overwrites_nothing(tmp_path, capsys):
    export_policy(tiny_policy("tdmpc", STATE), tmp_path / "exported")
    flags = f"--policy.path={tmp_path}/exported", f"--output_dir={tmp_path}/exported"
    assert "already holds" in refusal(capsys, "export", *flags)
