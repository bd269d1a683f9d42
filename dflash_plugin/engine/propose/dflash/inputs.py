"""The draft block's inputs and attention metadata, in either `block_layout`."""

from functools import cached_property
from itertools import chain
from typing import Literal

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, init_attn_backend
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.utils import AttentionGroup

from dflash_kernels.dflash.block_inputs import block_inputs
from dflash_plugin.engine.compat.kv_cache import groups_of
from dflash_plugin.engine.compat.layers import stop_planning_ahead
from dflash_plugin.engine.config.resolved import options_of
from dflash_plugin.engine.propose.dflash.context_kv import GroupBlocks
from dflash_plugin.engine.propose.dflash.loading import changed, draft_config
from dflash_plugin.engine.propose.dflash.model import DFlashDraft
from dflash_plugin.engine.propose.source import DraftBatch
from dflash_plugin.options.schema import Options

Metadata = dict[str, AttentionMetadata]  # By layer name.


class BlockBuffers:
    """What the draft pass reads. The addresses are fixed, for graphs."""

    def __init__(self, max_num_reqs: int, rows: int, device: torch.device) -> None:
        self.ids = torch.zeros(max_num_reqs, rows, dtype=torch.int32, device=device)
        self.positions = torch.zeros(max_num_reqs, rows, dtype=torch.int64, device=device)
        self.seq_lens = torch.zeros(max_num_reqs, dtype=torch.int32, device=device)
        self.draft_idx_mapping = torch.full((max_num_reqs,), -1, dtype=torch.int64, device=device)


def _choose_layout(draft: DFlashDraft, options: Options) -> Literal["block", "rows"]:
    """vLLM has chosen the backends by now."""
    refusing = [attention.attn for attention in draft.attentions if not attention.takes_blocks]
    if options.block_layout == "auto":
        return "rows" if refusing else "block"
    if options.block_layout == "block" and refusing:
        backend = refusing[0].attn_backend.get_name()
        raise ValueError(f'block_layout is "block", which {backend} cannot attend in. Use "auto".')
    return options.block_layout


