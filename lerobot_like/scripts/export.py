"""`lerobot-like export`: export a policy as a LeRobot checkpoint or an ONNX graph."""

import sys
from pathlib import Path
from typing import Any

from lerobot_like.config.commands import ExportConfig
from lerobot_like.config.load import remembered_evaluation, resolve_export
from lerobot_like.policies import PolicyConfig
from lerobot_like.policies.onnx.support import check_exportable
from lerobot_like.runs.folder import choose_output_dir
from lerobot_like.scripts.common.command import Job, run_command
from lerobot_like.scripts.common.help import Usage
from lerobot_like.utils.console import log

USAGE = Usage(
    flags=[
        "policy.path=POLICY",
        "output_dir=FOLDER",
        "format",
        "rename_map",
        ("policy.n_action_steps=N", "Actions executed from each chunk. By default as trained."),
    ],
    examples={
        "Export a run's newest checkpoint.": "--policy.path=outputs/first --output_dir=exported",
        "Export it as one ONNX graph.": "--policy.path=outputs/first --format=onnx --output_dir=exported",
        "Export for a robot whose camera has another name.": (
            "--policy.path=outputs/first --rename_map='{observation.image: observation.images.top}'"
        ),
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_export(flags)
    if config.format == "onnx":
        check_exportable(config.policy)
    name, write = ("onnx", _to_onnx) if config.format == "onnx" else ("pretrained_model", _to_lerobot)
    folder = choose_output_dir(config.output_dir, "export", name, ("*",))
    return Job(lambda: write(config.policy, folder))


def _to_lerobot(config: PolicyConfig, folder: Path) -> None:
    from lerobot_like.policies.lerobot.export import export_policy
    from lerobot_like.policies.storage import restore_policy

    assert config.path is not None
    export_policy(restore_policy(config, config.path), folder)
    log.info(f"exported to {folder}; pass it to LeRobot as --policy.path")


def _to_onnx(config: PolicyConfig, folder: Path) -> None:
    from lerobot_like.policies.onnx.export import export_checkpoint

    assert config.path is not None
    difference = export_checkpoint(config, folder, remembered_evaluation(config.path))
    log.info(f"exported to {folder}; its actions differ from the policy's by at most {difference:.0e} of their range")


def main(arguments: list[str] | None = None) -> int:
    return run_command("export", arguments, ExportConfig, {}, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
