"""Exit status 2, one line that names the cause, and nothing written."""

import shutil
import sys

import numpy as np
import pytest

from tests.helpers import ALOHA, TINY, contents, flip_a_bit, run_here, train_toy, write_dataset

TRAIN = f"train {' '.join(TINY)} --steps=2 --output_dir=new"
TOY = f"{TRAIN} --dataset.root=toy"
SIM = f"{TRAIN} --dataset.root=aloha {' '.join(ALOHA)}"
RESUME = "train --resume=true --output_dir=run"

CASES = [
    ("", "a verb is missing"),
    ("fit", "no verb 'fit'"),
    (f"{TOY} --stpes=3", "unknown flag --stpes. Did you mean --steps?"),
    (f"{TOY} --policy.chunksize=3", "Did you mean --policy.chunk_size?"),
    (f"{TOY} --datset.root=x", "Did you mean --dataset.root?"),
    (f"{TOY} steps=3", "'steps=3' is not a flag"),
    (f"{TOY} --steps", "an integer"),
    (f"{TOY} --steps=many", "--steps=many is not valid"),
    (f"{TOY} --steps=0", "at least 1"),
    (f"{TOY} --seed=null", "--seed=null is not valid"),
    (f"{TOY} --optimizer.lr=nan", "--optimizer.lr=nan"),
    (f"{TOY} --policy.dropout=1", "below 1"),
    (f"{TOY} --precision=int8", "fp32 or tf32 or bf16 or fp16"),
    (f"{TOY} --precision=tf32", "NVIDIA"),
    (f"{TOY} --policy.type=gpt", "--policy.type cannot be 'gpt'"),
    (f"{TOY} --policy.device=tpu", "cpu, cuda"),
    (f"{TOY} --policy.device=cuda:99", "--policy.device="),
    (f"{TOY} --policy.n_action_steps=9", "--policy.chunk_size=8"),
    (f"{TOY} --policy.temporal_ensemble_coeff=0.01", "--policy.n_action_steps=1"),
    (f"{TOY} --policy.n_heads=3", "--policy.n_heads=3"),
    (f"{TOY} --policy.vision_backbone=vgg16", "resnet18"),
    (f"{TOY} --policy.pretrained_backbone_weights=ResNet18_Weights.IMAGENET1K_V1", "is not for"),
    (f"{TOY} --policy.vision_backbone=resnet18 --policy.pretrained_backbone_weights=none_such", "cannot get"),
    (f"{TOY} --preset=fast", "no preset 'fast'"),
    (f"{TOY} --config_path=absent.yaml", "cannot read absent.yaml"),
    (f"{TOY} --config_path=torn.yaml", "not valid YAML"),
    (f"{TOY} --env.task=AlohaInsertion-v0", "--env.type is missing"),
    (f"{TOY} --batch_size=3 --num_processes=4", "Use --batch_size=4 or more, or at most 3 processes."),
    (f"{TOY} --backend.type=single --num_processes=2", "cannot run on 2 processes"),
    (f"{TOY} --output_dir=run", "already holds a run"),
    (f"{TOY} --output_dir=torn.yaml/run", "is not a folder"),
    (f"{TOY} --dataset.episodes=[7]", "no episode 7"),
    (f"{TOY} --dataset.episodes=0", "a list in brackets"),
    (f"{TOY} --dataset.episodes=[]", "no episodes"),
    (f"{TOY} --dataset.episodes=[0,", "brackets"),
    (TRAIN, "nothing to train on"),
    (f"{TRAIN} --dataset.root=absent", "no dataset folder at absent"),
    (f"{TRAIN} --dataset.root=run", "not a dataset in any known format"),
    (f"{TRAIN} --dataset.repo_id=team/absent", "nor on the hub"),
    (f"{TRAIN} --dataset.root=nan", "NaN or infinite value at row 0 of episode 0"),
    (f"{TRAIN} --dataset.root=aloha --policy.path=run", "expects observation.images.front, but the dataset gives only"),
    (f"{TOY} --policy.path=run --policy.dim_model=32", "do not fit"),
    (f"{TOY} --env.type=aloha", "but the environment gives only"),
    (
        f"{SIM} --env.observation_height=480",
        "at 24x32, but the environment gives 480x32. Set --env.observation_height=24",
    ),
    (f"{SIM} --env.obs_type=environment_state_agent_pos", "--env.obs_type"),
    (f"{SIM} --env.task=AlohaInsertion-v0", "Set --env.task=AlohaTransferCube-v0"),
    (f"{SIM} --eval.seed=1000", "overlap"),
    ("train --resume=true", "Set --output_dir"),
    ("train --resume=true --output_dir=new", "no checkpoint to resume from"),
    (f"{RESUME} --steps=1", "--steps=1 leaves nothing to do"),
    ("train --resume=true --config_path=run --output_dir=new", "--steps=2 leaves nothing to do"),
    (f"{RESUME} --dataset.repo_id=team/absent", "team/absent is neither a folder"),
    (f"{RESUME} --batch_size=4", "--batch_size was 12 and is now 4"),
    (f"{RESUME} --dataset.root=other", "not the one that this run was trained on"),
    ("train --resume=true --config_path=damaged/checkpoints/000002", "updater.safetensors does not match its checksum"),
    ("train --resume=true --config_path=copy/checkpoints/000002 --output_dir=run", "already holds a run"),
    (f"{TOY} --steps={10**30}", "its magnitude must be at most"),
    (f"{TOY} --batch_size={10**12}", "at most 16777216"),
    (f"{TOY} --policy.n_encoder_layers=1000000", "at most 1000"),
    (f"{TOY} --policy.dim_model=1000000", "weights alone would take"),
    (f"{TOY} --policy.path=run --policy.dim_model=8192", "far larger network"),
    (f"{TOY} --dataset.episodes={'[' * 40}{']' * 40}", "nested more than 32 deep"),
    (f"{TOY} --config_path=laughs.yaml", "more than 2,000,000 values"),
    (f"{TOY} --config_path=endless.yaml", "nested more than 32"),
    (f"{TOY} --config_path=code.yaml", "code.yaml is not valid YAML"),
    (f"{TOY} --config_path=typo.yaml", "Did you mean --optimizer.grad_clip_norm?"),
    (f"{TOY} --config_path=deep.json", "deep.json is not valid JSON"),
    (f"{TOY} --config_path=/dev/zero", "larger than the 1 MiB"),
    (f"{TOY} --keep_last=2 --keep_best=val_loss", "Set --dataset.eval_split"),
    (f"{TOY} --cuda_graphs=true", "needs --compile=true"),
    (f"{TOY} --cuda_graphs=true --compile=true", "needs a CUDA GPU"),
    (f"{TOY} --dataset.on_device=true --dataset.streaming=true", "does not work with streaming"),
    (f"{TOY} --policy.push_to_hub=true", "Set --policy.repo_id"),
    (f"{TOY} --accelerator.gradient_accumulation.steps=4", "--micro_batch_size"),
    ("export --policy.path=flipped/checkpoints/000002 --output_dir=new", "model.safetensors does not match"),
    ("report", "Set --runs"),
    ("report --runs=[run,toy]", "toy holds no run"),
    ("report --runs=run --output=torn.yaml", "is not a report"),
    ("doctor --backend.type=single --num_processes=2", "cannot run on 2"),
    ("eval", "Set --policy.path"),
    ("eval --policy.path=absent", "does not exist"),
    ("eval --policy.path=future", "Upgrade lerobot_like"),
    ("eval --policy.path=run", "no environment"),
    ("eval --policy.path=run --env.type=aloha", "but the environment gives"),
    ("record", "--env.type=aloha"),
    ("record --env.type=aloha --output_dir=toy", "already holds"),
    ("record --env.type=aloha --env.episode_length=5 --output_dir=new", "--env.episode_length=5"),
]


