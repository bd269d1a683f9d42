"""JSON values that follow one another, as in JSONL, or are the items of a list."""

import itertools
import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import ijson

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.limits import MAX_DEPTH, MAX_RECORD, PIECE, too_deep, too_large
from dflash_plugin.cli.prompts.nested import has_prompt, key_of

_DEPTHS = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}
_WRAPPED = ("data", "requests")  # The second is in Anthropic's batches.
_SURELY_WRAPPED = 1 << 16  # Characters. In a smaller object, a prompt's key may still follow.

Pieces = Iterator[tuple[int, str]]  # Each with the number of its line.


def read_json_values(path: Path, pieces: Pieces, column: str | None) -> Iterator[tuple[int, Any]]:
    """Each comes with the line on which it starts. A broken line of JSONL comes as its error."""
    is_by_line = False
    for number, piece in pieces:
        if not piece.strip():
            continue
        try:
            value = json.loads(piece)
        except (ValueError, RecursionError) as error:
            if is_by_line and len(piece) < PIECE and piece.strip() not in ("{", "["):
                yield number, _error_of(f"{path}, line {number}", error)
                continue
            # It may go on in the next line.
            yield from _read_across_lines(path, itertools.chain([(number, piece)], pieces), column)
            return
        is_by_line = True
        if key := _wrapper_key(value, column):
            value = value[key]
        for record in value if isinstance(value, list) else [value]:
            yield number, record


def _error_of(place: str, error: Exception) -> CommandError:
    if isinstance(error, json.JSONDecodeError):
        return CommandError(f"{place} is not valid JSON: {error.msg.removesuffix(' at')}.")
    return (
        too_deep(place) if isinstance(error, RecursionError) else CommandError(f"{place}: {error}")
    )


def _wrapper_key(value: Any, column: str | None) -> str | None:
    """As in {"data": [...]}, where it holds the records and is none itself."""
    if not isinstance(value, dict):
        return None
    key = next((key for key in _WRAPPED if isinstance(value.get(key), list)), None)
    is_record = key and (key_of(column) in map(key_of, value) if column else has_prompt(value))
    return None if is_record else key


def _read_across_lines(path: Path, pieces: Pieces, column: str | None) -> Iterator[tuple[int, Any]]:
    builder, depth, first_line, key = ijson.ObjectBuilder(), 0, 0, None
    item_lines: list[int] = []  # Of the items under `_WRAPPED` that the builder holds.
    held = 0  # Characters that have been read since a record was last given out.

    def counted() -> Pieces:
        nonlocal held
        for number, piece in pieces:
            if held > MAX_RECORD:
                raise too_large(f"{path}, line {first_line if depth else number}")
            held += len(piece)
            yield number, piece

    def take_items(wrapped: list[Any]) -> Iterator[tuple[int, Any]]:
        yield from zip(item_lines, wrapped, strict=False)
        item_lines.clear()
        wrapped.clear()

    for number, event, value in _read_events(path, counted()):
        if depth == 0:
            if event in ("start_array", "end_array"):  # The list that holds the records.
                continue
            builder, first_line, key = ijson.ObjectBuilder(), number, None
            item_lines.clear()
        elif depth == 1 and event == "map_key":
            key = value
        elif depth == 2 and key in _WRAPPED and event != "end_array":
            item_lines.append(number)
        builder.event(event, float(value) if isinstance(value, Decimal) else value)
        depth += _DEPTHS.get(event, 0)
        if depth > MAX_DEPTH + 2:  # A wrapper has two levels of its own.
            raise too_deep(f"{path}, line {number}")
        has_items = depth == 2 and key in _WRAPPED and held > _SURELY_WRAPPED
        if (depth == 0 or has_items) and (name := _wrapper_key(builder.value, column)):
            yield from take_items(builder.value[name])
            held = 0
        elif depth == 0:
            yield first_line, builder.value
            held = 0


def _read_events(path: Path, pieces: Pieces) -> Iterator[tuple[int, str, Any]]:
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
