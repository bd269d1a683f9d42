"""Valid random arguments for every kernel, for checks and benchmarks."""

import math
import random
from dataclasses import dataclass
from typing import Any

import torch

from dflash_kernels.calibration.state import NEVER
from dflash_kernels.fp8 import FP8, Scales
from dflash_kernels.matches.branches import NUM_SOURCES
from dflash_kernels.paged import PagedCaches
from dflash_kernels.tree.lay_out_tree import lay_out_tree

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    """The defaults are Qwen3-8B's, with its published draft."""

    requests: int = 1
    context: int = 1024
    nodes: int = 31
    depth: int = 15
    candidates: int = 16
    layers: int = 36
    draft_layers: int = 5
    kv_heads: int = 8
    group: int = 4
    head_size: int = 128
    hidden: int = 4096
    vocabulary: int = 151936
    rank: int = 256
    kv_block_size: int = 16
    dtype: torch.dtype = torch.bfloat16
    mla_heads: int = 0  # With any, the target has MLA.
    kv_lora_rank: int = 512
    fp8: bool = False  # The target's cache, and often its query.
    odd: bool = False  # Also vary lengths and options, and include the edge cases.

    @classmethod
    def small(cls, seed: int, dtype: torch.dtype = torch.float32) -> "Shape":
        pick = random.Random(seed).choice
        return cls(
            requests=pick([1, 2, 3]),
            context=pick([3, 40, 150]),
            nodes=pick([1, 2, 7, 19]),
            depth=pick([1, 3, 6]),
            candidates=pick([1, 3, 8]),
            layers=pick([1, 3]),
            draft_layers=pick([1, 2]),
            kv_heads=pick([1, 3]),
            group=pick([1, 3]),
            head_size=pick([16, 24, 64]),
            hidden=pick([48, 112]),
            vocabulary=pick([24, 100]),
            rank=pick([8, 72]),
            kv_block_size=pick([4, 16]),
            dtype=dtype,
            mla_heads=pick([1, 3, 16]) if seed % 2 else 0,
            kv_lora_rank=pick([24, 64]),
            fp8=pick([False, True]),
            odd=True,
        )


