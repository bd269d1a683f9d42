"""Show that speculation leaves the text unchanged, or where and by what margin it departs."""

import argparse
import re
from typing import Any, NamedTuple

from dflash_plugin.cli.arguments import add_deployment, check_system, dflash_config, for_plugin
from dflash_plugin.cli.prompts import Conversation, read_sets
from dflash_plugin.cli.server import Server

# Margins in log-probability that rounding can overturn: four steps of a logit between 16 and 32.
_NEAR_TIE = {"bfloat16": 0.5, "float16": 0.0625, "float32": 0.001}


class Departure(NamedTuple):
    position: int
    expected: str
    found: str
    margin: (
        float  # By which the target preferred `expected`; a lower limit if `found` was far down.
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deployment(parser)


def first_departure(plain: list[dict[str, Any]], drafted: list[dict[str, Any]]) -> Departure | None:
    """Both are the `logprobs.content` of a greedy chat completion."""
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


def _answers(
    server: Server, conversations: list[Conversation], length: int
) -> list[list[dict[str, Any]]]:
    body = {"temperature": 0, "max_tokens": length, "logprobs": True, "top_logprobs": 20}
    body["return_tokens_as_token_ids"] = True
    replies = (server.post("/v1/chat/completions", {**body, "messages": m}) for m in conversations)
    return [reply["choices"][0]["logprobs"]["content"] for reply in replies]


def run(arguments: argparse.Namespace) -> int:
    sets = read_sets(arguments.dataset_path, arguments.num_prompts)
    prompts = {
        f"{name} #{i}": messages
        for name, found in sets.items()
        for i, messages in enumerate(found, 1)
    }
    plugin = for_plugin(dflash_config(arguments) | arguments.speculative_config)
    check_system(arguments.target, plugin)
    answers = []
    for speculative in (None, plugin):
        server = Server(arguments.target, speculative, arguments.serve_args)
        print(f"Running {len(prompts)} prompts on: {server.command}", flush=True)
        with server:
            answers.append(_answers(server, list(prompts.values()), arguments.output_len))
            stated = re.search(r"\bdtype=torch\.(\w+)", server.log)
    dtype = stated[1] if stated else "bfloat16"
    faults = ties = 0
    for name, plain, drafted in zip(prompts, *answers, strict=True):
        if departure := first_departure(plain, drafted):
            is_tie = departure.margin <= _NEAR_TIE[dtype]
            faults, ties = faults + (not is_tie), ties + is_tie
            print(
                f"{'near-tie' if is_tie else 'FAULT':9}{name}, token {departure.position}: "
                f"{departure.found} in place of {departure.expected}, "
                f"which the target preferred by {departure.margin:.4f}"
            )
    print(
        f"{len(prompts) - faults - ties} identical, {ties} near-ties, {faults} faults. "
        f"In {dtype}, a margin up to {_NEAR_TIE[dtype]} counts as rounding."
    )
    return 1 if faults else 0
