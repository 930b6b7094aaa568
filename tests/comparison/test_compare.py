"""`compare` on folders: grouping, verdicts, warnings and refusals."""

import json

import pytest
from scipy import stats

from tests.helpers import read_json, refusal, run_here
from tests.integration.conformance import flags_of


def write_evaluation(folder, n_successes, first_seed=1000, task="Cube", **extra):
    episodes = [
        {"seed": first_seed + index, "success": index < n_successes, "max_reward": 1.0, "sum_reward": float(index)}
        for index in range(50)
    ]
    overall = {"pc_success": 2.0 * n_successes, "pc_success_ci95": [0, 100], "n_episodes": 50}
    folder.mkdir(parents=True)
    content = {"format_version": 1, "overall": overall, "env": {"task": task}, "per_episode": episodes}
    (folder / "eval_info.json").write_text(json.dumps(content | extra))
    return folder


def write_run(folder, n_successes, step=10, **settings):
    write_evaluation(folder / f"eval/{step:06d}", n_successes)
    config = {"steps": 10, "output_dir": str(folder), "policy": {"type": "act"}, **settings}
    hardware = {"backend": "single", "devices": ["cpu"], "precision": "fp32"}
    (folder / "run.json").write_text(json.dumps({"format_version": 1, "config": config, **hardware}))


def compared(runs, output):
    listed = f"[{','.join(map(str, runs))}]" if isinstance(runs, list) else runs
    assert run_here("compare", f"--runs={listed}", f"--output_dir={output}") == 0
    return read_json(output / "compare.json")


def test_a_folder_of_runs_is_grouped_by_settings_and_each_pair_is_judged(tmp_path, capsys):
    for lr, counts in {0.1: [40, 42, 44], 0.2: [10, 12, 14], 0.3: [36, 44, 40]}.items():
        for seed, count in enumerate(counts):
            write_run(tmp_path / f"runs/{lr}-{seed}", count, seed=seed, optimizer={"lr": lr}, num_processes=1 + seed)
    content = compared(tmp_path / "runs", tmp_path / "out")
    assert [(group["name"], group["settings"], group["n_runs"], group["mean"]) for group in content["groups"]] == [
        (f"optimizer.lr={lr}", {"optimizer.lr": lr}, 3, mean) for lr, mean in ((0.1, 84), (0.2, 24), (0.3, 80))
    ]
    clear, close, reversed_ = content["pairs"]
    assert (clear["difference"], clear["p_value"]) == (60, pytest.approx(3 * clear["uncorrected_p_value"]))
    assert reversed_["verdict"] == "optimizer.lr=0.3 is better than optimizer.lr=0.2, by 56."
    assert not close["significant"] and close["needed"]["seeds"] > 3 and content["warnings"] == []
    assert close["verdict"] in capsys.readouterr().out and "cannot tell" in close["verdict"]
    assert run_here("report", f"--runs={tmp_path}/runs", f"--output={tmp_path}/all.html") == 0
    assert "<title>9 runs</title>" in (tmp_path / "all.html").read_text()


def test_runs_of_one_seed_are_never_counted_as_independent(tmp_path):
    write_run(tmp_path / "runs/a", 30, seed=1, num_processes=1)
    write_run(tmp_path / "runs/b", 31, seed=1, num_processes=2)
    write_run(tmp_path / "runs/copy", 31, seed=1, num_processes=2)
    assert [group["n_runs"] for group in compared(tmp_path / "runs", tmp_path / "out")["groups"]] == [1, 1, 1]


def test_a_setting_of_0_is_not_the_default(tmp_path):
    for seed, decay in enumerate([0, 0, None, None]):
        write_run(tmp_path / f"runs/{seed}", 30 + seed, seed=seed, optimizer={"weight_decay": decay})
    groups = compared(tmp_path / "runs", tmp_path / "out")["groups"]
    assert [group["settings"] for group in groups] == [{"optimizer.weight_decay": value} for value in (0, None)]


def test_a_run_that_stopped_early_or_has_no_score_joins_no_group(tmp_path):
    for seed, step in enumerate([10, 10, 5]):
        write_run(tmp_path / f"runs/{seed}", 30 + seed, step, seed=seed)
    (tmp_path / "runs/new/checkpoints").mkdir(parents=True)
    content = compared(tmp_path / "runs", tmp_path / "out")
    assert [group["n_runs"] for group in content["groups"]] == [2, 1]
    assert "no pc_success: new" in content["warnings"][0] and "before their final step" in content["warnings"][1]


