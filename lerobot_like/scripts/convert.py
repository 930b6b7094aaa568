import sys
from typing import Any

from lerobot_like.scripts.command import SOURCES, Job, run_command
from lerobot_like.training.config import ConvertConfig
from lerobot_like.training.resolve.sources import resolve_dataset_job
from lerobot_like.training.run_folder import choose_output_dir


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_dataset_job(ConvertConfig, flags)
    folder = choose_output_dir(config.output_dir, "convert", "dataset", ("*",))
    config.dataset.check_outside(folder)

    def work() -> None:
        from lerobot_like.datasets.conversion import convert
        from lerobot_like.datasets.source import open_source

        convert(
            open_source(config.dataset, config.rename_map), folder, config.rename_map, use_videos=not config.lossless
        )

    return Job(work)


def main(arguments: list[str] | None = None) -> int:
    return run_command("convert", arguments, ConvertConfig, SOURCES, prepare)


if __name__ == "__main__":
    sys.exit(main())
