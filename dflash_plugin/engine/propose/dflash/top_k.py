"""The draft's best tokens. Each rank ranks its own shard, so logits are never gathered."""

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from dflash_kernels.dflash.rank_logits import rank_logits
from dflash_kernels.dflash.shortlist_logits import FEW_ROWS
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.candidates import Ranking
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.engine.propose.shortlist import Shortlist

# The logits that exist at a time. vLLM keeps the peak of its largest batch out of the KV cache.
_CHUNK_BYTES = 256 << 20


class DraftHead:
    shortlist_class = Shortlist  # A platform may have a faster one.

    def __init__(self, draft: DFlashDraft, kind: str, count: int) -> None:
        self._draft = draft
        self._count = count
        head = draft.lm_head
        self._first_id = head.shard_indices.org_vocab_start_index
        self._head_vocab_size = draft.head_vocab_size()
        usable = max(self._head_vocab_size - self._first_id, 0)
        self._columns = min(head.shard_indices.num_org_elements, usable)
        self.shortlist = None
        is_listable = (
            type(head.quant_method) is UnquantizedEmbeddingMethod and draft.target_ids is None
        )
        if kind == "shortlist" and is_listable and self._columns >= count:
            self.shortlist = self.shortlist_class(
                head.weight, self._first_id, self._columns, draft.vocab_size
            )
        elif kind == "shortlist":
            logger.info(
                "dflash-plugin drafts with the full head, which is quantized or small already."
            )
        width = (
            len(self.shortlist.vocab_idx) if self.shortlist else head.num_embeddings_per_partition
        )
        self._chunk_rows = max(_CHUNK_BYTES // (width * torch.float32.itemsize), 1)

    def _logits(self, hidden: torch.Tensor) -> torch.Tensor:
        head, spec = self._draft.lm_head, self._draft.spec
        hidden = hidden.to(head.params_dtype)
        if self.shortlist:
            logits = self.shortlist.logits(hidden)
        else:
            logits = head.quant_method.apply(head, hidden)
        if spec.logit_scale != 1:
            logits = logits.float().mul_(spec.logit_scale)
        if spec.softcap:
            logits = logits.float().div_(spec.softcap).tanh_().mul_(spec.softcap)
        if logits.shape[1] > self._columns:
            logits[:, self._columns :] = -torch.inf
        return logits

    def _rank_shard(self, hidden: torch.Tensor, with_totals: bool) -> Ranking:
        rows, device = len(hidden), hidden.device
        values = torch.empty((rows, self._count), dtype=torch.float32, device=device)
        columns = torch.empty((rows, self._count), dtype=torch.int64, device=device)
        totals = torch.empty((rows, 1), dtype=torch.float32, device=device) if with_totals else None
        for first in range(0, rows, self._chunk_rows):
            chunk = slice(first, first + self._chunk_rows)
            rank_logits(
                values=values[chunk],
                columns=columns[chunk],
                totals=None if totals is None else totals[chunk],
                logits=self._logits(hidden[chunk]),
            )
        return Ranking(
            values, self.shortlist.vocab_idx[columns] if self.shortlist else columns, totals
        )

    def _merge_shards(self, own: Ranking) -> Ranking:
        """One collective; float32 holds any id exactly. All ranks sort the same data alike."""
        own_totals = own.values if own.totals is None else own.totals.expand_as(own.values)
        packed = torch.stack([own.values, (own.ids + self._first_id).float(), own_totals])
        values, ids, shard_totals = tensor_model_parallel_all_gather(packed, dim=2)
        order = values.argsort(dim=1, descending=True, stable=True)[:, : self._count]
        totals = None
        if own.totals is not None:
            totals = shard_totals[:, :: self._count].logsumexp(1, keepdim=True)
        best_ids = ids.gather(1, order).long().clamp(max=self._head_vocab_size - 1)
        return Ranking(values.gather(1, order), best_ids, totals)

    def warm_up(self) -> None:
        """Compiles the shortlist's kernel for each of its tiles."""
        for rows in (FEW_ROWS, FEW_ROWS + 1) if self.shortlist else ():
            weight = self._draft.lm_head.weight
            self._logits(weight.new_zeros(rows, self._draft.lm_head.embedding_dim))

    def candidates(
        self, hidden: torch.Tensor, as_log_probs: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Target ids and their logits, both [rows, count], best first."""
        ranking = self._rank_shard(hidden, as_log_probs)
        if self._draft.lm_head.tp_size > 1:
            ranking = self._merge_shards(ranking)
        values, ids, totals = ranking
        if (target_ids := self._draft.target_ids) is not None:
            ids = target_ids[ids.clamp(max=len(target_ids) - 1)]
        return ids, values if totals is None else values - totals
