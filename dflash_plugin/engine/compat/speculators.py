"""What wrapping vLLM's speculators takes: one patch, and the private methods that we override."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dflash_plugin.engine.compat.patch import Patch

if TYPE_CHECKING:
    from torch import Tensor

_SET_GRAPH_SIZES = Patch(
    "vllm.config.VllmConfig._set_cudagraph_sizes",
    cause="A draft's loader validates its copy of the config again. That would size the target's "
    "graphs, which the copy shares, by the draft's depth",
    until="the loaders derive a draft's config without validating the engine's again",
)


@contextmanager
def keeping_graph_sizes() -> Iterator[None]:
    """While a draft is loaded."""
    original = _SET_GRAPH_SIZES.replace(lambda _: None)
    try:
        yield
    finally:
        _SET_GRAPH_SIZES.replace(original)


class MarkovHooks(ABC):
    """For DSpark. Remove this when its steps go through `sample_draft`."""

    @abstractmethod
    def choose_step(self, logits: Tensor, idx_mapping: Tensor, step: Tensor) -> Tensor:
        """From the draft's own vocabulary, with the bias added. Returns the target's ids."""

    @abstractmethod
    def after_chain(self, base_logits: Tensor, anchors: Tensor) -> None:
        """It is not called if `limits_markov_head`."""

    @property
    def limits_markov_head(self) -> bool:
        return self._draft_topk is not None  # type: ignore[attr-defined]

    def _sample_logits(
        self,
        logits: Tensor,
        idx_map: Tensor,
        sample_pos: Tensor,
        step: int,
        bias: Tensor | None = None,
    ) -> Tensor:
        assert bias is None  # vLLM leaves the sum to its kernel only for sampled drafts.
        return self.choose_step(logits, idx_map, self._step_cols[step])  # type: ignore[attr-defined]

    def _sample_markov_chain(
        self,
        base_logits: Tensor,
        hidden: Tensor,
        prev: Tensor,
        idx_map: Tensor,
        sample_pos: Tensor,
        out_tokens: Tensor,
        *,
        prev_indices: Tensor | None = None,
    ) -> Tensor | None:
        confidence = super()._sample_markov_chain(  # type: ignore[misc]
            base_logits, hidden, prev, idx_map, sample_pos, out_tokens, prev_indices=prev_indices
        )
        self.after_chain(base_logits, prev if prev_indices is None else prev[prev_indices])
        return confidence


class LatticeHooks(ABC):
    """For DFlash2 and its subclasses. Remove this when the method is public."""

    @abstractmethod
    def keep_lattice(self, token_ids: Tensor, scores: Tensor) -> None: ...

    def _prepare_candidates(self, model_output: Any, num_reqs: int) -> tuple[Tensor, Tensor]:
        token_ids, scores = super()._prepare_candidates(model_output, num_reqs)  # type: ignore[misc]
        self.keep_lattice(token_ids, scores)
        return token_ids, scores


class ContextHooks(ABC):
    """A block draft's graph stores a chain's rows as context, and any more are stored eagerly.

    Remove this when it counts the rows that the target verifies.
    """

    @abstractmethod
    def count_context_rows(self, num_reqs: int) -> int:
        """It must not fall as `num_reqs` rises."""

    def _num_graph_context_tokens(self, num_reqs: int) -> int:
        own = super()._num_graph_context_tokens(num_reqs)  # type: ignore[misc]
        return max(own, self.count_context_rows(num_reqs))
