"""Verifies a tree by sampling every row as plain decoding would.

vLLM keys its sampling noise on the seed, position and token. So each sampled token is the one that
plain decoding samples for the same seed, and no draft probability is needed.
"""

import numpy as np
import torch
from typing_extensions import override
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.sample import gumbel
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import RejectionSampler
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler

from dflash_kernels.tree.walk_tree import walk_tree
from dflash_plugin.engine.compat.runner import SamplerHooks
from dflash_plugin.engine.config.resolved import options_of, sample_methods_of
from dflash_plugin.engine.propose.tree_builder import Trees
from dflash_plugin.engine.scheduler.grammar import pack_nodes
from dflash_plugin.engine.verify.logits_processors import on_paths

_GATHERED_ROWS = 64


def needs_vllm_sampler(original: RejectionSampler, spec: SpeculativeConfig) -> bool:
    """Whether the settings ask for something other than the target's own samples."""
    return (
        type(original) is not RejectionSampler
        or original.watermark_key is not None
        or original.sampler.trace_replay_state is not None
        or sample_methods_of(spec).need_vllm_sampler(options_of(spec))
    )


def gather_in_place(logits: torch.Tensor, rows: torch.Tensor) -> None:
    """Row i becomes row `rows[i]`, which is never an earlier one.

    A whole copy would raise the step's peak memory, which vLLM takes from the KV cache.
    """
    for first in range(0, len(logits), _GATHERED_ROWS):
        chunk = slice(first, first + _GATHERED_ROWS)
        logits[chunk] = logits[rows[chunk]]


class TreeSampler(SamplerHooks, RejectionSampler):
    def __init__(
        self, sampler: Sampler, spec: SpeculativeConfig, trees: Trees, may_branch: bool
    ) -> None:
        super().__init__(sampler, spec, trees.paths.device)
        self._trees = trees
        self._processing = on_paths(sampler, trees.parents) if may_branch else sampler

    def verify(
        self,
        logits: torch.Tensor,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        cu_num_logits: torch.Tensor,
        idx_mapping: torch.Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: torch.Tensor,
        expanded_local_pos: torch.Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        sampler, trees = self.sampler, self._trees
        processed = self._processing.apply_sampling_params(
            logits,
            expanded_idx_mapping,
            idx_mapping,
            idx_mapping_np,
            positions,
            input_ids,
            expanded_local_pos,
            seq_lens_upper_bound_np,
        )
        samples = gumbel.gumbel_sample(
            processed,
            expanded_idx_mapping,
            sampler.sampling_states.temperature.gpu,
            sampler.sampling_states.seeds.gpu,
            positions,
            apply_temperature=False,
            is_drafting=False,
            use_fp64=sampler.use_fp64_gumbel,
        )
        sampled = samples.new_empty(len(idx_mapping), trees.nodes + 1)
        num_sampled = cu_num_logits.new_empty(len(idx_mapping))
        walk_tree(
            sampled=sampled,
            num_sampled=num_sampled,
            paths=trees.paths,
            num_ngram_accepted=trees.num_ngram_accepted,
            depths=trees.depths,
            samples=samples,
            positions=positions,
            cu_num_logits=cu_num_logits,
            idx_mapping=idx_mapping,
            prefill_len=sampler.req_states.prefill_len.gpu,
            tokens=sampler.req_states.draft_tokens,
            parents=trees.parents,
            sources=trees.sources,
        )

        if sampler.return_sampling_mask or sampler.get_logprobs_dims(idx_mapping_np):
            # vLLM takes output i to have come from row i.
            roots = torch.arange(len(logits), device=logits.device) - expanded_local_pos
            rows = roots + trees.paths[expanded_idx_mapping, expanded_local_pos]
            gather_in_place(logits, rows)
            if processed is not logits:
                gather_in_place(processed, rows)
        return processed, sampled, num_sampled


class TreeDraftsHandler(DraftTokensHandler):
    """Sends the scheduler each node's parent with its token, for `grammar.py`."""

    def __init__(self, trees: Trees) -> None:
        super().__init__(trees.parents.device)
        self._trees = trees

    @override
    def set_draft_tokens(self, input_batch: InputBatch, draft_tokens: torch.Tensor) -> None:
        if input_batch.has_structured_output_reqs:  # Or vLLM sends only their number.
            parents = self._trees.parents[input_batch.idx_mapping, : draft_tokens.shape[1]]
            draft_tokens = pack_nodes(draft_tokens, parents)
        super().set_draft_tokens(input_batch, draft_tokens)
