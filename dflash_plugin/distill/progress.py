"""Shows the answering as it goes, and says early how much text the time will buy."""

import math
import time

from tqdm import tqdm

from dflash_plugin.distill.answering import Pass

ENOUGH_TOKENS = 200_000  # The bundled draft, which just beats lookup, was trained on this many.
_SAMPLE_SHARE = 0.2  # Of the time, after which its rate is measured,
_LONGEST_SAMPLE = 90  # or this many seconds.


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
        self._has_corrected = self._has_foretold

    def note_answers(self, count: int) -> None:
        """A whole batch shows the true rate: it slows as contexts grow and answers end."""
        self._bar.update(count)
        spent = time.monotonic() - self._started
        if self._answered and spent < self._seconds and not self._has_corrected:
            self._has_foretold = True
            self._has_corrected = True
            self._bar.write(self._forecast("about", self._answered * self._seconds / spent))

    def note_pass(self, done: Pass) -> None:
        now = time.monotonic()
        self._answered += done.answered
        self._written += done.written
        if done.written:
            self._writing_seconds += now - self._last_pass
        self._last_pass = now
        self._bar.set_postfix_str(f"{self._answered:,} answer tokens", refresh=False)
        self._bar.update(0)
        is_due = now - self._started >= min(_SAMPLE_SHARE * self._seconds, _LONGEST_SAMPLE)
        if is_due and self._written and not self._has_foretold:
            self._has_foretold = True
            rate = self._written / self._writing_seconds
            left = self._started + self._seconds - now
            self._bar.write(self._forecast("at most about", self._written + rate * left))

    def _forecast(self, certainty: str, own_tokens: float) -> str:
        tokens = self._processes * own_tokens
        rounded = float(f"{tokens:.2g}")
        forecast = f"At this pace the time buys {certainty} {rounded:,.0f} tokens of answers."
        if tokens >= ENOUGH_TOKENS:
            return f"{forecast} That is enough for a first draft, if the prompts last."
        minutes = math.ceil((self._minutes or 0) * ENOUGH_TOKENS / tokens)
        return (
            f"{forecast} That is little: a new draft needs about {ENOUGH_TOKENS:,} to do much "
            f"better than lookup, which needs none. For that, pass --time-limit {minutes} or more."
        )
