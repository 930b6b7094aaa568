"""Choosing episodes with --dataset.episodes, --dataset.exclude_episodes and --dataset.eval_episodes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lerobot_like import InputError, load_dataset, train
from lerobot_like.datasets import selection
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.datasets.source import Source, open_source
from tests.helpers import TINY_ACT, logged, read_json, refusal, run_here, toy_flags, train_toy, weights, write_dataset


@pytest.fixture(scope="module")
def ten(tmp_path_factory):
    """Ten episodes without cameras. Episode n has n + 3 rows."""
    return write_dataset(tmp_path_factory.mktemp("ten") / "data", range(3, 13), cameras=(), edit=with_env_state)


def with_env_state(row):
    return row | {"observation.environment_state": row["observation.state"]}


@given(st.sets(st.integers(0, 30), min_size=1))
@pytest.mark.slow
def test_a_formatted_list_selects_its_episodes(episodes):
    items = selection.format_list(episodes).strip("[]").split(",")
    assert selection.select(range(31), "", items, None, None) == (sorted(episodes), [])
    assert len(items) == sum(episode - 1 not in episodes for episode in episodes)


@pytest.mark.parametrize(
    ("lists", "training", "held_out"),
    [
        ({"episodes": [7, "0-2"]}, [0, 1, 2, 7], []),
        ({"exclude_episodes": ["1-8"], "eval_episodes": []}, [0, 9], []),
        ({"episodes": ["0-5"], "exclude_episodes": [1, 9], "eval_episodes": ["4-7"]}, [0, 2, 3], [4, 5, 6, 7]),
        ({"exclude_episodes": ["4-9"], "eval_split": 0.5}, [0, 1], [2, 3]),
    ],
)
def test_the_lists_combine(ten, lists, training, held_out):
    assert Source(DatasetConfig(root=str(ten), **lists)).split() == (training, held_out)


def test_a_range_skips_gaps_but_its_ends_must_exist():
    assert selection.select([0, 1, 5, 6], "", ["1-6"], None, None) == ([1, 5, 6], [])
    with pytest.raises(InputError, match="no episode 2"):
        selection.select([0, 1, 5, 6], "", ["2-6"], None, None)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.slow
def test_statistics_and_the_start_line_count_only_the_training_episodes(ten, tmp_path, capsys, streaming):
    lists = ["--dataset.exclude_episodes=[0-2,5]", "--dataset.eval_episodes=[3,9]", f"--dataset.streaming={streaming}"]
    run = train_toy(ten, tmp_path / "run", *lists, "--steps=1")
    assert "dataset: 4 episodes, 37 frames, and 2 episodes held out" in capsys.readouterr().out
    actions = torch.stack([frame["action"] for frame in load_dataset(ten, [4, 6, 7, 8])])
    torch.testing.assert_close(weights(run)["normalizer.action.mean"], actions.mean(0))
    assert logged(run, "val_loss")[0][1] > 0
    assert [each["episode"] for each in read_json(run / "validation.json")["episodes"]] == [3, 9]

    resume = ["train", "--resume=true", f"--output_dir={run}", "--steps=2"]
    assert "was [0-2,5] and is now [0-2]" in refusal(capsys, *resume, "--dataset.exclude_episodes=[0-2]")
    assert "was [3,9] and is now None" in refusal(capsys, *resume, "--dataset.eval_episodes=[]")
    assert run_here(*resume, "--dataset.exclude_episodes=[5,0,1,2]") == 0


def test_inspect_and_convert_take_the_lists_from_yaml_and_flags(ten, tmp_path):
    (tmp_path / "lists.yaml").write_text("dataset:\n  episodes:\n    - 2-5\n    - 8\n  exclude_episodes: [3-4]\n")
    flags = [f"--dataset.root={ten}", f"--config_path={tmp_path}/lists.yaml"]
    assert run_here("inspect", *flags, f"--output_dir={tmp_path}/seen") == 0
    assert read_json(tmp_path / "seen/inspect.json")["episodes"] == [2, 5, 8]
    assert run_here("convert", *flags, "--dataset.exclude_episodes=[2-4]", f"--output_dir={tmp_path}/out") == 0
    assert np.diff(load_dataset(tmp_path / "out").starts).tolist() == [8, 11]


def test_python_takes_ranges(ten, tmp_path):
    assert load_dataset(ten, ["0-1", np.int64(3), range(5, 7), range(7, 10, 2)]).episodes == [0, 1, 3, 5, 6, 7, 9]
    with pytest.raises(InputError, match=r"no episode 999999999999: .* has episodes 0 to 9"):
        train(tmp_path / "run", policy=TINY_ACT, dataset={"root": ten, "exclude_episodes": range(10**12)})
    with pytest.raises(InputError, match="at most 2,000,000 items"):
        load_dataset(ten, range(0, 10**12, 2))
    with pytest.raises(InputError, match="cannot hold True"):
        load_dataset(ten, np.array([True, False]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("episodes=[8-10]", "no episode 10: ROOT has episodes 0 to 9. Check --dataset.episodes"),
        ("exclude_episodes=[0-99999999999999]", "no episode 99999999999999: ROOT has episodes 0 to 9"),
        ("eval_episodes=[10]", "ROOT has episodes 0 to 9. Check --dataset.eval_episodes"),
        ("exclude_episodes=[0-4] eval_episodes=[3-6]", "overlap in [3-4]. Name each episode in only one of them: ROOT"),
        ("episodes=[0-4,4]", "names episode 4 twice"),
        ("episodes=[5-2]", "Write 2-5"),
        ("episodes=[-1]", "at least 0"),
        ("episodes=[1.5]", "1.5"),
        ("exclude_episodes=[3-]", "as in [0-9,12]"),
        ("exclude_episodes=[0-9]", "leaves none"),
        ("episodes=[1,2] eval_episodes=[1-2]", "--dataset.eval_episodes holds out all"),
        ("eval_episodes=[1] eval_split=0.1", "both choose"),
    ],
)
def test_bad_lists_are_refused_before_anything_is_written(ten, tmp_path, capsys, flags, message):
    flags = [f"--dataset.{flag}" for flag in flags.split()]
    assert message.replace("ROOT", str(ten)) in refusal(capsys, "train", *toy_flags(ten, tmp_path / "run", *flags))
    assert not any(tmp_path.iterdir())


def test_a_suggested_exclusion_keeps_the_earlier_ones(toy_data):
    source = open_source(DatasetConfig(root=str(toy_data), exclude_episodes=["0-1"]))
    assert source.exclusion_flag([3]) == "--dataset.exclude_episodes=[0-1,3]"
