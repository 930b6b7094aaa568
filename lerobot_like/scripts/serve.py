"""`lerobot-like serve`: serve a policy to robots."""

import sys
from typing import Any

from lerobot_like.errors import require_extra
from lerobot_like.scripts.common.command import SOURCES, Job, run_command
from lerobot_like.scripts.common.help import Usage
from lerobot_like.serving.config import ServeConfig, resolve_serve

USAGE = Usage(
    flags=[
        ("policy.path=POLICY", "A run, a checkpoint, a hub id or an ONNX export."),
        "port",
        "host",
        "rename_map",
        "default_prompt=TEXT",
        "limits.low=[A,B,...]",
        "limits.high=[A,B,...]",
        "limits.max_change=[A,B,...]",
        "policy.device=DEVICE",
        "max_connections",
        "max_message_mb",
    ],
    examples={
        "Serve a run's newest checkpoint to this machine.": "--policy.path=outputs/first",
        "Serve an export to the network, with LEROBOT_LIKE_API_KEY set.": "--policy.path=exported --host=0.0.0.0",
        "Keep the actions within bounds.": (
            "--policy.path=outputs/first --limits.low=-1 --limits.high=1 --limits.max_change=0.05"
        ),
    },
)


def prepare(flags: dict[str, Any]) -> Job:
    config = resolve_serve(flags)
    for module in "websockets", "msgpack":
        require_extra("serve", module, "serving a policy")

    def work() -> None:
        from lerobot_like.serving.command import serve

        serve(config)

    return Job(work)


def main(arguments: list[str] | None = None) -> int:
    return run_command("serve", arguments, ServeConfig, SOURCES, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
