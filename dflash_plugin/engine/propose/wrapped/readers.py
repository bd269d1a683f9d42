"""Mixins that read a speculator's candidates as it drafts, into buffers that a graph can fill."""

from typing import Any

import torch
from typing_extensions import override
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.models.qwen3_dspark import DSparkMarkovHead
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from dflash_kernels.calibration.state import CHAIN, INDEPENDENT, LATTICE
from dflash_kernels.dflash.rank_logits import rank_logits
from dflash_kernels.tree.build_tree import MAX_CANDIDATES
from dflash_plugin.engine.compat.speculators import LatticeHooks, MarkovHooks
from dflash_plugin.engine.propose.candidates import Candidates, Ranking, count_candidates
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.options.schema import Options
from dflash_plugin.options.wrapped import Offer

_CHAIN_PRIOR = 0.7  # For a token with no probability. Calibration soon knows each depth's.


class Reader(DraftModelSpeculator):
    """As it is, it reads only the chain."""

    options: Options
    req_tokens: RequestTokens
    builder: Any  # A `TreeBuilder`, wherever more than the chain is read.
    form = CHAIN
    candidates: Candidates  # By batch_idx.

    def allocate_candidates(self) -> None:
        """The draft has been loaded."""
        probs = self._allocate(top_k=1).probs.fill_(_CHAIN_PRIOR)
        self.candidates = Candidates(self.draft_tokens[:, :, None], probs)

    def _allocate(self, top_k: int, columns: int = 1) -> Candidates:
        size = (self.max_num_reqs, self.options.depth)
        token_ids = torch.zeros(*size, top_k, dtype=torch.int64, device=self.device)
        return Candidates(token_ids, torch.zeros(*size, columns, top_k, device=self.device))

    def _count_candidates(self) -> int:
        return min(count_candidates(self.options), self.req_tokens.vocab_size)

    def _rank(self, logits: torch.Tensor, count: int) -> Ranking:
        """A draft's head may be padded with ids that the target cannot embed."""
        values = logits.new_empty(len(logits), count, dtype=torch.float32)
        columns, totals = (
            torch.empty_like(values, dtype=torch.int64),
            values.new_empty(len(logits), 1),
        )
        usable = logits[:, : self.req_tokens.vocab_size]
        rank_logits(values=values, columns=columns, totals=totals, logits=usable)
        return Ranking(values, columns, totals)


class StepsReader(Reader):
    """The chain, with each step's runners-up as leaves."""

    def allocate_candidates(self) -> None:
        self.candidates = self._allocate(self._count_candidates())

    @override
    def sample_draft(
        self,
        hidden_states: torch.Tensor,
        sample_src_positions: torch.Tensor,
        idx_mapping: torch.Tensor,
        temperature: torch.Tensor,
        seeds: torch.Tensor,
        draft_step: torch.Tensor,
        draft_logits: DraftLogitsCache | None,
        spec_step_idx: int = 0,
        num_steps: int = 1,
    ) -> torch.Tensor:
        logits = self.compute_draft_logits(hidden_states, spec_step_idx)
        return self._keep(self._rank(logits, self._count_candidates()), idx_mapping, draft_step)

    def _keep(
        self, ranking: Ranking, idx_mapping: torch.Tensor, step: torch.Tensor
    ) -> torch.Tensor:
        return self.builder.noise.choose(self.candidates, idx_mapping, ranking, step)


class BlockReader(StepsReader):
    """All depths come in one call, and none depends on another."""

    form = INDEPENDENT

    def _keep(
        self, ranking: Ranking, idx_mapping: torch.Tensor, step: torch.Tensor
    ) -> torch.Tensor:
        token_ids, probs = (each.flatten(0, -2)[: len(ranking.ids)] for each in self.candidates)
        token_ids.copy_(ranking.ids)
        torch.exp(ranking.values - ranking.totals, out=probs)  # type: ignore[operator]
        return ranking.ids[:, 0]


