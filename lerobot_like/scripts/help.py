"""`--help`, written from a config class."""

import dataclasses
import json
import shutil
import textwrap
from collections.abc import Iterator
from typing import Any

from lerobot_like import plugins, settings

_INDENT, _WIDEST = 40, 130


def help_text(verb: str, kind: Any, sources: dict[str, str], arguments: list[str]) -> str:
    """A word among the `arguments`, or a --GROUP.type, narrows it to the sections that it names."""
    sections: dict[str, list[str]] = {"Where settings come from": [_entry(*each) for each in sources.items()]}
    for heading, entry in _entries(kind, "", "Flags", arguments):
        sections.setdefault(heading, []).append(entry)
    words = [each for each in arguments if not each.startswith("-") or ".type=" in each]
    chosen = [heading for heading in sections if any(word.lower() in heading.lower() for word in words)]
    lines = [f"usage: lerobot-like {verb} [--flag=value ...]", "", str(kind.__doc__)]
    for heading in chosen or sections:
        lines += ["", heading, *sections[heading]] if sections[heading] else []
    if not chosen and len(sections) > 5:
        lines += ["", f"For less, name a section: `lerobot-like {verb} --help eval`, or `--help --policy.type=act`."]
    return "\n".join(lines)


def _entries(kind: Any, prefix: str, heading: str, arguments: list[str]) -> Iterator[tuple[str, str]]:
    for field, hint in settings.fields_of(kind):
        flag = prefix + field.name
        heading = getattr(kind, "HEADINGS", {}).get(field.name, heading)
        if field.metadata.get("hidden"):
            continue
        if group := settings.group_of(hint):
            yield from _group(group, flag, arguments)
            continue
        default = field.default_factory() if field.default_factory is not dataclasses.MISSING else field.default
        if default is dataclasses.MISSING or isinstance(default, dict):
            shown = "..."
        else:
            shown = json.dumps(default, default=str).strip('"').replace(" ", "")
        choices = f" Takes {settings.describe(hint)}." if "Literal" in str(hint) and shown != "..." else ""
        yield heading, _entry(f"--{flag}={shown}", field.metadata.get("help", "") + choices)


def _group(group: Any, flag: str, arguments: list[str]) -> Iterator[tuple[str, str]]:
    heading = f"--{flag}.*  {_summary(group)}"
    if not (variants := dict(settings.choices_of(group))):
        yield from _entries(group, f"{flag}.", heading, arguments)
        return
    names = list(dict.fromkeys([*variants, *plugins.names(group.PLUGIN_GROUP)]))
    yield heading, _entry(f"--{flag}.type={group.default_choice_name() or 'null'}", f"Takes {' or '.join(names)}.")
    variants |= {
        name: settings.choose(group, name, f"{flag}.") for name in names if f"--{flag}.type={name}" in arguments
    }
    own = {
        name: [entry for _, entry in _entries(variant, f"{flag}.", "", arguments)] for name, variant in variants.items()
    }
    shared = [entry for entry in next(iter(own.values())) if all(entry in entries for entries in own.values())]
    yield from ((heading, entry) for entry in shared)
    for name, entries in own.items():
        yield from (
            (f"--{flag}.type={name}  {_summary(variants[name])}", each) for each in entries if each not in shared
        )


def _summary(kind: Any) -> str:
    """A dataclass with no docstring is given its signature for one."""
    return "" if kind.__doc__.startswith(f"{kind.__name__}(") else kind.__doc__.splitlines()[0]


def _entry(flag: str, text: str) -> str:
    width, margin = max(80, min(_WIDEST, shutil.get_terminal_size((120, 0)).columns)), " " * _INDENT
    body = textwrap.fill(text, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
    return f"  {flag}\n{body}" if len(flag) > _INDENT - 4 else f"  {flag:<{_INDENT - 2}}{body.lstrip()}"
