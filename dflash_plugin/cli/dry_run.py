"""Prints the requests that `bench` would send, once vLLM has checked each. No weight is loaded."""

import itertools
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout

from dflash_plugin.cli.client import Refusal
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts import Record, Request, SkippedRecords
from dflash_plugin.cli.replay import BenchLoad, after_answer
from dflash_plugin.cli.server import Server

_ANSWER = "(the server's answer)"


class RenderServer(Server):
    """vLLM's API server with no engine. It applies the chat template, and counts the tokens."""

    subcommand = ("launch", "render")


def _make_sampling_check(target: str, serve_args: list[str]) -> Callable[[Request], None]:
    """For what only the engine's own check refuses, such as a schema with no grammar."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.tokenizers import cached_tokenizer_from_config

    from dflash_plugin.cli.serve_line.configuring import configure, parse
    from dflash_plugin.cli.serve_line.words import ServeLine

    config = configure(parse(ServeLine({}, [target, *serve_args])), None).config
    tokenizer = cached_tokenizer_from_config(config.model_config)

    def check(body: Request) -> None:
        try:
            params = ChatCompletionRequest(**body).to_sampling_params(body["max_tokens"], {})
            params.verify(config.model_config, None, config.structured_outputs_config, tokenizer)
        except Exception as error:  # Its checks share no base class.
            raise Refusal(f"The server would refuse it: {error}") from None

    return check


def bodies_of(record: Record, place: int, load: BenchLoad) -> list[Request]:
    bodies = load.recorded_bodies(record, place)
    for turn in record.next_turns:
        bodies.append(after_answer(bodies[-1], _ANSWER, turn))
    return bodies


def print_requests(
    target: str,
    serve_args: list[str],
    sets: dict[str, list[Record]],
    loads: list[BenchLoad],
    skipped: SkippedRecords,
) -> None:
    with redirect_stdout(sys.stderr):  # vLLM logs there.
        check_sampling = _make_sampling_check(target, serve_args)
    count = 0
    with RenderServer(target, None, serve_args) as server:
        for load, records in itertools.product(loads, sets.values()):
            for place, record in enumerate(records):
                try:
                    for body in bodies_of(record, place, load):
                        server.post("/v1/chat/completions/render", body)
                        check_sampling(body)
                        print(json.dumps(body))
                        count += 1
                except Refusal as error:
                    skipped.add(record.place, str(error))
    if not count:
        raise CommandError("Every record was refused. The reasons are above.")
