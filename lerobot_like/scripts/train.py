import dataclasses
import sys
from typing import Any

from lerobot_like.config.load import resolve_train
from lerobot_like.config.train import TrainConfig
from lerobot_like.config.validate import check_train
from lerobot_like.runs.folder import RunFolder
from lerobot_like.runtime import launcher
from lerobot_like.scripts.common.command import (
    PRINTING,
    SOURCES_WITH_PRESET,
    Job,
    printing,
    run_command,
    take_printing,
    world_size,
)
from lerobot_like.scripts.common.help import Usage

USAGE = Usage(
    flags=[
        ("preset=NAME", "A ready recipe. `lerobot-like presets` describes them."),
        "config_path",
        "dataset.root=FOLDER",
        "dataset.repo_id=OWNER/NAME",
        "dataset.columns=MAP",
        "policy.type",
        ("policy.path=POLICY", "Fine-tune a saved policy: a run, a checkpoint or a hub id."),
        ("policy.chunk_size", "ACT's actions predicted at once. See `--help --policy.type=act`."),
        ("policy.language_encoder=NAME", "Tell the policy its task in words, through this sentence encoder."),
        ("env.type=NAME", "The simulator to evaluate in, if any. See `--help env`."),
        "steps",
        "batch_size",
        "output_dir=FOLDER",
        "resume",
        "save_freq",
        "eval_freq",
        "num_processes",
        "print_config",
    ],
    examples={
        "Record demonstrations in simulation, and learn from them.": "--preset=quickstart --output_dir=outputs/first",
        "Train on your own data, on four GPUs.": (
            "--policy.type=diffusion --dataset.root=my_data --batch_size=64 --num_processes=4"
        ),
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    prints = take_printing(flags)
    config, start = resolve_train(flags)
    if prints:
        return printing(
            dataclasses.replace(config, optimizer=config.full_optimizer(), scheduler=config.full_scheduler())
        )
    check_train(config, world_size(config.num_processes))
    if config.output_dir and launcher.launched_world() is None:  # Ranks leave this to their main process.
        RunFolder(config.output_dir).check_usable(may_hold_run=start.in_place)

    def work() -> None:
        from lerobot_like.training.trainer import train

        train(config, start)

    return Job(work, config.num_processes)


def main(arguments: list[str] | None = None) -> int:
    return run_command("train", arguments, TrainConfig, SOURCES_WITH_PRESET | PRINTING, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
