"""Trees and chains on Gated DeltaNet layers, with one recurrent state for each request.

vLLM's metadata says which requests are verified. Prompts keep its own code, and on a GPU so does a
step with no proposal.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_kernels.gdn.commit_states import Accepted, commit_states
from dflash_kernels.gdn.records import MIN_TILE, GDNCaches, Records, TreeRows
from dflash_kernels.gdn.tree_conv import tree_conv
from dflash_kernels.gdn.tree_delta import Gating, tree_delta
from dflash_kernels.limits import MAX_GDN_ROWS
from dflash_plugin.engine.compat.gdn import (
    decode_plainly_without_drafts,
    gather_one_state,
    keep_one_state,
    replace_gdn_core,
    run_gdn_core,
)
from dflash_plugin.engine.compat.kv_cache import groups_of
from dflash_plugin.engine.config.resolved import is_gpu_path, options_of
from dflash_plugin.engine.config.token_limits import count_recorded_rows
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.verify.layer_probe import LayerProbe
from dflash_plugin.engine.verify.tree_batch import TreeBatch


def _windows_of(layer: QwenGatedDeltaNetAttention) -> torch.Tensor:
    """[states, past inputs, channels]"""
    windows = layer.kv_cache[0]
    return windows.mT if is_conv_state_dim_first() else windows


class _TreeCore:
    """Takes the place of one layer's convolution and recurrence."""

    def __init__(
        self,
        layer: QwenGatedDeltaNetAttention,
        tree: TreeBatch,
        records: Records,
        queries: torch.Tensor,
        rows_to_compile: list[int],
    ) -> None:
        self._rows_to_compile = rows_to_compile  # All the layers share the list.
        self._layer = layer
        self._tree = tree
        self._records = records
        self._queries = queries

    def __call__(
        self, mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor
    ) -> None:
        layer = self._layer
        batch = (get_forward_context().attn_metadata or {}).get(layer.prefix)
        if batch is None or not batch.num_spec_decodes:
            return run_gdn_core(layer, mixed_qkv, b, a, core_attn_out)
        if batch.num_prefills:
            self._run_prompts(batch, mixed_qkv, b, a, core_attn_out)

        trees = TreeRows(
            start_loc=batch.spec_query_start_loc,
            batch_rows=batch.spec_token_indx.int(),  # It is wider beside prompts.
            state_indices=batch.spec_state_indices_tensor[:, 0],
            tree_mask=self._tree.tree_mask,
            max_rows=min(
                batch.uniform_spec_sequence_length or self._tree.tree_len, self._tree.tree_len
            ),
        )
        while self._rows_to_compile:  # Verifying writes no state, so it may be repeated.
            larger = trees.with_tile_for(self._rows_to_compile.pop())
            self._verify(larger, mixed_qkv, b, a, core_attn_out)
        self._verify(trees, mixed_qkv, b, a, core_attn_out)

    def _verify(
        self,
        trees: TreeRows,
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        layer = self._layer
        tree_conv(
            queries=self._queries,
            records=self._records,
            x=mixed_qkv,
            weight=layer.conv1d.weight.flatten(1),
            windows=_windows_of(layer),
            trees=trees,
        )
        tree_delta(
            out=out,
            records=self._records,
            queries=self._queries,
            gating=Gating(a, b, layer.A_log, layer.dt_bias, layer.beta_scale),
            states=layer.kv_cache[1],
            trees=trees,
        )

    def _run_prompts(
        self,
        batch: GDNAttentionMetadata,
        mixed_qkv: torch.Tensor,
        b: torch.Tensor,
        a: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        """vLLM's own code sees them as a batch of their own."""
        metadata, rows = get_forward_context().attn_metadata, batch.non_spec_token_indx
        metadata[self._layer.prefix] = replace(
            batch,
            num_actual_tokens=len(rows),
            num_spec_decodes=0,
            num_spec_decode_tokens=0,
            spec_sequence_masks=None,
        )
        result = out.new_empty(len(rows), *out.shape[1:])
        mixed_qkv, b, a = (x.index_select(0, rows) for x in (mixed_qkv, b, a))
        run_gdn_core(self._layer, mixed_qkv, b, a, result)
        metadata[self._layer.prefix] = batch
        out.index_copy_(0, rows, result)


class GDNLayers:
    serves_chains: ClassVar[bool] = True
    nbytes = 0

    def __init__(self, layers: Sequence[QwenGatedDeltaNetAttention], tree: TreeBatch) -> None:
        self._layers = layers
        self._tree = tree
        self._cores: list[Callable[..., None]] = []  # What each layer runs now.
        self._rows_to_compile: list[int] = []

    @staticmethod
    def serves(layer: AttentionLayerBase) -> bool:
        return type(layer) is QwenGatedDeltaNetAttention

    def unsupported(self, config: VllmConfig) -> str | None:
        if not options_of(config.speculative_config).one_state:
            return "one_state is off, so the recurrent layers keep a state for each draft token"
        return None

    def prepare(self, runner: GPUModelRunner) -> None:
        first, capacity = self._layers[0], count_recorded_rows(runner.vllm_config)
        self._records = Records.allocate(
            layers=len(self._layers),
            capacity=capacity,
            keys=(first.num_k_heads // first.tp_size, first.head_k_dim),
            values=(first.num_v_heads // first.tp_size, first.head_v_dim),
            dtype=runner.dtype,
            device=runner.device,
        )
        self._queries = torch.empty_like(self._records.keys[0])
        self.nbytes = sum(tensor.nbytes for tensor in (*self._records, self._queries))
        self._all_requests = torch.arange(runner.max_num_reqs, device=runner.device)
        keep_one_state(runner, self._layers)
        logger.info_once(
            f"dflash-plugin keeps one recurrent state for each request. A step verifies up to "
            f"{capacity} rows, whose records take {self.nbytes / 2**20:.0f} MiB."
        )

    def attach(self) -> None:
        self._cores = [
            _TreeCore(
                layer,
                self._tree,
                self._records.of_layer(index),
                self._queries,
                self._rows_to_compile,
            )
            for index, layer in enumerate(self._layers)
        ]
        for layer, core in zip(self._layers, self._cores, strict=True):
            replace_gdn_core(layer, core)

    def detach(self) -> None:
        """vLLM's own code can then run prompts, but has no room to verify drafts."""
        self._cores = [partial(run_gdn_core, layer) for layer in self._layers]
        for layer in self._layers:
            replace_gdn_core(layer, None)

    def watch(self, probe: LayerProbe, slot_mapping: torch.Tensor) -> None:
        def run(
            name: str,
            core: Callable[..., None],
            mixed_qkv: torch.Tensor,
            b: torch.Tensor,
            a: torch.Tensor,
            core_attn_out: torch.Tensor,
        ) -> None:
            def attend() -> torch.Tensor:
                core(mixed_qkv, b, a, core_attn_out)
                return core_attn_out

            probe.run(name, [mixed_qkv, b, a], [], attend)

        for layer, core in zip(self._layers, self._cores, strict=True):
            replace_gdn_core(layer, partial(run, layer.prefix, core))

    def bind(self, runner: GPUModelRunner) -> None:
        groups = groups_of([layer.prefix for layer in self._layers], runner.kv_cache_config)
        self._kv_block_size = runner.kv_cache_config.kv_cache_groups[groups[0]].block_size
        self._caches = GDNCaches(
            windows=[_windows_of(layer) for layer in self._layers],
            states=[layer.kv_cache[1] for layer in self._layers],
            groups=groups,
        )
        for group in (each for index in set(groups) for each in runner.attn_groups[index]):
            gather_one_state(group.get_metadata_builder(0))
            if is_gpu_path():  # On the CPU, ours are the faster kernels for one row too.
                decode_plainly_without_drafts(group.get_metadata_builder(0))

    def warm_up(self, runner: GPUModelRunner) -> None:
        """The check of trees then runs each larger tile too, on a real step's tensors."""
        tree_len = self._tree.tree_len
        self._rows_to_compile += {min(rows, tree_len) for rows in (2 * MIN_TILE, MAX_GDN_ROWS)}

    def commit(
        self, batch: InputBatch, slot_mapping: torch.Tensor, num_sampled: torch.Tensor
    ) -> None:
        metadata = self._tree.attn_metadata[self._layers[0].prefix]
        if not metadata.num_spec_decodes:
            return
        requests = self._all_requests[: metadata.num_spec_decodes]
        if metadata.num_prefills:
            chosen = metadata.spec_sequence_masks_cpu.nonzero().flatten().tolist()
            requests = async_tensor_h2d(chosen, requests.device, requests.dtype)
        accepted = Accepted(
            start_loc=metadata.spec_query_start_loc,
            requests=requests,
            query_start_loc=batch.query_start_loc,
            idx_mapping=batch.idx_mapping,
            num_sampled=num_sampled,
            paths=self._tree.paths,
        )
        commit_states(
            caches=self._caches,
            records=self._records,
            accepted=accepted,
            slot_mapping=slot_mapping,
            kv_block_size=self._kv_block_size,
        )
