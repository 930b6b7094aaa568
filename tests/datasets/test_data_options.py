"""Formats side by side, several datasets, augmentation, validation, `inspect` and `convert`."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

from lerobot_like import load_dataset, load_policy
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import ImageTransformsConfig
from lerobot_like.datasets.io.store import open_store
from lerobot_like.datasets.sampling import augment
from lerobot_like.envs import EnvConfig
from lerobot_like.envs.recording import Recording
from lerobot_like.policies import DiffusionConfig
from lerobot_like.recording import read_recording
from lerobot_like.training.data_loader import BatchBuilder
from lerobot_like.utils.settings import build
from tests import handmade
from tests.datasets import test_faults as faults
from tests.handmade import CAMERA, LOSSLESS, shown_number
from tests.helpers import (
    largest_gap,
    logged,
    random_batch,
    read_json,
    refusal,
    run_apart,
    run_here,
    tiny_policy,
    toy_flags,
    train_toy,
    weights,
    write_dataset,
)
from tests.integration.conformance import launch_cases


def batches(root):
    dataset = load_dataset(root)
    policy = DiffusionConfig(crop_shape=None, drop_n_last_frames=2).fitted_to(dataset.features, "")
    builder = BatchBuilder(dataset, TrainConfig(policy=policy, batch_size=6))
    return [builder.batch_at(step) for step in range(1, 5)]


@pytest.mark.parametrize("name", LOSSLESS)
def test_every_format_gives_the_same_batches_before_and_after_conversion(tmp_path, capsys, name):
    expected, root = batches(handmade.v2(tmp_path / "reference", handmade.pngs)), LOSSLESS[name](tmp_path / "data")
    assert run_here("convert", f"--dataset.root={root}", f"--output_dir={tmp_path}/out", "--lossless=true") == 0
    for each in root, tmp_path / "out":
        torch.testing.assert_close(batches(each), expected, rtol=0, atol=0)
    assert not capsys.readouterr().err


@pytest.mark.slow
def test_lerobot_opens_what_convert_writes(shared_data, tmp_path, lerobot_python):
    sources = {
        "pusht": [f"--dataset.root={shared_data}/recorded/pusht_cchi_v7_replay.zarr", "--dataset.episodes=[4,9]"],
        "gr00t": [
            f"--dataset.root={shared_data}/recorded/v20-gr00t-h264",
            "--dataset.episodes=[1,2]",
            "--dataset.resize=[64,64]",
        ],
        "hdf5": [f"--dataset.root={handmade.hdf5(tmp_path / 'raw')}", "--lossless=true", "--dataset.fps=29.97"],
    }
    for name, flags in sources.items():
        assert run_here("convert", *flags, f"--output_dir={tmp_path}/{name}") == 0
    script = """
