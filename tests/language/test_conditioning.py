"""Training and acting with language, on cached embeddings. Nothing here can load an encoder."""

import shutil

import numpy as np
import pytest
import torch

from lerobot_like import InputError, load_policy
from lerobot_like.datasets import stream
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.mirror import mirrored_sentence, parse_word_swaps
from lerobot_like.policies.language import encoder
from lerobot_like.policies.language.config import Language
from lerobot_like.policies.language.whitening import Whitening, fit_whitening
from lerobot_like.training import trainer
from tests.helpers import (
    assert_same_bits,
    logged,
    read_json,
    refusal,
    run_here,
    tiny_policy,
    toy_flags,
    train_toy,
    weights,
)
from tests.language.material import DIRECTIONS, write_cached_encoder, write_tasks

KINDS = ["act", "diffusion", "flow"]
TASKS = ["move left", "move right"]


def fine_tune(base, data, run, *flags):
    """At this learning rate no weight moves."""
    still = ["--steps=1", "--batch_size=4", "--optimizer.type=sgd", "--optimizer.lr=1e-30", "--policy.device=cpu"]
    return ["train", f"--policy.path={base}", f"--dataset.root={data}", f"--output_dir={run}", *still, *flags]


def chunk(policy, n_rows=2, state_dim=3, **told):
    history = (policy.n_obs_steps,) if policy.n_obs_steps > 1 else ()
    state = torch.zeros(n_rows, *history, state_dim)
    return policy.predict_action_chunk({"observation.state": state, **told}, seeds=[0] * n_rows)


def assert_actions_follow_sentences(batches, sentences):
    rows, actions = (torch.cat([batch[key] for batch in batches]) for key in ("known_task", "action"))
    assert set(rows.tolist()) == set(range(len(sentences)))
    assert [DIRECTIONS[sentences[row]] for row in rows] == list(map(tuple, actions[:, 0].tolist()))


@pytest.fixture
def batches(monkeypatch):
    """It fills with the batches that are trained on."""
    seen, original = [], trainer.Trainer.batches
    monkeypatch.setattr(trainer.Trainer, "batches", lambda self: (seen.append(b) or b for b in original(self)))
    return seen


@pytest.fixture(scope="module")
def runs(two_tasks, cached_encoder, tmp_path_factory):
    folder, flags = tmp_path_factory.mktemp("runs"), [f"--policy.language_encoder={cached_encoder}"]
    steps = {"act": 40, "flow": 120, "diffusion": 2}
    return {kind: train_toy(two_tasks, folder / kind, *flags, f"--steps={steps[kind]}", policy=kind) for kind in KINDS}


