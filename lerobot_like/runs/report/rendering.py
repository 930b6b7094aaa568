"""Filling in an HTML template, with all text escaped."""

from pathlib import Path
from typing import Any


def render(template: str, content: dict[str, Any], *folders: Path) -> str:
    """Return the page. Templates are found in `folders` and then in the report's, which has the style and macros."""
    import jinja2  # Imported late, to keep `--help` fast.

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*folders, Path(__file__).parent]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(template).render(content)
