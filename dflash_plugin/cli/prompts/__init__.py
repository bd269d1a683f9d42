"""Reads prompt files as people save them, into the chat requests that they hold."""

import itertools
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.files import SUFFIXES, read_records, suffix_of
from dflash_plugin.cli.prompts.messages import Messages
from dflash_plugin.cli.prompts.requests import Record, Request, read_record
from dflash_plugin.cli.prompts.skipped import SkippedRecords

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.jsonl")
_MOST_FAULTS = 100  # If so many records come before a good one, the file is at fault.

__all__ = [
    "DEFAULT_PROMPTS",
    "Messages",
    "Record",
    "Request",
    "SkippedRecords",
    "find_files",
    "read_prompts",
    "read_sets",
    "stream_records",
]


def find_files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = [path]
        if path.is_dir():
            found = sorted(each for each in path.iterdir() if suffix_of(each) in SUFFIXES)
        if not found:
            raise CommandError(f"{path} has no {', '.join(SUFFIXES)} file.")
        files += found
    return files


def read_sets(
    paths: list[Path] | None,
    most: int | None,
    column: str | None = None,
    skipped: SkippedRecords | None = None,
) -> dict[str, list[Record]]:
    """Each file is one set, named after it. It is read no further than its first `most`."""
    files = find_files(paths or [DEFAULT_PROMPTS])
    names = [Path(path.name.removesuffix(".gz")).stem for path in files]
    if len(set(names)) < len(files):
        names = list(map(str, files))
    sets = {}
    for name, path in zip(names, files, strict=True):
        with closing(stream_records(path, column, skipped)) as records:
            sets[name] = list(itertools.islice(records, most))
    return sets


def read_prompts(path: Path) -> list[Messages]:
    return [record.request["messages"] for record in stream_records(path)]


def stream_records(
    path: Path, column: str | None = None, skipped: SkippedRecords | None = None
) -> Generator[Record, None, None]:
    """A bad record is skipped. A file with no good one raises the first's error."""
    skipped = skipped or SkippedRecords()
    faults: dict[str, CommandError | None] = {}  # By place. None for one that asks nothing.
    has_any, unused_keys = False, set[str]()
    try:
        for place, value in read_records(path, column):
            try:
                if isinstance(value, CommandError):
                    raise value
                record = read_record(value, place, column)
            except CommandError as error:
                record, faults[place] = None, error
            if record is None:
                faults.setdefault(place, None)
            has_any |= record is not None
            if has_any:
                _skip_all(faults, skipped)
            elif sum(map(bool, faults.values())) >= _MOST_FAULTS:
                break
            if record:
                unused_keys |= record.unused_keys
                yield record
    finally:
        if unused_keys:
            skipped.tell(f"{path}: these fields are not sent: {', '.join(sorted(unused_keys))}.")
    if not has_any:
        nothing = f"{path} has no prompts, on line 1 or after it. Put one on each line."
        raise next(filter(None, faults.values()), CommandError(nothing))


def _skip_all(faults: dict[str, CommandError | None], skipped: SkippedRecords) -> None:
    for place, error in faults.items():
        reason = str(error or f"{place} asks nothing.").removeprefix(place)
        skipped.add(place, reason.removeprefix(":") if reason[0] == ":" else f"it{reason}")
    faults.clear()
