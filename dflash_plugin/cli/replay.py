"""What `bench` and `check` send for a recorded request, and what a server needs to take it."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dflash_plugin.cli.prompts import Request

OUTPUT_LEN = 128


class BenchLoad(NamedTuple):
    """A setting that is not None replaces each request's own."""

    concurrency: int = 1
    temperature: float | None = None
    top_p: float | None = None
    length: int | None = None  # The most tokens in an answer.

    def body_of(self, request: Request, place: int) -> Request:
        """`place` is the request's in its set."""
        defaults = {"temperature": 0.0, "max_tokens": OUTPUT_LEN, "seed": place}
        flags = {"temperature": self.temperature, "top_p": self.top_p, "max_tokens": self.length}
        body = request | {key: value for key, value in defaults.items() if key not in request}
        return body | {key: value for key, value in flags.items() if value is not None}


def flags_for_tools(requests: Iterable[Request], serve_args: Sequence[str]) -> list[str]:
    """vLLM refuses tools until it has a parser. The commonest serves, unless the user names one."""
    names_parser = any("tool-call-parser" in word.replace("_", "-") for word in serve_args)
    if names_parser or not any("tools" in request for request in requests):
        return []
    return ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
