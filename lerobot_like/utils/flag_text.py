"""Values as they were typed, in a flag or in YAML. They stay text until a field's type says how to read them.

YAML alone would guess, and make 8 of the folder `010`, 1.1 of the version `1.10` and false of the camera `no`.
"""

import contextlib
import json
import math
import re
from typing import Any

import yaml

from lerobot_like.errors import InputError
from lerobot_like.utils.console import log
from lerobot_like.utils.files import check_nesting

# PyYAML raises the last three for a misused tag.
YAML_ERRORS = (yaml.YAMLError, RecursionError, ValueError, AttributeError, KeyError)
NULL_WORDS = ("null", "None")  # What a flag says for no value.

_WORDS: dict[str, Any] = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
    **dict.fromkeys(("true", "True", "TRUE", "yes", "Yes", "YES", "on", "On", "ON"), True),
    **dict.fromkeys(("false", "False", "FALSE", "no", "No", "NO", "off", "Off", "OFF"), False),
    **{".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan},
}
_UNQUOTED_TAG = "!unquoted"
_STR_TAG = "tag:yaml.org,2002:str"


class FlagText(str):
    """A value from the command line, which may be a list or a mapping in YAML's syntax."""


class Unquoted(FlagText):
    """One scalar that stood in YAML without quotes."""


class NoValue(FlagText):
    """The "true" of a flag that was given without a value."""


def load_yaml(text: str, source: str) -> Any:
    """Parse YAML safely. An unquoted scalar stays `Unquoted`, unless its value would be written the same way."""
    loader = _Loader(text, source)
    root = loader.get_single_node()
    check_nesting(root, source, _children)  # On the node graph, before any alias is expanded.
    return None if root is None else _settled(loader.construct_document(root))


def dump_yaml(values: Any, allow_unicode: bool) -> str:
    """Return YAML that `load_yaml`, and any other reader, turns back into `values`."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=allow_unicode)


def unpacked(raw: Any, flag: str) -> Any:
    """Read text as the scalar, list or mapping that it spells, and leave the items of the last two as typed."""
    if isinstance(raw, str) and not isinstance(raw, Unquoted):
        try:
            raw = load_yaml(str(raw), f"--{flag}")
        except YAML_ERRORS:
            raise InputError(f"--{flag}={raw} cannot be parsed. Check its brackets and quotes.") from None
    return _scalar(raw) if isinstance(raw, Unquoted) else raw


def parsed(raw: Any, flag: str) -> Any:
    """Read typed text where no field gives it a type. Quoted text, and any other value, stays as it is."""
    if isinstance(raw, FlagText):
        raw = unpacked(raw, flag)
    if type(raw) is dict:
        return {parsed(key, flag): parsed(value, flag) for key, value in raw.items()}
    return [parsed(item, flag) for item in raw] if type(raw) is list else raw


def as_typed(value: Any) -> str:
    """Return a value as it would be typed after `--flag=`."""
    return str(value) if isinstance(value, str) else _flow_text(value)


def is_null(raw: Any) -> bool:
    """Return whether a text field is given no value. In quotes, or from Python, "null" is a name like any other."""
    return raw is None or (isinstance(raw, FlagText) and raw in NULL_WORDS)


def _flow_text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow_text(key)}: {_flow_text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_flow_text, value)) + "]"
    if isinstance(value, FlagText) and re.fullmatch(r"[-+]?[\w./][-+\w./]*", value):
        return str(value)
    return json.dumps(value, default=str)


def _scalar(text: str) -> Any:
    """Return the value that `text` looks like. Unlike in YAML 1.1, 010 is ten, 1e-4 is a number, and 1:30 is not."""
    if text in _WORDS:
        return _WORDS[text]
    if re.search(r"\d", text):  # Or float() would take the words "nan" and "infinity".
        for read in int, float, lambda digits: int(digits, 0):
            with contextlib.suppress(ValueError):
                return read(text)
    return str(text)


def _settled(value: Any) -> Any:
    if isinstance(value, dict):  # `key: null` unsets the key, whereas a list's item may be a name.
        return {key: None if _spells_none(item) else _settled(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_settled(item) for item in value]
    if isinstance(value, Unquoted) and isinstance(scalar := _scalar(value), int | float):
        return scalar if _is_written_as(scalar, value) else value
    return value


def _is_written_as(number: float, text: str) -> bool:
    return abs(number) < 1e100 and json.dumps(number) == text  # Python refuses to write the longest integers.


def _spells_none(value: Any) -> bool:
    return isinstance(value, Unquoted) and _scalar(value) is None


def _children(node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return [child for key_and_value in node.value for child in key_and_value]
    return getattr(node, "value", None)


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, source: str) -> None:
        super().__init__(text)
        self._source = source

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        is_unquoted = kind is yaml.ScalarNode and implicit[0] and value != "<<"
        return _UNQUOTED_TAG if is_unquoted else super().resolve(kind, value, implicit)

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                line = key.start_mark.line + 1
                log.warning(f"{self._source} sets {key.value} again in line {line}, which replaces the earlier one.")
            seen.add(key.value)
        return node

    def construct_unquoted(self, node: Any) -> Unquoted:
        return Unquoted(self.construct_scalar(node))

    def construct_quoted(self, node: Any) -> str:
        """JSON writes a character beyond U+FFFF as two escapes, which PyYAML does not join."""
        return self.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> Any:
        needs_quotes = text in NULL_WORDS or _scalar(text) != text or not text.isprintable()
        return self.represent_scalar(_STR_TAG, text, style='"' if needs_quotes else None)


_Loader.add_constructor(_UNQUOTED_TAG, _Loader.construct_unquoted)
_Loader.add_constructor(_STR_TAG, _Loader.construct_quoted)
_Dumper.add_representer(str, _Dumper.represent_text)