@pytest.mark.slow
class TestActing:
    @pytest.mark.parametrize("kind", ["act", "flow"])
    def test_it_does_the_task_of_each_row(self, runs, kind):
        actions = chunk(load_policy(runs[kind]), 3, task=["move right", "  Move   LEFT\n", "move right"])
        assert actions[:, 0, 0].tolist() == pytest.approx([1, -1, 1], abs=0.4)

    @pytest.mark.parametrize("kind", KINDS)
    def test_a_checkpoint_stands_alone_and_takes_an_embedding_for_the_text(self, runs, kind, cache):
        policy = load_policy(runs[kind])
        known = policy.known_tasks
        assert known.sentences == TASKS and known.embeddings.shape == (2, 64)
        actions = chunk(policy, task=TASKS)
        assert not torch.equal(*actions)
        assert torch.equal(actions, chunk(policy, task_embedding=known.embeddings))
        nudged = 0.6 * known.embeddings + 0.4 * known.embeddings[::-1]
        assert torch.equal(actions, chunk(policy, task_embedding=nudged))
        assert not cache.exists()

    @pytest.mark.parametrize(
        ("told", "message"),
        [
            ({}, "no 'task'.*'move left', 'move right'"),
            ({"task": ["move left", " "]}, "row 1 is an empty sentence"),
            ({"task": ["move left"] * 3}, "3 texts for a batch of 2"),
            ({"task": [0, 1]}, "must be text"),
            ({"task": "x" * 10_001}, "limit is 10,000"),
            ({"task": "juggle"}, "not trained on 'juggle', so it needs its encoder.*knows 'move left'"),
            ({"task_embedding": np.zeros((2, 7))}, r"shape \(2, 64\)"),
            ({"task_embedding": np.full((2, 64), np.nan)}, "NaN"),
        ],
    )
    def test_a_bad_task_is_refused(self, runs, told, message, monkeypatch):
        monkeypatch.setattr("importlib.util.find_spec", lambda name: None)  # As without the extra.
        with pytest.raises(InputError, match=message):
            chunk(load_policy(runs["act"]), **told)

    def test_a_new_wording_is_read_as_the_known_one_that_shares_its_words(self, runs, capsys):
        policy = load_policy(runs["act"])
        assert torch.equal(chunk(policy, task="head left"), chunk(policy, task="move left"))
        assert "reads 'head left' as 'move left'" in capsys.readouterr().out

    def test_an_unrelated_sentence_gets_one_warning_that_names_the_task(self, runs, capsys, monkeypatch):
        policy = load_policy(runs["act"])
        known = policy.known_tasks
        monkeypatch.setattr(encoder, "embed", lambda *given: np.diff(known.embeddings, axis=0))
        assert known.read("sing").is_unrelated and not known.read("MOVE left").notice()
        assert torch.equal(chunk(policy, task="sing"), chunk(policy, task="move right"))
        (warning,) = capsys.readouterr().err.splitlines()
        assert "'sing' is unlike every sentence" in warning and "reads it as 'move right'" in warning

    def test_a_new_text_drops_the_queued_actions(self, runs):
        policy, state = load_policy(runs["act"]), {"observation.state": torch.zeros(1, 3)}
        left, right = chunk(policy, task=TASKS)
        said = ["move left", "move left", "move right", "move right"]
        actions = torch.cat([policy.select_action(state | {"task": [text]}) for text in said])
        torch.testing.assert_close(actions, torch.cat([left[:2], right[:2]]))

    def test_a_new_text_drops_the_chunks_of_a_temporal_ensemble(self, runs):
        policy, state = load_policy(runs["act"]), {"observation.state": torch.zeros(1, 3)}
        policy.config.n_action_steps, policy.config.temporal_ensemble_coeff = 1, 0.01
        policy.reset()
        *_, action = (policy.select_action(state | {"task": text}) for text in ("move left", "move left", "move right"))
        torch.testing.assert_close(action, chunk(policy, 1, task="move right")[:, 0])

    def test_offline_a_dataset_may_be_given_its_sentence(self, runs, tmp_path):
        roots = [write_tasks(tmp_path / name, [["move left"] * 4]) for name in "ab"]
        flags = f"--dataset.root=[{roots[0]},{roots[1]}]", "--dataset.single_task=[null, move right]"
        assert run_here("eval", f"--policy.path={runs['act']}", *flags, f"--output_dir={tmp_path}/out") == 0
        per_task = read_json(tmp_path / "out/eval_info.json")["per_task"]
        assert per_task["move left"]["action_error"] < 0.5 < per_task["move right"]["action_error"]

    def test_lerobot_cannot_run_it(self, runs, tmp_path, capsys):
        flags = f"--policy.path={runs['act']}", f"--output_dir={tmp_path}/out"
        assert "--policy.language_encoder" in refusal(capsys, "export", *flags)


