import pytest
import wandb

from lerobot_like.runs.loggers.base import EvalRecord, RunInfo
from lerobot_like.runs.loggers.wandb import WandbConfig
from tests.hub_server import serve
from tests.integration.test_ddp import wandb_history, wandb_records
from tests.wandb_server import WandbHandler

pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path, monkeypatch):
    wandb.teardown()  # It reads its variables once.
    with serve(tmp_path, WandbHandler) as server:
        for name, value in {"WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40, "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        yield server
        wandb.teardown()


def log_part(folder, mode, steps, loss):
    """Log as a run does that has resumed from the step before `steps`, and evaluates at its last."""
    folder.mkdir(exist_ok=True)
    with WandbConfig(enable=True, mode=mode).make(RunInfo(folder, "run", {}, steps[0] - 1, "run")) as logger:
        for step in steps:
            logger.log_metrics(step, {"loss": loss})
        logger.log_evaluation(steps[-1], EvalRecord({"pc_success": loss}, "", folder, []))


def assert_has_both_parts(rows):
    assert [(row["global_step"], row["train/loss"]) for row in rows] == [(10, 1), (20, 1), (30, 1), (20, 2), (30, 2)]
    assert [row.get("eval/pc_success") for row in rows] == [None, None, 1, None, 2]
    assert [row["_step"] for row in rows] == [10, 20, 30, 31, 32]


def test_the_server_gets_the_steps_that_a_killed_run_logs_again(server, tmp_path):
    log_part(tmp_path / "first", "online", [10, 20, 30], loss=1)
    log_part(tmp_path / "moved", "online", [20, 30], loss=2)
    assert_has_both_parts(server.posted)


def test_offline_parts_do_not_overlap_and_are_charted_by_the_training_step(server, tmp_path):
    log_part(tmp_path, "offline", [10, 20, 30], loss=1)
    (first,) = tmp_path.rglob("*.wandb")
    first = first.rename(tmp_path / "first.wandb")  # Older versions reuse the name within one second.
    log_part(tmp_path, "offline", [20, 30], loss=2)
    (second,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert_has_both_parts(wandb_history(first) + wandb_history(second))
    axes = {(record.metric.glob_name, record.metric.step_metric) for record in wandb_records(second)}
    assert axes >= {("train/*", "global_step"), ("eval/*", "global_step")}


def test_a_disabled_run_logs_nothing_and_does_not_fail(server, tmp_path, capsys):
    log_part(tmp_path, "disabled", [10], loss=1)
    assert capsys.readouterr().err == "" and server.sent == []
