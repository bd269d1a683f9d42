"""From the block's hidden states to each request's proposal: a tree, a chain or a sample."""

import torch
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from dflash_kernels.dflash.walk_lattice import walk_lattice
from dflash_plugin.engine.propose.candidates import Candidates, count_candidates
from dflash_plugin.engine.propose.dflash.inputs import BlockBuffers
from dflash_plugin.engine.propose.dflash.top_k import DraftHead
from dflash_plugin.engine.propose.source import DraftOutputs
from dflash_plugin.options.schema import Options


class CandidateSelector:
    """It writes into the speculator's `draft_tokens`, and its logits if they are wanted."""

    def __init__(
        self, speculator: DraftModelSpeculator, options: Options, block: BlockBuffers
    ) -> None:
        self._speculator = speculator
        self._depth = options.depth
        self._block = block
        draft = speculator.model
        self._selector = draft.model.candidate_selector
        self.top_k = min(count_candidates(options), draft.head_vocab_size())
        if draft.spec.dflash2:
            self.top_k = draft.spec.dflash2.selector_top_k
        self.head = DraftHead(draft, options.draft_head, self.top_k)
        self._written_ids = None
        if speculator.draft_logits is not None and self._selector is not None:
            shape = (speculator.max_num_reqs, options.depth, self.top_k)
            self._written_ids = torch.zeros(shape, dtype=torch.int64, device=speculator.device)

    def choose(self, hidden: torch.Tensor, num_reqs: int, outputs: DraftOutputs) -> torch.Tensor:
        """`hidden` is [requests * depth, hidden size]. Returns the draft's own first tokens."""
        tokens = self._speculator.draft_tokens[:num_reqs]
        if self._speculator.draft_logits is not None and self._selector is None:
            tokens[:, : self._depth] = self._sample(hidden, num_reqs).view(num_reqs, self._depth)
            return tokens[:, 0]

        as_log_probs = outputs.build_trees is not None and self._selector is None
        ids, scores = self.head.candidates(hidden, as_log_probs)
        ids = ids.view(num_reqs, self._depth, -1)
        scores = scores.view_as(ids)
        if self._selector is not None:
            scores = self._selector(hidden, ids, scores, self._block.ids[:num_reqs, 0])
        if outputs.build_trees is not None:
            cond_probs = scores.exp()[:, :, None] if as_log_probs else scores.softmax(-1)
            idx_mapping = self._block.draft_idx_mapping[:num_reqs]
            outputs.build_trees(tokens, idx_mapping, Candidates(ids, cond_probs))
        elif self._selector is not None:
            self._walk_lattice(tokens, ids, scores)
        else:
            tokens[:, : self._depth] = ids[:, :, 0]
        return ids[:, 0, 0]

    def _walk_lattice(self, tokens: torch.Tensor, ids: torch.Tensor, scores: torch.Tensor) -> None:
        draft_logits = self._speculator.draft_logits
        walk_lattice(
            tokens=tokens,
            scores=scores,
            ids=ids,
            draft_idx_mapping=self._block.draft_idx_mapping[: len(tokens)],
            temperatures=self._speculator.temperature,
            seeds=self._speculator.seeds,
            total_len=self._speculator.req_tokens.total_len,
            draft_logits=None if draft_logits is None else draft_logits.values,
            written_ids=self._written_ids,
        )

    def _sample(self, hidden: torch.Tensor, num_reqs: int) -> torch.Tensor:
        """Draw each token from the draft, and keep its logits for vLLM's rejection sampler."""
        speculator = self._speculator
        steps = torch.arange(self._depth, dtype=torch.int32, device=hidden.device)
        positions = self._block.positions[:num_reqs, :1] + steps  # Of the token before each.
        idx_mapping = self._block.draft_idx_mapping[:num_reqs, None].expand(-1, self._depth)
        return speculator.sample_draft(
            hidden_states=hidden,
            sample_src_positions=positions.flatten(),
            idx_mapping=idx_mapping.flatten(),
            temperature=speculator.temperature,
            seeds=speculator.seeds,
            draft_step=steps.repeat(num_reqs),
            draft_logits=speculator.draft_logits,
            num_steps=self._depth,
        )
