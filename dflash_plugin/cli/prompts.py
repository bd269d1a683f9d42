"""Reads prompts as people save them."""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dflash_plugin.cli.errors import CommandError

Conversation = list[dict[str, Any]]

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_TEXT_KEYS = ("prompt", "text", "question", "instruction", "turns")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt")
_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
}
_GAP, _GAP_IN_LIST = re.compile(r"[\s\ufeff]*"), re.compile(r"[\s,]*")


def find_files(paths: list[Path]) -> list[Path]:
    files = []
    for path in paths:
        found = (
            sorted(p for p in path.iterdir() if p.suffix.lower() in _SUFFIXES)
            if path.is_dir()
            else [path]
        )
        if not found:
            raise CommandError(f"{path} has no {', '.join(_SUFFIXES)} file.")
        files += found
    return files


def read_sets(paths: list[Path] | None, most: int | None) -> dict[str, list[Conversation]]:
    """Each file is one set, named after it."""
    files = find_files(paths or [BUILT_IN])
    is_unique = len({path.stem for path in files}) == len(files)
    return {path.stem if is_unique else str(path): read_prompts(path)[:most] for path in files}


def read_prompts(path: Path) -> list[Conversation]:
    return [conversation for _, conversation in stream_prompts(path)]


def stream_prompts(path: Path) -> Iterator[tuple[str, Conversation]]:
    """JSON values, one after another or in a list; else plain text with a prompt on each line.

    Each comes with its place, for messages.
    """
    lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(path))
    first, suffix = next(lines, (1, "")), path.suffix.lower()
    every = itertools.chain([first], lines)
    records: Iterator[tuple[int, Any]]
    if suffix in _SUFFIXES[:3] or (suffix != ".txt" and first[1].lstrip().startswith("{")):
        records = _json_records(path, every)
    else:
        records = ((number, line.strip()) for number, line in every if line.strip())
    place = None
    for number, record in records:
        place = f"{path}, line {number}"
        yield place, _conversation(record, place)
    if place is None:
        raise CommandError(f"{path} has no prompts, on line 1 or after it. Put one on each line.")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    with path.open("rb") as file:
        is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            with io.TextIOWrapper(
                file, "utf-16" if is_wide else "utf-8-sig", "surrogateescape"
            ) as text:
                for line in text:
                    line.encode()  # It fails on the bytes that were escaped.
                    if 4 * line.count("\0") > len(line):  # UTF-16 with no mark, or not text.
                        raise UnicodeError
                    yield (number := number + 1), line
        except UnicodeError:
            raise CommandError(
                f"{path}, line {number + 1} is not UTF-8 text. Save it as UTF-8."
            ) from None


def _json_records(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    """Holds one value at a time, or one item of a list, with as much again to read ahead."""
    text, at, number, in_list, decoder = "", 0, 0, False, json.JSONDecoder()
    while True:
        start, at = at, (_GAP_IN_LIST if in_list else _GAP).match(text, at).end()  # type: ignore[union-attr]
        number += text.count("\n", start, at)
        if text[at : at + 1] == "[]"[in_list]:
            at, in_list = at + 1, not in_list
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise CommandError(f"{path}, line {number} is nested too deeply.") from None
        except json.JSONDecodeError as error:
            is_cut_short = not text[error.pos :].strip()
            more = list(itertools.islice(lines, 1 + text.count("\n", at))) if is_cut_short else []
            if more:
                number = number or more[0][0]
                text, at = text[at:] + "".join(line for _, line in more), 0
                continue
            if at == len(text) and not in_list:
                return
            line = number + text.count("\n", at, error.pos)
            begun = f", in the value that starts on line {number}" * (line != number)
            raise CommandError(
                f"{path}, line {line} is not valid JSON: {error.msg}{begun}."
            ) from None
        yield number, value
        number, at = number + text.count("\n", at, end), end


def _messages(record: dict[str, Any]) -> Conversation:
    """OpenAI's form or ShareGPT's, up to the user's last turn. The model writes the answer."""
    found = record.get("messages") or record.get("conversations") or record.get("prompt")
    if not isinstance(found, list) or not all(isinstance(m, dict) for m in found):
        return []
    messages = [
        m if "role" in m else {"role": _ROLES.get(str(m.get("from"))), "content": m.get("value")}
        for m in found
    ]
    asked = [i + 1 for i, message in enumerate(messages) if message["role"] == "user"]
    is_whole = asked and all(m["role"] for m in messages) and messages[asked[-1] - 1].get("content")
    return messages[: asked[-1]] if is_whole else []


def _conversation(record: Any, place: str) -> Conversation:
    if isinstance(record, dict):
        if messages := _messages(record):
            return messages
        key = next((key for key in _TEXT_KEYS if record.get(key)), "")
        asked, more = record.get(key), record.get("input")
        record = asked[0] if isinstance(asked, list) else asked
        if key == "instruction" and isinstance(record, str) and isinstance(more, str) and more:
            record += f"\n\n{more}"
    if not isinstance(record, str) or not record.strip():
        raise CommandError(
            f'{place} has no prompt. Write {{"prompt": "..."}} or {{"messages": [...]}}.'
        )
    return [{"role": "user", "content": record}]
