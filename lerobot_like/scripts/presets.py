import sys
import textwrap
from dataclasses import dataclass
from typing import Any

from lerobot_like import console
from lerobot_like.scripts.command import Job, run_command
from lerobot_like.settings import build
from lerobot_like.training.resolve.layers import describe_preset, preset_names


@dataclass
class PresetsConfig:
    """List the presets. `train --preset=NAME --print_config` shows all that one sets."""


def prepare(flags: dict[str, Any]) -> Job:
    build(PresetsConfig, flags)
    entries = [f"{name}\n{textwrap.indent(describe_preset(name), '    ')}" for name in preset_names()]
    return Job(lambda: console.say("\n".join(entries)))


def main(arguments: list[str] | None = None) -> int:
    return run_command("presets", arguments, PresetsConfig, {}, prepare)


if __name__ == "__main__":
    sys.exit(main())
