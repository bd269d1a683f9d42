"""JSON values that follow one another, as in JSONL, or are the items of a list."""

import itertools
import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import ijson

from dflash_plugin.cli.errors import CommandError

_DEPTHS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def read_json_values(path: Path, pieces: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    """Each comes with the line on which it starts."""
    for number, piece in pieces:
        if not piece.strip():
            continue
        try:
            value = json.loads(piece)
        except (ValueError, RecursionError):  # It may go on in the next line.
            yield from _read_across_lines(path, itertools.chain([(number, piece)], pieces))
            return
        for record in value if isinstance(value, list) else [value]:
            yield number, record


def _read_across_lines(path: Path, pieces: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    builder, depth, first_line = ijson.ObjectBuilder(), 0, 0
    for number, event, value in _read_events(path, pieces):
        if depth == 0:
            if event in ("start_array", "end_array"):  # The list that holds the records.
                continue
            builder, first_line = ijson.ObjectBuilder(), number
        builder.event(event, float(value) if isinstance(value, Decimal) else value)
        depth += _DEPTHS.get(event, 0)
        if depth == 0:
            yield first_line, builder.value


def _read_events(path: Path, pieces: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str, Any]]:
    events = ijson.sendable_list()
    parser = ijson.basic_parse_coro(events, multiple_values=True)
    number = 0
    try:
        for number, piece in pieces:
            parser.send(piece.encode())
            yield from ((number, event, value) for event, value in events)
            events.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise CommandError(f"{path}, line {number} is not valid JSON: {cause}.") from None
    yield from ((number, event, value) for event, value in events)
