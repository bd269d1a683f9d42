"""CSV and TSV. The header shows both the separator and where the table starts."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.requests import PROMPT_KEYS, key_of, no_column

HEADER_LINES = 12  # It may come after a title and some empty rows.
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is part of the text.
_NAME = re.compile(r"[^\W\d][\w.#()/-]*( [\w#()/-]+){0,2}(?<!\.)")
_LONGEST_CELL = 1 << 30


class _Header(NamedTuple):
    place: int  # Among the lines.
    separator: str
    names: list[str]


def _split(line: str, separator: str) -> list[str]:
    csv.field_size_limit(_LONGEST_CELL)
    rows = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])]


def _candidates(lines: list[str]) -> Iterator[_Header]:
    """Each line, split in the way that gives it the most cells."""
    for index, line in enumerate(lines):
        ways = (_Header(index, separator, _split(line, separator)) for separator in _SEPARATORS)
        header = max(ways, key=lambda way: len(way.names))
        if any(header.names):
            yield header if len(header.names) > 1 else header._replace(separator=_NO_SEPARATOR)


def _find_header(lines: list[str], column: str | None) -> _Header | None:
    wanted = {key_of(column)} if column else set(PROMPT_KEYS)
    found = [each for each in _candidates(lines) if wanted & set(map(key_of, each.names))]
    if len(found) > 1 and sum(map(bool, found[0].names)) == 1 < sum(map(bool, found[1].names)):
        return found[1]  # The first is a title, such as "Messages".
    return found[0] if found else None


def _has_only_names(header: _Header) -> bool:
    return all(_NAME.fullmatch(name) for name in header.names if name)


def starts_with_header(lines: list[str]) -> bool:
    """Spreadsheets also save a table as .txt."""
    header = _find_header(lines, None)
    if header is None or not _has_only_names(header):
        return False
    return header.place == 0 or header.separator == "\t"


def _check_is_bare(path: Path, lines: list[str], column: str | None) -> None:
    """With no column that we know, a file can only be one prompt on each row."""
    rows = list(_candidates(lines))
    if named := [row for row in rows if _has_only_names(row)]:
        widest = max(named, key=lambda row: len(row.names))
        if widest is rows[0] or len(widest.names) > 1:
            raise no_column(str(path), list(filter(None, widest.names)), column)
    widths = {len(row.names) for row in rows}
    if column or (len(rows) > 1 and len(widths) == 1 and widths != {1}):
        raise CommandError(f"{path} has no header. Add a first row that names a column 'prompt'.")


def read_table(
    path: Path, lines: Iterator[tuple[int, str]], column: str | None
) -> Iterator[tuple[int, Any]]:
    head = list(itertools.islice(lines, HEADER_LINES))
    header = _find_header([line for _, line in head], column)
    if header is None:
        _check_is_bare(path, [line for _, line in head], column)
        header = _Header(-1, _NO_SEPARATOR, ["prompt"])
    body = (line for _, line in itertools.chain(head[header.place + 1 :], lines))
    number = first = head[0][0] + header.place + 1
    rows = csv.reader(body, delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header.names) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header.names)}")
            record = dict(itertools.zip_longest(header.names, cells, fillvalue=""))
            if any(cells) and cells != header.names:  # Joined files repeat their header.
                yield number, record
            number = first + rows.line_num
    except csv.Error as error:
        raise CommandError(
            f"{path}, line {number} is not a row of the table: {error}. Put quotes around a cell "
            "that holds the separator, and double each quote within it."
        ) from None
