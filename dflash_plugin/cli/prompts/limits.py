"""How large and how deep one record may be."""

import json
from typing import Any

from dflash_plugin.cli.errors import CommandError

MAX_RECORD = 32 << 20  # Characters. A million tokens of text take about five million.
PIECE = 1 << 20  # Characters that are read at a time. A JSON list may be one line of any length.
MAX_DEPTH = 100  # Of lists and objects. A tool's schema seldom reaches 20.


def too_large(place: str) -> CommandError:
    return CommandError(
        f"{place} starts a record of more than {MAX_RECORD:,} characters. Look there for a quote "
        "or a bracket that is never closed, or put one record on each line."
    )


def too_deep(place: str) -> CommandError:
    return CommandError(f"{place} is nested more than {MAX_DEPTH} deep. Flatten it, or remove it.")


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (level := [each for each in level if isinstance(each, dict | list)]):
            return False
        level = [x for each in level for x in (each.values() if isinstance(each, dict) else each)]
    return True


def load_json(text: str) -> Any:
    """For JSON that a cell or a field holds as text."""
    try:
        if not is_too_deep(value := json.loads(text)):
            return value
    except RecursionError:
        pass
    raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
