"""Puts a server under load, with vLLM's benchmark client."""

import asyncio
import itertools
import math
import statistics
import time
import uuid
from typing import Any, NamedTuple

import aiohttp
from vllm.benchmarks.lib.endpoint_request_func import (
    RequestFuncInput,
    async_request_openai_chat_completions,
)
from vllm.benchmarks.lib.endpoint_request_func import RequestFuncOutput as Reply

from dflash_plugin.cli.client import Client, Refusal, StepCounts
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.prompts import Record, Request, SkippedRecords
from dflash_plugin.cli.replay import BenchLoad, after_answer

_PATH = "/v1/chat/completions"


class System(NamedTuple):
    name: str
    server: Client
    opts_out: bool = False
    is_shared: bool = False  # Then its prefix cache and history hold what it was sent before.


class _Sender:
    """For one system, in one run."""

    def __init__(self, system: System, load: BenchLoad, skipped: SkippedRecords) -> None:
        self._system, self._load, self._skipped = system, load, skipped
        self._salt = uuid.uuid4().hex

    def send_all(self, records: list[Record], first: int = 0) -> tuple[list[Reply], float]:
        """`first` is the first record's place in its set. Returns the replies, and the seconds."""
        self._failures: list[tuple[Record, Request, Reply]] = []
        started = time.perf_counter()
        replies = asyncio.run(self._send_each(records, first))
        seconds = time.perf_counter() - started
        for record, body, reply in self._failures:
            self._skipped.add(record.place, self._cause_of_failure(body, reply))
        return [reply for each in replies for reply in each], seconds

    async def _send_each(self, records: list[Record], first: int) -> list[list[Reply]]:
        turn = asyncio.Semaphore(self._load.concurrency)

        async def converse(record: Record, place: int) -> list[Reply]:
            async with turn:
                return await self._converse(session, record, place)

        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout()
        ) as session:
            return await asyncio.gather(*map(converse, records, itertools.count(first)))

    async def _converse(
        self, session: aiohttp.ClientSession, record: Record, place: int
    ) -> list[Reply]:
        """It ends at a turn that fails."""
        bodies = [self._adapt(body) for body in self._load.recorded_bodies(record, place)]
        next_turns, replies = list(record.next_turns), []
        while bodies:
            reply = await self._send(session, body := bodies.pop(0))
            if not reply.success:
                self._failures.append((record, body, reply))
                break
            replies.append(reply)
            if next_turns and not bodies:
                bodies.append(after_answer(body, reply.generated_text, next_turns.pop(0)))
        return replies

    def _adapt(self, body: Request) -> Request:
        if self._system.opts_out:
            body = body | {"vllm_xargs": body.get("vllm_xargs", {}) | {"dflash": 0}}
        if self._system.is_shared:  # By turn, conversations share their system prompt's cache.
            own = body.get("cache_salt", "") if self._load.is_by_turn else uuid.uuid4().hex
            body = body | {"cache_salt": uuid.uuid5(uuid.UUID(self._salt), own).hex}
        return body

    async def _send(self, session: aiohttp.ClientSession, body: Request) -> Reply:
        server = self._system.server
        request = RequestFuncInput(
            prompt="",
            api_url=server.url + _PATH,
            prompt_len=0,
            output_len=body["max_tokens"],
            model=server.model,
            extra_body=body,
            # Or vLLM's client would send OPENAI_API_KEY.
            extra_headers={"Authorization": f"Bearer {server.api_key}"},
        )
        return await async_request_openai_chat_completions(request, session)

    def _cause_of_failure(self, body: Request, reply: Reply) -> str:
        """vLLM's client keeps only the status of a refusal, so this asks again."""
        name, server = self._system.name, self._system.server
        cause = reply.error.strip().rpartition("\n")[2]
        try:
            server.post(_PATH, body)
        except Refusal as error:
            cause = str(error)
        server.list_models(seconds=60)  # Raises if the server itself has failed.
        return f"({name}) {cause}"


def warm_up(system: System, records: list[Record], load: BenchLoad) -> None:
    skipped = SkippedRecords(is_quiet=True)
    if not _Sender(system, load, skipped).send_all(records)[0]:
        raise CommandError(f"No request was answered. {next(iter(skipped.reasons.values()))}")


def measure(
    systems: list[System], sets: dict[str, list[Record]], load: BenchLoad, skipped: SkippedRecords
) -> list[dict[str, Any]]:
    """The systems take turns at each set, or at each record if those are sent one at a time.

    Sets too small for the load are run as one.
    """
    concurrency = load.concurrency
    if concurrency > min(map(len, sets.values())):
        pooled = [record for records in sets.values() for record in records]
        sets = {"all": pooled * math.ceil(concurrency / len(pooled))}
    senders = [_Sender(system, load, skipped) for system in systems]
    rates: list[dict[str, dict[str, Any]]] = [{} for _ in systems]
    replies: list[list[Reply]] = [[] for _ in systems]
    for name, records in sets.items():
        counts = [StepCounts()] * len(systems)
        tokens, seconds = [0] * len(systems), [0.0] * len(systems)
        size = 1 if concurrency == 1 else len(records)
        for first, i in itertools.product(range(0, len(records), size), range(len(systems))):
            before = StepCounts.of(systems[i].server)
            answered, took = senders[i].send_all(records[first : first + size], first)
            counts[i] = counts[i].plus(before, StepCounts.of(systems[i].server))
            tokens[i] += sum(reply.output_tokens for reply in answered)
            seconds[i] += took
            replies[i] += answered
        for i, system in enumerate(systems if all(tokens) else ()):
            own = StepCounts() if system.opts_out else counts[i]
            rates[i][name] = {
                "tokens_per_second": tokens[i] / seconds[i],
                "tokens_per_step": own.tokens_per_step,
                "estimated_speed_up": own.estimated_speed_up,
            }
    if not rates[0]:
        raise CommandError("Every record was refused. The reasons are above.")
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
        "requests": len(replies),
        "sets": by_set,
    }
