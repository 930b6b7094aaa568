"""The best checkpoint, what an evaluation says of itself, and the ladder, through the commands."""

import json
import shutil

import pytest

from lerobot_like.envs.aloha.config import TRANSFER_CUBE, AlohaConfig
from lerobot_like.evaluation.metrics import EpisodeResult, EvalResult
from lerobot_like.runs import retention
from lerobot_like.runs.folder import RunFolder
from tests.evaluation.probe import PROBE
from tests.helpers import read_json, refusal, run_here, toy_flags, train_toy
from tests.runs.test_report import Page

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(toy_data, tmp_path_factory):
    flags = [*PROBE, "--eval.n_videos=0", "--steps=6", "--eval_freq=1", "--save_freq=2", "--eval.brightness=0.1"]
    return train_toy(toy_data, tmp_path_factory.mktemp("judged") / "run", *flags)


def evaluate(policy, folder, *flags):
    assert run_here("eval", f"--policy.path={policy}", *PROBE, f"--output_dir={folder}", *flags) == 0
    return read_json(folder / "eval_info.json")


def test_the_best_is_among_the_saved_checkpoints_and_is_said_to_be_optimistic(run, tmp_path, capsys):
    assert sorted(path.name for path in run.glob("checkpoints/*")) == ["000002", "000004", "000006", "best", "last"]
    scores = {step: read_json(run / f"eval/{step:06d}/eval_info.json")["overall"] for step in (2, 4, 6)}
    best = max(scores, key=lambda step: scores[step]["avg_max_reward"])
    assert evaluate(run / "checkpoints/best", tmp_path, "--eval.n_videos=0")["policy"]["step"] == best
    assert "optimistic" in capsys.readouterr().out
    assert f"checkpoints/best is step {best}. It was picked" in Page(run / "report.html").text


@pytest.mark.parametrize(("best_by", "step"), [("val_loss", 1), ("action_error", 2), ("none", None)])
def test_the_best_is_picked_by_the_metric_that_was_asked_for(tmp_path, best_by, step, capsys):
    run, scores = RunFolder(tmp_path), {1: (1, 5), 2: (2, 4), 3: (0, 0), 4: (3, float("nan"))}
    rows = [{"step": each, "val_loss": loss, "val_action_error": error} for each, (loss, error) in scores.items()]
    run.metrics.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    for saved in 1, 2, 4:
        run.checkpoint(saved).mkdir(parents=True)
    retention.prune(run, 0, best_by)
    retention.announce_best(run, best_by)
    assert run.best_step() == step and len(list(run.checkpoints.glob("0*"))) == 3
    assert ("optimistic" in capsys.readouterr().out) == (step is not None)


def test_training_says_what_it_scored_and_names_no_checkpoint_that_it_did_not_save(run):
    unsaved, saved = (read_json(run / f"eval/{step:06d}/eval_info.json") for step in (3, 4))
    assert (unsaved["policy"]["path"], unsaved["policy"]["step"]) == (None, 3)
    assert saved["policy"]["path"] == str(run.resolve() / "checkpoints/000004/pretrained_model")
    assert (saved["policy"]["step"], saved["policy"]["n_action_steps"], saved["eval"]["brightness"]) == (4, 8, 0.1)


def test_the_report_tells_evaluations_apart_and_plots_them_at_their_steps(run, tmp_path):
    copy = shutil.copytree(run / "checkpoints/000002", tmp_path / "copy")
    assert evaluate(copy, tmp_path / "a", "--policy.n_action_steps=2")["policy"]["step"] == 2
    evaluate(run, tmp_path / "b", "--eval.action_delay=1")
    assert run_here("report", f"--runs=[{tmp_path}/a,{tmp_path}/b]", f"--output={tmp_path}/page.html") == 0
    text = Page(tmp_path / "page.html").text
    differences = text.partition("Settings that differ")[2].partition("All settings")[0]
    assert "--policy.n_action_steps|2|8|" in differences and "--eval.action_delay|0|1|" in differences
    html = (tmp_path / "page.html").read_text().partition('aria-label="Success rate, %"')[2].partition("</svg>")[0]
    first, second = (float(part.partition('"')[0]) for part in html.split('<circle cx="')[1:])
    assert first < second


def test_the_ladder_gives_each_flags_own_result_and_a_report_with_the_failures(run, tmp_path):
    info = evaluate(run, tmp_path / "ladder", "--ladder=true")
    assert list(info["ladder"]) == ["eval.image_shift", "eval.brightness", "eval.state_noise", "eval.action_delay"]
    alone = evaluate(run, tmp_path / "alone", "--eval.image_shift=3", "--eval.n_videos=0")["overall"]
    returns = {rung["strength"]: rung["avg_sum_reward"] for rung in info["ladder"]["eval.image_shift"]}
    assert returns[3] == alone["avg_sum_reward"] != returns[0] == info["overall"]["avg_sum_reward"]
    assert sorted(path.name for path in (tmp_path / "ladder/videos").iterdir()) == ["seed_1001.mp4", "seed_1004.mp4"]
    text = Page(tmp_path / "ladder/report.html").text
    assert "|Image shift|" in text and "2 of 6 episodes failed" in text and "Start region" not in text


def test_an_evaluation_overwrites_no_other_page(run, tmp_path, capsys):
    (tmp_path / "report.html").write_text("mine")
    evaluate(run, tmp_path, "--eval.n_videos=0")
    assert (tmp_path / "report.html").read_text() == "mine" and "was not written" in capsys.readouterr().err


def test_a_failure_has_the_furthest_stage_that_it_reached():
    episodes = [EpisodeResult(reward, reward == 4, reward, has_goal=True) for reward in (0, 1, 2, 4)]
    failures = EvalResult(AlohaConfig(task=TRANSFER_CUBE), episodes, 1).failures()
    assert [failure["stage"] for failure in failures] == ["not touched", "touched", "lifted"]


def test_what_makes_no_sense_is_refused(run, toy_data, tmp_path, capsys):
    blind = ["--policy.input_features={observation.state: {type: STATE, shape: [3]}}", *PROBE, "--eval.n_videos=0"]
    train = ["train", *toy_flags(toy_data, tmp_path / "blind", *blind, "--steps=1")]
    assert "reads no camera" in refusal(capsys, *train, "--eval.brightness=0.1")
    assert "needs validation" in refusal(capsys, *train, "--keep_best=action_error")
    assert run_here(*train, "--keep_best=val_loss") == 0 and "no checkpoints/best" in capsys.readouterr().err
    for policy, flags, cause in [
        (tmp_path / "blind", ["--eval.image_shift=1"], "reads no camera"),
        (run, ["--eval.action_delay=6"], "no action would arrive"),
        (run, ["--eval.state_noise=0.1", "--ladder=true"], "takes no --eval.state_noise"),
        (run, ["--env.object_range=2"], "unknown flag --env.object_range"),
    ]:
        assert cause in refusal(
            capsys, "eval", f"--policy.path={policy}", *PROBE, *flags, f"--output_dir={tmp_path}/no"
        )
    assert not (tmp_path / "no").exists()
