import sys
from typing import Any

from lerobot_like import console
from lerobot_like.scripts.command import Job, run_command
from lerobot_like.training.config import ExportConfig
from lerobot_like.training.resolve.sources import resolve_export
from lerobot_like.training.run_folder import choose_output_dir


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_export(flags)
    folder = choose_output_dir(config.output_dir, "export", "pretrained_model", ("*",))

    def work() -> None:
        from lerobot_like.policies.lerobot.export import export_policy
        from lerobot_like.policies.storage import restore_policy

        assert config.policy.path is not None
        export_policy(restore_policy(config.policy, config.policy.path), folder)
        console.say(f"exported to {folder}; give it to LeRobot as --policy.path")

    return Job(work)


def main(arguments: list[str] | None = None) -> int:
    return run_command("export", arguments, ExportConfig, {}, prepare)


if __name__ == "__main__":
    sys.exit(main())
