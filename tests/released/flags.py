"""Every flag of every verb, with its default, its choices and its range."""

import dataclasses
import json
import typing


def flag_table(kind, prefix="", context=""):
    """Keyed by the flag, after the --GROUP.type that it belongs to, if any."""
    table = {}
    variants = kind.get_known_choices() if hasattr(kind, "get_known_choices") else {None: kind}
    for name, variant in variants.items():
        if not variant.__module__.startswith("lerobot_like."):  # A plug-in's.
            continue
        chosen, hints = f"--{prefix}type={name} " if name else context, typing.get_type_hints(variant)
        for field in dataclasses.fields(variant):
            options = [hints[field.name], *typing.get_args(hints[field.name])]
            is_mapping = typing.get_origin(options[0]) is dict
            if not is_mapping and (group := next(filter(dataclasses.is_dataclass, options), None)):
                table |= flag_table(group, f"{prefix}{field.name}.", chosen)
                continue
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            literals = [each for each in options if typing.get_origin(each) is typing.Literal]
            table[f"{chosen}--{prefix}{field.name}"] = {
                "default": None if default is dataclasses.MISSING else json.loads(json.dumps(default)),
                "choices": [value for each in literals for value in typing.get_args(each)],
                "limits": dict(field.metadata.get("limits", {})),
            }
    return table
