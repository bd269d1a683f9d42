"""Serve the small default pair, ask it something, and show the speed-up."""

import argparse
import time
from pathlib import Path

from dflash_plugin.cli.client import StepCounter
from dflash_plugin.cli.prompts import DEFAULT_PROMPTS, Messages, read_prompts
from dflash_plugin.cli.server import Server

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFT = Path(__file__).parents[1] / "bundled_draft"
_TIMED = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--print-draft", action="store_true", help="print the bundled draft's folder"
    )


def _ask(server: Server, messages: Messages, shows: bool = False) -> int:
    tokens, body = 0, {"messages": messages, "temperature": 0, "max_tokens": 128}
    for event in server.stream("/v1/chat/completions", body):
        tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
        for choice in event["choices"] if shows else ():
            print(choice["delta"].get("content") or "", end="", flush=True)
    return tokens


def _measure(server: Server, conversations: list[Messages]) -> tuple[float, float]:
    counter, started = StepCounter(server), time.perf_counter()
    tokens = sum(_ask(server, messages) for messages in conversations)
    return tokens / (time.perf_counter() - started), counter.tokens_per_step()


def run(arguments: argparse.Namespace) -> int:
    if arguments.print_draft:
        print(DRAFT)
        return 0
    *timed, shown = read_prompts(DEFAULT_PROMPTS)[: _TIMED + 1]
    server = Server(TARGET, {"method": "dflash", "model": str(DRAFT), "num_speculative_tokens": 7})
    print(f"Starting a server:\n\n  {server.command}\n", flush=True)
    with server:
        print(f"> {shown[0]['content']}\n", flush=True)
        _ask(server, shown, shows=True)
        print(
            f"\n\nTiming {_TIMED} more prompts, then the same on a server without DFlash.",
            flush=True,
        )
        speed, tokens_per_step = _measure(server, timed)
    with Server(TARGET) as server:
        _ask(server, shown)
        plain_speed, plain_per_step = _measure(server, timed)
    print(f"\n{'':16}tokens/s  tokens per step")
    print(f"{'plain decoding':16}{plain_speed:8.1f}{plain_per_step:17.2f}")
    print(f"{'dflash-plugin':16}{speed:8.1f}{tokens_per_step:17.2f}   {speed / plain_speed:.2f}x")
    return 0
