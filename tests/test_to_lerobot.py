"""Exports. With LEROBOT_PYTHON set, LeRobot itself runs them."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lerobot_like import InputError, load_policy
from lerobot_like.policies.lerobot.export import export_policy
from lerobot_like.policies.lerobot.names import lerobot_names
from tests.helpers import (
    REPOSITORY,
    random_batch,
    random_observation,
    read_json,
    refusal,
    run_apart,
    run_here,
    tiny_policy,
    train_toy,
    write_dataset,
)

STATE, OBJECTS = {"observation.state": [3]}, {"observation.environment_state": [4]}
CAMERAS = {"observation.images.a": [3, 48, 80], "observation.images.b": [3, 48, 80]}
RESNET = {"vision_backbone": "resnet18"}
DDIM = RESNET | {"noise_scheduler_type": "DDIM", "crop_is_random": False, "crop_shape": [41, 67]}
QUANTILES = {"normalization_mapping": {"STATE": "QUANTILES", "ENV": "QUANTILE10", "ACTION": "QUANTILES"}}
VARIANTS = {
    "act": ("act", STATE | OBJECTS | CAMERAS, RESNET),
    "act-quantiles": ("act", STATE | OBJECTS, QUANTILES | {"pre_norm": True}),
    "diffusion": ("diffusion", OBJECTS | CAMERAS | STATE, DDIM | {"down_dims": [8, 16, 24]}),
    "diffusion-other-options": (
        "diffusion",
        STATE | CAMERAS,
        DDIM
        | {"use_separate_rgb_encoder_per_camera": True, "use_group_norm": False, "use_film_scale_modulation": False}
        | {"resize_shape": [44, 90], "crop_ratio": 0.85, "prediction_type": "sample", "beta_schedule": "linear"}
        | {"do_mask_loss_for_padding": True, "n_obs_steps": 3, "kernel_size": 3, "gradient_checkpointing": True},
    ),
    "diffusion-keypoints": ("diffusion", STATE | OBJECTS, DDIM | {"n_obs_steps": 1, "clip_sample_range": 0.8}),
    "tdmpc": ("tdmpc", STATE | OBJECTS, {"use_mpc": False}),
    "tdmpc-camera": ("tdmpc", STATE | {"observation.image": [3, 48, 48]}, {"use_mpc": False, "q_ensemble_size": 2}),
}
ROBOT = {"observation.images.wrist_cam": "observation.images.front", "observation.joints": "observation.state"}
TRAINED = {
    "act": ["--policy.vision_backbone=resnet18"],
    "diffusion": ["--policy.vision_backbone=resnet18", "--policy.noise_scheduler_type=DDIM", "--ema.decay=0.5"],
    "tdmpc": ["--policy.use_mpc=false"],
}


def actions_of(policy, observations):
    extra = {"noise": observations["noise"]} if "noise" in observations else {}
    moments = [{key: values[step] for key, values in observations.items() if key != "noise"} for step in range(6)]
    policy.eval().reset()
    return torch.stack([policy.select_action(moment, **extra) for moment in moments])


def note_observations(folder, kind, moments):
    observations = {key: torch.stack([moment[key] for moment in moments]) for key in moments[0]}
    noise = {"noise": torch.randn(3, 8, 2)} if kind == "diffusion" else {}
    save_file(observations | noise, folder / "observations.safetensors")
    return observations | noise


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Each policy, trained on renamed and resized data with a constant column, and exported."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("trained")

    def as_the_robot_has_it(row):
        row["observation.joints"] = np.float32([*row.pop("observation.state")[:2], 7])
        return row

    data = write_dataset(root / "data", [9, 14], cameras=[("wrist_cam", (90, 120))], edit=as_the_robot_has_it)
    for kind, flags in TRAINED.items():
        shaping = [f"--rename_map={ROBOT}", "--dataset.resize=[40,40]", "--optimizer.lr=1e-3"]
        train_toy(data, root / kind, *flags, *shaping, "--steps=3", "--batch_size=4", policy=kind)
        assert run_here("export", f"--policy.path={root / kind}", f"--output_dir={root / kind}/exported") == 0
        pictures = torch.randint(256, (6, 3, 3, 90, 120), dtype=torch.uint8)
        joints = torch.randn(6, 3, 3) + torch.tensor([0, 0, 7])
        note_observations(
            root / kind, kind, [dict(zip(ROBOT, pair, strict=True)) for pair in zip(pictures, joints, strict=True)]
        )
    return root


@pytest.mark.parametrize("kind", TRAINED)
def test_an_export_reads_back_and_acts_the_same_on_raw_frames(trained, kind):
    observations = load_file(trained / kind / "observations.safetensors")
    expected = actions_of(load_policy(trained / kind), observations)
    torch.testing.assert_close(
        actions_of(load_policy(trained / kind / "exported"), observations), expected, rtol=0, atol=1e-4
    )
    if kind != "tdmpc":  # LeRobot's commands would drop a renaming.
        assert "observation.images.wrist_cam" in read_json(trained / kind / "exported/config.json")["input_features"]


def test_lerobot_runs_trained_exports_on_raw_frames(trained, lerobot_python):
    run_apart([lerobot_python, REPOSITORY / "tests/in_lerobot.py", *(trained / kind for kind in TRAINED)])
    for kind in TRAINED:
        ours = actions_of(load_policy(trained / kind), load_file(trained / kind / "observations.safetensors"))
        theirs = load_file(trained / kind / "actions.safetensors")["action"]
        print(kind, (ours - theirs).abs().max())
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3 if kind == "diffusion" else 1e-4)


def test_actions_losses_and_gradients_are_lerobots(tmp_path, lerobot_python):
    cases = {}
    for name, (kind, inputs, settings) in VARIANTS.items():
        policy = tiny_policy(kind, inputs, **settings)
        for statistic in policy.normalizer.buffers():
            statistic += 0.3 * torch.rand_like(statistic)
        export_policy(policy, tmp_path / name / "exported")
        observations = note_observations(tmp_path / name, kind, [random_observation(policy) for _ in range(6)])
        cases[name] = policy, observations, random_batch(policy)
        save_file(cases[name][2], tmp_path / name / "batch.safetensors")
    run_apart([lerobot_python, REPOSITORY / "tests/in_lerobot.py", *(tmp_path / name for name in cases)])

    for name, (policy, observations, batch) in cases.items():
        actions = load_file(tmp_path / name / "actions.safetensors")["action"]
        torch.testing.assert_close(actions_of(policy, observations), actions, rtol=0, atol=1e-4, msg=name)
        theirs, names = load_file(tmp_path / name / "gradients.safetensors"), lerobot_names(policy)
        # In LeRobot's memory layout. Another rounds differently, which tips a few ReLUs and so moves the gradient.
        loss = policy.to(memory_format=torch.contiguous_format).train()(batch)["loss"]
        loss.backward()
        assert loss.item() == pytest.approx(theirs.pop("loss").item(), rel=1e-5), name
        ours = {names[key]: p.grad for key, p in policy.named_parameters() if p.grad is not None}
        assert ours.keys() == theirs.keys()
        gap = torch.nn.utils.get_total_norm([ours[key] - theirs[key] for key in ours])
        print(name, gap / torch.nn.utils.get_total_norm(theirs.values()))
        assert gap < 1e-3 * torch.nn.utils.get_total_norm(theirs.values()), name


@pytest.mark.parametrize(
    ("kind", "inputs", "settings", "named"),
    [
        ("act", STATE | CAMERAS, {}, "vision_backbone=light"),
        ("act", STATE, {}, "neither a camera nor"),
        ("diffusion", OBJECTS, {}, "without observation.state"),
        ("diffusion", STATE | OBJECTS, {"horizon": 6}, "horizon=6"),
        ("diffusion", STATE | CAMERAS | {"observation.images.c": [3, 20, 20]}, RESNET, "different sizes"),
        ("tdmpc", STATE | CAMERAS, {}, "several cameras.*not square"),
        ("tdmpc", STATE, {"rename_map": {"state": "observation.state"}}, "the key state"),
    ],
)
def test_what_lerobot_cannot_express_is_refused_by_name(tmp_path, kind, inputs, settings, named):
    with pytest.raises(InputError, match=named):
        export_policy(tiny_policy(kind, inputs, **settings), tmp_path / "exported")
    assert not list(tmp_path.iterdir())


def test_an_export_overwrites_nothing(trained, capsys):
    flags = f"--policy.path={trained}/tdmpc", f"--output_dir={trained}/tdmpc/exported"
    assert "already holds" in refusal(capsys, "export", *flags)
