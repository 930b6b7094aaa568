"""The trainer's parts, and its promise about the config."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch

from lerobot_like.backends import BackendConfig, DeviceEnv, OptimizerConfig
from lerobot_like.backends.device_env import set_arithmetic
from lerobot_like.config.load import resolve_train
from lerobot_like.config.train import TrainConfig
from lerobot_like.datasets.config import DatasetConfig
from lerobot_like.envs import AlohaConfig, EnvConfig
from lerobot_like.policies import PolicyConfig
from lerobot_like.runs import retention
from lerobot_like.runtime.stop import Diverged, StopRequest
from lerobot_like.scripts.common.flags import parse_flags
from lerobot_like.training import checkpointer, metrics, trainer
from lerobot_like.training.monitor import Monitor
from lerobot_like.training.schedule import Schedule
from lerobot_like.training.trainer import Trainer
from lerobot_like.utils.settings import to_dict
from tests.helpers import ALOHA, PENDULUM, read_json, run_here, toy_flags
from tests.integration.conformance import EVALUATION

CPU = DeviceEnv(torch.device("cpu"))


@pytest.mark.parametrize("is_online", [False, True])
@pytest.mark.slow
def test_nothing_writes_to_the_config_after_its_check(aloha_data, tmp_path, monkeypatch, is_online):
    monkeypatch.chdir(aloha_data.parent)
    offline = [*ALOHA, "--env.render_quality=stock", "--dataset.resize=[16,16]", "--eval_freq=0"]
    flags = toy_flags(None if is_online else "data", tmp_path, *PENDULUM if is_online else offline, policy="tdmpc")
    config, start = resolve_train(parse_flags([*flags, "--steps=2"]))
    before = to_dict(config)

    def set_once(group, name, value):
        """The other groups are frozen. These cannot be, as programs and plug-ins assign to them and subclass them."""
        assert not any(group is each for each in vars(config).values()), f"{name} was written to"
        object.__setattr__(group, name, value)

    for kind in PolicyConfig, EnvConfig, BackendConfig, OptimizerConfig:
        monkeypatch.setattr(kind, "__setattr__", set_once, raising=False)
    Trainer(config, start, CPU, StopRequest()).train()
    assert to_dict(config) == before
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.steps = 3

    saved = read_json(tmp_path / "checkpoints/last/pretrained_model/train_config.json")
    assert saved["policy"]["input_features"] and not before["policy"]["input_features"]
    assert saved["eval"]["seen_seeds"] == [[3_000_000_000, 3_999_999_999] if is_online else [1001, 1003]]
    if not is_online:
        assert (saved["dataset"]["root"], saved["policy"]["resize_inputs"]) == (str(aloha_data), True)
        assert saved["env"]["render_quality"] == saved["recorded_env"]["render_quality"] == "fast"


@pytest.mark.parametrize(
    ("settings", "logs", "saves", "evaluations"),
    [
        ({}, [3, 6, 9], [4, 8, 10], [5, 10]),
        ({"log_freq": 0, "save_freq": 0, "eval_freq": 0}, [], [10], []),
        ({"keep_last": 1}, [3, 6, 9], [4, 5, 8, 10], [5, 10]),
        ({"dataset": DatasetConfig(eval_split=0.1)}, [3, 4, 6, 8, 9, 10], [4, 8, 10], [5, 10]),
    ],
)
def test_what_is_due_at_each_step(settings, logs, saves, evaluations):
    usual = {"steps": 10, "log_freq": 3, "save_freq": 4, "eval_freq": 5, "env": AlohaConfig()}
    schedule = Schedule(TrainConfig(**usual | settings))
    due = [
        list(filter(test, range(1, 11))) for test in (schedule.should_log, schedule.should_save, schedule.should_eval)
    ]
    assert due == [logs, saves, evaluations]


@pytest.mark.parametrize("metric", ["loss", "grad_norm"])
def test_the_first_step_that_was_not_finite_is_named_at_the_next_poll(metric):
    config = TrainConfig(steps=100)
    monitor = Monitor(CPU, config, Schedule(config), StopRequest())
    finite = {"loss": torch.tensor(1.0), "grad_norm": torch.tensor(1.0)}
    for step in range(1, 10):
        monitor.check(step, finite | {metric: torch.tensor(torch.nan)} if step in (5, 7) else finite)
    with pytest.raises(Diverged, match="at step 5,"):
        monitor.check(10, finite)


def test_a_stop_request_belongs_to_one_run(toy_data, tmp_path):
    config, start = resolve_train(parse_flags(toy_flags(toy_data, tmp_path, "--steps=5")))
    stop = StopRequest()
    stop.request(15)
    with pytest.raises(BaseException, match="15"):
        Trainer(config, start, CPU, stop).train()
    assert (tmp_path / "checkpoints/last").readlink().name == "000001"
    assert run_here("train", "--resume=true", f"--output_dir={tmp_path}") == 0
    assert (tmp_path / "checkpoints/last").readlink().name == "000005"


def test_nothing_is_pruned_after_a_failed_save(toy_data, tmp_path, monkeypatch):
    jobs = []

    def fail(path, tensors):
        jobs.append("write")
        raise OSError("no space left")

    monkeypatch.setattr(checkpointer, "write_tensors", fail)
    monkeypatch.setattr(retention, "prune", lambda *arguments: jobs.append("prune"))
    assert run_here("train", *toy_flags(toy_data, tmp_path, "--steps=4", "--save_freq=1", "--keep_last=1")) == 1
    assert jobs == ["prune", "write"]  # The first is from the start of the run.


def test_throughput_and_data_wait_leave_out_saves_and_evaluations(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(metrics, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    aggregator = metrics.MetricsAggregator(CPU, TrainConfig(batch_size=12), {})

    def batches():
        for _ in range(4):
            clock.now += 1
            yield {}

    for _ in aggregator.timed(batches()):
        clock.now += 2
        aggregator.add({"loss": torch.tensor(1.0)})
        with aggregator.paused():
            clock.now += 100
    assert aggregator.reduce() == {"loss": 1, "data_wait_s": 1, "samples_per_s": 4}


@pytest.mark.slow
def test_tf32_is_for_training_and_not_for_evaluating_validating_or_collecting(toy_data, tmp_path, monkeypatch):
    """A CPU has no TF32, but it has the switches that a GPU reads."""
    seen = set()

    def record(module, inputs):
        seen.add((module.training, torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))

    monkeypatch.setattr(trainer, "set_arithmetic", lambda tf32, deterministic: set_arithmetic(True, deterministic))
    flags = [*EVALUATION, "--steps=4", "--dataset.eval_split=0.3", "--eval_steps=2", "--online.enable=true"]
    try:
        with torch.nn.modules.module.register_module_forward_pre_hook(record):
            assert run_here("train", *toy_flags(toy_data, tmp_path, *flags, policy="tdmpc")) == 0
    finally:
        set_arithmetic(tf32=False, deterministic=False)
    assert seen == {(True, True, True), (False, False, False)}