import sys, torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
for root in sys.argv[1:]:
    dataset = LeRobotDataset("local/converted", root=root)
    torch.save({index: dataset[index] for index in (0, len(dataset) // 2, len(dataset) - 1)}, root + ".pt")
"""
    run_apart([lerobot_python, "-c", script, *(tmp_path / name for name in sources)], HF_HUB_OFFLINE="1")
    for name in sources:
        ours = load_dataset(tmp_path / name)
        for index, theirs in torch.load(tmp_path / f"{name}.pt").items():
            assert theirs["task"] == ours.tasks[int(theirs["task_index"])]
            for key, values in ours[index].items():
                is_image = values.dtype == torch.uint8
                expected = theirs[key] * (255 if is_image and theirs[key].is_floating_point() else 1)
                torch.testing.assert_close(
                    values.double().squeeze(), expected.double().squeeze(), rtol=1e-6, atol=3 if is_image else 0
                )


def test_convert_keeps_tasks_and_names_and_overwrites_nothing(shared_data, tmp_path, capsys):
    root = shared_data / "lerobot-written/v21-counter-video"
    flags = [f"--dataset.root={root}", "--dataset.episodes=[1,3]", f"--rename_map={{{CAMERA}: observation.image}}"]
    assert run_here("convert", *flags, f"--output_dir={tmp_path}") == 0
    converted = load_dataset(tmp_path)
    assert [shown_number(frame["observation.image"]) for frame in converted] == [
        f["index"] for f in load_dataset(root, [1, 3])
    ]
    assert (converted.episodes, converted.tasks, converted.fps) == ([0, 1], {0: "count"}, 30)
    assert read_json(tmp_path / "meta/info.json")["features"]["action"]["names"] == ["m0", "m1"]
    assert "already holds" in refusal(capsys, "convert", *flags, f"--output_dir={tmp_path}")
    assert "inside the dataset" in refusal(
        capsys, "convert", f"--dataset.root={tmp_path}", f"--output_dir={tmp_path}/x"
    )


def test_convert_keeps_the_recordings_note_or_says_that_it_is_lost(tmp_path, capsys):
    first, second, plain = (handmade.v2(tmp_path / name, handmade.pngs) for name in ("first", "second", "plain"))
    env = build(EnvConfig, {"type": "aloha", "render_quality": "fast"})
    Recording(env, [1000, 1002, 1003], [1001]).write(first)
    Recording(env, [7, 8, 9], []).write(second)
    (plain / "meta/modality.json").write_text("{}")
    flags = ["--dataset.exclude_episodes=[1,3-4]", "--dataset.cameras=[]"]
    assert run_here("convert", f"--dataset.root=[{first},{second}]", *flags, f"--output_dir={tmp_path}/kept") == 0
    assert read_recording(open_store(tmp_path / "kept")) == Recording(env, [1000, 1003, 9], [1001])
    assert not capsys.readouterr().err
    assert run_here("convert", f"--dataset.root=[{first},{plain}]", *flags, f"--output_dir={tmp_path}/lost") == 0
    warnings = capsys.readouterr().err
    assert "--eval.seen_seeds=[[1000,1003]] --env.render_quality=fast" in warnings
    assert "not converted: meta/modality.json" in warnings


def test_inspect_finds_every_problem(tmp_path, capsys):
    root, video = handmade.v2(tmp_path / "data"), faults.VIDEO.replace("0.mp4", "{}.mp4")
    faults.column("action", lambda table: [[np.nan, 1.0]] * 12, faults.TABLE)(root)
    handmade.write_video(root / video.format(0), [1, 2, 3, *[4] * 9])
    (root / video.format(1)).unlink()
    faults.truncate(video.format(2), 0.5)(root)
    assert run_here("inspect", f"--dataset.root={root}", f"--output_dir={tmp_path}/out") == 0
    printed, found = capsys.readouterr().out, read_json(tmp_path / "out/inspect.json")
    for problem in (
        "action has NaN or infinite values (episodes 0)",
        "is frozen for more than half of the time (episodes 0)",
        "episode_000001.mp4 is missing",
        "episode_000002.mp4 is truncated",
        "observation.state is constant in columns 2",
    ):
        assert problem in printed and any(problem in each for each in found["problems"])
    assert found["features"]["action"]["mean"][0] == pytest.approx(17.5)
    assert found["features"]["observation.state"]["std"] == pytest.approx(handmade.state(range(24)).std(0))
    assert Image.open(tmp_path / "out/contact_sheet.png").width > 900

    faults.truncate(faults.TABLE, 0.5)(root)
    assert run_here("inspect", f"--dataset.root={root}", f"--output_dir={tmp_path}/out1") == 0
    assert re.search("cannot read .*000000.parquet.*000001.mp4 is missing", capsys.readouterr().out, re.DOTALL)

    dark = handmade.v2(tmp_path / "dark", lambda images: handmade.pngs([images[0] * 0, *images[1:]]))
    assert run_here("inspect", f"--dataset.root={dark}", f"--output_dir={tmp_path}/out2") == 0
    assert read_json(tmp_path / "out2/inspect.json")["problems"] == [
        f"{CAMERA} has black frames (episodes 0 to 2)",
        "observation.state is constant in columns 2",
    ]


def test_several_datasets_train_as_one(tmp_path, toy_data, capsys):
    roots = f"[{handmade.hdf5(tmp_path / 'first')}, {toy_data}]"
    matched = [f"--rename_map={{observation.images.front: {CAMERA}}}", "--steps=3"]
    assert "--dataset.resize" in refusal(capsys, "train", *toy_flags(roots, tmp_path / "run", *matched))
    run = train_toy(roots, tmp_path / "run", *matched, "--dataset.resize=[16,16]", "--dataset.episodes=[1,3]")
    assert "2 episodes, 12 frames" in capsys.readouterr().out
    actions = torch.stack(
        [
            frame["action"]
            for part in (load_dataset(tmp_path / "first", [1]), load_dataset(toy_data, [0]))
            for frame in part
        ]
    )
    torch.testing.assert_close(weights(run)["normalizer.action.mean"], actions.mean(0))
    assert run_here("train", "--resume=true", f"--output_dir={run}", "--steps=4") == 0


def test_each_transform_matches_its_definition():
    def augmented(**settings):
        config = ImageTransformsConfig(
            **dict.fromkeys(("brightness", "contrast", "saturation", "hue", "crop"), 0) | settings
        )
        return augment.apply(
            images, augment.sample_params(np.array([[-1, -1, -1, 1, 1, -1, -1]]), config), True
        ).float()

    images = torch.randint(60, 196, (1, 1, 3, 8, 8), dtype=torch.uint8).repeat(1, 2, 1, 1, 1)
    luminance = torch.einsum("c,bmchw->bmhw", torch.tensor([0.299, 0.587, 0.114]), images.float())[:, :, None]
    assert torch.equal(augmented(), images.float())
    assert (augmented(brightness=0.5) - images / 2).abs().max() < 0.6
    assert (augmented(contrast=1) - luminance.mean()).abs().max() < 0.6
    assert (augmented(saturation=1) - luminance).abs().max() < 0.6
    assert (augmented(hue=0.5) - (2 * luminance - images).clamp(0, 255)).abs().max() < 0.6
    zoomed = torch.nn.functional.interpolate(images[0].float(), scale_factor=2, mode="bilinear")[..., :8, :8]
    assert (augmented(crop=0.5)[0] - zoomed).abs().max() < 0.6


def test_each_sample_of_a_batch_gets_its_own_transform():
    images = torch.randint(256, (3, 3, 8, 8), dtype=torch.uint8)
    draws = np.random.default_rng(0).uniform(-1, 1, (3, augment.N_DRAWS))
    params = augment.sample_params(draws, ImageTransformsConfig())
    one_by_one = [augment.apply(images[[index]], params[[index]], crop=True) for index in range(3)]
    assert torch.equal(augment.apply(images, params, crop=True), torch.cat(one_by_one))


VALIDATED = ["--dataset.eval_split=0.25", "--eval_steps=3", "--steps=4", "--log_freq=2", "--optimizer.type=sgd"]


def test_validation_reads_only_the_held_out_episodes_and_training_only_the_rest(toy_data, tmp_path):
    run = train_toy(toy_data, tmp_path / "run", *VALIDATED, policy="act")
    unvalidated = train_toy(toy_data, tmp_path / "rest", *VALIDATED[2:], "--dataset.episodes=[0,1,2]", policy="act")
    assert largest_gap(weights(run), weights(unvalidated)) == 0
    rows = [
        read for line in (run / "metrics.jsonl").read_text().splitlines() if "val_loss" in (read := json.loads(line))
    ]
    assert [row["step"] for row in rows] == [3, 4] and rows[0]["val_loss"] != rows[1]["val_loss"]

    policy, frames, errors = load_policy(run), list(load_dataset(toy_data, [3])), []
    for start, frame in enumerate(frames):
        policy.reset()
        seen = {key: values[None] for key, values in frame.items()}
        errors += [(policy.select_action(seen)[0] - later["action"]).abs().mean() for later in frames[start:]]
    assert rows[1]["val_action_error"] == pytest.approx(np.mean(errors), rel=1e-5)


@pytest.mark.parametrize(("kind", "key"), [("diffusion", "noise.crop"), ("tdmpc", "noise.shift")])
def test_a_policy_augments_its_images_only_in_training(kind, key):
    policy = tiny_policy(kind, {CAMERA: [3, 32, 32], "observation.state": [3]})
    batch = random_batch(policy)
    plain = {name: values for name, values in batch.items() if name != key}
    assert policy.train()(batch)["loss"] != policy(plain)["loss"]
    assert policy.eval()(batch)["loss"] == policy(plain)["loss"]


@pytest.mark.slow
def test_validation_and_augmentation_are_the_same_on_two_processes(toy_data, tmp_path):
    flags = [*VALIDATED, "--log_freq=0", "--dataset.eval_split=0.5", "--dataset.image_transforms.enable=true"]
    flags += ["--dataset.image_transforms.shift=2", "--dataset.state_noise=0.1"]
    mixed = f"[{toy_data},{write_dataset(tmp_path / 'other', [5, 8])}]"
    weighted = ["--dataset.weights=[1,3]", "--dataset.streaming=true", "--dataset.buffer_size=24"]
    cases = {"diffusion": (toy_data, flags), "tdmpc": (toy_data, flags), "act": (mixed, flags + weighted)}
    plan = {kind: toy_flags(data, tmp_path / kind, *own, policy=kind) for kind, (data, own) in cases.items()}
    launch_cases(tmp_path, 2, plan)
    for kind, (data, own) in cases.items():
        one = train_toy(data, tmp_path / f"{kind}-one", *own, policy=kind)
        assert largest_gap(weights(one), weights(tmp_path / kind)) < 1e-5
        names = ["val_loss", "val_action_error", *(["val_loss/other"] if data == mixed else [])]
        expected, found = (logged(run, *names)[-1] for run in (one, tmp_path / kind))
        assert found == pytest.approx(expected, rel=1e-3)
