"""Helpers for the wording of messages."""


def plural(count: int, noun: str) -> str:
    """Return the count with its noun in the right number: "1 task", "3 processes", "2 retries"."""
    if count == 1:
        return f"1 {noun}"
    if noun.endswith(("s", "x", "sh")) or (noun.endswith("ch") and not noun.endswith("epoch")):
        return f"{count} {noun}es"
    if noun.endswith("y") and not noun.endswith(("ay", "ey", "oy")):
        return f"{count} {noun[:-1]}ies"
    return f"{count} {noun}s"
