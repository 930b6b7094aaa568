"""LeRobot's commands and train_config.json files, with only the program's name changed."""

import json
import shutil

import pytest
import torch
import yaml

from lerobot_like import InputError
from lerobot_like.config.load import resolve_train
from lerobot_like.scripts.common.flags import parse_flags
from tests.helpers import (
    ALOHA,
    TINY,
    TINY_ACT,
    command,
    read_json,
    run_apart,
    run_here,
    toy_flags,
    weights,
)

CAMERA = {"observation.images.top": {"type": "VISUAL", "shape": [3, 24, 32]}}
OLD = {
    "dataset": {
        **{"repo_id": "team/cube", "root": None, "episodes": None, "revision": None, "video_backend": "pyav"},
        "image_transforms": {"enable": False, "max_num_transforms": 3, "random_order": False, "tfs": {"hue": {}}},
    },
    "env": {"type": "aloha", "task": "AlohaTransferCube-v0", "fps": 50, "features": {}, "render_mode": "rgb_array"},
    "policy": TINY_ACT
    | {"type": "act", "device": "cuda", "use_amp": False, "push_to_hub": True, "repo_id": "team/policy"}
    | {"replace_final_stride_with_dilation": 0, "normalization_mapping": {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}}
    | {"input_features": CAMERA | {"observation.state": {"type": "STATE", "shape": [14]}}, "optimizer_lr": 3e-4},
    **{"output_dir": "theirs", "resume": False, "seed": 5, "num_workers": 0, "batch_size": 4, "steps": 2},
    **{"eval_freq": 0, "save_checkpoint": True, "use_policy_training_preset": True, "scheduler": None},
    "optimizer": {"type": "adamw", "lr": 3e-4, "weight_decay": 1e-4, "grad_clip_norm": 10.0},
    "eval": {"n_episodes": 50, "batch_size": 50, "use_async_envs": False},
    "wandb": {"enable": False, "disable_artifact": False, "project": "cubes", "run_id": None, "mode": None},
}
NEW = {name: value for name, value in OLD.items() if name not in ("eval_freq", "wandb")} | {
    **{"env_eval_freq": 0, "tf32": True, "cudnn_deterministic": False, "max_eval_samples": 0, "eval_steps": 0},
    **{"ema": None, "peft": None, "reward_model": None, "rename_map": {}, "checkpoint_format": "safetensors"},
    "eval": {"n_episodes": 50, "batch_size": 0, "recording": False, "max_episode_steps": None},
    "trackio": {"enable": True, "project": "lerobot"},
    "parallelism": {"dp_replicate": 1, "dp_shard": 1},
    "accelerator": {"mixed_precision": "no", "gradient_accumulation": {"steps": 1}, "compile": {"enabled": False}},
    "job": {"target": None, "tags": []},
}


def config_of(*flags):
    return resolve_train(parse_flags(flags))[0]


@pytest.mark.slow
def test_the_tutorials_flags(aloha_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    shutil.copytree(aloha_data, tmp_path / "team/cube")
    flags = ["--dataset.repo_id=team/cube", "--policy.type=act", "--job_name=cube", "--wandb.enable=false"]
    flags += ["--policy.repo_id=team/policy", "--policy.push_to_hub=false", "--env_eval_freq=1", "--resume=false"]
    flags += ["--dataset.video_backend=pyav", "--trackio.enable=false", "--trackio.project=x", "--steps=2"]
    short = ["--eval.max_episode_steps=2", "--eval.n_episodes=1", "--eval.n_videos=0", "--eval.use_async_envs=false"]
    assert run_here("train", *TINY, *ALOHA, *flags, *short, f"--output_dir={tmp_path}/run") == 0
    warned = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
    assert warned == ["--dataset.video_backend", "--trackio", "--eval.use_async_envs", "nothing"]
    assert len(list(tmp_path.glob("run/eval/*"))) == 2
    flags = [f"--policy.path={tmp_path}/run/checkpoints/last/pretrained_model", "--env.type=aloha", "--seed=7"]
    flags += ["--eval.batch_size=0", "--policy.use_amp=false", "--rename_map={}", "--job_name=again"]
    assert run_here("eval", *flags, *short, f"--output_dir={tmp_path}/score") == 0
    assert read_json(tmp_path / "score/eval_info.json")["per_episode"][0]["length"] == 2


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("--save_checkpoint=false --log_freq=-1", "--save_freq=0 --log_freq=0"),
        ("--accelerator.mixed_precision=bf16 --accelerator.compile.enabled=true", "--precision=bf16 --compile"),
        ("--accelerator.mixed_precision=no --cudnn_deterministic=true", "--deterministic"),
        ("--scheduler.type=diffuser --scheduler.name=linear", "--scheduler.type=linear"),
        ("--ema.type=constant --ema.decay=0.9", "--ema.decay=0.9"),
        ("--policy.use_amp=true --policy.dtype=float32 --policy.use_peft=false --steps=3", "--steps=3"),
        ("--optimizer.type=adam", "--optimizer.weight_decay=0"),
    ],
)
def test_a_flag_is_translated(theirs, ours):
    assert config_of(*theirs.split()) == config_of(*ours.split()) != config_of()


