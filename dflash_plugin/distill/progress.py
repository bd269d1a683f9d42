"""Shows the answering as it goes, and says early how much text the time will buy."""

import math
import time

from tqdm import tqdm

from dflash_plugin.distill.answering import Pass

ENOUGH_TOKENS = 200_000  # The bundled draft, which just beats lookup, was trained on this many.
_TRIAL_SHARE = 0.2  # Of the time, after which its pace is judged,
_LONGEST_TRIAL = 90  # or this many seconds.


class AnsweringProgress:
    """It counts only the answers that are kept. Each process sees its own share."""

    def __init__(self, bar: tqdm, deadline: float, processes: int, minutes: float | None) -> None:
        """`minutes` is the whole run's limit."""
        self._bar = bar
        self._processes = processes
        self._minutes = minutes
        self._last_pass = self._started = time.monotonic()
        self._seconds = deadline - self._started
        self._answered = 0
        self._written = 0
        self._writing_seconds = 0.0
        self._has_foretold = minutes is None or bar.disable

    def note_answers(self, count: int) -> None:
        self._bar.update(count)

    def note_pass(self, done: Pass) -> None:
        now = time.monotonic()
        self._answered += done.answered
        self._written += done.written
        if done.written:
            self._writing_seconds += now - self._last_pass
        self._last_pass = now
        self._bar.set_postfix_str(f"{self._answered:,} answer tokens", refresh=False)
        self._bar.update(0)
        is_due = now - self._started >= min(_TRIAL_SHARE * self._seconds, _LONGEST_TRIAL)
        if is_due and self._written and not self._has_foretold:
            self._has_foretold = True
            self._bar.write(self._foretell(now))

    def _foretell(self, now: float) -> str:
        pace = self._written / self._writing_seconds
        tokens = self._processes * (self._written + pace * (self._started + self._seconds - now))
        outlook = f"At this pace the time buys about {float(f'{tokens:.2g}'):,.0f} tokens of text."
        if tokens >= ENOUGH_TOKENS:
            return f"{outlook} That is enough for a first draft, if the prompts last."
        minutes = math.ceil((self._minutes or 0) * ENOUGH_TOKENS / tokens)
        return (
            f"{outlook} That is little: a new draft needs about {ENOUGH_TOKENS:,} to do much "
            f"better than lookup, which needs none. For that, pass --time-limit {minutes}."
        )
