"""Reads prompts as people save them."""

import codecs
import json
from pathlib import Path
from typing import Any

from dflash_plugin.cli.errors import CommandError

Conversation = list[dict[str, Any]]

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_TEXT_KEYS = ("prompt", "text", "question", "instruction", "turns")
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".txt")


def read_sets(paths: list[Path] | None, most: int | None) -> dict[str, list[Conversation]]:
    """Each file is one set, named after it."""
    files = []
    for path in paths or [BUILT_IN]:
        found = (
            sorted(p for p in path.iterdir() if p.suffix.lower() in _SUFFIXES)
            if path.is_dir()
            else [path]
        )
        if not found:
            raise CommandError(f"{path} has no {', '.join(_SUFFIXES)} file.")
        files += found
    is_unique = len({path.stem for path in files}) == len(files)
    return {path.stem if is_unique else str(path): read_prompts(path)[:most] for path in files}


def read_prompts(path: Path) -> list[Conversation]:
    """JSON values, one after another or in a list; else plain text with a prompt on each line."""
    data = path.read_bytes()
    try:
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = (
            data.decode("utf-16" if is_wide else "utf-8-sig")
            .replace("\r\n", "\n")
            .replace("\r", "\n")
        )
    except UnicodeError as error:
        raise CommandError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    suffix = path.suffix.lower()
    if suffix in _SUFFIXES[:3] or (suffix != ".txt" and text.lstrip().startswith("{")):
        records = _json_records(path, text)
    else:
        records = [
            (number, line.strip())
            for number, line in enumerate(text.split("\n"), 1)
            if line.strip()
        ]
    if not records:
        raise CommandError(f"{path} has no prompts.")
    return [_conversation(record, f"{path}, line {number}") for number, record in records]


def _json_records(path: Path, text: str) -> list[tuple[int, Any]]:
    records: list[tuple[int, Any]] = []
    at, line = 0, 1
    while True:
        start = at
        while at < len(text) and (text[at].isspace() or text[at] == "\ufeff"):
            at += 1
        if at == len(text):
            return records
        line, start = line + text.count("\n", start, at), at
        try:
            value, at = json.JSONDecoder().raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise CommandError(
                f"{path}, line {error.lineno} is not valid JSON: {error.msg}."
            ) from None
        records += [(line, item) for item in (value if isinstance(value, list) else [value])]
        line += text.count("\n", start, at)


def _conversation(record: Any, place: str) -> Conversation:
    if isinstance(record, dict):
        messages = record.get("messages")
        if isinstance(messages, list) and all(
            isinstance(m, dict) and "role" in m for m in messages
        ):
            asked = [i for i, message in enumerate(messages) if message["role"] == "user"]
            if asked:
                return messages[: asked[-1] + 1]  # Any answer that follows is the model's to write.
        record = next((record[key] for key in _TEXT_KEYS if record.get(key)), None)
        record = record[0] if isinstance(record, list) else record
    if not isinstance(record, str) or not record.strip():
        raise CommandError(
            f'{place} has no prompt. Write {{"prompt": "..."}} or {{"messages": [...]}}.'
        )
    return [{"role": "user", "content": record}]