@pytest.mark.parametrize("flag", ["--policy.dtype=bfloat16", "--policy.use_peft=true", "--parallelism.dp_shard=2"])
def test_a_flag_that_would_change_the_run_is_refused(flag):
    with pytest.raises(InputError, match=f"{flag.split('=')[0]} is not supported"):
        config_of(flag)


@pytest.mark.slow
@pytest.mark.parametrize("saved", [OLD, NEW], ids=["old", "new"])
def test_a_train_config_is_a_recipe_that_uploads_nothing(saved, aloha_data, tmp_path, capsys):
    (tmp_path / "train_config.json").write_text(json.dumps(saved))
    flags = [
        f"--dataset.root={aloha_data}",
        f"--output_dir={tmp_path}/run",
        "--policy.optimizer_lr=2e-3",
        "--log_freq=2",
    ]
    assert run_here("train", f"--config_path={tmp_path}/train_config.json", *flags, "--env.render_quality=fast") == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "have no effect here" in line and "dataset.video_backend" in line
    ran = read_json(tmp_path / "run/checkpoints/000002/pretrained_model/train_config.json")
    assert (ran["seed"], ran["batch_size"], ran["eval_freq"], ran["env"]["observation_height"]) == (5, 4, 0, 24)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["lr"] == 2e-3


def test_a_published_recipe_drops_the_settings_of_its_authors_machine(tmp_path):
    theirs = NEW | {"parallelism": {"dp_shard": 4}, "job": {"target": "a10g"}, "wandb": {"enable": True}}
    theirs |= {
        "accelerator": {"gradient_accumulation": {"steps": 3}},
        "dataset": {"repo_id": "a/b", "root": "/no/such"},
    }
    (tmp_path / "train_config.json").write_text(json.dumps(theirs))
    (tmp_path / "model.safetensors").touch()
    config = config_of(f"--config_path={tmp_path}/train_config.json")
    assert (config.batch_size, config.micro_batch_size, config.dataset.repo_id) == (12, 4, "a/b")
    assert not (config.dataset.root or config.wandb.enable or config.output_dir or config.policy.device)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["act", "diffusion", "tdmpc"])
def test_what_lerobot_itself_saves_is_read(lerobot_python, tmp_path, kind):
    script = """
import sys, draccus
from lerobot.scripts.lerobot_train import TrainPipelineConfig
config = draccus.parse(TrainPipelineConfig, args=sys.argv[2:])
config.validate()
config.save_pretrained(sys.argv[1])
"""
    flags = ["--dataset.repo_id=a/b", f"--policy.type={kind}"]
    run_apart([lerobot_python, "-c", script, tmp_path, *flags, "--policy.repo_id=a/c", "--env.type=pusht", "--steps=7"])
    config = config_of(f"--config_path={tmp_path}/train_config.json")
    assert (config.steps, config.env.task, config.policy.push_to_hub) == (7, "PushT-v0", False)


@pytest.mark.slow
def test_a_policy_is_uploaded_with_a_model_card_only_on_request_and_can_be_retrained_from_the_hub(
    hub, toy_data, tmp_path
):
    def train(*flags, **more):
        shared = [
            "--steps=2",
            "--resume=auto",
            "--policy.repo_id=team/arm",
            "--policy.license=mit",
            "--policy.tags=[toy]",
        ]
        return run_apart(command("train", *toy_flags(toy_data, tmp_path / "run", *shared, *flags)), **more)

    (hub.root / "models/team/arm/main").mkdir(parents=True)  # Creating it again succeeds with any token.
    refused = train("--policy.push_to_hub=true", expect=2, HF_TOKEN="reader")
    assert "hf auth login" in refused.stderr and "write access" in refused.stderr and not (tmp_path / "run").exists()
    shutil.rmtree(hub.root / "models/team")
    hub.posted.clear()
    assert "nothing is uploaded" in train(HF_TOKEN="writer").stderr and hub.posted == []
    assert train("--policy.push_to_hub=true", HF_TOKEN="writer").stderr == ""
    card = yaml.safe_load((hub.root / "models/team/arm/main/README.md").read_text().split("---")[1])
    assert (card["license"], card["tags"]) == ("mit", ["robotics", "act", "toy"])

    hub.posted.clear()
    run_apart(command("train", "--config_path=team/arm", f"--output_dir={tmp_path}/again"), HF_TOKEN="writer")
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "run"), rtol=0, atol=1e-5)
    uploaded = hub.root / "models/team/arm/main/model.safetensors"
    assert uploaded.read_bytes() == (tmp_path / "run/checkpoints/last/pretrained_model/model.safetensors").read_bytes()
    assert hub.posted == []
