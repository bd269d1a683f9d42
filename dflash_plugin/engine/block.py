"""The draft block's inputs and attention metadata, in either `block_layout`."""

from functools import cached_property
from itertools import chain
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata, init_attn_backend
from vllm.v1.worker.gpu.block_table import BlockTables
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.utils import AttentionGroup

from dflash_kernels.block_inputs import block_inputs
from dflash_plugin.engine.cache_groups import Paging, groups_of
from dflash_plugin.engine.config import options_of
from dflash_plugin.engine.loading import changed, draft_config
from dflash_plugin.engine.model import DFlashDraft


class BlockBuffers:
    """What the draft pass reads. The addresses are fixed, for graphs."""

    def __init__(self, requests: int, rows: int, device: torch.device) -> None:
        self.ids = torch.zeros(requests, rows, dtype=torch.int32, device=device)
        self.positions = torch.zeros(requests, rows, dtype=torch.int64, device=device)
        self.lengths = torch.zeros(requests, dtype=torch.int32, device=device)
        self.drafting = torch.full((requests,), -1, dtype=torch.int64, device=device)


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
        self._buffers, self._cache_config, self._tables = buffers, cache_config, tables
        self._mask_id = draft.spec.mask_id
        requests, self._rows = buffers.ids.shape
        self._by_rows = options_of(config.speculative_config).block_layout == "rows"
        self._sequences = self._rows if self._by_rows else 1  # For each request.
        layers = [attention.attn for attention in draft.attentions]
        self._group_of = dict(
            zip((x.layer_name for x in layers), groups_of(layers, cache_config), strict=True)
        )

        # Metadata holds one causal flag, so each kind of layer has builders of its own.
        self._groups: dict[bool, list[list[AttentionGroup]]] = {}
        needed = AttentionCGSupport.UNIFORM_BATCH.value - self._by_rows
        self.supports_graphs = True
        for causal in sorted({attention.causal for attention in draft.attentions}):
            names = {a.attn.layer_name for a in draft.attentions if a.causal == causal}
            self._groups[causal], support, _ = init_attn_backend(
                cache_config, self._builder_config(config), draft.device, names,
                kernel_block_sizes=kernel_block_sizes,
            )  # fmt: skip
            self.supports_graphs &= support.min_cg_support.value >= needed
        self.attn_groups = [list(chain(*same)) for same in zip(*self._groups.values(), strict=True)]
        if any(layer.sliding_window for layer in layers):
            for group in chain(*self.attn_groups):
                # FlashAttention would plan ahead with one window for all the engine's layers.
                group.get_metadata_builder().aot_schedule = False

        self._target = config.model_config  # vLLM may yet lower its max_model_len.
        self._built_for: tuple[int, int] | None = None
        self._is_static = not self._by_rows and all(
            getattr(group.get_metadata_builder(), "holds_buffers_only", False)
            for group in chain(*self.attn_groups)
        )

        sequences = requests * self._sequences
        self._host_starts = torch.arange(sequences + 1, dtype=torch.int32) * (
            self._rows // self._sequences
        )
        with draft.device:
            self._all_starts = self._host_starts.to(draft.device)
            self._starts = self._all_starts.clone()
            self._slots = torch.full((len(self.attn_groups), requests * self._rows), -1)
            self._later_rows = torch.arange(self._rows - 1, -1, -1, dtype=torch.int32)
            self._row_lengths = torch.zeros(2, sequences, dtype=torch.int32)
            self._row_tables = {
                group: tables.input_block_tables[group].repeat(self._rows, 1)
                for group in set(self._group_of.values())
                if self._by_rows
            }

    def _builder_config(self, config: VllmConfig) -> VllmConfig:
        """vLLM sizes metadata builders by the target's batch; the block's may be larger."""
        requests = len(self._buffers.ids)
        scheduler, compilation = config.scheduler_config, config.compilation_config
        graph_sizes = compilation.decode_cudagraph_capture_request_sizes or []
        return changed(
            draft_config(config),
            scheduler_config=changed(
                scheduler,
                max_num_seqs=requests * self._sequences,
                max_num_batched_tokens=max(scheduler.max_num_batched_tokens, requests * self._rows),
            ),
            compilation_config=changed(
                compilation,
                decode_cudagraph_capture_request_sizes=[n * self._sequences for n in graph_sizes],
            ),
            speculative_config=changed(
                config.speculative_config, num_speculative_tokens=max(self._rows - 1, 1)
            ),
        )

    @cached_property
    def pagings(self) -> dict[int, Paging]:
        return {
            i: Paging.of(same[0], self._tables) for i, same in enumerate(self.attn_groups) if same
        }

    def fill(
        self,
        batch: InputBatch,
        requests: int,
        padded: int,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        anchors: torch.Tensor,
        max_position: int,
    ) -> None:
        b = self._buffers
        for group, paging in self.pagings.items():
            block_inputs(
                b.ids[:padded], b.positions[:padded], self._slots[group].view_as(b.ids)[:padded],
                b.lengths[:padded], b.drafting[:padded], batch.seq_lens,
                batch.idx_mapping[:requests], num_sampled, num_rejected, anchors,
                self._tables.num_blocks.gpu[group], *paging, max_position,
                self._target.max_model_len, self._mask_id,
            )  # fmt: skip

    def fill_for_capture(self) -> None:
        self._slots.fill_(-1)
        self._buffers.drafting.fill_(-1)
        self._buffers.lengths.fill_(self._rows)
        self._tables.clear_input_block_tables()

    def slot_mappings(self, padded: int) -> dict[str, torch.Tensor]:
        return {name: self._slots[i, : padded * self._rows] for name, i in self._group_of.items()}

    def metadata_after(self, batch: InputBatch, requests: int, padded: int) -> dict[str, Any]:
        """For the blocks that follow the target's batch."""
        if not self._is_static or self._built_for != (requests, padded):
            bounds = batch.seq_lens_cpu_upper_bound[:requests] + self._rows
            self._built = self.metadata(bounds.clamp(max=self._target.max_model_len), padded)
            self._built_for = (requests, padded)
        return self._built

    def metadata(
        self, length_bounds: torch.Tensor, padded: int, for_capture: bool = False
    ) -> dict[str, Any]:
        """`length_bounds` is on the host, and has an entry for each real request."""
        self._built_for = None
        tokens, sequences = padded * self._rows, padded * self._sequences
        real_tokens = len(length_bounds) * self._rows
        torch.clamp(self._all_starts, max=real_tokens, out=self._starts)
        bounds = torch.zeros(padded, self._sequences, dtype=torch.int32)
        bounds[: len(length_bounds)] = length_bounds[:, None]
        tables = [table[:padded] for table in self._tables.input_block_tables]
        for group, expanded in self._row_tables.items():
            expanded[:sequences].view(padded, self._rows, -1).copy_(tables[group][:, None])
            tables[group] = expanded[:sequences]

        metadata: dict[str, Any] = {}
        for causal, groups in self._groups.items():
            metadata |= build_attn_metadata(
                attn_groups=groups,
                num_reqs=sequences,
                num_tokens=tokens,
                query_start_loc_gpu=self._starts[: sequences + 1],
                query_start_loc_cpu=self._host_starts[: sequences + 1].clamp(max=real_tokens),
                max_query_len=self._rows // self._sequences,
                seq_lens=self._lengths(padded, causal),
                max_seq_len=int(length_bounds.max()),
                block_tables=tables,
                slot_mappings=self._slots[:, :tokens],
                kv_cache_config=self._cache_config,
                seq_lens_cpu_upper_bound=bounds.flatten(),
                positions=self._buffers.positions[:padded].flatten(),
                is_prefilling=torch.zeros(sequences, dtype=torch.bool),
                for_cudagraph_capture=for_capture,
                causal=causal or self._by_rows,  # A lone row sees all that its length covers.
            )
        return metadata

    def _lengths(self, padded: int, causal: bool) -> torch.Tensor:
        lengths = self._buffers.lengths[:padded]
        if not self._by_rows:
            return lengths
        by_row = self._row_lengths[int(causal), : padded * self._rows]
        torch.clamp(
            lengths[:, None] - self._later_rows * causal, min=0, out=by_row.view(padded, -1)
        )
        return by_row
