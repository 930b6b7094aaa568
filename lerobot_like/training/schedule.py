"""What is due at each step. Steps count from 1."""

from lerobot_like.config.train import TrainConfig


class Schedule:
    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._scheduler = config.full_scheduler()

    def lr_scale(self, step: int) -> float:
        return self._scheduler.lr_scale(step, self._config.steps)

    def should_log(self, step: int) -> bool:
        return _is_multiple(step, self._config.log_freq) or self.should_validate(step)

    def should_validate(self, step: int) -> bool:
        return self._config.validates and self._is_due(step, self._config.eval_steps or self._config.save_freq)

    def should_eval(self, step: int) -> bool:
        return self._config.evaluates and self._is_due(step, self._config.eval_freq)

    def should_save(self, step: int) -> bool:
        """With --keep_last, a step that --keep_best ranks is saved too, since it may turn out to be the best."""
        best_by = self._config.best_by if self._config.keep_last else "none"
        if best_by == "eval" and self.should_eval(step):
            return True
        if best_by in ("val_loss", "action_error") and self.should_validate(step):
            return True
        return self._is_due(step, self._config.save_freq)

    def _is_due(self, step: int, frequency: int) -> bool:
        return _is_multiple(step, frequency) or step == self._config.steps


def _is_multiple(step: int, frequency: int) -> bool:
    return frequency > 0 and step % frequency == 0
