"""`lerobot-like presets`: list the presets."""

import sys
import textwrap
from dataclasses import dataclass
from typing import Any

from lerobot_like.config.merge import describe_preset, preset_names
from lerobot_like.scripts.common.command import Job, run_command
from lerobot_like.scripts.common.help import Usage
from lerobot_like.utils import console
from lerobot_like.utils.settings import build

USAGE = Usage(flags=[], examples={"List them.": "", "Find those for PushT.": "| grep pusht"})


@dataclass
class PresetsConfig:
    """List the presets. `train --preset=NAME --print_config` shows every setting of one."""


def prepare(flags: dict[str, Any]) -> Job:
    build(PresetsConfig, flags)  # Rejects unknown flags.
    entries = [f"{name}\n{textwrap.indent(describe_preset(name), '    ')}" for name in preset_names()]
    return Job(lambda: console.echo("\n".join(entries)))


def main(arguments: list[str] | None = None) -> int:
    return run_command("presets", arguments, PresetsConfig, {}, prepare, USAGE)


if __name__ == "__main__":
    sys.exit(main())