class Examples:
    """One method for each kernel, named after it. The same seed gives the same arguments."""

    def __init__(self, shape: Shape, seed: int, device: str | torch.device) -> None:
        self.shape, self.device = shape, device
        self._random = random.Random(seed)
        self._generator = torch.Generator(device).manual_seed(seed)
        s = shape
        self.max_num_reqs = s.requests + 2
        req_indices = self._random.sample(range(self.max_num_reqs), s.requests)
        self.idx_mapping = self._ints(req_indices).long()
        self.counts = [self._vary(s.nodes + 1, 1, s.nodes, s.nodes + 3) for _ in self.idx_mapping]
        self.contexts = [self._vary(s.context, 1, s.context // 2) for _ in self.idx_mapping]
        self.query_start_loc = self._ints([0, *self.counts]).cumsum(0).int()
        self.seq_lens = self._ints(self.counts) + self._ints(self.contexts)
        self.tokens = sum(self.counts)
        self.kv_blocks = (s.context + s.nodes + s.depth + 4) // s.kv_block_size + 1
        order = self._random.sample(
            range(1, s.requests * self.kv_blocks + 1), s.requests * self.kv_blocks
        )
        self.block_table = self._ints(order).view(s.requests, self.kv_blocks)
        links = [
            self._random.randint(i // 2, i) for _ in range(s.requests + 2) for i in range(s.nodes)
        ]
        self.parents = self._ints(links).view(-1, s.nodes)
        self.prefill_len = self._ints([self._vary(0, 0, 10**6) for _ in range(self.max_num_reqs)])
        self.draft_idx_mapping = self._ints([self._vary(i, i, i, -1) for i in req_indices]).long()

    def _vary(self, usual: Any, *others: Any) -> Any:
        return self._random.choice([usual, *others]) if self.shape.odd else usual

    def _ints(self, values: Any) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _below(self, bound: int, *size: int) -> torch.Tensor:
        return torch.randint(bound, size, generator=self._generator, device=self.device)

    def _normal(self, *size: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = torch.randn(size, generator=self._generator, device=self.device)
        return values.to(dtype or self.shape.dtype)

    def _floats(self, *size: int) -> torch.Tensor:
        return self._normal(*size, dtype=torch.float32)

    def _cache(self) -> torch.Tensor:
        s, kv_blocks = self.shape, self.shape.requests * self.kv_blocks + 1
        cache = self._normal(kv_blocks, s.kv_block_size, s.kv_heads, 2 * s.head_size).transpose(
            1, 2
        )
        return self._vary(cache, cache.contiguous())

    def _slot_mapping(self) -> torch.Tensor:
        """Two groups of distinct slots."""
        size = self.shape.kv_block_size
        slot_mapping = range(size, (self.shape.requests * self.kv_blocks + 1) * size)
        return self._ints([self._random.sample(slot_mapping, self.tokens) for _ in range(2)]).long()

    def _candidates(self, depth: int) -> torch.Tensor:
        s = self.shape
        ids = [
            self._random.sample(range(s.vocabulary), s.candidates)
            for _ in range(s.requests * depth)
        ]
        return self._ints(ids).long().view(s.requests, depth, s.candidates)

    def _accepted(self) -> tuple[torch.Tensor, torch.Tensor]:
        """(num_sampled, paths)"""
        tree_len = self.shape.nodes + 1
        paths = torch.arange(tree_len, dtype=torch.int32, device=self.device).repeat(
            self.max_num_reqs, 1
        )
        sampled = []
        for req_idx, count in zip(self.idx_mapping.tolist(), self.counts, strict=True):
            rows = range(1, count if count <= tree_len else 1)
            path = [0, *sorted(self._random.sample(rows, min(len(rows), self._vary(5, 0, 2))))]
            paths[req_idx, : len(path)] = self._ints(path)
            sampled.append(self._vary(len(path), len(path), 0))
        return self._ints(sampled), paths

    def _blocks(self, num_sampled: torch.Tensor) -> Arguments:
        size = self.shape.kv_block_size
        self.block_table[0, -1] = self._vary(self.block_table[0, -1], 0)
        rejected = (self._ints(self.counts) - num_sampled) * (num_sampled > 0)
        return dict(
            seq_lens=self.seq_lens,
            idx_mapping=self.idx_mapping,
            num_sampled=num_sampled,
            num_rejected=rejected,
            block_table=self.block_table,
            kv_block_size=size,
            kv_block_stride=self._vary(size, 2 * size),
            max_position=self._vary(10**6, self.shape.context),
        )

    def store_context(self) -> Arguments:
        s, slot_mapping = self.shape, self._slot_mapping()
        slot_mapping[0, 0] = self._vary(slot_mapping[0, 0], -1)
        layers = range(s.draft_layers)
        caches = PagedCaches([self._cache() for _ in layers], [i % 2 for i in layers])
        return dict(
            kv=self._normal(self.tokens, s.draft_layers, 2, s.kv_heads, s.head_size),
            key_norms=self._normal(s.draft_layers, s.head_size),
            cos_sin=self._normal(64, self._vary(s.head_size, s.head_size // 2)),
            positions=self._below(64, self.tokens),
            slot_mapping=slot_mapping,
            caches=self._vary(caches, caches, None),
            eps=1e-6,
            value_scale=self._vary(1.0, 0.6),
            neox=self._vary(True, False),
        )

    def context_inputs(self) -> Arguments:
        num_sampled, paths = self._accepted()
        outputs = {
            name: self._below(9, self.tokens) for name in ("rows", "positions", "slot_mapping")
        }
        return dict(
            **outputs,
            query_start_loc=self.query_start_loc,
            paths=paths,
            **self._blocks(num_sampled),
        )

    def move_rows(self) -> Arguments:
        num_sampled, paths = self._accepted()
        width = self._vary(self.shape.hidden // 2, 1, 2, 1100)
        return dict(
            words=self._below(1 << 30, self.tokens, width).int(),
            query_start_loc=self.query_start_loc,
            idx_mapping=self.idx_mapping,
            num_sampled=num_sampled,
            paths=paths,
        )

    def block_inputs(self) -> Arguments:
        s = self.shape
        size = (s.requests + self._vary(0, 2), s.depth + 1)
        owned = [
            self._vary(self.kv_blocks, s.context // s.kv_block_size)
            for _ in range(self.max_num_reqs)
        ]
        return dict(
            ids=self._below(9, *size).int(),
            positions=self._below(9, *size),
            slot_mapping=self._below(9, *size),
            draft_seq_lens=self._below(9, size[0]).int(),
            draft_idx_mapping=self._below(9, size[0]),
            anchors=self._below(s.vocabulary, self.max_num_reqs),
            num_kv_blocks=self._ints(owned),
            max_length=self._vary(10**6, s.context + 2),
            mask_id=5,
            **self._blocks(self._accepted()[0]),
        )

    def block_conv(self) -> Arguments:
        s, kernel_size, size = self.shape, self._vary(2, 1, 3), self._vary(16, 4)
        rows = s.requests * (s.depth + 1)
        return dict(
            out=self._normal(rows, s.hidden),
            x=self._normal(rows, s.hidden),
            base=self._normal(kernel_size, s.hidden),
            deltas=self._normal(rows, 2, kernel_size, s.hidden // size)[:, 1],
            block=s.depth + 1,
        )

    def lattice(self) -> Arguments:
        s = self.shape
        size = (s.requests, s.depth, s.candidates)
        return dict(
            scores=self._floats(*size, s.candidates),
            ids=self._candidates(s.depth),
            logits=self._floats(*size),
            gates=self._normal(s.requests, s.depth, s.rank),
            anchors=self._below(s.vocabulary, s.requests, 3).int()[:, 0],
            predecessors=self._normal(s.vocabulary, s.rank),
            successors=self._normal(s.vocabulary, s.rank),
        )

    def walk_lattice(self) -> Arguments:
        s, max_num_reqs = self.shape, self.max_num_reqs
        sampled = self._vary(False, True, True)
        logits = self._floats(max_num_reqs, s.depth + 1, s.vocabulary)
        written_ids = self._below(s.vocabulary, max_num_reqs, s.depth, s.candidates)
        return dict(
            tokens=self._below(9, s.requests, s.depth + 1),
            scores=self._floats(s.requests, s.depth, s.candidates, s.candidates),
            ids=self._candidates(s.depth),
            draft_idx_mapping=self.draft_idx_mapping,
            temperatures=self._below(3, max_num_reqs) * 0.7,
            seeds=self._below(2**62, max_num_reqs) - 2**61,
            total_len=self._below(999, max_num_reqs).int(),
            draft_logits=logits if sampled else None,
            written_ids=written_ids if sampled else None,
        )

    def shortlist_logits(self) -> Arguments:
        s = self.shape
        rows, count = s.requests * s.depth, s.vocabulary // self._vary(6, 1)
        return dict(
            logits=self._floats(rows, count),
            hidden=self._normal(rows, s.hidden),
            head=self._normal(s.vocabulary, s.hidden),
            listed=self._below(s.vocabulary, count),
        )

    def rank_logits(self) -> Arguments:
        s = self.shape
        rows, vocab_size = s.requests * s.depth, s.vocabulary * self._vary(1, 13, 50)
        logits = 3 * self._normal(rows, vocab_size + 16, dtype=self._vary(s.dtype, torch.float32))
        logits = self._vary(logits, logits.round())[:, :vocab_size]  # Rounding makes ties.
        logits[:, vocab_size - self._vary(0, 5, vocab_size - 1) :] = -torch.inf
        totals = self._floats(rows, 1)
        return dict(
            values=self._floats(rows, s.candidates),
            columns=self._below(9, rows, s.candidates),
            totals=self._vary(totals, totals, None),
            logits=logits,
        )

    def _all_token_ids(self) -> Arguments:
        """Texts of few distinct tokens, so that predictions are often right."""
        length = self.shape.nodes + self.shape.depth + 9
        total_len = [self._vary(length, 5, 7) for _ in range(self.max_num_reqs)]
        return dict(
            all_token_ids=self._below(2, self.max_num_reqs, length).int(),
            total_len=self._ints(total_len),
        )

    def _sources(self) -> torch.Tensor:
        return self._below(NUM_SOURCES + 1, self.max_num_reqs, self.shape.nodes).to(torch.int8)

    def _predicted_positions(self) -> torch.Tensor:
        return self._ints([self._vary(4, 4, 5, NEVER) for _ in range(self.max_num_reqs)])

    def count_first_token_hits(self) -> Arguments:
        return dict(
            counts=self._below(99, 2),
            last_predicted_ids=self._below(2, self.max_num_reqs),
            predicted_at=self._predicted_positions(),
            predicted_ids=self._below(9, self.shape.requests, 3)[:, 0],
            draft_idx_mapping=self.draft_idx_mapping,
            **self._all_token_ids(),
        )

    def lay_out_tree(self) -> Arguments:
        padding = self._vary(0, 2)  # Requests that fill up a graph.
        query_start_loc = self._ints([*self.query_start_loc.tolist(), *[self.tokens] * padding])
        seq_lens = self._ints([*self.seq_lens.tolist(), *[0] * padding])
        return dict(
            tree_mask=self._below(2, self.tokens, self.shape.nodes + 1).to(torch.uint8),
            positions=self._below(9, self.tokens),
            backend_seq_lens=self._below(9, len(seq_lens)).int(),
            split_seq_lens=self._below(9, len(seq_lens)).int(),
            query_start_loc=query_start_loc,
            seq_lens=seq_lens,
            idx_mapping=self.idx_mapping,
            prefill_len=self.prefill_len,
            parents=self.parents,
        )

    def _layout(self) -> Arguments:
        layout = self.lay_out_tree()
        lay_out_tree.reference(**layout)
        return layout

    def _quantized(
        self, query: torch.Tensor, cache: torch.Tensor, kv_heads: int
    ) -> tuple[torch.Tensor, torch.Tensor, Scales | None]:
        if not self.shape.fp8:
            return query, cache, None
        factors = 0.4 + self._below(8, 3, self._vary(kv_heads, 1)) / 8
        scales = Scales(*factors.expand(3, kv_heads))
        return self._vary(query.to(FP8), query), cache.to(FP8), scales

    def merge_tree(self) -> Arguments:
        arguments = self._merged_mla() if self.shape.mla_heads else self._merged_attention()
        lse = 2 + self._floats(arguments["out"].shape[1], self.tokens).T
        return arguments | dict(
            lse=self._vary(lse, lse.contiguous()), lse_base=self._vary(math.e, 2.0)
        )

    def _merged_attention(self) -> Arguments:
        arguments = self.tree_attention()
        del arguments["positions"], arguments["window"]
        return arguments | dict(query_rotary=None, value_offset=self.shape.head_size)

    def _merged_mla(self) -> Arguments:
        s, layout = self.shape, self._layout()
        heads, rank, rotary = s.mla_heads, s.kv_lora_rank, self._vary(64, 8, 0)
        query, cache, scales = self._quantized(
            self._normal(self.tokens, heads, rank + rotary),
            self._normal(s.requests * self.kv_blocks + 1, 1, s.kv_block_size, rank + rotary),
            kv_heads=1,
        )
        return dict(
            out=self._normal(self.tokens, heads, rank),
            query=query[..., :rank],
            query_rotary=query[..., rank:],
            cache=cache,
            value_offset=0,
            block_table=self.block_table,
            query_start_loc=self.query_start_loc,
            seq_lens=self.seq_lens,
            tree_mask=layout["tree_mask"],
            sinks=None,
            scales=scales,
            scale=(rank + rotary) ** -0.5,
            softcap=0.0,
            max_rows=min(max(self.counts), s.nodes + 1),
        )

    def tree_attention(self) -> Arguments:
        s, layout = self.shape, self._layout()
        heads = s.kv_heads * s.group
        query = self._normal(self.tokens, heads + 2, s.head_size)
        query, cache, scales = self._quantized(query, self._cache(), s.kv_heads)
        return dict(
            out=self._normal(self.tokens, heads, s.head_size),
            query=query[:, :heads],
            cache=cache,
            scales=scales,
            block_table=self.block_table,
            query_start_loc=self.query_start_loc,
            seq_lens=self.seq_lens,
            positions=layout["positions"],
            tree_mask=layout["tree_mask"],
            sinks=self._vary(None, self._normal(heads)),
            scale=s.head_size**-0.5,
            window=self._vary(0, 2, 70),
            softcap=self._vary(0.0, 1.5),
            max_rows=min(max(self.counts), s.nodes + 1),
        )

    def walk_tree(self) -> Arguments:
        s = self.shape
        counts = [min(count, s.nodes + 1) for count in self.counts]
        cu_num_logits = self._ints([0, *counts]).cumsum(0)
        rows = int(cu_num_logits[-1])
        return dict(
            sampled=self._below(9, s.requests, s.nodes + 1),
            num_sampled=self._below(9, s.requests).int(),
            paths=self._accepted()[1],
            samples=self._below(2, rows),
            positions=self._below(9, rows),
            cu_num_logits=cu_num_logits.int(),
            idx_mapping=self.idx_mapping,
            prefill_len=self.prefill_len,
            tokens=self._below(2, self.max_num_reqs, s.nodes),
            parents=self.parents,
            sources=self._sources(),
            num_ngram_accepted=self._below(9, self.max_num_reqs, NUM_SOURCES).int(),
            depths=self._below(9, self.max_num_reqs).int(),
        )

    def move_path(self) -> Arguments:
        num_sampled, paths = self._accepted()
        layers = range(self.shape.layers)
        return dict(
            caches=PagedCaches([self._cache() for _ in layers], [i % 2 for i in layers]),
            slot_mapping=self._slot_mapping(),
            query_start_loc=self.query_start_loc,
            idx_mapping=self.idx_mapping,
            num_sampled=num_sampled,
            paths=paths,
        )
