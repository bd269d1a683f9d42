"""Puts a server under load, with vLLM's benchmark client."""

import asyncio
import math
import statistics
import time
from typing import Any

import aiohttp
from vllm.benchmarks.lib.endpoint_request_func import (
    RequestFuncInput,
    async_request_openai_chat_completions,
)
from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput as Reply

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts import Request
from dflash_plugin.cli.replay import BenchLoad
from dflash_plugin.cli.server import Server, StepCounter


def send_all(
    server: Server, requests: list[Request], load: BenchLoad, first: int = 0
) -> list[Reply]:
    """`first` is the first request's place in its set."""
    bodies = [load.body_of(request, place) for place, request in enumerate(requests, first)]

    async def send(session: aiohttp.ClientSession, turn: asyncio.Semaphore, body: Request) -> Reply:
        request = RequestFuncInput(
            prompt="",
            api_url=f"{server.url}/v1/chat/completions",
            prompt_len=0,
            output_len=body["max_tokens"],
            model=server.model,
            extra_body=body,
        )
        async with turn:
            return await async_request_openai_chat_completions(request, session)

    async def send_each() -> list[Reply]:
        turn = asyncio.Semaphore(load.concurrency)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout()
        ) as session:
            return await asyncio.gather(*(send(session, turn, body) for body in bodies))

    replies = asyncio.run(send_each())
    for number, (body, reply) in enumerate(zip(bodies, replies, strict=True), first + 1):
        if not reply.success:
            raise CommandError(f"Prompt {number} failed. {_cause_of_failure(server, body, reply)}")
    return replies


def _cause_of_failure(server: Server, body: Request, reply: Reply) -> str:
    """vLLM's client keeps only the status of a refusal, so this asks again."""
    try:
        server.post("/v1/chat/completions", body)
    except CommandError as error:
        return str(error)
    return reply.error.strip().rpartition("\n")[2]


def measure(
    servers: list[Server], sets: dict[str, list[Request]], load: BenchLoad
) -> list[dict[str, Any]]:
    """The servers take turns at each set, or at each prompt if prompts are sent one at a time.

    Sets too small for the load are run as one.
    """
    concurrency = load.concurrency
    if concurrency > min(map(len, sets.values())):
        pooled = [request for requests in sets.values() for request in requests]
        sets = {"all": pooled * math.ceil(concurrency / len(pooled))}
    rates: list[dict[str, dict[str, Any]]] = [{} for _ in servers]
    replies: list[list[Reply]] = [[] for _ in servers]
    for name, requests in sets.items():
        counters, seconds = list(map(StepCounter, servers)), [0.0] * len(servers)
        size = 1 if concurrency == 1 else len(requests)
        for first in range(0, len(requests), size):
            for i, server in enumerate(servers):
                turn, started = requests[first : first + size], time.perf_counter()
                replies[i] += send_all(server, turn, load, first)
                seconds[i] += time.perf_counter() - started
        for i, counter in enumerate(counters):
            tokens = sum(reply.output_tokens for reply in replies[i][-len(requests) :])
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
