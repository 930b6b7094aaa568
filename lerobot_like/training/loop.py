"""The training loop. It names no backend, policy or rank."""

from collections.abc import Callable, Iterable

from lerobot_like import console
from lerobot_like.backends.updater import Updater
from lerobot_like.features import Batch
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.evaluation import Score
from lerobot_like.training.meter import Meter
from lerobot_like.training.tracker import Tracker
from lerobot_like.training.validation import Validation
from lerobot_like.training.watch import Watch


def run_steps(
    config: TrainConfig,
    steps: range,
    batches: Iterable[Batch],
    updater: Updater,
    evaluate: Callable[[], Score | None],
    validate: Callable[[], Validation],
    meter: Meter,
    tracker: Tracker,
    watch: Watch,
) -> int:
    """Returns the signal that stopped it, or 0."""
    schedule = config.schedule()
    with console.Progress("training", config.steps, "steps", done=steps.start - 1) as progress:
        for step, batch in zip(steps, meter.timing(watch.over(batches)), strict=True):
            lr_scale = schedule.lr_scale(step, config.steps)
            metrics = updater.step(batch, lr_scale)
            meter.add(metrics)
            watch.note(step, metrics)
            progress.advance()

            stop_signal = watch.poll(step, force=config.saves_at(step) or config.evaluates_at(step))
            if config.logs_at(step):
                means = {**meter.take_means(), "lr": updater.base_lr * lr_scale}
                with meter.paused():
                    tracker.log(step, means, validate() if config.validates_at(step) else None)
            if config.saves_at(step):
                with meter.paused():
                    tracker.save(step, meter.totals())
            if config.evaluates_at(step) and not stop_signal:
                with meter.paused():
                    tracker.finish_saving(step)
                    if score := evaluate():
                        tracker.log_score(step, score)
                    else:  # A signal has cut it short.
                        stop_signal = watch.poll(step, force=True)
            if stop_signal:
                tracker.save(step, meter.totals())
                return stop_signal
    return 0