@pytest.mark.parametrize(
    ("other", "test", "warning"),
    [
        ({}, "McNemar's exact test", None),
        ({"first_seed": 2000}, "Fisher's exact test", "different seeds"),
        ({"task": "Peg"}, "Fisher's exact test", "different tasks"),
    ],
)
def test_two_evaluations(tmp_path, capsys, other, test, warning):
    folders = [write_evaluation(tmp_path / "a", 30), write_evaluation(tmp_path / "b", 26, **other)]
    (pair,) = compared(folders, tmp_path / "out")["pairs"]
    assert (pair["a"], pair["b"], pair["difference"], pair["test"]) == ("a", "b", 8, test)
    assert pair["needed"]["episodes"] > 50
    errors = capsys.readouterr().err
    assert warning in errors if warning else errors == ""


def test_evaluations_are_grouped_by_how_their_policies_were_trained_and_acted(tmp_path):
    for seed in 1, 2:
        (policy := tmp_path / f"policy{seed}").mkdir()
        (policy / "train_config.json").write_text(json.dumps({"seed": seed, "steps": 10, "output_dir": str(policy)}))
        for n in 1, 8:
            scored = {"path": str(policy), "step": 10, "n_action_steps": n}
            write_evaluation(tmp_path / f"evals/{seed}-{n}", 10 * seed + n, policy=scored)
    groups = compared(tmp_path / "evals", tmp_path / "out")["groups"]
    assert [(group["name"], group["mean"]) for group in groups] == [
        ("policy.n_action_steps=1", 32),
        ("policy.n_action_steps=8", 46),
    ]


@pytest.mark.slow
def test_real_runs_that_differ_in_their_seed_form_one_group(toy_data, tmp_path):
    for seed in 1, 2:
        flags = flags_of(toy_data, tmp_path / f"runs/{seed}", "act", "sgd", f"--seed={seed}", "--steps=1")
        assert run_here("train", *flags) == 0
        assert run_here("eval", f"--policy.path={tmp_path}/runs/{seed}", *flags_of_eval(tmp_path, seed)) == 0
        offline = [f"--dataset.root={toy_data}", f"--output_dir={tmp_path}/offline/{seed}"]
        assert run_here("eval", f"--policy.path={tmp_path}/runs/{seed}", *offline) == 0
    assert [group["n_runs"] for group in compared(tmp_path / "runs", tmp_path / "out")["groups"]] == [2]
    for kind, metric, field in ("evals", "avg_sum_reward", "sum_reward"), ("offline", "action_error", "action_error"):
        content = compared(tmp_path / kind, tmp_path / "out")
        rows = [read_json(tmp_path / f"{kind}/{seed}/eval_info.json")["per_episode"] for seed in (1, 2)]
        expected = stats.ttest_rel(*([row[field] for row in each] for each in rows)).pvalue
        assert (content["metric"], content["pairs"][0]["p_value"]) == (metric, pytest.approx(expected))
    assert run_here("eval", f"--policy.path={tmp_path}/runs/1", *flags_of_eval(tmp_path, 3), "--seed=7") == 0
    assert [group["n_runs"] for group in compared(tmp_path / "evals", tmp_path / "out")["groups"]] == [2, 1]


def flags_of_eval(folder, seed):
    task = "--env.task=tests.integration.toy_env:Toy-v0"
    return [task, "--eval.n_episodes=2", "--eval.n_videos=0", f"--output_dir={folder}/evals/{seed}"]


def test_names_stay_text(tmp_path):
    for seed, name in enumerate(["<script>alert(1)</script>", "plain"]):
        write_run(tmp_path / f"runs/{seed}", 30, seed=seed, dataset={"root": name})
    compared(tmp_path / "runs", tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page


def test_refusals(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed in 1, 2:
        write_run(tmp_path / f"runs/{seed}", 30, seed=seed)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/report.html").write_text("mine")
    for flags, cause in [
        (["--runs=runs/1"], "two or more"),
        (["--runs=[runs,mine]"], "mine holds no run"),
        (["--runs=[runs,runs/1]"], "twice"),
        (["--runs=runs", "--metric=val_loss"], "pc_success"),
        (["--runs=runs", "--output_dir=mine"], "is not a comparison"),
        (["--runs=runs", "--output_dir=runs/1"], "holds a run"),
    ]:
        assert cause in refusal(capsys, "compare", *flags)
    assert not (tmp_path / "outputs").exists() and (tmp_path / "mine/report.html").read_text() == "mine"
