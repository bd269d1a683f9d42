"""Tells the workers whose text each request is, and gives them the finished answers.

Only the scheduler knows a request's `cache_salt`, and where its answer ended.
"""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, NamedTuple

from vllm.v1.request import RequestStatus

from dflash_kernels.matches.history import CONTEXT
from dflash_plugin.engine.compat.patch import add_fields

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request


def scope_of(cache_salt: str | None, lora: LoRARequest | None) -> int:
    """Requests have one scope where they could share vLLM's prefix cache. It is never 0."""
    adapter = (lora.lora_name, lora.lora_path) if lora else None
    digest = hashlib.sha256(json.dumps([cache_salt or None, adapter]).encode()).digest()
    return int.from_bytes(digest[:8]) >> 2 or 1


PUBLIC_SCOPE = scope_of(None, None)


class Answer(NamedTuple):
    prompt_end: list[int]
    token_ids: list[int]

    @classmethod
    def of(cls, text: list[int], prompt_len: int) -> Answer:
        return cls(text[max(prompt_len - CONTEXT, 0) : prompt_len], text[prompt_len:])


class HistoryUpdate(NamedTuple):
    """A worker applies these in their order."""

    clears: bool
    answers: dict[str, Answer]  # By the id of a request that has finished.
    scopes: dict[str, int]  # By the id of one that arrives, or resumes.


def update_in(step: SchedulerOutput) -> HistoryUpdate:
    return getattr(step, "dflash_history", None) or HistoryUpdate(False, {}, {})


class HistoryFeed:
    """One for each scheduler."""

    def __init__(self, keeps_answers: bool) -> None:
        self._keeps_answers = keeps_answers
        self._started: dict[str, Request] = {}
        self._clears = False

    def clear(self) -> None:
        self._clears = True

    def add_to(self, step: SchedulerOutput, requests: dict[str, Request]) -> None:
        if not (self._clears or step.finished_req_ids or step.scheduled_new_reqs):
            return
        update = HistoryUpdate(self._clears, {}, {})
        self._clears = False
        for req_id in sorted(step.finished_req_ids):
            request = self._started.pop(req_id, None)
            # One that ends at a stop string counts as aborted.
            if request and request.status != RequestStatus.FINISHED_ERROR:
                update.answers[req_id] = Answer.of(request.all_token_ids, request.num_prompt_tokens)
        for arrival in step.scheduled_new_reqs:
            request = requests[arrival.req_id]
            update.scopes[arrival.req_id] = scope_of(request.cache_salt, request.lora_request)
            if self._keeps_answers:
                self._started[arrival.req_id] = request
        add_fields(step, dflash_history=update)
