"""Requests to Anthropic's Messages API and OpenAI's Responses API, as chat completions.

vLLM's own code converts them, as it does when it serves those APIs.
"""

from typing import Any

from dflash_plugin.cli.prompts.nested import PROMPT_KEYS, Fields, decoded

_ANTHROPIC_PARTS = ("tool_use", "tool_result", "thinking", "redacted_thinking")
_ANTHROPIC_KEYS = (
    *("messages", "system", "tools", "tool_choice", "stop_sequences"),
    *("thinking", "output_config"),
)
_FROM_ANTHROPIC = (
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "stop"),
    *("response_format", "reasoning_effort", "thinking_token_budget"),
)
_RESPONSES_KEYS = ("input", "instructions", "tools", "tool_choice", "text", "reasoning")
_RESPONSES_SIGNS = ("instructions", "max_output_tokens", "previous_response_id")


def as_chat_fields(fields: Fields) -> Fields:
    """Any other record's come back as they are. Raises ValueError."""
    if _is_responses(fields):
        return _from_responses(fields)
    return _from_anthropic(fields) if _is_anthropic(fields) else fields


def _objects_in(value: Any) -> list[Fields]:
    value = decoded(value)
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _split(fields: Fields, keys: tuple[str, ...]) -> tuple[Fields, Fields]:
    texts = ("input", "instructions", "system")
    own = {key: x if key in texts else decoded(x) for key, x in fields.items() if key in keys}
    return own, {key: x for key, x in fields.items() if key not in keys}


def _is_anthropic(fields: Fields) -> bool:
    if "messages" not in fields:
        return False
    contents = (turn.get("content") for turn in _objects_in(fields["messages"]))
    parts = [part for each in contents if isinstance(each, list) for part in _objects_in(each)]
    return (
        "stop_sequences" in fields
        or isinstance(fields.get("thinking"), dict)
        or isinstance(fields.get("output_config"), dict)
        or any("input_schema" in tool for tool in _objects_in(fields.get("tools")))
        or any(part.get("type") in _ANTHROPIC_PARTS or "source" in part for part in parts)
    )


def _from_anthropic(fields: Fields) -> Fields:
    from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from vllm.entrypoints.anthropic.serving import AnthropicServingMessages

    own, others = _split(fields, _ANTHROPIC_KEYS)
    request = AnthropicMessagesRequest(model="any", max_tokens=1, **own)
    chat = AnthropicServingMessages.to_chat_completion_request(request)
    wanted = chat.model_fields_set.intersection(_FROM_ANTHROPIC)
    return (
        others
        | {"model": "any"}
        | chat.model_dump(mode="json", include=wanted, exclude_none=True, by_alias=True)
    )


def _is_responses(fields: Fields) -> bool:
    if "input" not in fields or (fields.keys() - {"input", "text"}) & set(PROMPT_KEYS):
        return False
    if isinstance(fields.get("text"), str):
        return False
    items = _objects_in(fields["input"]) if isinstance(fields["input"], list) else []
    return (
        not fields.keys().isdisjoint(_RESPONSES_SIGNS)
        or any(isinstance(fields.get(key), dict) for key in ("text", "reasoning"))
        or any(
            "type" in tool and "function" not in tool for tool in _objects_in(fields.get("tools"))
        )
        or any(map(_is_item, items))
    )


def _is_item(turn: Fields) -> bool:
    content = turn.get("content")
    parts = _objects_in(content) if isinstance(content, list) else []
    is_typed = any(str(part.get("type")).startswith(("input_", "output_")) for part in parts)
    return "type" in turn or is_typed


def _from_responses(fields: Fields) -> Fields:
    from pydantic_core import to_jsonable_python
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
    from vllm.entrypoints.openai.responses.utils import (
        construct_input_messages,
        construct_tool_dicts,
    )

    if "previous_response_id" in fields:
        raise ValueError("it has a previous_response_id, so its earlier turns are not in the file")
    own, chat = _split(fields, _RESPONSES_KEYS)
    request = ResponsesRequest(**own)
    messages = construct_input_messages(
        request_instructions=request.instructions, request_input=request.input
    )
    chat |= {
        "model": "any",
        "messages": messages,
        "max_tokens": chat.pop("max_output_tokens", None),
    }
    if request.tools:
        if others := {tool.type for tool in request.tools} - {"function", "custom", "namespace"}:
            raise ValueError(f"it has the hosted tool {min(others)}, which no chat completion has")
        chat["tools"] = construct_tool_dicts(request.tools, request.tool_choice)
    if choice := own.get("tool_choice"):
        is_named = isinstance(choice, dict) and "name" in choice
        named = {"type": "function", "function": {"name": choice["name"]}} if is_named else None
        chat["tool_choice"] = named or choice
    if request.reasoning:
        chat["reasoning_effort"] = request.reasoning.effort
    if shape := own.get("text", {}).get("format"):
        schema = {key: x for key, x in shape.items() if key != "type"}
        chat["response_format"] = {"type": shape["type"]} | (schema and {"json_schema": schema})
    return to_jsonable_python({k: x for k, x in chat.items() if x is not None}, exclude_none=True)
