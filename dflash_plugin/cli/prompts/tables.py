"""CSV and TSV. The header shows both the separator and where the table starts."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.limits import MAX_RECORD, too_large
from dflash_plugin.cli.prompts.nested import PROMPT_KEYS, key_of
from dflash_plugin.cli.prompts.requests import no_column

HEADER_LINES = 12  # It may come after a title and some empty rows.
_MOST_TITLES = 3  # Above a table of one column, where any row looks like a title.
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is part of the text.
_NAME = re.compile(r"[^\W\d][\w.#()/-]*( [\w#()/-]+){0,2}(?<!\.)")


class _Header(NamedTuple):
    place: int  # Among the lines.
    separator: str
    names: list[str]


def _split(line: str, separator: str) -> list[str]:
    csv.field_size_limit(2 * MAX_RECORD)  # So that our own limit speaks first.
    rows = csv.reader([line], delimiter=separator, skipinitialspace=True)
    return [cell.strip() for cell in next(rows, [])]


def _candidates(lines: list[str]) -> Iterator[_Header]:
    """Each line, split in the way that gives it the most cells."""
    for index, line in enumerate(lines):
        splits = (_Header(index, separator, _split(line, separator)) for separator in _SEPARATORS)
        header = max(splits, key=lambda split: len(split.names))
        if any(header.names):
            yield header if len(header.names) > 1 else header._replace(separator=_NO_SEPARATOR)


def _count_filled(row: _Header) -> int:
    return sum(map(bool, row.names))


def _can_be_header(row: _Header, above: list[_Header], lines: list[str]) -> bool:
    """A row of the table may also hold a word such as "question". Only titles come before."""
    if row.names[0].isdigit():
        return False
    if _count_filled(row) == 1:
        is_asked = any(lines[each.place].rstrip('"\r\n').endswith("?") for each in above)
        has_table = any(_count_filled(each) > 1 and _has_only_names(each) for each in above)
        return len(above) <= _MOST_TITLES and not (is_asked or has_table)
    alike = [x for x in above if x.separator == row.separator and len(x.names) >= len(row.names)]
    for other in (x for x in alike if _count_filled(x) >= _count_filled(row)):
        is_sentence = ", " in lines[other.place] and ", " not in lines[row.place]
        if not _has_only_names(row) or (_has_only_names(other) and not is_sentence):
            return False
    return True


def _find_header(lines: list[str], column: str | None) -> _Header | None:
    wanted, rows = {key_of(column)} if column else set(PROMPT_KEYS), list(_candidates(lines))
    found = [
        row
        for index, row in enumerate(rows)
        if wanted & set(map(key_of, row.names)) and _can_be_header(row, rows[:index], lines)
    ]
    if len(found) > 1 and _count_filled(found[0]) == 1 < _count_filled(found[1]):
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
    number = first = head[0][0] + header.place + 1
    held = 0  # Characters of the row that is being read.

    def body() -> Iterator[str]:
        nonlocal held
        for _, line in itertools.chain(head[header.place + 1 :], lines):
            if (held := held + len(line)) > MAX_RECORD:
                raise too_large(f"{path}, line {number}")
            yield line

    rows = csv.reader(body(), delimiter=header.separator, skipinitialspace=True, strict=True)
    try:
        for cells in rows:
            cells = [cell.strip() for cell in cells]
            if any(cells[len(header.names) :]):
                raise csv.Error(f"it has {len(cells)} cells, and the header {len(header.names)}")
            record = dict(itertools.zip_longest(header.names, cells, fillvalue=""))
            is_header = header.place >= 0 and cells == header.names  # Joined files repeat it.
            if any(cells) and not is_header:
                yield number, record
            number, held = first + rows.line_num, 0
    except csv.Error as error:
        raise CommandError(
            f"{path}, line {number} is not a row of the table: {error}. Put quotes around a cell "
            "that holds the separator, and double each quote within it."
        ) from None
