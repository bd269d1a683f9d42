"""Finds the request in a record that holds it in a field, as batch files, logs and traces do."""

import contextlib
import re
from typing import Any

from dflash_plugin.cli.prompts.limits import load_json

Fields = dict[str, Any]

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
# A `text` beside any of the others tends to hold the answer too.
PROMPT_KEYS = (*CONVERSATION_KEYS, "prompt", "question", "instruction", "turns", "text", "input")
_WRAPPERS = ("body", "request", "params", "input")
_ANSWERS = re.compile(r"response|output|result|completion|choices")
_STARTS_JSON = re.compile(r"""\s*(\[\s*[\]"{]|\{\s*["}])""")
_MOST_LEVELS = 8


def key_of(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def decoded(value: Any) -> Any:
    """A table's cell, or a field of ShareGPT's, holds JSON as text."""
    return load_json(value) if isinstance(value, str) and _STARTS_JSON.match(value) else value


def _as_json(value: Any) -> Any:
    """Text that only starts like JSON stays text."""
    with contextlib.suppress(ValueError):
        return decoded(value)
    return value


def _is_conversation(value: Any) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(turn, dict) and "role" in turn for turn in value)


def _keyed(record: Fields) -> Fields:
    fields = {key_of(name): value for name, value in record.items()}
    extra = fields.pop("extra_body", None)
    return extra | fields if isinstance(extra, dict) else fields


def _asks(fields: Fields) -> bool:
    keys = fields.keys() & PROMPT_KEYS
    return bool(keys - {"input"}) or bool(keys and _search({"input": fields["input"]}, 1) is None)


def _search(fields: Fields, levels: int) -> Fields | None:
    """Outside the usual wrappers, only a conversation or a model's name marks a request."""
    for name in sorted(fields, key=lambda name: name not in _WRAPPERS):
        if not levels or _ANSWERS.search(name):
            continue
        value = _as_json(fields[name])
        if _is_conversation(value) and name != "input":
            return {key: x for key, x in fields.items() if key != name} | {"messages": value}
        if isinstance(value, dict):
            inner = _keyed(value)
            is_marked = name in _WRAPPERS or not inner.keys().isdisjoint(
                ("model", *CONVERSATION_KEYS)
            )
            if found := inner if is_marked and _asks(inner) else _search(inner, levels - 1):
                return found
    return None


def find_request(record: Fields, column: str | None) -> tuple[Fields, str | None]:
    """Its fields, and the key of the prompt among them if `column` names that."""
    fields = _keyed(record)
    if column is None or key_of(column) not in fields:
        found = None if _asks(fields) else _search(fields, _MOST_LEVELS)
        return found or fields, column and key_of(column)
    if isinstance(value := _as_json(fields[key_of(column)]), dict):
        inner, _ = find_request(value, None)
        if _asks(inner):
            return inner, None
    return fields, key_of(column)


def has_prompt(record: Fields) -> bool:
    return not _keyed(record).keys().isdisjoint((*PROMPT_KEYS, *_WRAPPERS))
