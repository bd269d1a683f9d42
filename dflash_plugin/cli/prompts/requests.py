"""Turns a record, in any of the usual shapes, into the body of a chat completion."""

import json
import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.limits import load_json
from dflash_plugin.cli.prompts.messages import Messages, read_messages, up_to_the_answer

Request = dict[str, Any]

__all__ = ["PROMPT_KEYS", "Messages", "Request", "has_prompt", "key_of", "no_column", "request_of"]

_CONVERSATION_KEYS = ("messages", "conversations", "conversation")
# A `text` beside any of the others tends to hold the answer too.
PROMPT_KEYS = (*_CONVERSATION_KEYS, "prompt", "question", "instruction", "turns", "text")
_WRAPPERS = ("body", "request")  # OpenAI's batch files, and logs.
_STARTS_JSON = re.compile(r"""\s*(\[\s*[\]"{]|\{\s*["}])""")


def _decoded(value: Any) -> Any:
    """A table's cell, or a field of ShareGPT's, holds JSON as text."""
    return load_json(value) if isinstance(value, str) and _STARTS_JSON.match(value) else value


def _as_tools(value: Any) -> Any:
    """Some list the bare functions."""
    tools = _decoded(value)
    if not isinstance(tools, list):
        return tools
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "name" in tool
        else tool
        for tool in tools
    ]


_Object = Annotated[dict[str, Any], BeforeValidator(_decoded)]
_List = Annotated[list[Any], BeforeValidator(_decoded)]


class _Settings(BaseModel):
    """All that bears on the answer. The model's name, streaming and a log's own fields do not."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    tools: Annotated[list[dict[str, Any]], BeforeValidator(_as_tools)] | None = None
    tool_choice: Annotated[str | dict[str, Any], BeforeValidator(_decoded)] | None = None
    parallel_tool_calls: bool | None = None
    documents: _List | None = None
    response_format: _Object | None = None
    structured_outputs: _Object | None = None
    chat_template_kwargs: _Object | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: _Object | None = None
    bad_words: _List | None = None
    seed: int | None = None
    stop: Annotated[str | list[str], BeforeValidator(_decoded)] | None = None
    stop_token_ids: _List | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    vllm_xargs: _Object | None = None
    cache_salt: str | None = None
    prediction: _Object | None = None


def key_of(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def has_prompt(record: dict[str, Any]) -> bool:
    return not _fields_of(record).keys().isdisjoint(PROMPT_KEYS)


def no_column(place: str, names: list[str], column: str | None) -> CommandError:
    wanted = f"column {column!r}" if column else "prompt"
    listed = ", ".join(map(repr, names))
    return CommandError(f"{place} has no {wanted} among {listed}. Name one with --prompt-column.")


def request_of(record: Any, place: str, column: str | None) -> Request | None:
    """None if it asks nothing: it is empty, or has no turn but the assistant's."""
    if isinstance(record, str):
        record, column = {"prompt": record}, None
    if not isinstance(record, dict):
        raise CommandError(
            f'{place} has no prompt. Write {{"prompt": "..."}} or {{"messages": [...]}}.'
        )
    fields = _fields_of(record)
    keys = [key for key in ([key_of(column)] if column else PROMPT_KEYS) if key in fields]
    if fields and not keys:
        raise no_column(place, list(fields), column)
    fields = {key: value for key, value in fields.items() if value not in (None, "", [])}
    key = next((key for key in keys if key in fields), None)
    if key is None:
        return None
    settings = _settings_of(fields, place)
    try:
        messages = _messages_of(fields, key)
    except ValueError as error:
        raise CommandError(f"{place}: {key} cannot be read: {error}.") from None
    if not settings.get("continue_final_message"):
        messages = up_to_the_answer(messages)
    if not messages:
        return None
    system = fields.get("system") or fields.get("system_prompt")
    if isinstance(system, str | list) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return {"messages": messages, **settings}


def _fields_of(record: dict[str, Any]) -> dict[str, Any]:
    fields = {key_of(name): value for name, value in record.items()}
    for wrapper in _WRAPPERS:
        if isinstance(fields.get(wrapper), dict) and fields.keys().isdisjoint(PROMPT_KEYS):
            return _fields_of(fields[wrapper])
    if isinstance(fields.get("extra_body"), dict):
        return fields["extra_body"] | fields
    return fields


def _settings_of(fields: dict[str, Any], place: str) -> Request:
    if not str(fields.get("seed")).lstrip("-").isdigit():  # Data sets use the word for a topic.
        fields = fields | {"seed": None}
    predicted = fields.get("prediction")
    if not (
        isinstance(predicted, dict) and predicted.get("type") == "content"
    ):  # Or a model's label.
        fields = fields | {"prediction": None}
    try:
        settings = _Settings(**fields).model_dump(exclude_none=True)
    except ValidationError as error:
        fault = error.errors()[0]
        raise CommandError(
            f"{place}: {fault['loc'][0]} is {fault['input']!r:.60}. {fault['msg']}. Correct it, or "
            "rename the field if it is no setting of the request."
        ) from None
    if "max_completion_tokens" in settings:
        settings["max_tokens"] = settings.pop("max_completion_tokens")
    return {key: value for key, value in settings.items() if value != []}


def _messages_of(fields: dict[str, Any], key: str) -> Messages:
    asked = _decoded(fields[key]) if key in _CONVERSATION_KEYS else fields[key]
    if isinstance(asked, list) and all(isinstance(turn, dict) for turn in asked):
        return read_messages(asked)
    text = asked[0] if isinstance(asked, list) else asked
    if not isinstance(text, str) or key in _CONVERSATION_KEYS:
        raise ValueError(f"{text!r:.60} is neither a prompt's text nor a list of messages")
    beside = ("input", "context") if key == "instruction" else ("context",)
    parts = [text, *(_as_text(fields[name]) for name in beside if name in fields and name != key)]
    return [{"role": "user", "content": "\n\n".join(parts)}]


def _as_text(context: Any) -> str:
    if isinstance(context, list):
        return "\n\n".join(map(_as_text, context))
    return context if isinstance(context, str) else json.dumps(context, ensure_ascii=False)