@pytest.mark.slow
class TestTraining:
    @pytest.mark.parametrize("flags", [[], ["--dataset.streaming=true", "--dataset.weights=[1,1]"]])
    def test_each_frame_gets_its_own_sentence(self, two_tasks, cached_encoder, tmp_path, monkeypatch, batches, flags):
        other = write_tasks(tmp_path / "other", [["move up"] * 3 + ["move left"] * 3] * 2)
        monkeypatch.setattr(stream, "MAX_SAMPLED_EPISODES", 2)
        flags = [*flags, f"--policy.language_encoder={cached_encoder}", "--steps=6", "--dataset.eval_split=0.2"]
        run = train_toy(f"[{two_tasks},{other}]", tmp_path / "run", *flags)
        known = load_policy(run).known_tasks
        assert known.sentences == [*TASKS, "move up"] and logged(run, "val_action_error")
        assert_actions_follow_sentences(batches, known.sentences)

    def test_a_held_out_sentence_is_validated_as_it_is_read(self, two_tasks, cached_encoder, tmp_path, capsys):
        data, losses = f"[{two_tasks},{write_tasks(tmp_path / 'data', [['wait'] * 4] * 2)}]", []
        for held_out in "move left", "head left":
            tasks = f"--dataset.single_task=[null,{held_out}]"
            flags = (
                f"--policy.language_encoder={cached_encoder}",
                "--dataset.episodes=[0,1,5]",
                "--dataset.eval_episodes=[5]",
            )
            losses.append(logged(train_toy(data, tmp_path / f"run {held_out}", tasks, *flags, "--steps=1"), "val_loss"))
        assert losses[0] == losses[1] and "reads 'head left' as 'move left'" in capsys.readouterr().out

    def test_a_mirrored_sample_gets_the_mirrored_sentence(self, cached_encoder, tmp_path, batches, capsys):
        data = write_tasks(tmp_path / "data", [["move left"] * 9, ["move up"] * 9])
        flags = [f"--policy.language_encoder={cached_encoder}", "--steps=6"]
        flags += ["--dataset.mirror={observation.state: 'x0,x1,x2', action: '-x0,x1'}"]
        run = train_toy(data, tmp_path / "run", *flags, "--dataset.mirror.task=Left right")
        sentences = load_policy(run).known_tasks.sentences
        assert sentences == ["move left", "move up", "move right"]
        assert_actions_follow_sentences(batches, sentences)
        assert "leaves the sentences" not in capsys.readouterr().err
        train_toy(data, tmp_path / "unswapped", *flags, "--steps=1")
        assert "leaves the sentences" in capsys.readouterr().err

    def test_a_simulator_with_no_sentence_is_refused_before_training(self, cached_encoder, tmp_path, batches, capsys):
        data = write_tasks(tmp_path / "data", [["move left"] * 4, ["move right"] * 4], action_dim=1)
        flags = [f"--policy.language_encoder={cached_encoder}", "--env.type=gym", "--env.task=Pendulum-v1", "--steps=1"]
        flags += ["--eval.n_episodes=1", "--eval.n_videos=0", "--env.episode_length=2"]
        assert "Set --eval.instruction" in refusal(capsys, "train", *toy_flags(data, tmp_path / "run", *flags))
        assert not batches
        train_toy(data, tmp_path / "run", *flags, "--eval.instruction=head left")
        assert "reads 'head left' as 'move left'" in capsys.readouterr().out

    def test_it_resumes_with_no_encoder_and_no_cache(self, two_tasks, tmp_path, cache, capsys):
        flags = [f"--policy.language_encoder={write_cached_encoder(tmp_path / 'encoder')}", "--log_freq=1"]
        whole = train_toy(two_tasks, tmp_path / "whole", *flags, "--steps=4")
        resumed = train_toy(two_tasks, tmp_path / "resumed", *flags, "--steps=2")
        shutil.rmtree(cache), shutil.rmtree(tmp_path / "encoder")
        resume = "train", "--resume=true", f"--output_dir={resumed}", "--steps=4"
        assert "task has other values" in refusal(capsys, *resume, "--dataset.single_task=move left")
        assert "new task 'move up'" in refusal(capsys, *resume, "--dataset.single_task=move up")
        assert run_here(*resume) == 0
        assert_same_bits(whole, resumed)

    def test_without_language_several_tasks_warn_and_the_text_is_ignored(self, two_tasks, tmp_path, capsys):
        policy = load_policy(train_toy(two_tasks, tmp_path / "both", "--steps=1"))
        assert "2 tasks ('move left', 'move right')" in (warning := capsys.readouterr().err)
        assert "--policy.language_encoder" in warning
        assert policy.known_tasks is None and torch.equal(chunk(policy), chunk(policy, task=TASKS))
        train_toy(two_tasks, tmp_path / "one", "--steps=1", "--dataset.episodes=[0,4]")
        assert "language" not in capsys.readouterr().err

    def test_frames_with_no_sentence_are_refused(self, cached_encoder, tmp_path, capsys):
        data = write_tasks(tmp_path / "data", [["move left"] * 4, ["move left", " "]])
        flags = toy_flags(data, tmp_path / "run", f"--policy.language_encoder={cached_encoder}", "--steps=1")
        line = refusal(capsys, "train", *flags)
        assert "empty sentence" in line and "--dataset.exclude_episodes=[1]" in line
        assert "empty sentence" in refusal(capsys, "train", *flags, "--dataset.single_task= ")
        assert run_here("train", *flags, "--dataset.single_task=wait") == 0
        policy = load_policy(tmp_path / "run")
        assert torch.equal(chunk(policy), chunk(policy, task="wait"))  # With one task, it need not be told.


