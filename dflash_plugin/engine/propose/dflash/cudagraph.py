"""The draft's CUDA graphs. Each stores the step's context, refreshes its metadata, and drafts."""

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.dflash.inputs import BlockLayout
from dflash_plugin.engine.propose.dflash.model import DFlashDraft


class DraftGraphs(CudaGraphManager):
    """vLLM's manager, with the fixed buffer from which a graph reads the aux hidden states."""

    def __init__(
        self,
        config: VllmConfig,
        target_mode: CUDAGraphMode,
        draft: DFlashDraft,
        layout: BlockLayout,
    ) -> None:
        is_wanted = target_mode.decode_mode() == CUDAGraphMode.FULL
        if is_wanted and not layout.supports_graphs:
            logger.warning(
                "dflash-plugin drafts eagerly: its attention backend cannot be captured."
            )
        is_on = is_wanted and layout.supports_graphs
        block_rows = config.speculative_config.speculator_config.num_query_tokens
        super().__init__(
            config,
            draft.device,
            CUDAGraphMode.FULL_DECODE_ONLY if is_on else CUDAGraphMode.NONE,
            decode_query_lens={block_rows: config.scheduler_config.max_num_seqs},
        )
        query_len = config.speculative_config.num_speculative_tokens + 1
        self._max_reqs_by_query_len = config.get_decode_cudagraph_query_lens(query_len)
        sizes = config.compilation_config.decode_cudagraph_capture_request_sizes if is_on else None
        rows = max(map(self.count_context_rows, sizes or ()), default=0)
        # Rows beyond a step's own still follow an earlier step's paths, by up to a tree's length.
        self.features = torch.zeros(
            rows + query_len,
            len(draft.spec.aux_layer_ids or ()) * draft.spec.aux_hidden_size,
            dtype=config.model_config.dtype,
            device=draft.device,
        )

    def count_context_rows(self, num_reqs: int) -> int:
        """The target's rows that the graph for `num_reqs` stores: a whole verification's."""
        query_lens = [
            query_len for query_len, most in self._max_reqs_by_query_len.items() if most >= num_reqs
        ]
        max_tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
        return min(num_reqs * max(query_lens, default=1), max_tokens)
