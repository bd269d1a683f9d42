"""Runs a choice of route on the loaded layers and their cache, before any request is in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from vllm.utils.math_utils import cdiv
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
from vllm.v1.worker.gpu.attn_utils import build_attn_metadata
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_kernels import fp8, timing
from dflash_kernels.attention.tree_attention import tree_attention
from dflash_plugin.engine.compat.kv_cache import groups_of
from dflash_plugin.engine.verify.layer_probe import output_limit, relative_errors
from dflash_plugin.engine.verify.layers.attention.forward import MaskedForward
from dflash_plugin.engine.verify.layers.attention.routes import Candidates, Choice, Routes, Size

_LAYERS = 4  # They take turns, so that none finds its keys in L2.


class Trials:
    def __init__(self, runner: GPUModelRunner, forwards: Sequence[MaskedForward]) -> None:
        """`forwards` are of layers that have the same shapes and options."""
        self._runner = runner
        self._tree = forwards[0].tree
        self._layer = forwards[0].layer
        (self._group_id,) = groups_of([self._layer.layer_name], runner.kv_cache_config)
        groups = runner.attn_groups[self._group_id]
        self._group = next(x for x in groups if self._layer.layer_name in x.layer_names)
        self._forwards = [x for x in forwards if x.layer.layer_name in self._group.layer_names]
        self._forwards = self._forwards[:_LAYERS]
        self._kv_block_size = runner.kv_cache_config.kv_cache_groups[self._group_id].block_size
        self._random = torch.Generator(runner.device).manual_seed(0)
        self.in_graphs = runner.compilation_config.cudagraph_mode.has_full_cudagraphs()
        self.cache_tokens = (num_committable_kv_blocks(runner) - 1) * self._kv_block_size

    def measure_error(self, choice: Choice, rows: int) -> float:
        """Against the reference, as a share of what rounding may give.

        One context is shorter than the tree, which the split route treats apart.
        """
        longest = min(self._runner.max_model_len, self.cache_tokens) - rows
        errors = [self._compare(choice, rows, min(each, longest)) for each in (1, 3 * rows + 5)]
        limit = output_limit(self._runner.dtype, self._layer.kv_cache_dtype)
        return float(torch.stack(errors).max()) / limit

    @property
    def has_given_lse(self) -> bool:
        """In the last `measure_error`."""
        return self._forwards[0].has_given_lse

    def time(self, choice: Choice, size: Size, context: int) -> float:
        """Microseconds for one layer."""
        with self._step(choice, size, context) as metadata:
            query, out = self._make_rows(size.rows * size.num_reqs)
            work = partial(self._attend, self._forwards, query, metadata, out)
            measure = timing.replayed if self.in_graphs else timing.eager
            return measure(work, query.device) / len(self._forwards)

    def _compare(self, choice: Choice, rows: int, context: int) -> torch.Tensor:
        forward = self._forwards[0]
        forward.has_given_lse = False
        with self._step(choice, Size(rows, 1), context) as metadata:
            query, out = self._make_rows(rows)
            wanted = torch.zeros_like(out)
            arguments = forward.kernel_arguments(query, self._layer.kv_cache, wanted)
            cache, scales = arguments["cache"], arguments["scales"]
            kv_blocks = arguments["block_table"][0, : cdiv(context + rows, cache.shape[2])].long()
            entries = self._draw(len(kv_blocks), *cache.shape[1:])
            if scales:
                entries = (entries / scales.key[:, None, None]).clamp(-448, 448)
            fp8.as_bytes(cache)[kv_blocks] = fp8.as_bytes(entries.to(cache.dtype))
            try:
                self._attend([forward], query, metadata, out)
                tree_attention.reference(
                    **arguments,
                    positions=self._tree.positions,
                    window=self._layer.sliding_window or 0,
                    max_rows=rows,
                )
            finally:
                fp8.as_bytes(cache)[kv_blocks] = 0
        return relative_errors([out], [wanted])

    def _draw(self, *size: int) -> torch.Tensor:
        return torch.randn(size, generator=self._random, device=self._runner.device)

    def _make_rows(self, num_tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """A query whose scores are about normal, as the layer would pass it, and an output."""
        layer = self._layer
        query = self._draw(num_tokens, layer.num_heads, layer.head_size)
        query = (query / (layer.impl.scale * layer.head_size**0.5)).to(layer.dtype)
        out = torch.zeros_like(query)
        if layer.query_quant is not None and layer.impl.supports_quant_query_input:
            scale = self._forwards[0].kernel_arguments(query, layer.kv_cache, out)["scales"].query
            scale = scale.repeat_interleave(layer.num_heads // len(scale))[:, None]
            query = (query / scale).clamp(-448, 448).to(fp8.FP8)
        return query, out

    @staticmethod
    def _attend(
        forwards: Sequence[MaskedForward],
        query: torch.Tensor,
        metadata: AttentionMetadata,
        out: torch.Tensor,
    ) -> None:
        for forward in forwards:  # A backend reads the rows' keys and values from the cache.
            forward(forward.layer, query, None, None, forward.layer.kv_cache, metadata, out)

    @contextmanager
    def _step(self, choice: Choice, size: Size, context: int) -> Iterator[AttentionMetadata]:
        """A batch of branching trees in the runner's own buffers, on the chosen route."""
        runner, parents = self._runner, self._tree.parents
        tilings = [choice.tiling] if choice.tiling else []
        routes = Routes({size.rows: Candidates(choice.is_split, tilings)}, {})
        before = self._forwards[0].routes, parents.clone()
        for forward in self._forwards:
            forward.routes = routes
        try:
            parents.floor_divide_(2)
            yield self._build_metadata(size, context)
        finally:
            for forward in self._forwards:
                forward.routes = before[0]
            parents.copy_(before[1])
            runner.block_tables.get_dummy_block_tables(size.num_reqs)  # It clears them.

    def _build_metadata(self, size: Size, context: int) -> AttentionMetadata:
        runner, (rows, num_reqs) = self._runner, size
        batch = InputBatch.make_dummy(num_reqs, num_reqs * rows, runner.input_buffers)
        batch.seq_lens.add_(context)
        self._tree.lay_out(batch)

        per_request = cdiv(context + rows, self._kv_block_size)
        num_blocks = min(num_reqs * per_request, self.cache_tokens // self._kv_block_size)
        ensure_kv_cache_blocks(runner, num_blocks + 1)
        block_tables = runner.block_tables.get_dummy_block_tables(num_reqs)
        kv_blocks = 1 + torch.arange(num_reqs * per_request, device=runner.device) % num_blocks
        block_tables[self._group_id][:, :per_request] = kv_blocks.view(num_reqs, -1)
        metadata = build_attn_metadata(
            attn_groups=[[self._group] * (i == self._group_id) for i in range(len(block_tables))],
            num_reqs=num_reqs,
            num_tokens=batch.num_tokens,
            query_start_loc_gpu=batch.query_start_loc,
            query_start_loc_cpu=torch.from_numpy(batch.query_start_loc_np),
            max_query_len=rows,
            seq_lens=batch.seq_lens,
            max_seq_len=runner.max_model_len if self.in_graphs else context + rows,
            block_tables=block_tables,
            slot_mappings=runner.block_tables.get_dummy_slot_mappings(batch.num_tokens),
            kv_cache_config=runner.kv_cache_config,
            seq_lens_cpu_upper_bound=batch.seq_lens_cpu_upper_bound + context,
            positions=batch.positions,
            is_prefilling=torch.from_numpy(batch.is_prefilling_np),
            for_cudagraph_capture=self.in_graphs,
        )
        return metadata[self._layer.layer_name]
