"""Verifies a tree by sampling every row as plain decoding would.

vLLM keys its sampling noise on the seed, position and token. So each emitted token is the one that
plain decoding emits for the same seed, and no draft probability is needed.
"""

import numpy as np
import torch
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler

from dflash_kernels.walk_tree import walk_tree
from dflash_plugin.drafting.trees import Trees


class TreeVerifier(RejectionSampler):
    def __init__(self, sampler: Sampler, spec: SpeculativeConfig, trees: Trees) -> None:
        super().__init__(sampler, spec, trees.paths.device)
        self._trees = trees

    def _verify(
        self,
        logits: torch.Tensor,
        draft_logits: None,
        draft_sampled: torch.Tensor,
        pos: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        sampler, trees = self.sampler, self._trees
        settings, requests = sampler.sampling_states, sampler.req_states
        processed = sampler.apply_sampling_params(
            logits, expanded_idx_mapping, idx_mapping, idx_mapping_np, pos, draft_sampled,
            expanded_local_pos, seq_lens_upper_bound_np,
        )  # fmt: skip
        samples = gumbel.gumbel_sample(
            processed, expanded_idx_mapping, settings.temperature.gpu, settings.seeds.gpu, pos,
            apply_temperature=False, is_drafting=False, use_fp64=sampler.use_fp64_gumbel,
        )  # fmt: skip
        emitted = samples.new_empty(len(idx_mapping), trees.nodes + 1)
        num_emitted = cu_num_logits.new_empty(len(idx_mapping))
        walk_tree(
            emitted, num_emitted, trees.paths, samples, pos, cu_num_logits, idx_mapping,
            requests.prefill_len.gpu, requests.draft_tokens, trees.parents,
        )  # fmt: skip

        if sampler.return_sampling_mask or sampler.get_logprobs_dims(idx_mapping_np):
            # vLLM takes output i to have come from row i.
            rows = torch.arange(len(logits), device=logits.device) - expanded_local_pos
            rows += trees.paths[expanded_idx_mapping, expanded_local_pos]
            if processed is not logits:
                processed = processed[rows]
            logits.copy_(logits[rows])
        return processed, emitted, num_emitted
