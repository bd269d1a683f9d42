"""Has the target answer a batch of prompts, and write those that it is only given the start of.

All rows advance together, each on its next given token or on one of the target's. So there is no
padding and no mask, which suits every architecture. One pass yields text, hidden states and labels.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from dflash_plugin.distill.corpus import LABELS, Text
from dflash_plugin.distill.teacher import Teacher

WRITTEN_TOKENS = 128  # The most that the target adds to an opener.
_CHOICES = 50  # It samples them among this many.
_TOKENS_AT_ONCE = 2048
_WRITING_SHARE = 0.4  # Of a batch's time. Then each prompt ends, so that it still gets an answer.


class Pass(NamedTuple):
    """What one pass of the target has done."""

    written: int  # Tokens that it chose, for prompts and answers.
    answered: int  # Of those, the ones in an answer that is long enough to keep.


@dataclass(frozen=True)
class Ending:
    """How a turn that the target writes is ended. Both functions take what it has written."""

    is_due: Callable[[list[int]], bool]
    tokens: Callable[[list[int]], list[int]]
    longest: int


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    ending: Ending | None = None  # If there is one, `tokens` only open the user's turn.

    @property
    def longest_given(self) -> int:
        return len(self.tokens) + (self.ending.longest if self.ending else 0)


class _Row:
    def __init__(self, prompt: Prompt, stops: set[int], answer_length: int, limit: int) -> None:
        self.tokens = list(prompt.tokens)
        self.is_done = False
        self._opened = len(prompt.tokens)
        self._ending = prompt.ending
        self._stops = stops
        self._answer_length = answer_length
        self.answer_start = None if self._ending else self._opened
        given = prompt.longest_given
        self._to_write = min(WRITTEN_TOKENS, (limit - given) // 2) if self._ending else 0
        self.room = min(given + self._to_write + answer_length, limit)

    def count_kept(self) -> int:
        """Its answer's tokens. Training needs an anchor and a token after it."""
        count = 0 if self.answer_start is None else len(self.tokens) - self.answer_start
        return count if count > 1 else 0

    def extend(self, best: int, sampled: int, hurries: bool) -> None:
        if self.answer_start is not None:
            self.tokens.append(best)
            end = min(self.answer_start + self._answer_length, self.room)
            self.is_done = best in self._stops or len(self.tokens) >= end
        elif ending := self._ending:
            stops = sampled in self._stops
            if not stops:
                self.tokens.append(sampled)
            written = self.tokens[self._opened :]
            if stops or hurries or len(written) >= self._to_write or ending.is_due(written):
                closing = ending.tokens(written)
                self.tokens += [best] if stops and not closing else closing
                self.answer_start = len(self.tokens)


def _shared_length(rows: list[_Row]) -> int:
    """Of the start that all have in common, such as a system prompt, short of any row's end."""
    columns = zip(*(row.tokens[:-1] for row in rows), strict=False)
    return [*(len(set(column)) > 1 for column in columns), True].index(True)


def _drop_finished(live: list[int], rows: list[_Row]) -> list[int]:
    """The places in `live` to keep. The last rows fill the gaps, so that few move."""
    kept = [place for place, row in enumerate(live) if not rows[row].is_done]
    spare = [place for place in kept if place >= len(kept)]
    return [spare.pop() if rows[live[i]].is_done else i for i in range(len(kept))]


def _texts(
    rows: list[_Row], ids: torch.Tensor, probs: torch.Tensor, states: torch.Tensor
) -> list[Text]:
    texts = []
    for i, row in enumerate(rows):
        if row.answer_start is not None and row.count_kept():
            end = len(row.tokens)
            states[i, end - 1] = 0  # The target never read the last token.
            parts = (x[i, :end] for x in (ids, probs, states))
            texts.append(Text(torch.tensor(row.tokens), row.answer_start, *parts))
    return texts


@dataclass(frozen=True)
class Answerer:
    teacher: Teacher
    aux_layer_ids: Sequence[int]
    stops: set[int]
    answer_length: int
    max_length: int

    def answer(
        self, prompts: list[Prompt], seed: int, deadline: float, note: Callable[[Pass], object]
    ) -> list[Text]:
        """Greedy answers, cut short at `deadline`. `note` is told of each pass."""
        teacher, generator = self.teacher, torch.Generator().manual_seed(seed)
        rows = [_Row(p, self.stops, self.answer_length, self.max_length) for p in prompts]
        size = (len(rows), max(row.room for row in rows))
        states = torch.empty(
            *size, len(self.aux_layer_ids), teacher.head.shape[1], dtype=torch.bfloat16
        )
        label_ids = torch.zeros(*size, LABELS, dtype=torch.int32)
        label_probs = torch.zeros(*size, LABELS, dtype=torch.float16)
        cache, live = teacher.new_cache(size[1]), list(range(len(rows)))
        if at := _shared_length(rows):
            first = torch.tensor([rows[0].tokens[:at]])
            states[:, :at] = teacher.read(first, self.aux_layer_ids, cache)[0].cpu()
            cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long, device=teacher.device))

        started, kept = time.monotonic(), 0
        while live and (now := time.monotonic()) < deadline:
            given = min(len(rows[row].tokens) for row in live)
            end = min(given, at + max(_TOKENS_AT_ONCE // len(live), 1))
            tokens = torch.tensor([rows[row].tokens[at:end] for row in live])
            aux_states, logits = teacher.read(tokens, self.aux_layer_ids, cache)
            states[live, at:end] = aux_states.to("cpu", states.dtype)
            probs, ids = (x.cpu() for x in logits.softmax(1).topk(min(_CHOICES, logits.shape[1])))
            label_ids[live, end - 1] = ids[:, :LABELS].int()
            label_probs[live, end - 1] = probs[:, :LABELS].half()
            sampled = ids.gather(1, probs.multinomial(1, generator=generator))[:, 0]
            hurries = now - started > _WRITING_SHARE * (deadline - started)
            choices = zip(live, ids[:, 0].tolist(), sampled.tolist(), strict=True)
            due = [choice for choice in choices if len(rows[choice[0]].tokens) == end]
            for row, best, drawn in due:
                rows[row].extend(best, drawn, hurries)
            gained = sum(row.count_kept() for row in rows) - kept
            kept += gained
            note(Pass(written=len(due), answered=gained))
            at, places = end, _drop_finished(live, rows)
            if 0 < len(places) < len(live):
                cache.reorder_cache(torch.tensor(places, device=teacher.device))
            live = [live[place] for place in places]

        return _texts(rows, label_ids, label_probs, states)
