import json
import shutil
import tarfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from lerobot_like import InputError, load_policy
from tests.helpers import command, read_json, refusal, run_apart, run_here, weights, write_dataset
from tests.policies.lerobot_reference import select_actions

CASES = [
    pytest.param(f"{name}-{version}", marks=[pytest.mark.slow] if "pixels" in name else [])
    for name in ("act-pixels", "act-state-ensemble", "diffusion-pixels", "tdmpc-state")
    for version in ("0.3.3", "0.7.1")
]
NORMALIZER = "policy_preprocessor_step_3_normalizer_processor.safetensors"


@pytest.fixture
def unpack(shared_data, tmp_path):
    def unpack(name):
        with tarfile.open(shared_data / "checkpoints" / f"{name}.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        return tmp_path / name / "pretrained_model"

    return unpack


def edit_json(path, edit):
    content = read_json(path)
    edit(content)
    path.write_text(json.dumps(content))


def edit_tensors(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_lerobots_checkpoints_give_lerobots_actions_also_after_an_export(unpack, tmp_path, name):
    folder = unpack(name)
    case = load_file(folder.parent / "case.safetensors")
    assert run_here("export", f"--policy.path={folder.parent}", f"--output_dir={tmp_path}/exported") == 0
    for path in folder, tmp_path / "exported":
        tolerance = 1e-3 if "diffusion" in name else 1e-4
        torch.testing.assert_close(select_actions(load_policy(path), case), case["action"], rtol=0, atol=tolerance)


def test_statistics_saved_under_another_step_number_are_found(unpack, capsys):
    folder = unpack("act-state-ensemble-0.7.1")
    expected = load_policy(folder).normalizer.state_dict()
    renumbered = (folder / NORMALIZER).rename(folder / NORMALIZER.replace("3", "5"))
    torch.testing.assert_close(load_policy(folder).normalizer.state_dict(), expected, rtol=0, atol=0)
    assert f"{renumbered.name} is read instead" in capsys.readouterr().err
    shutil.copy(renumbered, folder / NORMALIZER.replace("3", "4"))
    with pytest.raises(InputError, match=NORMALIZER):
        load_policy(folder)


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


def add_step(step):
    return lambda folder: edit_json(folder / "policy_preprocessor.json", lambda c: c["steps"].insert(1, step))


def set_config(**values):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(values))


DAMAGE = [
    ("0.7.1", set_config(use_rotary_positions=True), "use_rotary_positions"),
    ("0.7.1", set_config(use_peft=True), "use_peft"),
    ("0.7.1", set_config(dtype="bfloat16"), "dtype"),
    ("0.7.1", set_config(type="smolvla"), "smolvla"),
    ("0.7.1", set_config(feedforward_activation="glu"), "feedforward_activation"),
    ("0.7.1", set_config(input_features=[1]), "malformed"),
    ("0.7.1", set_config(n_encoder_layers=1), "encoder.layers.1"),
    ("0.7.1", add_step({"registry_name": "relative_actions_processor"}), "relative_actions_processor"),
    ("0.7.1", add_step({"class": "some.module.Step"}), "some.module.Step"),
    (
        "0.7.1",
        add_step({"registry_name": "image_crop_resize_processor", "config": {"crop_params_dict": {"a": []}}}),
        "crop",
    ),
    ("0.7.1", add_step({"registry_name": "to_batch_processor", "state_file": "../x"}), "outside its folder"),
    ("0.7.1", lambda folder: (folder / NORMALIZER).unlink(), NORMALIZER),
    ("0.7.1", lambda folder: (folder / "policy_postprocessor.json").unlink(), "policy_postprocessor.json"),
    ("0.7.1", lambda folder: [path.unlink() for path in folder.glob("policy_*")], "no usable mean"),
    ("0.7.1", lambda folder: edit_tensors(folder / NORMALIZER, without("observation.state.std")), "no usable std"),
    (
        "0.3.3",
        lambda folder: edit_tensors(
            folder / "model.safetensors", lambda t: t | {"unnormalize_outputs.buffer_action.mean": torch.ones(5) / 0}
        ),
        "no usable mean for action",
    ),
]


@pytest.mark.parametrize(("version", "damage", "named"), DAMAGE)
def test_an_unsupported_or_damaged_checkpoint_is_refused_by_name(unpack, version, damage, named):
    folder = unpack(f"act-state-ensemble-{version}")
    damage(folder)
    with pytest.raises(InputError, match=named):
        load_policy(folder)


@pytest.mark.slow
def test_a_constant_column_reaches_the_network_as_it_did_in_lerobot(unpack):
    folder = unpack("diffusion-pixels-0.7.1")
    edit_tensors(
        folder / NORMALIZER, lambda t: t | {f"observation.state.{end}": torch.full((6,), 7.0) for end in ("min", "max")}
    )
    assert load_policy(folder).normalizer.normalize("observation.state", torch.full((1, 6), 7.0)).tolist() == [[-1] * 6]


def test_a_saved_renaming_is_applied(unpack):
    folder = unpack("tdmpc-state-0.7.1")
    renaming = {"rename_map": {"observation.joints": "observation.state"}}
    edit_json(folder / "policy_preprocessor.json", lambda content: content["steps"][0].update(config=renaming))
    case = load_file(folder.parent / "case.safetensors")
    case["observation.joints"] = case.pop("observation.state")
    torch.testing.assert_close(select_actions(load_policy(folder), case), case["action"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["act-state-ensemble-0.3.3", "tdmpc-state-0.7.1"])
@pytest.mark.slow
def test_fine_tuning_takes_the_new_statistics_unless_keep_stats_is_set(unpack, tmp_path, capsys, name):
    generator = np.random.default_rng(0)
    sizes = {"observation.state": 6, "observation.environment_state": 4, "action": 5}

    def far_away(row):
        return row | {key: generator.normal(50, size=size).astype(np.float32) for key, size in sizes.items()}

    folder, data = unpack(name), write_dataset(tmp_path / "data", [12], cameras=(), edit=far_away)
    flags = [f"--policy.path={folder}", f"--dataset.root={data}", "--steps=2", "--optimizer.lr=1e-5"]
    assert run_here("train", *flags, f"--output_dir={tmp_path}/new") == 0
    assert run_here("train", *flags, f"--output_dir={tmp_path}/old", "--keep_stats=true") == 0
    start, stat = load_policy(folder).state_dict(), "normalizer.action." + ("mean" if "act" in name else "max")
    assert weights(tmp_path / "new")[stat].min() > 45
    assert torch.equal(weights(tmp_path / "old")[stat], start[stat])
    moved = [(weights(tmp_path / "new")[key] - start[key]).abs().max() for key in start if key.startswith("model.")]
    assert 0 < max(moved) < 1e-4

    (folder / "train_config.json").write_text("{}")
    (folder.parent / "training_state").mkdir()
    assert "--policy.path" in refusal(capsys, "train", "--resume=true", f"--config_path={folder}", "--output_dir=x")


@pytest.mark.slow
def test_a_policy_on_the_hub_is_evaluated_in_the_environment_of_its_train_config(hub, tmp_path, pusht_zarr):
    flags = ["--preset=diffusion-pusht", f"--dataset.root={pusht_zarr}", "--dataset.episodes=[0]", "--steps=1"]
    flags += ["--env.obs_type=environment_state_agent_pos", "--policy.down_dims=[16,32]"]
    assert run_here("train", *flags, "--eval_freq=0", f"--output_dir={tmp_path}/run") == 0
    repository = hub.root / "models/someone/pusher/v2"
    assert run_here("export", f"--policy.path={tmp_path}/run", f"--output_dir={repository}") == 0
    env = {"type": "pusht", "task": "PushT-v0", "obs_type": "environment_state_agent_pos", "episode_length": 5}
    (repository / "train_config.json").write_text(json.dumps({"env": env | {"fps": 10, "render_mode": "rgb_array"}}))
    shutil.copytree(tmp_path / "run/checkpoints/000001", repository / "checkpoints/000001")
    (repository / "weights.pkl").write_text("never fetched")

    run_apart(
        command("eval", "--policy.path=someone/pusher@v2", "--eval.n_episodes=1", f"--output_dir={tmp_path}/score")
    )
    assert read_json(tmp_path / "score/eval_info.json")["per_episode"][0]["length"] == 5
    assert "model.safetensors" in hub.fetched and not [name for name in hub.fetched if "/" in name or "pkl" in name]
    missing = run_apart(command("eval", "--policy.path=someone/pusher"), expect=2)
    assert "someone/pusher does not exist here" in missing.stderr and "Traceback" not in missing.stderr
