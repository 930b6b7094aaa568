"""Offline evaluation, against a plain loop over `select_action`."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch

import lerobot_like
from lerobot_like.datasets.tools.episode import EpisodeBuilder
from lerobot_like.datasets.tools.writer import DatasetWriter
from lerobot_like.evaluation.offline import selection
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.locate import find_policy, read_policy_settings
from lerobot_like.policies.storage import restore_policy
from lerobot_like.utils.settings import build
from tests.helpers import logged, read_json, refusal, run_here, train_toy, write_dataset

STATE = "observation.state"
NAMES = ["elbow", "<grip>"]
LENGTHS = [11, 5, 1, 14, 9, 12]
QUICK = ["--steps=1", "--batch_size=4"]


def write_arm(root, lengths=LENGTHS, seed=0, order=(0, 1), fps=10, key=STATE):
    """Write random episodes with named joints of very different scales. `order` is the order of the joints."""
    order, generator = list(order), np.random.default_rng(seed)
    names = [NAMES[index] for index in order]
    writer = DatasetWriter(root, fps, None, {"action": names, key: names})
    for length in lengths:
        builder = EpisodeBuilder("wave", fps)
        for state, action in np.float32(generator.normal(size=(length, 2, 2)) * [100, 0.1])[..., order]:
            builder.add({key: state, "action": action})
        writer.add(builder.finish())
    writer.finish()
    return root


@pytest.fixture(scope="module")
def arm(tmp_path_factory):
    return write_arm(tmp_path_factory.mktemp("arm") / "arm")


@pytest.fixture(scope="module")
def arm_run(arm, tmp_path_factory):
    """It is trained on episodes 0, 1, 2 and 4."""
    return train_toy(arm, tmp_path_factory.mktemp("arm-run"), *QUICK, "--dataset.eval_episodes=[3,5]")


@pytest.fixture(scope="module")
def toy_run(toy_data, tmp_path_factory):
    return functools.cache(lambda kind: train_toy(toy_data, tmp_path_factory.mktemp(kind), *QUICK, policy=kind))


@pytest.fixture
def evaluate(tmp_path_factory):
    def evaluate(run, root, dataset=(), **flags):
        folder = tmp_path_factory.mktemp("offline")
        return lerobot_like.evaluate(run, folder, dataset={"root": root, **dict(dataset)}, **flags)

    return evaluate


def plain_loop(run, root, episodes, seed=1000, **settings):
    """Return each episode's recorded and predicted actions."""
    folder = find_policy(run)
    policy = restore_policy(build(PolicyConfig, read_policy_settings(folder) | settings), folder)
    pairs = []
    for episode in episodes:
        frames = list(lerobot_like.load_dataset(root, [episode], cache=False))
        policy.reset([seed + episode])
        predicted = [policy.select_action({key: value[None] for key, value in frame.items()})[0] for frame in frames]
        pairs.append((np.stack([frame["action"] for frame in frames]), torch.stack(predicted).numpy()))
    return pairs


def assert_agrees(info, pairs):
    errors = [np.abs(predicted - recorded) for recorded, predicted in pairs]
    assert info["offline"]["action_error"] == pytest.approx(np.concatenate(errors).mean(0), rel=1e-4)
    assert info["overall"]["action_error"] == pytest.approx(np.concatenate(errors).mean(), rel=1e-4)
    assert [row["action_error"] for row in info["per_episode"]] == pytest.approx([e.mean() for e in errors], rel=1e-4)


def trained_on(info):
    return {row["episode"]: row["trained_on"] for row in info["per_episode"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("act", {"n_action_steps": 3}),
        ("act", {"n_action_steps": 1, "temporal_ensemble_coeff": 0.5}),
        ("diffusion", {}),  # Two observation steps, and noise at each denoising step.
        ("flow", {"num_inference_steps": 2}),
        ("tdmpc", {"n_action_repeats": 3}),
    ],
)
def test_it_agrees_with_a_plain_loop(toy_run, toy_data, evaluate, kind, settings):
    info = evaluate(toy_run(kind), toy_data, policy=settings, seed=7, eval={"batch_size": 3})
    assert_agrees(info, plain_loop(toy_run(kind), toy_data, range(4), seed=7, **settings))
    assert info["offline"]["selection"] == "all"


