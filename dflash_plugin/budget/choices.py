"""The ways to spend rows on a batch, narrowest first, with the tokens and the cost of each.

Prompts in the step are left out of its cost, as they take as long whatever is verified beside them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from dflash_plugin.budget.cost_model import Costs, Load

LEAST_CHANCE = 0.01  # No row is so cheap that less would pay, whatever noise suggests.
_LEAST_STRIDE = 3


@dataclass(slots=True)
class Batch:
    """The requests that decode in a step."""

    req_idx: np.ndarray
    contexts: np.ndarray  # In thousands of tokens.
    limits: np.ndarray  # The most nodes that each can use.
    speculates: np.ndarray  # Whether each can use a proposal for the step after.
    prompt_rows: int = 0
    # With graphs, all requests get one of these widths. Without, each gets its own.
    ladder: tuple[int, ...] | None = None
    padding: int = 0  # The requests that fill up a graph.

    def load(self, widths: np.ndarray) -> Load:
        requests, nodes = len(widths), sum(widths.tolist())
        if not nodes:
            return self.plain_load()
        rows = requests + nodes
        if self.padding:
            rows += self.padding * (1 + int(widths.max()))
        attended = float(widths @ self.contexts)
        return Load(requests, sum(self.contexts.tolist()), attended, True, rows)

    def plain_load(self) -> Load:
        requests = len(self.contexts)
        return Load(requests, sum(self.contexts.tolist()), rows=requests + self.padding)


class Menu(ABC):
    tokens: np.ndarray  # Expected, by choice.
    costs: np.ndarray
    rows: np.ndarray  # With a graph's padding.
    stride: int  # Choices this far apart differ enough in cost to be measured.

    @abstractmethod
    def widths(self, choice: int) -> np.ndarray:
        """Each request's nodes."""

    def rates(self, draft_cost: float) -> np.ndarray:
        return self.tokens / (self.costs + draft_cost)


class _OwnWidths(Menu):
    """Choice n is the n nodes of the best value, whichever requests they belong to."""

    def __init__(self, probs: np.ndarray, batch: Batch, costs: Costs) -> None:
        self._requests = len(probs)
        owners, nodes = (probs >= LEAST_CHANCE).nonzero()
        chances = probs[owners, nodes]
        first_row = self._requests + batch.prompt_rows
        rows = np.arange(first_row, first_row + len(owners) + 1)
        by_rows = costs.of_each(rows)
        attention = costs.prices.attended * batch.contexts[owners]
        if self._requests > 1:
            per_row = (by_rows[-1] - by_rows[0]) / max(len(owners), 1) + 1e-12
            order = np.argsort(-chances / (per_row + attention), kind="stable")
            owners = owners[order]
            chances = chances[order]
            attention = attention[order]
        self._owners = owners
        self.tokens = np.concatenate([[self._requests], chances]).cumsum()
        self.rows = rows - batch.prompt_rows
        self.costs = by_rows + (costs.of(batch.plain_load()) - by_rows[0])
        self.costs[1:] += attention.cumsum() + costs.prices.has_nodes
        self.stride = max(_LEAST_STRIDE, self._requests // 4)

    def widths(self, choice: int) -> np.ndarray:
        return np.bincount(self._owners[:choice], minlength=self._requests)


class _OneWidth(Menu):
    """A choice is a rung of the ladder."""

    def __init__(self, probs: np.ndarray, batch: Batch, costs: Costs) -> None:
        assert batch.ladder is not None
        self._requests = len(probs)
        by_node = np.where(probs >= LEAST_CHANCE, probs, 0).sum(0)
        widest_of_use = np.searchsorted(batch.ladder, np.count_nonzero(by_node))
        self._rungs = rungs = np.array(batch.ladder[: widest_of_use + 1])
        plain = batch.plain_load()
        self.rows = plain.rows * (1 + rungs)
        by_rows = costs.of_each(batch.prompt_rows + self.rows)
        by_rows -= costs.of_rows(batch.prompt_rows + plain.rows)
        for_nodes = costs.prices.has_nodes + costs.prices.attended * plain.context * rungs
        self.tokens = np.concatenate([[self._requests], by_node]).cumsum()[rungs]
        self.costs = costs.of(plain) + by_rows + np.where(rungs > 0, for_nodes, 0)
        self.stride = 1

    def widths(self, choice: int) -> np.ndarray:
        return np.full(self._requests, self._rungs[choice])


def within_limits(probs: np.ndarray, batch: Batch) -> np.ndarray:
    if min(batch.limits.tolist()) >= probs.shape[1]:
        return probs
    return np.where(np.arange(probs.shape[1]) < batch.limits[:, None], probs, 0)


def make_menu(probs: np.ndarray, batch: Batch, costs: Costs) -> Menu:
    """`probs` is [requests, nodes]: path probabilities, descending."""
    kind = _OwnWidths if batch.ladder is None else _OneWidth
    return kind(within_limits(probs, batch), batch, costs)