@pytest.mark.slow
class TestFineTuning:
    def test_new_sentences_join_the_old_ones_which_act_as_before(self, runs, tmp_path, capsys):
        data = write_tasks(tmp_path / "data", [["move up"] * 9, ["move down"] * 9])
        assert run_here(*fine_tune(runs["flow"], data, tmp_path / "run", "--keep_stats=true")) == 0
        assert "2 new: 'move up', 'move down'" in capsys.readouterr().out
        before, after = load_policy(runs["flow"]), load_policy(tmp_path / "run")
        assert after.known_tasks.sentences == list(DIRECTIONS)
        torch.testing.assert_close(chunk(after, task=TASKS), chunk(before, task=TASKS), atol=1e-3, rtol=0)
        features = after.task_conditioning({"task_embedding": torch.from_numpy(after.known_tasks.embeddings)})
        in_training = after.train().task_conditioning({"known_task": torch.arange(4)})
        torch.testing.assert_close(in_training, features, atol=1e-4, rtol=0)
        assert torch.pdist(features).min() > 0.5

    def test_a_new_robot_keeps_what_fits_and_lists_the_rest(self, runs, tmp_path, capsys):
        data = write_tasks(tmp_path / "data", [["move up"] * 9], state_dim=5, action_dim=4)
        command = fine_tune(runs["act"], data, tmp_path / "run")
        assert "Drop --keep_stats" in refusal(capsys, *command, "--keep_stats=true")
        assert run_here(*command) == 0
        (line,) = [line for line in capsys.readouterr().out.splitlines() if "afresh" in line]
        fresh = line.partition(": ")[2].split(", ")
        assert fresh == [
            "model.encoder_robot_state_input_proj.weight",
            "model.action_head.weight",
            "model.action_head.bias",
            "model.vae_encoder_robot_state_input_proj.weight",
            "model.vae_encoder_action_input_proj.weight",
        ]
        before, after = weights(runs["act"]), weights(tmp_path / "run")
        for name in [name for name in after if name.startswith(("model.", "task_conditioning.projection."))]:
            assert name in fresh or torch.equal(before[name], after[name])

    def test_a_new_robot_is_told_how_to_drop_the_old_ones_columns(self, two_tasks, cached_encoder, tmp_path, capsys):
        flags = f"--policy.language_encoder={cached_encoder}", "--steps=1"
        base = train_toy(two_tasks, tmp_path / "base", *flags, "--dataset.columns={action: ['action[1:2]']}")
        data = write_tasks(tmp_path / "data", [["move up"] * 4], action_dim=4)
        assert run_here(*fine_tune(base, data, tmp_path / "sliced")) == 0
        assert "--dataset.columns={}" in capsys.readouterr().err
        assert run_here(*fine_tune(base, data, tmp_path / "whole", "--dataset.columns={}")) == 0
        assert chunk(load_policy(tmp_path / "whole"), task="move up").shape[-1] == 4

    def test_a_new_robots_camera_takes_the_place_of_the_old_one(self, cached_encoder, tmp_path, capsys):
        old, new = (write_tasks(tmp_path / name, [["move up"] * 4], camera=name) for name in ("front", "wrist"))
        base = train_toy(old, tmp_path / "base", f"--policy.language_encoder={cached_encoder}", "--steps=1")
        assert run_here(*fine_tune(base, new, tmp_path / "run")) == 0
        assert "images.wrist was absent in the saved policy, and is now 16x24" in capsys.readouterr().err
        assert torch.equal(*(weights(run)["model.backbone.conv1.weight"] for run in (base, tmp_path / "run")))

    @pytest.mark.parametrize("kind", KINDS)
    def test_language_is_added_to_a_policy_that_had_none(self, kind, two_tasks, cached_encoder, tmp_path, capsys):
        base = train_toy(two_tasks, tmp_path / "base", "--steps=3", policy=kind)
        flag = f"--policy.language_encoder={cached_encoder}"
        assert run_here(*fine_tune(base, two_tasks, tmp_path / "run", flag)) == 0
        assert "started afresh: task_conditioning." in capsys.readouterr().out
        told = chunk(load_policy(tmp_path / "run"), task=TASKS)
        torch.testing.assert_close(told, chunk(load_policy(base)), atol=1e-3, rtol=0)

    def test_another_encoder_starts_the_conditioning_afresh(self, runs, two_tasks, tmp_path, capsys):
        flag = f"--policy.language_encoder={write_cached_encoder(tmp_path / 'other')}"
        assert run_here(*fine_tune(runs["act"], two_tasks, tmp_path / "run", flag)) == 0
        assert "task_conditioning.projection.weight" in capsys.readouterr().out
        assert "do not fit" in refusal(
            capsys, *fine_tune(runs["act"], two_tasks, tmp_path / "wide", "--policy.dim_model=32")
        )