class BlockLayout:
    """`block` makes each request one sequence. `rows` makes each of its rows one."""

    def __init__(
        self,
        config: VllmConfig,
        draft: DFlashDraft,
        buffers: BlockBuffers,
        cache_config: KVCacheConfig,
        tables: BlockTables,
        kernel_block_sizes: list[int],
    ) -> None:
        self._buffers = buffers
        self._cache_config = cache_config
        self._tables = tables
        self._target = config.model_config  # vLLM may yet lower its max_model_len.
        self._mask_id = draft.spec.mask_id
        self._rows = buffers.ids.shape[1]
        self.name = _choose_layout(draft, options_of(config.speculative_config))
        self._by_rows = self.name == "rows"
        self._sequences_per_req = self._rows if self._by_rows else 1
        layers = [attention.attn for attention in draft.attentions]
        names = [layer.layer_name for layer in layers]
        self._group_of = dict(zip(names, groups_of(names, cache_config), strict=True))
        self._make_builders(config, draft, kernel_block_sizes)
        self._make_buffers(draft.device)
        self._built_for: tuple[int, int] | None = None

    def _make_builders(
        self, config: VllmConfig, draft: DFlashDraft, kernel_block_sizes: list[int]
    ) -> None:
        # Metadata holds one causal flag, so each kind of layer has builders of its own.
        self._groups: dict[bool, list[list[AttentionGroup]]] = {}
        needed = AttentionCGSupport.UNIFORM_BATCH
        if self._by_rows:
            needed = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        self.supports_graphs = True
        for causal in sorted({attention.causal for attention in draft.attentions}):
            names = {a.attn.layer_name for a in draft.attentions if a.causal == causal}
            self._groups[causal], support, _ = init_attn_backend(
                self._cache_config,
                self._builder_config(config),
                draft.device,
                active_layer_names=names,
                kernel_block_sizes=kernel_block_sizes,
            )
            self.supports_graphs &= support.min_cg_support.value >= needed.value
        self.attn_groups = [list(chain(*same)) for same in zip(*self._groups.values(), strict=True)]

        builders = [group.get_metadata_builder() for group in chain(*self.attn_groups)]
        if any(attention.attn.sliding_window for attention in draft.attentions):
            for group in chain(*self.attn_groups):
                stop_planning_ahead(group)
        self.refreshes_in_graph = all(b.supports_draft_decode_metadata_update for b in builders)
        self._is_static = all(getattr(b, "holds_buffers_only", False) for b in builders)

    def _builder_config(self, config: VllmConfig) -> VllmConfig:
        """vLLM sizes metadata builders by the target's batch; the block's may be larger."""
        max_num_reqs, scheduler = len(self._buffers.ids), config.scheduler_config
        graph_sizes = config.compilation_config.decode_cudagraph_capture_request_sizes or []
        own = draft_config(config)
        return changed(
            own,
            scheduler_config=changed(
                scheduler,
                max_num_seqs=max_num_reqs * self._sequences_per_req,
                max_num_batched_tokens=max(
                    scheduler.max_num_batched_tokens, max_num_reqs * self._rows
                ),
            ),
            compilation_config=changed(
                config.compilation_config,
                decode_cudagraph_capture_request_sizes=[
                    size * self._sequences_per_req for size in graph_sizes
                ],
            ),
            # A builder reserves room for a whole block in each sequence that may speculate.
            speculative_config=None if self._by_rows else own.speculative_config,
        )

    def _make_buffers(self, device: torch.device) -> None:
        max_num_reqs = len(self._buffers.ids)
        sequences = max_num_reqs * self._sequences_per_req
        query_len = self._rows // self._sequences_per_req
        self._uniform_starts_cpu = torch.arange(sequences + 1, dtype=torch.int32) * query_len
        self._uniform_starts = self._uniform_starts_cpu.to(device)
        self._query_start_loc = self._uniform_starts.clone()
        self._num_reqs = max_num_reqs  # That `_query_start_loc` gives rows to.
        with device:
            self._slot_mapping = torch.full((len(self.attn_groups), max_num_reqs * self._rows), -1)
            self._later_rows = torch.arange(self._rows - 1, -1, -1, dtype=torch.int32)
            self._row_lengths = {
                causal: torch.zeros(sequences, dtype=torch.int32)
                for causal in self._groups
                if self._by_rows
            }
        self._block_tables = list(self._tables.input_block_tables)
        for group in set(self._group_of.values()) if self._by_rows else ():
            self._block_tables[group] = self._block_tables[group].repeat(self._rows, 1)

    @cached_property
    def group_blocks(self) -> dict[int, GroupBlocks]:
        return {
            i: GroupBlocks.of(same[0], self._tables)
            for i, same in enumerate(self.attn_groups)
            if same
        }

    def gather_tables(self, draft_batch: DraftBatch, num_computed_tokens: torch.Tensor) -> None:
        """For a pass that leaves out some of the batch. The target is done with its own tables."""
        self._tables.gather_block_tables(
            draft_batch.idx_mapping,
            len(draft_batch.idx_mapping),
            num_computed_tokens=num_computed_tokens,
        )

    def fill(
        self, draft_batch: DraftBatch, padded: int, anchors: torch.Tensor, max_position: int
    ) -> None:
        buffers = self._buffers
        self._give_rows_to(len(draft_batch.idx_mapping))
        for group, blocks in self.group_blocks.items():
            block_inputs(
                ids=buffers.ids[:padded],
                positions=buffers.positions[:padded],
                slot_mapping=self._slot_mapping[group].view_as(buffers.ids)[:padded],
                draft_seq_lens=buffers.seq_lens[:padded],
                draft_idx_mapping=buffers.draft_idx_mapping[:padded],
                seq_lens=draft_batch.seq_lens,
                idx_mapping=draft_batch.idx_mapping,
                num_sampled=draft_batch.num_sampled,
                num_rejected=draft_batch.num_rejected,
                anchors=anchors,
                num_kv_blocks=self._tables.num_blocks.gpu[group],
                block_table=blocks.block_table,
                kv_block_size=blocks.kv_block_size,
                kv_block_stride=blocks.kv_block_stride,
                max_position=max_position,
                max_length=self._target.max_model_len,
                mask_id=self._mask_id,
            )

    def _give_rows_to(self, num_reqs: int) -> None:
        """The requests that fill up a graph have none."""
        if num_reqs != self._num_reqs:
            self._num_reqs = num_reqs
            torch.clamp(self._uniform_starts, max=num_reqs * self._rows, out=self._query_start_loc)

    def slot_mappings(self, padded: int) -> dict[str, torch.Tensor]:
        return {
            name: self._slot_mapping[i, : padded * self._rows] for name, i in self._group_of.items()
        }

    def metadata_for_capture(self, padded: int) -> Metadata:
        """For blocks that write nothing."""
        self._slot_mapping.fill_(-1)
        self._buffers.draft_idx_mapping.fill_(-1)
        self._buffers.seq_lens.fill_(self._rows)
        self._tables.get_dummy_block_tables(padded)  # It zeroes them.
        self._give_rows_to(padded)
        self._spread_over_rows(padded)
        self._built_for = None
        bounds = torch.full((padded,), self._target.max_model_len, dtype=torch.int32)
        return self._build(bounds, padded, for_capture=True)

    def metadata_after(self, draft_batch: DraftBatch, padded: int) -> Metadata:
        """For the blocks that follow the target's batch."""
        self._spread_over_rows(padded)
        num_reqs = len(draft_batch.idx_mapping)
        if not self._is_static or self._built_for != (num_reqs, padded):
            bounds = draft_batch.seq_lens_cpu_upper_bound + self._rows
            self._built = self._build(bounds.clamp(max=self._target.max_model_len), padded)
            self._built_for = (num_reqs, padded)
        return self._built

    def refresh(self, metadata: Metadata, padded: int) -> None:
        """What `metadata_after` does, on the device alone, so that a graph can hold it."""
        self._spread_over_rows(padded)
        for group in chain(*self.attn_groups):
            table = self._block_tables[group.kv_cache_group_id]
            group.map_to_kernel_block_table(table[: padded * self._sequences_per_req])
            group.update_draft_decode_metadata(metadata)

    def _spread_over_rows(self, padded: int) -> None:
        """With `rows`, each row needs a length and a block table of its own."""
        if not self._by_rows:
            return
        tokens, lengths = padded * self._rows, self._buffers.seq_lens[:padded, None]
        for causal, row_lengths in self._row_lengths.items():
            seen = (lengths - self._later_rows).clamp(min=0) if causal else lengths
            row_lengths[:tokens].view(padded, self._rows).copy_(seen)
        for group in self.group_blocks:
            table = self._tables.input_block_tables[group][:padded, None]
            self._block_tables[group][:tokens].view(padded, self._rows, -1).copy_(table)

    def _build(self, bounds: torch.Tensor, padded: int, for_capture: bool = False) -> Metadata:
        """`bounds` is on the host, and limits the length of each real request."""
        tokens, sequences = padded * self._rows, padded * self._sequences_per_req
        sequence_bounds = torch.zeros(padded, self._sequences_per_req, dtype=torch.int32)
        sequence_bounds[: len(bounds)] = bounds[:, None]
        starts_cpu = self._uniform_starts_cpu[: sequences + 1].clamp(max=len(bounds) * self._rows)
        metadata: Metadata = {}
        for causal, groups in self._groups.items():
            lengths = self._row_lengths[causal] if self._by_rows else self._buffers.seq_lens
            metadata |= build_attn_metadata(
                attn_groups=groups,
                num_reqs=sequences,
                num_tokens=tokens,
                query_start_loc_gpu=self._query_start_loc[: sequences + 1],
                query_start_loc_cpu=starts_cpu,
                max_query_len=self._rows // self._sequences_per_req,
                seq_lens=lengths[:sequences],
                max_seq_len=int(bounds.max()),
                block_tables=[table[:sequences] for table in self._block_tables],
                slot_mappings=self._slot_mapping[:, :tokens],
                kv_cache_config=self._cache_config,
                seq_lens_cpu_upper_bound=sequence_bounds.flatten(),
                positions=self._buffers.positions[:padded].flatten(),
                is_prefilling=torch.zeros(sequences, dtype=torch.bool),
                for_cudagraph_capture=for_capture,
                causal=causal or self._by_rows,  # A lone row sees all that its length covers.
            )
        return metadata
