"""What `bench` and `check` send for a record, and what a server needs to take it."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dflash_plugin.cli.prompts import Record, Request

OUTPUT_LEN = 128


class BenchLoad(NamedTuple):
    """A setting that is not None replaces each request's own."""

    concurrency: int = 1
    temperature: float | None = None
    top_p: float | None = None
    length: int | None = None  # The most tokens in an answer.
    is_by_turn: bool = False

    def body_of(self, request: Request, place: int) -> Request:
        """`place` is the request's in its set."""
        defaults = {"temperature": 0.0, "max_tokens": OUTPUT_LEN, "seed": place}
        flags = {"temperature": self.temperature, "top_p": self.top_p, "max_tokens": self.length}
        body = request | {key: value for key, value in defaults.items() if key not in request}
        return body | {key: value for key, value in flags.items() if value is not None}

    def recorded_bodies(self, record: Record, place: int) -> list[Request]:
        """By turn, there is one for each answer that the record holds, and one for its end."""
        body = self.body_of(record.request, place)
        roles = [message["role"] for message in body["messages"]] if self.is_by_turn else []
        ends = [
            end
            for end, role in enumerate(roles)
            if role == "assistant" and "user" in roles[:end] and roles[end - 1] != "assistant"
        ]
        earlier = {key: x for key, x in body.items() if key != "continue_final_message"}
        return [*(earlier | {"messages": body["messages"][:end]} for end in ends), body]


def after_answer(body: Request, answer: str, turn: dict[str, Any]) -> Request:
    return body | {"messages": [*body["messages"], {"role": "assistant", "content": answer}, turn]}


def flags_for_tools(records: Iterable[Record], serve_args: Sequence[str]) -> list[str]:
    """vLLM refuses tools until it has a parser. The commonest serves, unless the user names one."""
    names_parser = any("tool-call-parser" in word.replace("_", "-") for word in serve_args)
    if names_parser or not any("tools" in record.request for record in records):
        return []
    return ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