@pytest.mark.parametrize("n_sentences", [2, 5, 40])
def test_whitening_spreads_close_embeddings_and_ignores_other_directions(n_sentences):
    generator = np.random.default_rng(0)
    embeddings = (1 + 1e-2 * generator.normal(size=(n_sentences, 16))).astype(np.float32)
    embeddings[:, 0] = 1
    mean, matrix = fit_whitening(embeddings, embeddings[:0], Whitening(np.zeros(16), np.zeros((16, 16))))
    features = (embeddings - mean) @ matrix
    assert np.square(features).mean() == pytest.approx(1, rel=1e-3) and np.abs(features.mean(0)).max() < 1e-3
    assert np.abs(matrix[0]).max() < 1e-3


def test_a_mirror_swaps_whole_words_and_keeps_their_capitals():
    swaps = parse_word_swaps({"task": "left right, up down"})
    assert (
        mirrored_sentence("Left: the upright cup's RIGHT-hand side, up", swaps)
        == "Right: the upright cup's LEFT-hand side, down"
    )
    for words in "left", "left left", "left right, right up", "left right,", "x1 -x0":
        with pytest.raises(InputError, match="pairs of words"):
            DatasetConfig(mirror={"task": words})


def test_sentences_that_a_checkpoint_could_not_be_read_back_with_are_refused():
    with pytest.raises(InputError, match="holds at most 16"):
        Language(digest="0" * 16, tasks=["\N{CJK UNIFIED IDEOGRAPH-5DE6}" * 10_000] * 300)


def test_one_sentence_is_needed_for_each_dataset():
    assert DatasetConfig(root=["a", "b"], single_task=["null", " go  on"]).single_tasks == [None, "go on"]
    with pytest.raises(InputError, match="1 sentence for 2 datasets"):
        DatasetConfig(root=["a", "b"], single_task=["go"])


def test_an_embedding_snaps_to_the_nearest_direction_and_not_to_the_longest_one():
    known = np.float32([[1, 0], [9, 9], [-10, -9]])
    language = {"name": "any/encoder", "location": "any/encoder@0", "digest": "0" * 16, "dim": 2}
    settings = {"language_encoder": "any/encoder", "language": language, "snap_to_known_task": True}
    conditioning = tiny_policy("flow", {"observation.state": [2]}, **settings).eval().task_conditioning
    conditioning.add_tasks(["a", "b", "c"], known, Whitening(np.zeros(2, np.float32), np.eye(2, dtype=np.float32)))
    features = conditioning({"task_embedding": torch.tensor([[1.0, 0.1]])})
    assert torch.equal(features, conditioning.projection(torch.from_numpy(known[:1])))