class LatticeReader(LatticeHooks, Reader, DFlash2Speculator):
    def allocate_candidates(self) -> None:
        if self.top_k > MAX_CANDIDATES:
            return super().allocate_candidates()
        self.form, self.candidates = LATTICE, self._allocate(self.top_k, self.top_k)

    def keep_lattice(self, token_ids: torch.Tensor, scores: torch.Tensor) -> None:
        if self.form == LATTICE:
            self.candidates.token_ids[: len(token_ids)].copy_(token_ids)
            self.candidates.probs[: len(token_ids)].copy_(scores.float().softmax(-1))


def _find_successors(model: Any) -> torch.Tensor | None:
    """The Markov head's second matrix, if its rows alone give a candidate's bias."""
    head = next((each for each in model.modules() if type(each) is DSparkMarkovHead), None)
    is_recurrent = getattr(model, "has_recurrent_markov_head", False)
    if head is None or is_recurrent or hasattr(model, "apply_output_logit_transform"):
        return None
    is_plain = type(head.markov_w2.quant_method) is UnquantizedEmbeddingMethod
    return head.markov_w2.weight if is_plain else None


class MarkovReader(MarkovHooks, Reader, DSparkSpeculator):
    """A lattice of the best tokens after the chain's own, and the best without any bias.

    The chain's bias pushes down just those tokens that would follow another candidate. Where the
    bias of one token cannot be had cheaply, the chain gets leaves.
    """

    def allocate_candidates(self) -> None:
        if hasattr(self.model, "sample_sequential") or hasattr(self.model, "sample_markov_chain"):
            self._chain = None  # Its own kernel may take the steps.
            return super().allocate_candidates()
        count = min(self._count_candidates(), 16)
        self.candidates = self._chain = self._allocate(count)
        self._ranked: list[torch.Tensor] = []
        self._successors = None if self.limits_markov_head else _find_successors(self.model)
        if self._successors is not None:
            self.form, self.candidates = LATTICE, self._allocate(2 * count, 2 * count)

    def choose_step(
        self, logits: torch.Tensor, idx_mapping: torch.Tensor, step: torch.Tensor
    ) -> torch.Tensor:
        if self._chain is None:
            return self.model.map_draft_to_target(self._rank(logits, 1).ids[:, 0])
        ranking = self._rank(logits, self._chain.token_ids.shape[2])
        if self.form == LATTICE:
            self._ranked.append(ranking.ids)
        ranking = Ranking(
            ranking.values, self.model.map_draft_to_target(ranking.ids), ranking.totals
        )
        return self.builder.noise.choose(self._chain, idx_mapping, ranking, step)

    def after_chain(self, base_logits: torch.Tensor, anchors: torch.Tensor) -> None:
        if self.form != LATTICE:
            return
        biased, self._ranked = torch.stack(self._ranked, 1), []
        unbiased = self._rank(base_logits.flatten(0, 1), biased.shape[2]).ids.view_as(biased)
        columns = torch.cat([biased, unbiased], 2)
        token_ids = self.model.map_draft_to_target(columns)
        before = torch.cat([anchors[:, None, None].expand_as(columns[:, :1]), token_ids[:, :-1]], 1)
        embedded = self.model.markov_embed(before.flatten()).view(*before.shape, -1)
        biases = embedded @ self._successors[columns].mT  # type: ignore[index]
        scores = base_logits.gather(2, columns).float()
        is_repeat = (unbiased[..., None] == biased[:, :, None]).any(3)
        scores[..., biased.shape[2] :].masked_fill_(is_repeat, -torch.inf)
        scores = scores[:, :, None].add(biases, alpha=self.model.logits_processor.scale)
        self.candidates.token_ids[: len(columns)].copy_(token_ids)
        self.candidates.probs[: len(columns)].copy_(scores.softmax(3))


READERS: dict[Offer, type[Reader]] = {
    Offer.STEPS: StepsReader,
    Offer.BLOCK: BlockReader,
    Offer.MARKOV: MarkovReader,
    Offer.LATTICE: LatticeReader,
    Offer.NOTHING: Reader,
}
