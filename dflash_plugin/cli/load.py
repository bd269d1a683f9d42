"""Puts a server under load, with vLLM's benchmark client."""

import asyncio
import statistics
import time
from typing import Any, NamedTuple

import aiohttp

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts import Conversation
from dflash_plugin.cli.server import Server, StepCounter
from dflash_plugin.engine.benchmark_client import Reply, timed_chat


class Load(NamedTuple):
    concurrency: int
    temperature: float
    top_p: float | None
    length: int  # The most tokens in an answer.


def send_all(
    server: Server, conversations: list[Conversation], load: Load, first: int = 0
) -> list[Reply]:
    """`first` is the first prompt's place in its set, which is also its seed."""
    sampling = {"temperature": load.temperature, "top_p": load.top_p}

    async def send(session: aiohttp.ClientSession, turn: asyncio.Semaphore, i: int) -> Reply:
        body = {"messages": conversations[i], "seed": first + i, **sampling}
        async with turn:
            return await timed_chat(session, server.url, server.model, load.length, **body)

    async def send_each() -> list[Reply]:
        turn = asyncio.Semaphore(load.concurrency)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout()
        ) as session:
            return await asyncio.gather(
                *(send(session, turn, i) for i in range(len(conversations)))
            )

    replies = asyncio.run(send_each())
    for number, reply in enumerate(replies, first + 1):
        if not reply.success:
            cause = reply.error.strip().rpartition("\n")[2]
            raise CommandError(
                f"Prompt {number} failed ({cause}). Is it longer than --max-model-len?"
            )
    return replies


def measure(
    servers: list[Server], sets: dict[str, list[Conversation]], load: Load
) -> list[dict[str, Any]]:
    """The servers take turns at each set, or at each prompt if prompts are sent one at a time.

    Sets too small for the load are run as one.
    """
    concurrency = load.concurrency
    if concurrency > min(map(len, sets.values())):
        pooled = [messages for conversations in sets.values() for messages in conversations]
        sets = {"all": pooled * -(-concurrency // len(pooled))}
    rates: list[dict[str, dict[str, Any]]] = [{} for _ in servers]
    replies: list[list[Reply]] = [[] for _ in servers]
    for name, conversations in sets.items():
        counters, seconds = list(map(StepCounter, servers)), [0.0] * len(servers)
        size = 1 if concurrency == 1 else len(conversations)
        for first in range(0, len(conversations), size):
            for i, server in enumerate(servers):
                turn, started = conversations[first : first + size], time.perf_counter()
                replies[i] += send_all(server, turn, load, first)
                seconds[i] += time.perf_counter() - started
        for i, counter in enumerate(counters):
            tokens = sum(reply.output_tokens for reply in replies[i][-len(conversations) :])
            rates[i][name] = {
                "tokens_per_second": tokens / seconds[i],
                "tokens_per_step": counter.tokens_per_step(),
                "estimated_speed_up": counter.estimated_speed_up(),
            }
    return [{"top_p": load.top_p} | figures for figures in map(_figures, rates, replies)]


def _figures(by_set: dict[str, dict[str, Any]], replies: list[Reply]) -> dict[str, Any]:
    decode_seconds = sum(reply.latency - reply.ttft for reply in replies)
    decoded = max(sum(reply.output_tokens - 1 for reply in replies), 1)
    estimates = [figures["estimated_speed_up"] for figures in by_set.values()]
    return {
        **{
            key: statistics.geometric_mean(figures[key] for figures in by_set.values())
            for key in ("tokens_per_second", "tokens_per_step")
        },
        "estimated_speed_up": statistics.geometric_mean(estimates) if all(estimates) else None,
        "first_token_ms": 1000 * statistics.mean(reply.ttft for reply in replies),
        "per_token_ms": 1000 * decode_seconds / decoded,
        "sets": by_set,
    }
