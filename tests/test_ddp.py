"""ddp on real processes. Each world size is launched once, and runs all of its cases."""

import json

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.conformance import launch_cases
from tests.helpers import (
    ALOHA,
    PENDULUM,
    SHORT_EVAL,
    assert_same_bits,
    largest_gap,
    logged,
    read_json,
    run_here,
    toy_flags,
    train_toy,
    weights,
)

SGD = ["--steps=20", "--log_freq=1", "--save_freq=10", "--policy.dropout=0", "--policy.use_vae=true"]
SGD += ["--optimizer.type=sgd", "--optimizer.grad_clip_norm=0", "--optimizer.lr=2e-3"]
CLIPPED = [*SGD, "--optimizer.grad_clip_norm=1", "--optimizer.lr=5e-2"]
DROPOUT = ["--log_freq=2", "--policy.dropout=0.1", "--micro_batch_size=3"]
ONLINE = [*PENDULUM, "--online.n_episodes=3", "--optimizer.type=sgd", "--optimizer.lr=1e-3", "--log_freq=1"]
WANDB = ["--wandb.enable=true", "--wandb.mode=offline", "--log_freq=1", "--eval_freq=2"]


def common_cases(data, folder):
    return {
        "sgd": toy_flags(data, folder / "sgd", *SGD),
        "whole": toy_flags(data, folder / "whole", *DROPOUT, "--steps=8"),
        "first part": toy_flags(data, folder / "parts", *DROPOUT, "--steps=3"),
        "second part": ["--resume=true", f"--output_dir={folder}/parts", "--steps=8"],
    }


