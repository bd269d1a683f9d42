"""Puts a server under load, with vLLM's benchmark client."""

import asyncio
import statistics
import time
from typing import Any

import aiohttp

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts import Conversation
from dflash_plugin.cli.server import Server, StepCounter
from dflash_plugin.engine.benchmark_client import Reply, timed_chat


def send_all(
    server: Server,
    conversations: list[Conversation],
    concurrency: int,
    temperature: float,
    length: int,
    first: int = 0,  # The first prompt's place in its set, which is also its seed.
) -> list[Reply]:
    async def send(session: aiohttp.ClientSession, turn: asyncio.Semaphore, i: int) -> Reply:
        body = {"messages": conversations[i], "temperature": temperature, "seed": first + i}
        async with turn:
            return await timed_chat(session, server.url, server.model, length, **body)

    async def send_each() -> list[Reply]:
        turn, connector = asyncio.Semaphore(concurrency), aiohttp.TCPConnector(limit=0)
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
    servers: list[Server],
    sets: dict[str, list[Conversation]],
    concurrency: int,
    temperature: float,
    length: int,
) -> list[dict[str, Any]]:
    """The servers take turns at each set, or at each prompt if prompts are sent one at a time.

    Sets too small for the load are run as one.
    """
    if concurrency > min(map(len, sets.values())):
        pooled = [messages for conversations in sets.values() for messages in conversations]
        sets = {"all": pooled * -(-concurrency // len(pooled))}
    rates: list[dict[str, dict[str, float]]] = [{} for _ in servers]
    replies: list[list[Reply]] = [[] for _ in servers]
    for name, conversations in sets.items():
        counters, seconds = list(map(StepCounter, servers)), [0.0] * len(servers)
        size = 1 if concurrency == 1 else len(conversations)
        for first in range(0, len(conversations), size):
            for i, server in enumerate(servers):
                turn, started = conversations[first : first + size], time.perf_counter()
                replies[i] += send_all(server, turn, concurrency, temperature, length, first)
                seconds[i] += time.perf_counter() - started
        for i, counter in enumerate(counters):
            tokens = sum(reply.output_tokens for reply in replies[i][-len(conversations) :])
            rates[i][name] = {
                "tokens_per_second": tokens / seconds[i],
                "tokens_per_step": counter.tokens_per_step(),
            }
    return list(map(_figures, rates, replies))


def _figures(by_set: dict[str, dict[str, float]], replies: list[Reply]) -> dict[str, Any]:
    decode_seconds = sum(reply.latency - reply.ttft for reply in replies)
    decoded = max(sum(reply.output_tokens - 1 for reply in replies), 1)
    return {
        **{
            key: statistics.geometric_mean(figures[key] for figures in by_set.values())
            for key in ("tokens_per_second", "tokens_per_step")
        },
        "first_token_ms": 1000 * statistics.mean(reply.ttft for reply in replies),
        "per_token_ms": 1000 * decode_seconds / decoded,
        "sets": by_set,
    }
