"""How a device's steps are timed and its probabilities fetched. Nothing here waits for it."""

import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from dflash_plugin.budget.acceptance import Proposals
from dflash_plugin.budget.estimate import Timing
from dflash_plugin.budget.policy import BudgetPlan
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.engine.propose.speculator import Part


class Event(Protocol):
    """What we need of a CUDA event."""

    def query(self) -> bool: ...

    def elapsed_time(self, end_event: Any) -> float:
        """In milliseconds."""


class HostEvent:
    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: "HostEvent") -> float:
        return 1000 * (end_event.seconds - self.seconds)


_Span = tuple[Event, Event]


@dataclass
class _Step:
    plan: BudgetPlan
    start: Event
    planned: Event
    spans: dict[Part, list[_Span]] = field(default_factory=lambda: defaultdict(list))
    is_usual: bool = True
    num_steps: int = 1

    def seconds(self, spans: Iterable[_Span]) -> float:
        return sum(start.elapsed_time(end) for start, end in spans) / 1000 / self.num_steps


def start_copy(tensor: torch.Tensor) -> np.ndarray:
    """It may be read once the device has reached whatever is launched next."""
    return tensor.to("cpu", non_blocking=True, copy=True).numpy()


class StepTimer(ABC):
    """A step lasts until the next one starts, so that the host's share counts where it shows."""

    def __init__(self) -> None:
        self._running: _Step | None = None
        self._ended: deque[tuple[_Step, Event]] = deque()
        self._now: Event | None = None

    @abstractmethod
    def _mark(self) -> Event:
        """The time at which the device gets through all that has been launched."""

    def end_step(self) -> None:
        """Call as the next one begins."""
        self._now = self._mark()
        if self._running:
            self._ended.append((self._running, self._now))
            self._running = None

    def timings(self) -> Iterator[tuple[BudgetPlan, Timing]]:
        """Those of the steps that have ended, and that the device has finished."""
        while self._ended and self._ended[0][1].query():
            step, end = self._ended.popleft()
            whole = step.seconds([(step.start, end)])
            ours = step.seconds([(step.start, step.planned), *step.spans["proposing"]])
            draft, catch_up = (
                step.seconds(step.spans["draft"]),
                step.seconds(step.spans["catch_up"]),
            )
            overhead = ours - draft - catch_up
            timing = Timing(whole, draft, overhead, catch_up, step.is_usual, step.num_steps)
            if timing.verify_seconds > 0 and draft >= 0:  # The fit divides by these.
                yield step.plan, timing

    def time_step(self, plan: BudgetPlan) -> None:
        assert self._now is not None
        self._running = _Step(plan, self._now, self._mark())

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def repeat_step(self) -> None:
        """Times one more step together with the running one."""
        assert self._running
        self._running.num_steps += 1

    def ignore_step(self) -> None:
        """Its end is not known."""
        self._running = None

    def note_unusual_step(self) -> None:
        """Its time counts, but is not what such a step costs."""
        if self._running:
            self._running.is_usual = False

    @contextmanager
    def timing(self, part: Part) -> Iterator[None]:
        start = self._mark()
        yield
        if self._running:
            self._running.spans[part].append((start, self._mark()))

    @abstractmethod
    def current_proposals(self) -> Proposals | None:
        """Those that the coming step will verify, if they can be read."""

    @abstractmethod
    def earlier_proposals(self) -> Iterator[tuple[BudgetPlan, Proposals]]:
        """Those that have arrived since the last call."""

    @abstractmethod
    def fetch_proposals(self, plan: BudgetPlan) -> None:
        """The step of `plan` has launched its proposals."""

    @abstractmethod
    def text_end(self, req_idx: int) -> tuple[int, int] | None:
        """The text's length and its last token, if they can be read."""


class HostTimer(StepTimer):
    def __init__(
        self, probs: torch.Tensor, ngram_probs: torch.Tensor, req_tokens: RequestTokens
    ) -> None:
        super().__init__()
        self._proposals = Proposals(probs.numpy(), ngram_probs.numpy())
        self._total_len = req_tokens.total_len.numpy()
        self._tokens = req_tokens.all_token_ids.numpy()

    def _mark(self) -> Event:
        return HostEvent()

    def current_proposals(self) -> Proposals:
        return self._proposals

    def earlier_proposals(self) -> Iterator[tuple[BudgetPlan, Proposals]]:
        return iter(())

    def fetch_proposals(self, plan: BudgetPlan) -> None:
        """They are in the host's memory."""

    def text_end(self, req_idx: int) -> tuple[int, int]:
        length = self._total_len.item(req_idx)
        return length, self._tokens.item(req_idx, min(length, self._tokens.shape[1]) - 1)


class DeviceTimer(StepTimer):
    """The host plans a step while the device runs the one before, so readings are two steps old."""

    def __init__(self, probs: torch.Tensor, ngram_probs: torch.Tensor) -> None:
        super().__init__()
        self._buffers = (probs, ngram_probs)
        self._in_flight: deque[tuple[BudgetPlan, Proposals, Event]] = deque()

    def _mark(self) -> Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def current_proposals(self) -> None:
        return None

    def earlier_proposals(self) -> Iterator[tuple[BudgetPlan, Proposals]]:
        while self._in_flight and self._in_flight[0][2].query():
            plan, proposals, _ = self._in_flight.popleft()
            yield plan, proposals

    def fetch_proposals(self, plan: BudgetPlan) -> None:
        proposals = Proposals(*map(start_copy, self._buffers))
        self._in_flight.append((plan, proposals, self._mark()))

    def text_end(self, req_idx: int) -> None:
        return None
