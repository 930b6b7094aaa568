import dataclasses
import sys
from typing import Any

from lerobot_like.backends import launch
from lerobot_like.scripts.command import (
    PRINTING,
    SOURCES_WITH_PRESET,
    Job,
    printing,
    run_command,
    take_printing,
    world_size,
)
from lerobot_like.training.checks import check_train
from lerobot_like.training.config import TrainConfig
from lerobot_like.training.resolve.sources import resolve_train
from lerobot_like.training.run_folder import RunFolder


def prepare(flags: dict[str, Any]) -> Job:
    prints = take_printing(flags)
    config, start = resolve_train(flags)
    if prints:
        return printing(dataclasses.replace(config, optimizer=config.full_optimizer(), scheduler=config.schedule()))
    check_train(config, world_size(config.num_processes))
    if config.output_dir and launch.launched_world() is None:  # Ranks leave this to their main process.
        RunFolder(config.output_dir).check_usable(may_hold_run=start.in_place)

    def work() -> None:
        from lerobot_like.training.train import train

        train(config, start)

    return Job(work, config.num_processes)


def main(arguments: list[str] | None = None) -> int:
    return run_command("train", arguments, TrainConfig, SOURCES_WITH_PRESET | PRINTING, prepare)


if __name__ == "__main__":
    sys.exit(main())
