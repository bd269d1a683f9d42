"""Reads prompt files as people save them, into the chat requests that they hold."""

import itertools
import sys
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.files import SUFFIXES, read_records, suffix_of
from dflash_plugin.cli.prompts.requests import Messages, Request, request_of

DEFAULT_PROMPTS = Path(__file__).with_name("prompts.jsonl")

__all__ = [
    "DEFAULT_PROMPTS",
    "Messages",
    "Request",
    "find_files",
    "read_prompts",
    "read_sets",
    "stream_requests",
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
    paths: list[Path] | None, most: int | None, column: str | None = None
) -> dict[str, list[Request]]:
    """Each file is one set, named after it. It is read no further than its first `most`."""
    files = find_files(paths or [DEFAULT_PROMPTS])
    names = [Path(path.name.removesuffix(".gz")).stem for path in files]
    if len(set(names)) < len(files):
        names = list(map(str, files))
    sets = {}
    for name, path in zip(names, files, strict=True):
        with closing(stream_requests(path, column)) as requests:
            sets[name] = [request for _, request in itertools.islice(requests, most)]
    return sets


def read_prompts(path: Path) -> list[Messages]:
    return [request["messages"] for _, request in stream_requests(path)]


def stream_requests(
    path: Path, column: str | None = None, tells_skipped: bool = True
) -> Generator[tuple[str, Request], None, None]:
    """Each comes with its place, for messages."""
    has_any, skipped, first_skipped = False, 0, ""
    try:
        for place, record in read_records(path, column):
            if request := request_of(record, place, column):
                has_any = True
                yield place, request
            else:
                skipped += 1
                first_skipped = first_skipped or place
    finally:
        if skipped and tells_skipped:
            print(
                f"Skipped {skipped} of the records, as they ask nothing. The first is "
                f"{first_skipped}.",
                file=sys.stderr,
            )
    if not has_any:
        raise CommandError(f"{path} has no prompts, on line 1 or after it. Put one on each line.")
