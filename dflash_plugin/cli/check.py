"""Show that speculation leaves the text unchanged, or where and by what margin it departs."""

import argparse
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from dflash_plugin.checkpoint.target import read_quantization
from dflash_plugin.cli.arguments import (
    add_deployment,
    builtin_config,
    check_system,
    for_plugin,
    is_wrapped,
    not_negative,
    plugin_config,
)
from dflash_plugin.cli.client import Refusal, StepCounts
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts import Record, Request, SkippedRecords, read_sets
from dflash_plugin.cli.replay import BenchLoad, after_answer, flags_for_tools
from dflash_plugin.cli.server import Server

# Margins in log-probability that rounding can overturn: four steps of a logit between 16 and 32.
_NEAR_TIE = {"bfloat16": 0.5, "float16": 0.0625, "float32": 0.001}
# Where activations are quantized, the least difference rounds some to their next value.
_NEAR_TIE_OF_4_BITS, _NEAR_TIE_OF_8_BITS = 6.0, 1.5
_HAS_4_BITS = re.compile(r"fp4|w4a4", re.IGNORECASE)

Tokens = list[dict[str, Any]]  # The `logprobs.content` of a chat completion.


class Departure(NamedTuple):
    position: int
    expected: str
    found: str
    margin: float  # By which the target preferred `expected`; at least, if `found` was far down.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment(parser)
    parser.add_argument(
        "--margin",
        type=not_negative,
        help="in log-probability, the most that counts as rounding (default: by the types)",
    )


def first_departure(plain: Tokens, drafted: Tokens) -> Departure | None:
    for position, (expected, found) in enumerate(zip(plain, drafted, strict=False)):
        if expected["token"] != found["token"]:
            runners_up = {entry["token"]: entry["logprob"] for entry in expected["top_logprobs"]}
            margin = expected["logprob"] - runners_up.get(found["token"], min(runners_up.values()))
            return Departure(position, _shown(expected), _shown(found), margin)
    if len(plain) == len(drafted):
        return None
    position = min(len(plain), len(drafted))
    expected_text, found_text = (
        _shown(x[position]) if position < len(x) else "the end" for x in (plain, drafted)
    )
    return Departure(position, expected_text, found_text, float("inf"))


def _shown(entry: dict[str, Any]) -> str:
    return repr(bytes(entry.get("bytes") or ()).decode(errors="replace"))


class _Asked(NamedTuple):
    place: str  # Of its record.
    body: Request


