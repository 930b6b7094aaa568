"""The trainer on two DDP ranks, in one launch. test_backends.py has the cases that all backends share."""

import json

import pytest
from wandb.proto.wandb_internal_pb2 import Record

from tests.helpers import (
    ALOHA,
    SHORT_EVAL,
    assert_same_bits,
    largest_gap,
    logged,
    read_json,
    run_here,
    toy_flags,
    weights,
)
from tests.integration.conformance import (
    BOUNDS,
    EVALUATION,
    FP16,
    assert_learns_in_fp16,
    assert_same_run,
    flags_of,
    launch_cases,
    observed,
    online_flags,
    resume_flags,
)

COUNTED = [*EVALUATION, "--steps=12", "--log_freq=3", "--save_freq=4", "--eval_freq=7", "--micro_batch_size=2"]
WANDB = ["--wandb.enable=true", "--wandb.mode=offline", "--steps=4", "--log_freq=1", "--eval_freq=2"]


@pytest.fixture(scope="module")
def runs(toy_data, aloha_data, reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    halfway = reference("act", "sgd") / "checkpoints/000003/pretrained_model/train_config.json"
    from_halfway = ["--resume=true", f"--config_path={halfway}", *EVALUATION]  # Only a flag may import a module.
    cases = {
        # A rank's 6 samples make micro-batches of 4 and 2.
        "accumulated": flags_of(toy_data, folder / "accumulated", "act", "sgd", "--micro_batch_size=4"),
        "from-one-process": [*from_halfway, f"--output_dir={folder}/from-one-process"],
        "online": online_flags(folder / "online"),
        "online-interrupted": online_flags(folder / "online-resumed", "--steps=5"),
        "online-resumed": resume_flags(folder / "online-resumed", 7),
        "fp16": flags_of(toy_data, folder / "fp16", "act", "sgd", *FP16),
        "counted": toy_flags(toy_data, folder / "counted", *COUNTED),
        "wandb": toy_flags(aloha_data, folder / "wandb", *ALOHA, *SHORT_EVAL, *WANDB),
        "offline": offline_flags(folder / "accumulated", toy_data, folder / "offline"),
    }
    return launch_cases(folder, 2, cases)


def offline_flags(run, data, folder):
    return [f"--policy.path={run}", f"--dataset.root={data}", "--eval.batch_size=1", f"--output_dir={folder}"]


def test_an_offline_evaluation_gives_the_bits_of_one_process(runs, toy_data, tmp_path):
    assert run_here("eval", *offline_flags(runs / "accumulated", toy_data, tmp_path)) == 0
    one, two = (read_json(folder / "eval_info.json") for folder in (tmp_path, runs / "offline"))
    assert (one["offline"], one["per_episode"]) == (two["offline"], two["per_episode"])
    assert read_json(tmp_path / "predictions.json") == read_json(runs / "offline/predictions.json")


@pytest.mark.parametrize("case", ["accumulated", "from-one-process"])
def test_two_ranks_match_one_process(runs, reference, case):
    assert_same_run(runs / case, reference("act", "sgd"), BOUNDS["sgd"])


def test_online_training_shares_the_episodes_and_resumes_exactly(runs, reference):
    assert_same_bits(runs / "online", runs / "online-resumed")
    assert largest_gap(weights(runs / "online"), weights(reference("tdmpc", "online"))) < 1e-4
    assert logged(runs / "online", "online_episodes")[-1] == (7, 9)


def test_fp16_starts_near_fp32_and_learns(runs, reference):
    assert_learns_in_fp16(runs / "fp16", reference("act", "sgd"))


@pytest.mark.parametrize("rank", [0, 1])
def test_the_collectives_of_each_kind_of_step(runs, rank):
    calls = {step: record["calls"] for step, record in enumerate(observed(runs, "counted", rank)["steps"], 1)}
    # A plain step reduces the gradients, once for its three micro-batches, and nothing else.
    assert calls[1] == calls[2] == calls[5] == calls[11] == {"all_reduce": 1}
    assert calls[6] == calls[9] == {"all_reduce": 2}  # Logging adds the metrics.
    assert calls[10] == {"all_reduce": 2}  # Every tenth step adds the stop check.
    assert calls[3] == {"all_reduce": 3}  # So does the third, which measures the step time. It also logs.
    assert calls[4] == calls[8] == {"all_reduce": 3}  # Saving adds the stop check and the metrics not yet logged.
    assert calls[7] == {"all_reduce": 2, "all_gather_object": 1}  # Evaluating adds the stop check and the episodes.
    assert calls[12]["barrier"] == 2  # After the checkpoint is written: before that step's evaluation, and at the end.


@pytest.mark.parametrize("case", ["counted", "wandb"])
def test_only_the_main_process_writes_to_the_run(runs, case):
    def written_by(rank):
        return [path for path in observed(runs, case, rank)["written"] if str(runs / case) in path]

    assert written_by(0)
    assert written_by(1) == []


def wandb_records(path):
    """A .wandb file is a 7-byte header, then LevelDB's log format: records split into fragments at 32 KiB blocks."""
    content = path.read_bytes()
    position = 7
    payload = b""
    while position < len(content):
        left_in_block = -position % 32768
        if 0 < left_in_block < 7:  # Too small for a fragment's header, so it is padding.
            position += left_in_block
            continue
        length = int.from_bytes(content[position + 4 : position + 6], "little")
        fragment_type = content[position + 6]
        payload += content[position + 7 : position + 7 + length]
        position += 7 + length
        if fragment_type in (1, 4):  # FULL or LAST.
            yield Record.FromString(payload)
            payload = b""


def wandb_history(path):
    rows = [record.history.item for record in wandb_records(path) if record.HasField("history")]
    return [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in rows]


def test_wandb_gets_one_run_with_the_mean_over_ranks_and_a_resume_continues_it(runs):
    (file,) = runs.rglob("*.wandb")
    (run,) = [record.run for record in wandb_records(file) if record.HasField("run")]
    assert {item.key: json.loads(item.value_json) for item in run.config.update}["batch_size"] == 12
    history = wandb_history(file)
    first, second = ([step["loss"] for step in observed(runs, "wandb", rank)["steps"]] for rank in (0, 1))
    assert first != pytest.approx(second, rel=1e-3)
    means = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
    assert [row["train/loss"] for row in history] == pytest.approx(means)
    assert [row["_step"] for row in history if "eval/pc_success" in row] == [2, 4]
    assert list(file.parent.glob("files/media/videos/eval/*.mp4"))

    assert run_here("train", *resume_flags(runs / "wandb", 5)) == 0
    (resumed,) = set(runs.rglob("*.wandb")) - {file}
    assert [record.run.run_id for record in wandb_records(resumed) if record.HasField("run")] == [run.run_id]
    assert [row["_step"] for row in wandb_history(resumed)] == [5]
