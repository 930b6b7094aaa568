"""The training loop. It names no backend and no policy."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from lerobot_like.backends.device_env import DeviceEnv, set_arithmetic
from lerobot_like.backends.factory import make_updater, watched_devices
from lerobot_like.config.resume import Start
from lerobot_like.config.train import TrainConfig
from lerobot_like.errors import Stopped
from lerobot_like.evaluation.evaluator import Evaluator
from lerobot_like.evaluation.provenance import describe_policy
from lerobot_like.features import Batch
from lerobot_like.fitting.state_noise import training_noise_std
from lerobot_like.policies.locate import POLICY_FOLDER
from lerobot_like.policies.policy import Policy
from lerobot_like.runs import publish, retention
from lerobot_like.runs.folder import RunFolder
from lerobot_like.runs.loggers.base import EvalRecord, Logger
from lerobot_like.runtime.stop import Diverged, StopRequest
from lerobot_like.training import outputs, setup
from lerobot_like.training.checkpointer import Checkpointer, read_updater_state
from lerobot_like.training.data_loader import DataLoader
from lerobot_like.training.metrics import MetricsAggregator
from lerobot_like.training.monitor import Monitor
from lerobot_like.training.profiler import Profiler
from lerobot_like.training.schedule import Schedule
from lerobot_like.training.validation import Validator
from lerobot_like.utils import console, files, heartbeat
from lerobot_like.utils.console import log
from lerobot_like.utils.heartbeat import Liveness


def train(config: TrainConfig, start: Start) -> None:
    """Run the `train` command on this rank."""
    set_arithmetic(tf32=config.precision == "tf32", deterministic=config.deterministic)
    stop = StopRequest()
    with watched_devices(config.backend, config.policy.device, stop) as devices:
        Trainer(config, start, devices, stop).train()


class Trainer:
    """One run. Every rank builds one and calls `train`. Building it leaves the run's folder untouched."""

    def __init__(self, asked: TrainConfig, start: Start, devices: DeviceEnv, stop: StopRequest) -> None:
        config, policy, dataset, held_out, collector, progress = setup.prepare_run(asked, start, devices)
        assert config.output_dir is not None
        self.config, self.start, self.devices, self.stop = config, start, devices, stop
        self.run = RunFolder(config.output_dir)
        self.steps = range(progress.step + 1, config.steps + 1)
        self.schedule = Schedule(config)

        self.collector = collector
        self.evaluator = None
        if config.env and config.evaluates:
            self.evaluator = Evaluator(config.env, config.eval, devices, stop, config.num_sim_workers)
            self.evaluator.check_sentences(policy)
        self.validator = Validator(held_out, config.max_eval_samples, devices) if held_out else None
        if config.policy.push_to_hub:
            devices.on_main(lambda: publish.create_repository(config.policy))
        noise_std = training_noise_std(config.dataset, policy)
        setup.fill_cache(dataset, config, devices)

        # The updater wraps or shards the policy, so acting needs a plain copy.
        self._plain_policy = copy.deepcopy(policy) if self.evaluator or self.validator or collector else policy
        state = read_updater_state(start.checkpoint) if start.checkpoint else None
        self.updater = make_updater(policy, devices, setup.update_rule(config), state)
        del state

        self.data_loader = DataLoader(
            dataset, collector, self.current_policy, config, self.steps, devices, stop, noise_std
        )
        self.metrics = MetricsAggregator(devices, config, progress.unlogged_totals)
        self.monitor = Monitor(devices, config, self.schedule, stop)
        self.profiler = Profiler(self.steps, devices, self.metrics, self.run.root / "profile")
        self.checkpointer = Checkpointer(self.run, config, devices, self.updater, collector, progress)
        self.loggers: list[Logger] = []  # It stays empty off the main process.

    def train(self) -> None:
        with self.stop.catching_signals(), closing(self.data_loader), self._writing_outputs():
            if self._was_stopped_before_evaluating():
                self.evaluate(self.steps.start - 1)
            if self.steps and not self.monitor.stop_signal:
                with heartbeat.activity("training", Liveness.SHARED_WORK):
                    self.run_steps()
        if self.monitor.stop_signal:
            raise Stopped(self.monitor.stop_signal)
        if self.config.policy.push_to_hub:
            self.devices.on_main(lambda: outputs.upload_policy(self.run, self.config))
        if self.devices.is_main:
            retention.announce_best(self.run, self.config.best_by)
        log.info(f"done: {self.config.steps} steps; see {self.run.report}")

    def run_steps(self) -> None:
        with console.Progress("training", self.config.steps, "steps", done=self.steps.start - 1) as progress:
            for step, batch in zip(self.steps, self.batches(), strict=True):
                metrics = self.updater.step(batch, self.schedule.lr_scale(step), self.data_loader.batch_sizes)
                self.metrics.add(metrics)
                progress.advance()
                self.monitor.check(step, metrics)  # The ranks agree on a stop or a NaN.
                if self.schedule.should_log(step):
                    self.log(step)
                if self.schedule.should_save(step) or step == self.monitor.clock_save_step:
                    self.save(step)
                if self.schedule.should_eval(step) and not self.monitor.stop_signal:
                    self.evaluate(step)
                if self.monitor.stop_signal:
                    self.save(step)
                    break

    def batches(self) -> Iterator[Batch]:
        batches = self.profiler.traced(self.data_loader) if self.config.profile else self.data_loader
        return self.metrics.timed(self.monitor.watched(batches))

    def log(self, step: int) -> None:
        metrics = self.metrics.reduce() | {"lr": self.updater.base_lr * self.schedule.lr_scale(step)}
        with self.metrics.paused():
            self.checkpointer.raise_if_failed()
            if self.collector:
                metrics |= self.collector.pop_metrics()
            if self.validator and self.schedule.should_validate(step):
                validation = self.validator.validate(self.current_policy())
                metrics |= validation.metrics
                if self.devices.is_main:
                    self.run.write_predictions({"step": step, **validation.predictions})
            for logger in self.loggers:
                logger.log_metrics(step, metrics)

    def save(self, step: int) -> None:
        with self.metrics.paused():
            self.checkpointer.save(step, self.metrics.totals())

    def evaluate(self, step: int) -> None:
        assert self.evaluator is not None
        with self.metrics.paused():
            self.checkpointer.wait_for(step)  # A simulator's crash must not cost the checkpoint.
            result = self.evaluator.evaluate(self.current_policy())
            if result is None:  # A signal has interrupted it.
                self.monitor.poll(step)
            elif self.devices.is_main:
                folder = self.run.evaluation(step)
                saved = self.run.checkpoint(step) / POLICY_FOLDER if step == self.checkpointer.saved_step else None
                scored = describe_policy(self.config.policy, saved, step)
                with self.run.writing(folder), files.atomic_folder(folder) as partial:
                    videos = [folder / video for video in result.write(partial, scored, self.config.eval)]
                record = EvalRecord(result.scalars(), result.summary(), folder, videos, result.task_summaries())
                for logger in self.loggers:
                    logger.log_evaluation(step, record)
                self.checkpointer.prune()

    def current_policy(self) -> Policy:
        """Return a plain copy of the policy with the latest weights, or their EMA. Call it on every rank."""
        self.profiler.finish()
        with heartbeat.activity("gathering the weights", Liveness.SHARED_WORK):
            self._plain_policy.load_state_dict(self.updater.weights())
        # An accelerator gets a further copy, so that its memory is freed after use.
        return self._plain_policy if self.devices.device.type == "cpu" else copy.deepcopy(self._plain_policy)

    def _was_stopped_before_evaluating(self) -> bool:
        """Whether the checkpoint that this run resumes from still lacks its evaluation."""
        step = self.steps.start - 1
        was_due = bool(self.start.checkpoint) and self.start.in_place and self.schedule.should_eval(step)
        return was_due and not self.devices.on_main(self.run.evaluation(step).exists)

    @contextmanager
    def _writing_outputs(self) -> Iterator[None]:
        """Hold the run's folder and the loggers open. No rank may exit until the last checkpoint is on disk."""
        hardware = outputs.describe_hardware(self.devices, self.updater)

        def open_on_main() -> None:
            stack.enter_context(outputs.claim_folder(self.run, self.start))
            self.loggers = outputs.open_loggers(stack, self.run, self.config, self.checkpointer, hardware)

        try:
            with ExitStack() as stack:
                self.devices.on_main(open_on_main)
                stack.callback(self.checkpointer.close)
                yield
        except Diverged:  # Unlike any other error, it reaches all ranks together.
            self.devices.barrier()
            raise
        self.devices.barrier()
