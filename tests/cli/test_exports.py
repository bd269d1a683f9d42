"""Requests as other APIs, tracing tools and benchmarks export them."""

import json

import pytest

from tests.cli.test_prompt_files import as_lines, sent, user

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
CITY = {"city": "Oslo"}
ANTHROPIC = {
    "model": "theirs",
    "system": [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    "messages": [
        user("Is it cold?"),
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": CITY}],
        },
        user([{"type": "tool_result", "tool_use_id": "c1", "content": "3 degrees"}]),
    ],
    "tools": [{"name": "weather", "description": "Now.", "input_schema": SCHEMA}],
    "tool_choice": {"type": "any"},
    "stop_sequences": ["END"],
    "temperature": 0.5,
    "max_tokens": 30,
}
RESPONSES = {
    "model": "theirs",
    "instructions": "Be brief.",
    "input": [
        user([{"type": "input_text", "text": "Is it cold?"}]),
        {
            "type": "function_call",
            "call_id": "c1",
            "name": "weather",
            "arguments": json.dumps(CITY),
        },
        {"type": "function_call_output", "call_id": "c1", "output": "3 degrees"},
    ],
    "tools": [{"type": "function", "name": "weather", "description": "Now.", "parameters": SCHEMA}],
    "tool_choice": "required",
    "temperature": 0.5,
    "max_output_tokens": 30,
}


def text_of(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


@pytest.mark.parametrize(
    ("record", "stop"),
    [
        (ANTHROPIC, ["END"]),
        ({"custom_id": "1", "params": ANTHROPIC}, ["END"]),
        ({"requests": [{"custom_id": "1", "params": ANTHROPIC}]}, ["END"]),
        (RESPONSES, None),
        ({"custom_id": "1", "url": "/v1/responses", "body": RESPONSES}, None),
    ],
    ids=["messages", "its batch's line", "its batch", "responses", "their batch"],
)
def test_another_apis_request_becomes_the_same_chat(record, stop, tmp_path, capsys):
    (request,), said = sent(capsys, as_lines(tmp_path / "a.jsonl", record))
    assert [(each["role"], text_of(each)) for each in request["messages"]] == [
        ("system", "Be brief."),
        ("user", "Is it cold?"),
        ("assistant", ""),
        ("tool", "3 degrees"),
    ]
    (call,) = request["messages"][2]["tool_calls"]
    assert call["id"] == request["messages"][3]["tool_call_id"] == "c1"
    assert (
        call["function"]["name"] == "weather" and json.loads(call["function"]["arguments"]) == CITY
    )
    (tool,) = request["tools"]
    assert tool["type"] == "function" and tool["function"]["parameters"] == SCHEMA
    assert (request["tool_choice"], request["temperature"]) == ("required", 0.5)
    assert (request["max_tokens"], request.get("stop")) == (30, stop) and not said


def test_a_responses_format_is_kept_and_a_lost_history_is_named(tmp_path, capsys):
    shape = {"name": "place", "schema": SCHEMA}
    asked = {
        "input": "Where?",
        "text": {"format": {"type": "json_schema", **shape}},
        "store": False,
    }
    later = {"input": "And then?", "previous_response_id": "resp_1"}
    hosted = {"input": "Who won?", "tools": [{"type": "web_search"}]}
    (request,), said = sent(capsys, as_lines(tmp_path / "a.jsonl", asked, later, hosted))
    assert request["messages"] == [user("Where?")]
    assert request["response_format"] == {"type": "json_schema", "json_schema": shape}
    assert "line 2: input cannot be read: it has a previous_response_id" in said
    assert "line 3: input cannot be read: it has the hosted tool web_search" in said
    assert "these fields are not sent: store." in said


CHAT = {"model": "theirs", "messages": [user("Why?")], "temperature": 0.5}
ANSWER = {"messages": [user("Not this.")]}


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"id": 1, "output": ANSWER, "input": CHAT}, None),
        ({"response": ANSWER, "span": {"attributes": {"llm.request": CHAT}}}, None),
        ({"time": 5, "request_body": json.dumps(CHAT)}, None),
        ({"Inputs": {"kwargs": CHAT}, "tags": {"text": "a label"}}, None),
        ({"task": 3, "traj": CHAT["messages"], "temperature": 0.5}, None),
        ({"prompt": "Not this.", "Sent": CHAT}, "sent"),
    ],
)
def test_a_request_is_found_inside_a_trace(record, column, tmp_path, capsys):
    (request,), _ = sent(capsys, as_lines(tmp_path / "a.jsonl", record), column)
    assert request["messages"] == [user("Why?")] and request["temperature"] == 0.5


@pytest.mark.parametrize(
    "record",
    [{"category": "qa", "messages": [user("Why?"), user("And?")]}, {"turns": ["Why?", "And?"]}],
    ids=["SPEED-Bench", "MT-Bench"],
)
def test_the_users_turns_alone_are_several_requests(record, tmp_path, capsys):
    (first, second), _ = sent(capsys, as_lines(tmp_path / "a.jsonl", record))
    assert first["messages"] == [user("Why?")]
    assert [each["role"] for each in second["messages"]] == ["user", "assistant", "user"]
    assert second["messages"][::2] == [user("Why?"), user("And?")]


def test_a_logged_request_with_two_turns_of_the_users_stays_one(tmp_path, capsys):
    record = {"model": "theirs", "messages": [user("Read this."), user("Why?")]}
    (request,), _ = sent(capsys, as_lines(tmp_path / "a.jsonl", record))
    assert request["messages"] == record["messages"]


def test_turn_by_turn_asks_for_each_recorded_answer(tmp_path, capsys):
    path = as_lines(tmp_path / "a.jsonl", ANTHROPIC)
    (whole,), _ = sent(capsys, path)
    first, last = sent(capsys, path, is_by_turn=True)[0]
    assert last == whole and first == whole | {"messages": whole["messages"][:2]}
