"""CUDA graphs that build trees where no graph of ours runs a draft: for lookup, or vLLM's draft."""

from collections.abc import Callable
from functools import partial

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

from dflash_plugin.engine.propose.tree_builder import Trees


class TreeGraphs(CudaGraphManager):
    def __init__(
        self,
        config: VllmConfig,
        target_mode: CUDAGraphMode,
        trees: Trees,
        build: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        """`build` takes each request's req_idx, or -1, and returns the trees' tokens."""
        max_num_reqs, device = len(trees.parents), trees.parents.device
        is_on = target_mode.decode_mode() == CUDAGraphMode.FULL
        # Padding costs each kernel one load, so a few sizes are enough.
        sizes = {min(4**power, max_num_reqs) for power in range(max_num_reqs.bit_length())}
        super().__init__(
            config,
            device,
            CUDAGraphMode.FULL_DECODE_ONLY if is_on else CUDAGraphMode.NONE,
            decode_query_lens={1: max_num_reqs},
            decode_request_sizes=sorted(sizes),
        )
        self._build = build
        self._idx_mapping = torch.full((max_num_reqs,), -1, device=device)
        self._tokens = torch.full((max_num_reqs, trees.nodes), -1, device=device)

    def build(self, idx_mapping: torch.Tensor) -> torch.Tensor:
        """The tokens last until the next call."""
        num_reqs = len(idx_mapping)
        graph = self.dispatch(num_reqs, num_reqs, uniform_token_count=1, num_active_loras=0)
        if graph.cg_mode != CUDAGraphMode.FULL:
            return self._build(idx_mapping)
        self._idx_mapping[:num_reqs].copy_(idx_mapping)
        self.run_fullgraph(graph)
        return self._tokens[:num_reqs]

    def _run(self, num_reqs: int, mode: CUDAGraphMode) -> None:
        self._tokens[:num_reqs].copy_(self._build(self._idx_mapping[:num_reqs]))
        self._idx_mapping.fill_(-1)  # The next batch may be smaller.

    def capture_all(self) -> None:
        if self.needs_capture():
            self.capture(lambda shape: partial(self._run, shape.num_reqs), "Capturing trees")