@pytest.fixture(scope="module")
def one(toy_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    train_toy(toy_data, folder / "sgd", *SGD)
    train_toy(toy_data, folder / "accumulated", *SGD, "--micro_batch_size=5")
    train_toy(toy_data, folder / "clipped", *CLIPPED)
    train_toy(None, folder / "online", *ONLINE, "--steps=7", policy="tdmpc")
    return folder


@pytest.fixture(scope="module")
def two(toy_data, aloha_data, one, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    halfway = one / "sgd/checkpoints/000010/pretrained_model/train_config.json"
    counted = ["--steps=12", "--log_freq=3", "--save_freq=4", "--eval_freq=7", "--micro_batch_size=2"]
    cases = common_cases(toy_data, folder) | {
        "accumulated": toy_flags(toy_data, folder / "accumulated", *SGD, "--micro_batch_size=4"),
        "clipped": toy_flags(toy_data, folder / "clipped", *CLIPPED),
        "handed": ["--resume=true", f"--config_path={halfway}", f"--output_dir={folder}/handed"],
        "online": toy_flags(None, folder / "online", *ONLINE, "--steps=7", policy="tdmpc"),
        "online, first part": toy_flags(None, folder / "online parts", *ONLINE, "--steps=5", policy="tdmpc"),
        "online, second part": ["--resume=true", f"--output_dir={folder}/online parts", "--steps=7"],
        "bf16": toy_flags(toy_data, folder / "bf16", *SGD, "--precision=bf16"),
        "fp16": toy_flags(toy_data, folder / "fp16", *SGD, "--precision=fp16"),
        "counted": toy_flags(aloha_data, folder / "counted", *ALOHA, *SHORT_EVAL, *counted),
        "wandb": toy_flags(aloha_data, folder / "wandb", *ALOHA, *SHORT_EVAL, *WANDB, "--steps=4"),
    }
    return launch_cases(folder, 2, cases)


@pytest.fixture(scope="module")
def three(toy_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    return launch_cases(folder, 3, common_cases(toy_data, folder))


@pytest.mark.parametrize(
    ("world", "case", "reference"),
    [
        ("one", "accumulated", "sgd"),
        ("two", "sgd", "sgd"),
        ("two", "accumulated", "sgd"),
        ("two", "clipped", "clipped"),
        ("two", "handed", "sgd"),
        ("three", "sgd", "sgd"),
    ],
)
def test_any_split_of_the_batch_gives_the_same_run(request, one, world, case, reference):
    run, expected = request.getfixturevalue(world) / case, one / reference
    assert largest_gap(weights(expected), weights(expected, "000010")) > 1e-3, "still weights would prove nothing"
    assert largest_gap(weights(run), weights(expected)) < 1e-5
    rows = logged(run, "loss", "grad_norm")
    for row, expected_row in zip(rows, logged(expected, "loss", "grad_norm")[-len(rows) :], strict=True):
        assert row == pytest.approx(expected_row, rel=1e-5)


@pytest.mark.parametrize(("world", "size"), [("two", 2), ("three", 3)])
def test_resuming_is_exact_with_dropout(request, world, size):
    folder = request.getfixturevalue(world)
    assert_same_bits(folder / "whole", folder / "parts")
    info = read_json(folder / "parts/run.json")
    assert (info["backend"], info["world_size"], info["started_after_step"]) == ("ddp", size, 3)


def test_online_training_shares_the_episodes_and_resumes_exactly(one, two):
    assert_same_bits(two / "online", two / "online parts")
    assert largest_gap(weights(one / "online"), weights(two / "online")) < 1e-4
    assert logged(two / "online", "online_episodes")[-1] == (7, 9)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_runs(one, two, precision):
    (first, *_, last), exact = logged(two / precision, "loss"), logged(one / "sgd", "loss")[0]
    assert first != exact and first == pytest.approx(exact, rel=0.03)
    assert last[1] < first[1] / 2


@pytest.mark.parametrize("rank", [0, 1])
def test_barriers_and_collectives_on_each_kind_of_step(two, rank):
    calls = {step: note["calls"] for step, note in enumerate(read_json(two / f"counted.rank{rank}.json")["steps"], 1)}
    # A plain step exchanges the gradients, once for its three micro-batches, and nothing else.
    assert calls[1] == calls[2] == calls[5] == calls[11] == {"all_reduce": 1}
    assert calls[6] == calls[9] == {"all_reduce": 2}  # Log: the metrics.
    assert calls[10] == {"all_reduce": 2}  # Every tenth step: whether any rank must stop.
    assert calls[3] == {"all_reduce": 3}  # And the third, which tells how slow the steps are. It also logs.
    assert calls[4] == calls[8] == {"all_reduce": 3}  # Save: that, and the metrics not yet logged.
    assert calls[12]["barrier"] == 2  # Once the checkpoint is whole: before the same step's evaluation, and at the end.
    assert calls[7] == {"all_reduce": 2, "all_gather_object": 1}  # Evaluate: that, and the episodes.


@pytest.mark.parametrize("case", ["counted", "wandb"])
def test_only_the_main_process_writes_to_the_run(two, case):
    main, other = (
        [p for p in read_json(two / f"{case}.rank{r}.json")["written"] if str(two / case) in p] for r in "01"
    )
    assert main and not other


def wandb_records(path):
    """A .wandb file is a 7-byte header, then LevelDB's log format: records cut to fit blocks of 32 KiB."""
    content, position, payload = path.read_bytes(), 7, b""
    while position < len(content):
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        length, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        payload += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or its last piece.
            yield Record.FromString(payload)
            payload = b""


def wandb_history(path):
    rows = [record.history.item for record in wandb_records(path) if record.HasField("history")]
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def test_wandb_gets_one_run_with_the_mean_over_ranks_and_a_resume_continues_it(two):
    (file,) = two.rglob("*.wandb")
    (run,) = [record.run for record in wandb_records(file) if record.HasField("run")]
    assert {item.key: json.loads(item.value_json) for item in run.config.update}["batch_size"] == 12
    history = wandb_history(file)
    own = [[step["loss"] for step in read_json(two / f"wandb.rank{rank}.json")["steps"]] for rank in (0, 1)]
    assert own[0] != pytest.approx(own[1], rel=1e-3)
    assert [row["train/loss"] for row in history] == pytest.approx([(a + b) / 2 for a, b in zip(*own, strict=True)])
    assert [row["_step"] for row in history if "eval/pc_success" in row] == [2, 4]
    assert list(file.parent.glob("files/media/videos/eval/*.mp4"))

    assert run_here("train", "--resume=true", f"--output_dir={two}/wandb", "--steps=5") == 0
    (resumed,) = set(two.rglob("*.wandb")) - {file}
    assert [record.run.run_id for record in wandb_records(resumed) if record.HasField("run")] == [run.run_id]
    assert [row["_step"] for row in wandb_history(resumed)] == [5]