@pytest.fixture(scope="module")
def folder(toy_data, aloha_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad_input")
    shutil.copytree(toy_data, folder / "toy")
    shutil.copytree(aloha_data, folder / "aloha")
    write_dataset(folder / "other", [5])
    write_dataset(folder / "nan", [5], edit=lambda row: row | {"action": np.full(2, np.nan, np.float32)})
    run = train_toy(toy_data, folder / "run", "--steps=2")
    for name in "copy", "damaged", "flipped":
        shutil.copytree(run, folder / name, symlinks=True)
    (folder / "damaged/checkpoints/last/training_state/updater.safetensors").write_bytes(b"torn")
    flip_a_bit(folder / "flipped/checkpoints/last/pretrained_model/model.safetensors")
    laughs = [f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}" for n in range(9)]
    (folder / "laughs.yaml").write_text("\n".join(["a0: &a0 {ha: 1}", *laughs]))
    (folder / "endless.yaml").write_text("policy: &self {path: *self}")
    (folder / "code.yaml").write_text("steps: !!python/object/apply:os.mkdir [ran]")
    (folder / "typo.yaml").write_text("optimizer: {grad_clip: 1}")
    (folder / "deep.json").write_text("[" * 100_000)
    (folder / "future").mkdir()
    (folder / "future/config.json").write_text('{"format_version": 99}')
    (folder / "torn.yaml").write_text("steps: [1,")
    return folder


@pytest.fixture
def refusal(folder, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def refusal(line):
        monkeypatch.chdir(folder)
        before = contents(folder), set(folder.iterdir())
        assert run_here(*line.split()) == 2
        assert (contents(folder), set(folder.iterdir())) == before
        (message,) = capsys.readouterr().err.splitlines()
        assert message.startswith("error: ")
        return message

    return refusal


@pytest.mark.parametrize(("line", "cause"), CASES, ids=[cause for _, cause in CASES])
@pytest.mark.slow
def test_it_is_refused(refusal, line, cause):
    assert cause in refusal(line)


@pytest.mark.parametrize(
    ("module", "line", "extra"),
    [
        ("accelerate", f"{TOY} --num_processes=2", "accelerate"),
        ("tensorboard", f"{TOY} --tensorboard.enable=true", "tensorboard"),
        ("wandb", f"{TOY} --wandb.enable=true", "wandb"),
        ("gym_aloha", f"{TRAIN} --env.type=aloha", "aloha"),
        ("gym_aloha", "record --env.type=aloha", "aloha"),
    ],
)
def test_a_missing_extra_gives_its_install_command(refusal, monkeypatch, module, line, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "lerobot_like[{extra}]"' in refusal(line)
