"""The draft's best tokens. Each rank ranks its own shard, so logits are never gathered."""

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.logits_processor import _topk
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from dflash_plugin.drafting.shortlist import Shortlist
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.model import DFlashDraft

Ranking = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def rank_logits(logits: torch.Tensor, count: int, with_totals: bool) -> Ranking:
    """The largest values as float32, their columns, and each row's log-sum-exp."""
    values, columns = logits.max(1, keepdim=True) if count == 1 else _topk(logits, count)
    totals = logits.float().logsumexp(1, keepdim=True) if with_totals else None
    # Padding rows may be all NaN, for which a top-k's columns mean nothing.
    return values.float(), columns.long().clamp(0, logits.shape[1] - 1), totals


class DraftHead:
    rank = staticmethod(rank_logits)  # A platform may have faster ones.
    shortlist_class = Shortlist

    def __init__(self, draft: DFlashDraft, kind: str, count: int) -> None:
        self._draft, self._count = draft, count
        head, spec = draft.lm_head, draft.spec
        self._first_id = head.shard_indices.org_vocab_start_index
        self._columns = head.shard_indices.num_org_elements
        self.shortlist = None
        is_listable = (
            type(head.quant_method) is UnquantizedEmbeddingMethod and draft.target_ids is None
        )
        if kind == "shortlist" and is_listable and self._columns >= count:
            self.shortlist = self.shortlist_class(
                head.weight, self._first_id, self._columns, spec.vocab_size
            )
        elif kind == "shortlist":
            logger.info(
                "dflash-plugin drafts with the full head, which is quantized or small already."
            )

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        head, spec = self._draft.lm_head, self._draft.spec
        hidden = hidden.to(head.params_dtype)
        if self.shortlist:
            logits = self.shortlist.logits(hidden)
        else:
            logits = head.quant_method.apply(head, hidden)
        if spec.logit_scale != 1:
            logits = logits.float() * spec.logit_scale
        if spec.softcap:
            logits = (logits.float() / spec.softcap).tanh() * spec.softcap
        if logits.shape[1] > self._columns:
            logits[:, self._columns :] = -torch.inf
        return logits

    def candidates(
        self, hidden: torch.Tensor, as_log_probs: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Target ids and their logits, both [rows, count], best first."""
        values, ids, totals = self.rank(self._logits(hidden), self._count, as_log_probs)
        ids = self.shortlist.rows[ids] if self.shortlist else ids
        if self._draft.lm_head.tp_size > 1:
            values, ids, totals = self._merge_ranks(values, ids + self._first_id, totals)
        if (target_ids := self._draft.target_ids) is not None:
            ids = target_ids[ids.clamp(max=len(target_ids) - 1)]
        return ids, values if totals is None else values - totals

    def _merge_ranks(
        self, values: torch.Tensor, ids: torch.Tensor, totals: torch.Tensor | None
    ) -> Ranking:
        """One collective; float32 holds any id exactly. All ranks sort the same data alike."""
        packed = torch.stack(
            [values, ids.float(), (values if totals is None else totals).expand_as(values)]
        )
        values, ids, gathered = tensor_model_parallel_all_gather(packed, dim=2)
        order = values.argsort(dim=1, descending=True, stable=True)[:, : self._count]
        if totals is not None:
            totals = gathered[:, :: self._count].logsumexp(1, keepdim=True)
        last_id = self._draft.spec.vocab_size - 1
        return values.gather(1, order), ids.gather(1, order).long().clamp(max=last_id), totals
