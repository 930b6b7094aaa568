"""Which checkpoints a run keeps. The scores are read from its folder, so a resumed run chooses as it would have."""

from lerobot_like import console, files
from lerobot_like.policies.locate import checkpoints_of
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.run_folder import RunFolder


def prune(run: RunFolder, config: TrainConfig) -> None:
    if not config.keep_last:
        return
    steps = [int(path.name) for path in checkpoints_of(run.root)]
    merits = {step: merit for step, merit in _merits(run, config).items() if step in steps}
    best = max(merits, key=lambda step: (merits[step], step), default=None)
    if best is not None:
        run.link("best", run.checkpoint(best))
    for step in steps[: -config.keep_last]:
        if step != best:
            files.remove_whole(run.checkpoint(step))
            console.say(f"removed {run.checkpoint(step)}, to keep the last {config.keep_last}")


def _merits(run: RunFolder, config: TrainConfig) -> dict[int, tuple[float, ...]]:
    """Higher is better. Rewards part equal successes, and stand alone where a task has no goal."""
    if config.best_by == "val_loss":
        return {row["step"]: (-row["val_loss"],) for row in run.read_metrics() if row.get("val_loss") is not None}
    if config.best_by != "eval":
        return {}
    overall = {step: info["overall"] for step, info in run.read_evaluations().items()}
    return {
        step: (each["pc_success"], each["avg_max_reward"] if each["pc_success"] else 0, each["avg_sum_reward"])
        for step, each in overall.items()
    }
