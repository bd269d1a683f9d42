"""Turns a record, in any of the usual shapes, into the body of a chat completion."""

import json
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts.messages import Messages, read_messages, up_to_the_answer
from dflash_plugin.cli.prompts.nested import (
    CONVERSATION_KEYS,
    PROMPT_KEYS,
    Fields,
    decoded,
    find_request,
)
from dflash_plugin.cli.prompts.other_apis import as_chat_fields

Request = dict[str, Any]

_SYSTEM_KEYS = ("system", "system_prompt")
_NEVER_SENT = ("model", "stream", "stream_options")  # They do not bear on the answer.


class Record(NamedTuple):
    place: str  # For messages.
    request: Request
    next_turns: tuple[dict[str, Any], ...] = ()  # The user's. Each follows the server's answer.
    unused_keys: frozenset[str] = frozenset()


def _as_tools(value: Any) -> Any:
    """Some list the bare functions."""
    tools = decoded(value)
    if not isinstance(tools, list):
        return tools
    return [
        {"type": "function", "function": tool}
        if isinstance(tool, dict) and "name" in tool
        else tool
        for tool in tools
    ]


_Object = Annotated[dict[str, Any], BeforeValidator(decoded)]
_List = Annotated[list[Any], BeforeValidator(decoded)]


class _Settings(BaseModel):
    """All that bears on the answer. The model's name, streaming and a log's own fields do not."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    tools: Annotated[list[dict[str, Any]], BeforeValidator(_as_tools)] | None = None
    tool_choice: Annotated[str | dict[str, Any], BeforeValidator(decoded)] | None = None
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
    stop: Annotated[str | list[str], BeforeValidator(decoded)] | None = None
    stop_token_ids: _List | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    vllm_xargs: _Object | None = None
    cache_salt: str | None = None
    prediction: _Object | None = None


def no_column(place: str, names: list[str], column: str | None) -> CommandError:
    wanted = f"column {column!r}" if column else "prompt"
    listed = ", ".join(map(repr, names))
    return CommandError(f"{place} has no {wanted} among {listed}. Name one with --prompt-column.")


def read_record(value: Any, place: str, column: str | None) -> Record | None:
    """None if it asks nothing: it is empty, or has no turn but the assistant's."""
    if isinstance(value, str):
        value, column = {"prompt": value}, None
    if not isinstance(value, dict):
        raise CommandError(
            f'{place} has no prompt. Write {{"prompt": "..."}} or {{"messages": [...]}}.'
        )
    fields, column_key = find_request(value, column)
    wanted = [column_key] if column_key else PROMPT_KEYS
    if fields and fields.keys().isdisjoint(wanted):
        raise no_column(place, list(fields), column)
    fields = {key: x for key, x in fields.items() if x not in (None, "", [])}
    key = next((key for key in wanted if key in fields), None)
    if key is None:
        return None
    try:
        if column_key in (None, "messages", "input"):
            fields = as_chat_fields(fields)
            key = column_key if column_key in fields else next(filter(fields.get, PROMPT_KEYS), key)
        messages, used = _messages_of(fields, key)
    except ValidationError as error:
        fault = error.errors()[0]
        name = ".".join(map(str, fault["loc"][:3]))
        raise CommandError(f"{place}: vLLM refuses its {name}: {fault['msg']}.") from None
    except Exception as error:  # vLLM's converters raise errors of several kinds.
        raise CommandError(f"{place}: {key} cannot be read: {error}.") from None
    settings = _settings_of(fields, place)
    # The user's turns alone are several requests. But one that was really sent names its model.
    is_several = all(message["role"] in ("system", "user") for message in messages)
    is_several &= key == "turns" or "model" not in fields
    if not settings.get("continue_final_message"):
        messages = up_to_the_answer(messages)
    if not messages:
        return None
    system = next(filter(None, map(fields.get, _SYSTEM_KEYS)), None)
    if isinstance(system, str | list) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
        used += _SYSTEM_KEYS
    roles = [message["role"] for message in messages]
    is_several &= "user" in roles and "system" not in roles[1:]
    end = roles.index("user") + 1 if is_several else len(messages)
    unused = fields.keys() - {*used, *settings, *_NEVER_SENT, "max_completion_tokens"}
    request = {"messages": messages[:end], **settings}
    return Record(place, request, tuple(messages[end:]), frozenset(unused))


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


def _messages_of(fields: Fields, key: str) -> tuple[Messages, list[str]]:
    """And the keys that they come from."""
    asked = decoded(fields[key]) if key in CONVERSATION_KEYS else fields[key]
    if isinstance(asked, list) and all(isinstance(turn, dict) for turn in asked):
        return read_messages(asked), [key]
    texts = list(asked) if isinstance(asked, list) else [asked]
    if key in CONVERSATION_KEYS or not all(isinstance(text, str) for text in texts):
        raise ValueError(f"{asked!r:.60} is neither a prompt's text nor a list of messages")
    names = ("input", "context") if key == "instruction" else ("context",)
    beside = [name for name in names if name in fields and name != key]
    texts[0] = "\n\n".join([texts[0], *(_as_text(fields[name]) for name in beside)])
    return [{"role": "user", "content": text} for text in texts], [key, *beside]


def _as_text(context: Any) -> str:
    if isinstance(context, list):
        return "\n\n".join(map(_as_text, context))
    return context if isinstance(context, str) else json.dumps(context, ensure_ascii=False)
