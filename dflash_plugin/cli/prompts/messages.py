"""A conversation in OpenAI's form, from that form or from ShareGPT's."""

import json
from typing import Any

from dflash_plugin.cli.prompts.limits import load_json
from dflash_plugin.distill.settings import Messages

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "assistant"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    **{role: role for role in ("system", "developer", "function", "function_call")},
}


def read_messages(turns: list[dict[str, Any]]) -> Messages:
    """Raises ValueError."""
    messages: Messages = []
    for turn in turns:
        speaker = turn.get("role", turn.get("from"))
        role = _ROLES.get(str(speaker).strip().lower())
        if "role" in turn and isinstance(speaker, str):  # Some templates have roles of their own.
            messages.append(turn | {"role": role or speaker})
        elif role == "function_call":
            messages.append(_tool_calls(turn.get("value"), f"call_{len(messages)}"))
        elif role == "tool":
            call_id = f"call_{len(messages) - 1}_0"
            messages.append({"role": role, "tool_call_id": call_id, "content": turn.get("value")})
        elif role:
            messages.append({"role": role, "content": turn.get("value")})
        else:
            raise ValueError(f"a turn is from {speaker!r}, which is none of {', '.join(_ROLES)}")
    return messages


def _tool_calls(text: Any, name: str) -> dict[str, Any]:
    parsed = load_json(text) if isinstance(text, str) else text
    calls = []
    for number, call in enumerate(parsed if isinstance(parsed, list) else [parsed]):
        if not isinstance(call, dict) or "name" not in call:
            raise ValueError(f"the function_call {call!r:.60} has no name")
        arguments = call.get("arguments", {})
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call["name"], "arguments": arguments}
        calls.append({"id": f"{name}_{number}", "type": "function", "function": function})
    return {"role": "assistant", "content": "", "tool_calls": calls}


def up_to_the_answer(messages: Messages) -> Messages:
    """Up to the last turn of the user's or of a tool's. The model writes what follows."""
    for end in range(len(messages), 0, -1):
        role, content = messages[end - 1]["role"], messages[end - 1].get("content")
        if role in ("tool", "function"):
            return messages[:end]
        if role == "user":
            return messages[:end] if content and str(content).strip() else []
    return []
