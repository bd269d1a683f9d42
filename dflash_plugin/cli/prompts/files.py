"""The records of a file in any of the forms that we read. Only one at a time is in memory."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.json_values import Pieces, read_json_values
from dflash_plugin.cli.prompts.limits import MAX_RECORD, PIECE, is_too_deep, too_deep, too_large
from dflash_plugin.cli.prompts.tables import HEADER_LINES, read_table, starts_with_header

_JSON, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*_JSON, *_TABLES, ".parquet", ".txt")
_STARTS_JSON = re.compile(r"""\s*(\[\s*(["{]|$)|\{\s*("|$))""")
_PARQUET_ROWS = 64


def suffix_of(path: Path) -> str:
    """Of what it holds, once that is uncompressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_records(path: Path, column: str | None) -> Iterator[tuple[str, Any]]:
    """Each comes with its place, for messages. One that cannot be read comes as its error."""
    suffix = suffix_of(path)
    if suffix == ".parquet":
        yield from _read_parquet(path)
        return
    pieces = itertools.dropwhile(lambda piece: not piece[1].strip(), _read_pieces(path))
    first = next(pieces, (1, ""))
    rest = itertools.chain([first], pieces)
    records: Iterator[tuple[int, Any]]
    if suffix in _JSON or _STARTS_JSON.match(first[1]):
        records = read_json_values(path, rest, column)
    else:
        records = _read_text(path, _join_lines(path, rest), column)
    last_number = repeats = 0
    for number, record in records:
        repeats = repeats + 1 if number == last_number else 1
        place, last_number = f"{path}, line {number}", number
        place += f", record {repeats}" if repeats > 1 else ""
        yield place, too_deep(place) if is_too_deep(record) else record


def _read_text(path: Path, lines: Pieces, column: str | None) -> Iterator[tuple[int, Any]]:
    head = list(itertools.islice(lines, HEADER_LINES))
    every = itertools.chain(head, lines)
    if suffix_of(path) in _TABLES or column or starts_with_header([line for _, line in head]):
        return read_table(path, every, column)
    return ((number, line.strip()) for number, line in every if line.strip())


def _join_lines(path: Path, pieces: Pieces) -> Pieces:
    for number, parts in itertools.groupby(pieces, key=lambda piece: piece[0]):
        line = "".join(part for _, part in itertools.islice(parts, MAX_RECORD // PIECE + 1))
        if len(line) > MAX_RECORD:
            raise too_large(f"{path}, line {number}")
        yield number, line


def _read_pieces(path: Path) -> Pieces:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    number = 1
    try:
        with opener(path, "rb") as file:
            text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))
            while piece := text.readline(PIECE):
                yield number, piece.removeprefix("\ufeff")  # Joined files have several marks.
                number += piece.count("\n")
    except UnicodeError:
        raise CommandError(
            f"{path} is not UTF-8 text. Save it as UTF-8, in one of these forms: "
            f"{', '.join(SUFFIXES)}."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise CommandError(f"{path} is truncated or is not gzip ({error}).") from None


def _read_parquet(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, buffer_size=PIECE, pre_buffer=False) as file:
            batches = file.iter_batches(_PARQUET_ROWS)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", _without_nulls(row)
    except pyarrow.ArrowException as error:
        raise CommandError(f"{path} is truncated or is not Parquet ({error}).") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return value
