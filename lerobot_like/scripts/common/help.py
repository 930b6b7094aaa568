"""The text of `--help`, generated from a config class."""

import dataclasses
import json
import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lerobot_like.utils import settings

_SOURCES_HEADING = "Where settings come from"
_DEFAULT_HEADING = "Flags"
_HELP_COLUMN = 40
_MIN_WIDTH = 80
_MAX_WIDTH = 130


class Usage(NamedTuple):
    """What a verb's plain `--help` shows, on about one screen."""

    # Each is a flag's name, shown with its default, or `name=PLACEHOLDER`. A pair replaces its help text too.
    flags: list[str | tuple[str, str]]
    examples: dict[str, str]  # What each one does, and its flags.


class _Entry(NamedTuple):
    flag: str  # As in `--steps=100000`.
    text: str

    @property
    def name(self) -> str:
        return self.flag.removeprefix("--").partition("=")[0]


Sections = dict[str, list[_Entry]]


def help_text(verb: str, config_class: Any, sources: dict[str, str], usage: Usage, arguments: list[str]) -> str:
    """Return a verb's short help, or the part of all its flags that a word or a `--GROUP.type=NAME` selects.

    `sources` has the help of the flags that are not fields of the config, such as `--preset`.
    """
    sections = {_SOURCES_HEADING: [_Entry(*source) for source in sources.items()]}
    for heading, entry in _field_entries(config_class, "", _DEFAULT_HEADING, arguments):
        sections.setdefault(heading, []).append(entry)
    lines = [f"usage: lerobot-like {verb} [--flag=value ...]", "", _wrap(str(config_class.__doc__))]
    selected = _selected(sections, arguments)
    for heading, entries in selected.items():
        lines += ["", heading, *(_format_entry(entry, _HELP_COLUMN) for entry in entries)]
    return "\n".join(lines if selected else [*lines, *_short_help(verb, sections, usage)])


def _selected(sections: Sections, arguments: list[str]) -> Sections:
    """Return the sections whose heading has one of the words, or else the flags whose name has."""
    words = [argument.lower() for argument in arguments if not argument.startswith("-") or ".type=" in argument]
    if arguments[-1] not in ("-h", "--help") and "=" not in arguments[-1]:  # As in `--help --batch_size`.
        words.append(arguments[-1].lower().removeprefix("--"))

    def matches(text: str) -> bool:
        return "all" in words or any(word in text.lower() for word in words)

    by_heading = {heading: entries for heading, entries in sections.items() if entries and matches(heading)}
    by_name = {heading: [each for each in entries if matches(each.name)] for heading, entries in sections.items()}
    return by_heading or {heading: entries for heading, entries in by_name.items() if entries}


def _short_help(verb: str, sections: Sections, usage: Usage) -> Iterator[str]:
    known = {entry.name: entry for entries in reversed(sections.values()) for entry in entries}
    main = [_main_entry(item, known) for item in usage.flags]
    if main:
        column = max(len(entry.flag) for entry in main) + 4
        yield from ("", *(_format_entry(entry, column) for entry in main))
    yield from ("", "Examples")
    for purpose, flags in usage.examples.items():
        yield from (f"  # {purpose}", f"  lerobot-like {verb} {flags}".rstrip())
    if len(known) > len(main):
        more = f"`lerobot-like {verb} --help all` lists every flag, and `--help WORD` those with that word"
        words = ", ".join(_section_words(sections))
        yield from ("", _wrap(f"{more}, or a section: {words}." if words else f"{more}."))


def _main_entry(item: str | tuple[str, str], known: Mapping[str, _Entry]) -> _Entry:
    flag, text = (item, None) if isinstance(item, str) else item
    entry = known[flag.partition("=")[0]]
    return _Entry(f"--{flag}" if "=" in flag else entry.flag, text or entry.text)


def _section_words(sections: Sections) -> Iterable[str]:
    """Return a word that selects each section: a group's name, or the first word of any other heading."""
    named = [heading for heading in sections if heading not in (_SOURCES_HEADING, _DEFAULT_HEADING)]
    headings = [heading.lower().removeprefix("--").removeprefix("the ") for heading in named]
    return dict.fromkeys(heading.split()[0].split(".")[0].rstrip(",") for heading in headings)


def _field_entries(config_class: Any, prefix: str, heading: str, arguments: list[str]) -> Iterator[tuple[str, _Entry]]:
    """Yield (heading, entry) for each visible field. A class's `HEADINGS` maps a field to the section it starts."""
    for field, hint in settings.fields_of(config_class):
        flag = prefix + field.name
        heading = getattr(config_class, "HEADINGS", {}).get(field.name, heading)
        if field.metadata.get("hidden"):
            continue
        if group := settings.group_of(hint):
            yield from _group_entries(group, flag, arguments)
            continue
        default = _format_default(field)
        text = field.metadata.get("help", "")
        if "Literal" in str(hint) and default is not None:
            text += f" Takes {settings.describe(hint)}."
        yield heading, _Entry(f"--{flag}={'...' if default is None else default}", text)


def _group_entries(group: Any, flag: str, arguments: list[str]) -> Iterator[tuple[str, _Entry]]:
    """Yield a group's entries. For a registry, list the flags that all types share, and then each type's own."""
    heading = f"--{flag}.*  {_summary(group)}"
    variants = dict(settings.choices_of(group))
    if not variants:
        yield from _field_entries(group, f"{flag}.", heading, arguments)
        return

    names = settings.choice_names(group)
    default = group.default_choice_name() or "null"
    yield heading, _Entry(f"--{flag}.type={default}", f"Takes {' or '.join(names)}.")
    for name in names:
        if f"--{flag}.type={name}" in arguments:  # A plug-in is imported only when it is named.
            variants[name] = settings.choose(group, name, f"{flag}.")

    entries_by_type = {
        name: [entry for _, entry in _field_entries(variant, f"{flag}.", "", arguments)]
        for name, variant in variants.items()
    }
    first, *others = entries_by_type.values()
    shared = [entry for entry in first if all(entry in entries for entries in others)]
    for entry in shared:
        yield heading, entry
    for name, entries in entries_by_type.items():
        for entry in entries:
            if entry not in shared:
                yield f"--{flag}.type={name}  {_summary(variants[name])}", entry


def _summary(config_class: Any) -> str:
    """Return the first line of the docstring. A dataclass without one has its signature there, which is dropped."""
    docstring = config_class.__doc__
    return "" if docstring.startswith(f"{config_class.__name__}(") else docstring.splitlines()[0]


def _format_default(field: dataclasses.Field) -> str | None:
    """Return the default as it would be typed, or None if the field is required or is a mapping."""
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if default is dataclasses.MISSING or isinstance(default, dict):
        return None
    return json.dumps(default, default=str).strip('"').replace(" ", "")


def _format_entry(entry: _Entry, column: int) -> str:
    body = _wrap(entry.text, " " * column)
    if len(entry.flag) > column - 4:
        return f"  {entry.flag}\n{body}"
    return f"  {entry.flag:<{column - 2}}{body.lstrip()}"


def _wrap(text: str, margin: str = "") -> str:
    width = max(_MIN_WIDTH, min(_MAX_WIDTH, shutil.get_terminal_size((120, 0)).columns))
    return textwrap.fill(text, width, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