@pytest.mark.slow
def test_a_plug_in_policy(arm, tmp_path, evaluate, plugin):
    run = lerobot_like.train(tmp_path, policy={"type": "mlp"}, dataset={"root": arm}, steps=1)
    info = evaluate(run, arm)
    assert_agrees(info, plain_loop(run, arm, range(6)))
    assert info["offline"]["by_position"]["action_error"] == [pytest.approx(info["offline"]["action_error"])]


def test_a_policy_that_builds_its_state_and_resizes_its_images(toy_data, tmp_path, evaluate):
    flags = ["--dataset.resize=[12,20]", '--dataset.columns={observation.state: ["observation.state[2,0]"]}']
    run = train_toy(toy_data, tmp_path, *QUICK, *flags)
    info = evaluate(run, toy_data)
    assert_agrees(info, plain_loop(run, toy_data, range(4)))
    assert set(trained_on(info).values()) == {True}
    assert (info["policy"]["step"], info["policy"]["n_action_steps"]) == (1, 8)


def test_the_baselines_the_positions_and_the_ranking(arm_run, arm, evaluate, monkeypatch):
    monkeypatch.setattr(selection, "_MAX_KEPT_BYTES", 300)  # The last three episodes are read again.
    info = evaluate(arm_run, arm, {"episodes": range(6)}, policy={"n_action_steps": 3}, eval={"batch_size": 4})
    offline, pairs = info["offline"], plain_loop(arm_run, arm, range(6), n_action_steps=3)
    episodes = [recorded for recorded, _ in pairs]
    actions = np.concatenate(episodes)
    assert offline["names"] == NAMES
    assert offline["baselines"] == {
        "mean_action": pytest.approx(np.abs(actions - actions.mean(0)).mean(0), rel=1e-5),
        "previous_action": pytest.approx(np.abs(np.concatenate([np.diff(e, axis=0) for e in episodes])).mean(0)),
    }
    held = [abs(each[t] - each[max(0, t // 3 * 3 - 1)]) for each in episodes for t in range(len(each))]
    assert offline["held_action"] == pytest.approx(np.mean(held, 0), rel=1e-5)
    assert offline["worst_episodes"] == np.argsort([-np.abs(a - b).mean() for a, b in pairs]).tolist()

    # The positions cover the whole chunk of 8, of which 3 are executed.
    policy, by_position = lerobot_like.load_policy(arm_run), [[] for _ in range(8)]
    for episode, recorded in enumerate(episodes):
        frames = lerobot_like.load_dataset(arm, [episode])
        for start in range(0, len(recorded), 3):
            policy.reset()
            for position, action in enumerate(recorded[start : start + 8]):
                predicted = policy.select_action({STATE: frames[start][STATE][None]})[0].numpy()
                by_position[position].append(np.abs([predicted - action, recorded[max(0, start - 1)] - action]))
    found = np.stack([offline["by_position"][name] for name in ("action_error", "held_action")], axis=1)
    np.testing.assert_allclose(found, [np.mean(errors, 0) for errors in by_position], rtol=1e-4)


def test_training_logs_the_baselines_on_the_same_actions_as_its_error(arm_run, arm):
    episodes = [np.stack([frame["action"] for frame in lerobot_like.load_dataset(arm, [index])]) for index in (3, 5)]
    mean = np.concatenate(episodes).mean(0)
    scored = [(e, t) for e in episodes for start in range(len(e)) for t in range(start, min(start + 8, len(e)))]
    from_mean = np.mean([abs(each[t] - mean) for each, t in scored])
    from_previous = np.mean([abs(each[t] - each[t - 1]) for each, t in scored if t])
    (row,) = logged(arm_run, "val_baseline_mean_action", "val_baseline_previous_action")
    assert row == pytest.approx((1, from_mean, from_previous), rel=1e-5)
    assert "Grey: mean action" in (arm_run / "report.html").read_text()


@pytest.mark.slow
def test_it_says_whether_the_policy_beats_the_baselines(tmp_path, evaluate):
    data = write_dataset(tmp_path / "data", [40], (), lambda row: row | {"action": row[STATE][:2]})
    sizes = ["--policy.chunk_size=1", "--policy.n_action_steps=1", "--policy.use_vae=false", "--policy.dropout=0"]
    run = train_toy(data, tmp_path / "run", *sizes, "--steps=40")
    assert "no better" not in " ".join(evaluate(run, data)["offline"]["verdict"])

    # In one dimension, and then in both, the action is the opposite of what it has learnt.
    for name, scale, expected in ("one", [-0.1, 1], "mean action in action 0."), ("both", [-1, -1], "always giving"):
        other = write_dataset(tmp_path / name, [40], (), lambda row, s=scale: row | {"action": row[STATE][:2] * s})
        verdict = evaluate(run, other)["offline"]["verdict"]
        assert any("no better than" in sentence and expected in sentence for sentence in verdict)
    assert "no better than repeating the previous action" in verdict[1]


def test_it_takes_the_held_out_episodes_and_writes_a_report(arm_run, arm, tmp_path, capsys):
    capsys.readouterr()
    assert run_here("eval", f"--policy.path={arm_run}", f"--dataset.root={arm}", f"--output_dir={tmp_path}/out") == 0
    printed = capsys.readouterr()
    assert "elbow" in printed.out and "previous action" in printed.out and not printed.err
    info = read_json(tmp_path / "out/eval_info.json")
    assert trained_on(info) == {3: False, 5: False}
    worst = read_json(tmp_path / "out/predictions.json")["episodes"][0]
    ((recorded, predicted),) = plain_loop(arm_run, arm, info["offline"]["worst_episodes"][:1])
    np.testing.assert_allclose([worst["recorded"], worst["predicted"]], [recorded, predicted], rtol=1e-3, atol=1e-4)

    assert run_here("report", f"--runs=[{arm_run},{tmp_path}/out]", f"--output={tmp_path}/both.html") == 0
    for page, has_training in ("out/report.html", False), ("both.html", True):
        text = (tmp_path / page).read_text()
        assert f"Episode {worst['episode']}, the worst" in text and "&lt;grip&gt;" in text and "<grip>" not in text
        assert ("Learning and speed" in text) == has_training


def test_episodes_are_recognised_after_a_move_and_in_another_order_of_joints(arm_run, arm, tmp_path, evaluate, capsys):
    moved = write_arm(tmp_path / "renamed", order=(1, 0))
    other = write_arm(tmp_path / "other", seed=1)
    expected = evaluate(arm_run, arm)["offline"]
    found = evaluate(arm_run, [other, moved])
    assert trained_on(found) == {9: False, 11: False}
    assert (found["offline"]["names"], found["offline"]["action_error"]) == (NAMES, expected["action_error"])

    capsys.readouterr()
    assert trained_on(evaluate(arm_run, moved, {"episodes": "[2-4]"})) == {2: True, 3: False, 4: True}
    assert "trained on 2 of the 3 episodes" in capsys.readouterr().err
    assert trained_on(evaluate(arm_run, other, {"exclude_episodes": "[1-4]"})) == {0: False, 5: False}
    assert not capsys.readouterr().err
    assert list(trained_on(evaluate(arm_run, other, {"eval_split": 0.1}))) == [5]


def test_one_of_several_datasets_and_a_fine_tune(arm_run, arm, tmp_path, evaluate):
    first, second = (write_arm(tmp_path / str(seed), [4, 4, 4], seed) for seed in (1, 2))
    flags = [f"--policy.path={arm_run}", "--dataset.eval_split=0.3"]
    run = train_toy(f"[{first},{second}]", tmp_path / "run", *QUICK, *flags)
    assert run_here("train", f"--output_dir={run}", "--resume=true", "--steps=2") == 0
    moved = second.rename(tmp_path / "elsewhere")
    assert trained_on(evaluate(run, moved)) == {2: False}
    assert trained_on(evaluate(run, moved, {"episodes": [0]})) == {0: True}
    assert trained_on(evaluate(run, arm)) == {episode: episode not in (3, 5) for episode in range(6)}


def test_a_policy_without_its_checkpoint_goes_by_the_name_of_the_dataset(arm_run, arm, tmp_path, evaluate, capsys):
    alone = shutil.copytree(find_policy(arm_run), tmp_path / "alone/policy")
    assert trained_on(evaluate(alone, arm)) == {3: False, 5: False}

    settings = read_json(alone / "train_config.json")
    settings["dataset"] |= {"root": [f"{tmp_path}/gone/a", f"{tmp_path}/gone/arm"], "eval_episodes": None}
    settings["dataset"]["eval_split"] = 0.1
    (alone / "train_config.json").write_text(json.dumps(settings))
    assert trained_on(evaluate(alone, arm, {"episodes": [4, 5]})) == {4: True, 5: False}

    capsys.readouterr()
    assert set(trained_on(evaluate(alone, shutil.copytree(arm, tmp_path / "copy"))).values()) == {None}
    assert "cannot be told" in capsys.readouterr().err


def test_another_key_and_another_rate(arm_run, arm, tmp_path, evaluate, capsys):
    data = write_arm(tmp_path / "data", key="observation.joints", fps=30)
    assert "--rename_map" in refusal(capsys, "eval", f"--policy.path={arm_run}", f"--dataset.root={data}")
    info = evaluate(arm_run, data, rename_map={"observation.joints": STATE})
    assert "trained at 10 Hz, but this data runs at 30 Hz" in capsys.readouterr().err
    assert_agrees(info, plain_loop(arm_run, arm, [3, 5]))


def test_data_that_does_not_fit_is_refused_before_anything_is_written(toy_run, arm_run, arm, tmp_path, capsys):
    def with_nan(row):
        return row | {STATE: row[STATE] * np.nan}

    cases = [
        (toy_run("act"), arm, "expects observation.images.front"),
        (toy_run("act"), write_dataset(tmp_path / "large", [2], [("front", (32, 48))]), "--dataset.resize=[16,24]"),
        (toy_run("act"), write_dataset(tmp_path / "nan", [2], edit=with_nan), "NaN or infinite value at row 0"),
        (arm_run, tmp_path / "large", "size 2"),
    ]
    for run, root, cause in cases:
        flags = f"--policy.path={run}", f"--dataset.root={root}", f"--output_dir={tmp_path}/out"
        assert cause in refusal(capsys, "eval", *flags)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--env.task=PushT-v0", "Drop one of the two"),
        ("--eval.n_episodes=50", "--dataset.episodes"),
        ("--eval.n_videos=1", "--eval.n_videos has no meaning"),
        ("--eval.state_noise=0.1", "--eval.state_noise has no meaning"),
        ("--ladder=true", "--ladder has no meaning"),
        ("--dataset.image_transforms.enable=true", "--dataset.image_transforms.enable has no meaning"),
        ("--dataset.columns={action: [action]}", "remembers"),
        ("--dataset.root=null --dataset.episodes=[0]", "Set --dataset.root"),
        ("--output_dir={arm}/out", "inside the dataset"),
        ("--output_dir={run}", "already holds"),
    ],
)
def test_flags_that_make_no_sense_are_refused(arm_run, arm, capsys, flag, cause):
    flags = flag.replace("{arm}", str(arm)).replace("{run}", str(arm_run)).replace(" --", "\n--").splitlines()
    source = [] if "dataset.root" in flag else [f"--dataset.root={arm}"]
    assert cause in refusal(capsys, "eval", f"--policy.path={arm_run}", *source, *flags)


def test_a_printed_config_runs(arm_run, arm, tmp_path, capsys):
    capsys.readouterr()
    assert run_here("eval", f"--policy.path={arm_run}", f"--dataset.root={arm}", "--print_config") == 0
    (tmp_path / "eval.yaml").write_text(capsys.readouterr().out)
    assert run_here("eval", f"--config_path={tmp_path}/eval.yaml", f"--output_dir={tmp_path}/out") == 0
    assert read_json(tmp_path / "out/eval_info.json")["overall"]["n_episodes"] == 2