def _ask(server: Server, body: Request) -> tuple[Tokens, str]:
    asked = {"logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True}
    (choice,) = server.post("/v1/chat/completions", body | asked)["choices"]
    return choice["logprobs"]["content"], choice["message"]["content"] or ""


def _ask_plainly(
    server: Server, sets: dict[str, list[Record]], load: BenchLoad, skipped: SkippedRecords
) -> Iterator[tuple[str, _Asked, Tokens]]:
    """A sampled request is also sent greedily, as only then does a margin show a fault."""
    for set_name, records in sets.items():
        for place, record in enumerate(records):
            body, answer = load.body_of(record.request, place), ""
            try:
                for number, turn in enumerate((None, *record.next_turns), 1):
                    name = f"{set_name} #{place + 1}" + (f", turn {number}" if turn else "")
                    body = after_answer(body, answer, turn) if turn else body
                    tokens, answer = _ask(server, body)
                    yield name, _Asked(record.place, body), tokens
                    if body["temperature"]:
                        greedy = body | {"temperature": 0.0}
                        yield (
                            f"{name}, greedy",
                            _Asked(record.place, greedy),
                            _ask(server, greedy)[0],
                        )
            except Refusal as error:
                server.list_models(seconds=60)  # Raises if the server itself has failed.
                skipped.add(record.place, str(error))


def _ask_again(
    server: Server, asked: dict[str, _Asked], system: str, skipped: SkippedRecords
) -> Iterator[tuple[str, Tokens]]:
    for name, (place, body) in asked.items():
        try:
            yield name, _ask(server, body)[0]
        except Refusal as error:
            server.list_models(seconds=60)
            skipped.add(place, f"({system}) {error}")


def near_tie_of(log: str, quantization: dict[str, Any]) -> tuple[str, float]:
    """The coarsest type of a server's log and its target's config, and the margin for rounding."""

    def stated(name: str) -> str:
        found = re.search(rf"\b{name}=(?:torch\.)?([\w-]+)", log)
        return found[1] if found else "None"

    dtype, method, cache = map(stated, ("dtype", "quantization", "kv_cache_dtype"))
    if method != "None":
        has_4_bits = _HAS_4_BITS.search(f"{method} {json.dumps(quantization)}")
        return method, _NEAR_TIE_OF_4_BITS if has_4_bits else _NEAR_TIE_OF_8_BITS
    if cache not in ("None", "auto", *_NEAR_TIE):
        return cache, _NEAR_TIE_OF_4_BITS if _HAS_4_BITS.search(cache) else _NEAR_TIE["bfloat16"]
    dtype = dtype if dtype in _NEAR_TIE else "bfloat16"
    return dtype, _NEAR_TIE[dtype]


def _verdict(body: Request, departure: Departure, margin: float) -> str:
    if body["temperature"]:  # Rounding can turn a draw at any margin.
        return "sampled"
    return "near-tie" if departure.margin <= margin else "FAULT"


def _judge(
    asked: dict[str, _Asked], plain: dict[str, Tokens], drafted: dict[str, Tokens], margin: float
) -> Iterator[tuple[str, str]]:
    """Each departure's verdict, and its description."""
    for name, found in drafted.items():
        if departure := first_departure(plain[name], found):
            description = (
                f"{name}, token {departure.position}: "
                f"{departure.found} in place of {departure.expected}, "
                f"which the target preferred by {departure.margin:.4f}"
            )
            yield _verdict(asked[name].body, departure, margin), description


def _summarise(count: int, departures: list[tuple[str, str]]) -> str:
    verdicts = Counter(verdict for verdict, _ in departures)
    sampled = f", {verdicts['sampled']} sampled otherwise" if verdicts["sampled"] else ""
    return (
        f"{count - verdicts.total()} identical, {verdicts['near-tie']} near-ties, "
        f"{verdicts['FAULT']} faults{sampled}"
    )


def run(arguments: argparse.Namespace) -> int:
    skipped = SkippedRecords()
    sets = read_sets(
        arguments.dataset_path, arguments.num_prompts, arguments.prompt_column, skipped
    )
    builtin = builtin_config(arguments)
    systems = {"plain": None, "plugin": for_plugin(plugin_config(arguments, builtin))}
    check_system(arguments.target, systems["plugin"] or {})
    if is_wrapped(builtin):
        systems["built-in"] = builtin
    records = [record for each in sets.values() for record in each]
    # A margin must count a request's penalties and its grammar.
    flags = ["--logprobs-mode", "processed_logprobs", *arguments.serve_args]
    flags += flags_for_tools(records, flags)
    answers, tokens_per_step = {}, {}
    for name, speculative in systems.items():
        server = Server(arguments.target, speculative, flags)
        print(f"Running {len(records)} prompts on: {server.command}", flush=True)
        with server:
            if name == "plain":
                load = BenchLoad(length=arguments.output_len)
                found = list(_ask_plainly(server, sets, load, skipped))
                asked = {key: each for key, each, _ in found}
                answers[name] = {key: tokens for key, _, tokens in found}
            else:
                answers[name] = dict(_ask_again(server, asked, name, skipped))
            if name != "built-in" and not answers[name]:
                raise CommandError("Every record was refused. The reasons are above.")
            tokens_per_step[name] = StepCounts.of(server).tokens_per_step
            dtype, margin = near_tie_of(server.log, read_quantization(arguments.target))
    skipped.tell_count()
    margin = margin if arguments.margin is None else arguments.margin
    if "built-in" in systems:
        own = list(_judge(asked, answers["plain"], answers["built-in"], margin))
        print(
            f"vLLM's own {builtin['method']}: {_summarise(len(answers['built-in']), own)}, at "
            f"{tokens_per_step['built-in']:.2f} tokens per step. The plugin, at "
            f"{tokens_per_step['plugin']:.2f}:"
        )
    departures = list(_judge(asked, answers["plain"], answers["plugin"], margin))
    for verdict, description in departures:
        print(f"{verdict:9}{description}")
    print(
        f"{_summarise(len(answers['plugin']), departures)}. "
        f"In {dtype}, a margin up to {margin} counts as rounding."
    )
    return int(any(verdict == "FAULT" for verdict, _ in departures))
