"""The draft lengths that a batch may get, shortest first, with each one's tokens and cost.

Prompts in the step are left out of its cost, as they take as long whatever is verified beside them.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

import numpy as np

from dflash_plugin.budget.cost_model import CostModel, StepFeatures
from dflash_plugin.budget.plain_decoding import load_of

MIN_PROB = 0.01  # No row is so cheap that less would pay, whatever noise suggests.
_LEAST_STRIDE = 3


@dataclass(slots=True)
class DecodeBatchInfo:
    """The requests that decode in a step."""

    req_idx: np.ndarray
    contexts: np.ndarray  # In thousands of tokens.
    limits: np.ndarray  # The most nodes that each can use.
    speculates: np.ndarray  # Whether each can use a proposal for the step after.
    num_prefill_tokens: int = 0
    # With graphs, all requests get one of these lengths. Without, each gets its own.
    graph_draft_lens: tuple[int, ...] | None = None
    padding: int = 0  # The requests that fill up a graph.
    num_prompts: int = 0  # The step's other requests.
    num_reserved: int = 0  # The nodes that each request may verify in the step after.
    next_graph_draft_lens: tuple[int, ...] | None = None

    @property
    def load(self) -> int:
        return load_of(len(self.req_idx) + self.num_prompts)

    def with_next_limits(self) -> "DecodeBatchInfo":
        """For rating the step's proposals. Its own limits are 0 if it follows a plain step."""
        limits = np.where(self.speculates, self.num_reserved, 0)
        return replace(self, limits=limits, graph_draft_lens=self.next_graph_draft_lens)

    def is_plain(self, draft_lens: np.ndarray) -> bool:
        return not (any(self.speculates.tolist()) or any(draft_lens.tolist()))

    def features(self, draft_lens: np.ndarray) -> StepFeatures:
        features, nodes = self.features_without_nodes(), sum(draft_lens.tolist())
        if not nodes:
            return features
        rows = len(draft_lens) + nodes
        if self.padding:
            rows += self.padding * (1 + int(draft_lens.max()))
        attended = float(draft_lens @ self.contexts)
        return features._replace(attended=attended, has_nodes=True, rows=rows)

    def within_limits(self, probs: np.ndarray) -> np.ndarray:
        if min(self.limits.tolist()) >= probs.shape[1]:
            return probs
        return np.where(np.arange(probs.shape[1]) < self.limits[:, None], probs, 0)

    def features_without_nodes(self) -> StepFeatures:
        return self._features_of_roots(proposes=any(self.speculates.tolist()))

    def plain_features(self) -> StepFeatures:
        return self._features_of_roots(proposes=False)

    def _features_of_roots(self, proposes: bool) -> StepFeatures:
        requests, context = len(self.contexts), sum(self.contexts.tolist())
        return StepFeatures(requests, context, 0.0, False, proposes, requests + self.padding)


class DraftLenChoices(ABC):
    tokens: np.ndarray  # Expected, by choice.
    costs: np.ndarray
    rows: np.ndarray  # With a graph's padding.
    probs: np.ndarray  # [requests, nodes]
    stride: int  # Choices this far apart differ enough in cost to be measured.

    @abstractmethod
    def draft_lens(self, choice: int) -> np.ndarray:
        """Each request's nodes."""

    def count_accepted(self, choice: int) -> np.ndarray:
        """Expected, for each request."""
        is_verified = np.arange(self.probs.shape[1]) < self.draft_lens(choice)[:, None]
        return (self.probs * is_verified).sum(1)

    def rates(self, draft_cost: float) -> np.ndarray:
        return self.tokens / (self.costs + draft_cost)


class PerRequestChoices(DraftLenChoices):
    """Choice n is the n nodes of the best value, whichever requests they belong to."""

    def __init__(self, probs: np.ndarray, batch: DecodeBatchInfo, costs: CostModel) -> None:
        self.probs, self._requests = probs, len(probs)
        owners, nodes = (probs >= MIN_PROB).nonzero()
        node_probs = probs[owners, nodes]
        first_row = self._requests + batch.num_prefill_tokens
        rows = np.arange(first_row, first_row + len(owners) + 1)
        by_rows = costs.of_each(rows)
        attention = costs.coefficients.attended * batch.contexts[owners]
        if self._requests > 1:
            per_row = (by_rows[-1] - by_rows[0]) / max(len(owners), 1) + 1e-12
            order = np.argsort(-node_probs / (per_row + attention), kind="stable")
            owners = owners[order]
            node_probs = node_probs[order]
            attention = attention[order]
        self._owners = owners
        self.tokens = np.concatenate([[self._requests], node_probs]).cumsum()
        self.rows = rows - batch.num_prefill_tokens
        self.costs = by_rows + (costs.of(batch.features_without_nodes()) - by_rows[0])
        self.costs[1:] += attention.cumsum() + costs.coefficients.has_nodes
        self.stride = max(_LEAST_STRIDE, self._requests // 4)

    def draft_lens(self, choice: int) -> np.ndarray:
        return np.bincount(self._owners[:choice], minlength=self._requests)


class UniformChoices(DraftLenChoices):
    """A choice is one of the draft lengths for which graphs are captured."""

    def __init__(self, probs: np.ndarray, batch: DecodeBatchInfo, costs: CostModel) -> None:
        assert batch.graph_draft_lens is not None
        self.probs, self._requests = probs, len(probs)
        by_node = np.where(probs >= MIN_PROB, probs, 0).sum(0)
        longest_useful = np.searchsorted(batch.graph_draft_lens, np.count_nonzero(by_node))
        self._graph_lens = graph_lens = np.array(batch.graph_draft_lens[: longest_useful + 1])
        roots = batch.features_without_nodes()
        self.rows = roots.rows * (1 + graph_lens)
        by_rows = costs.of_each(batch.num_prefill_tokens + self.rows)
        by_rows -= costs.of_rows(batch.num_prefill_tokens + roots.rows)
        for_nodes = (
            costs.coefficients.has_nodes + costs.coefficients.attended * roots.context * graph_lens
        )
        self.tokens = np.concatenate([[self._requests], by_node]).cumsum()[graph_lens]
        self.costs = costs.of(roots) + by_rows + np.where(graph_lens > 0, for_nodes, 0)
        self.stride = 1

    def draft_lens(self, choice: int) -> np.ndarray:
        return np.full(self._requests, self._graph_lens[choice])


def list_choices(probs: np.ndarray, batch: DecodeBatchInfo, costs: CostModel) -> DraftLenChoices:
    """`probs` is [requests, nodes]: path probabilities, descending."""
    kind = PerRequestChoices if batch.graph_draft_lens is None else UniformChoices
    return kind(batch.within_limits(probs), batch, costs)
