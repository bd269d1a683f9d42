"""The trees of one step, as every kind of layer reads them."""

from typing import NamedTuple

import torch
from vllm.v1.attention.backend import AttentionMetadata, CommonAttentionMetadata
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from dflash_kernels.limits import MIN_TREE_ROWS
from dflash_kernels.tree.lay_out_tree import lay_out_tree
from dflash_plugin.engine.propose.tree_builder import Trees


class StepTrees(NamedTuple):
    """What the host knows of a step's trees."""

    max_rows: int
    num_reqs: int
    end_token: int  # No tree has a row here or after it.
    has_prompts: bool  # Longer than a tree.

    @property
    def may_branch(self) -> bool:
        """If not, the backend's own kernel is all that the step needs."""
        return self.max_rows >= MIN_TREE_ROWS


class TreeBatch:
    """Fixed buffers, filled once in each step. A request of up to `tree_len` rows is a tree.

    A short prompt is a tree too, with one child to each node.
    """

    def __init__(self, trees: Trees, inputs: InputBuffers, req_states: RequestState) -> None:
        self._req_states = req_states
        self.tree_len = trees.nodes + 1
        self.parents = trees.parents  # [max_num_reqs, nodes]
        self.paths = trees.paths  # [max_num_reqs, tree_len]: the accepted rows, once sampled
        self.positions = inputs.positions  # [tokens]: the root's position plus the row's depth
        # [tokens, tree_len]: the row itself and its ancestors. Any mask will do for a capture.
        self.tree_mask = self.positions.new_ones(
            (len(self.positions), self.tree_len), dtype=torch.uint8
        )
        # [requests]: trees have no context here, so a backend that serves the step's prompts
        # wastes no time on rows that `tree_attention` then writes again.
        self._fused_seq_lens = torch.zeros_like(inputs.seq_lens)
        self._split_seq_lens = torch.zeros_like(inputs.seq_lens)  # As `merge_tree` needs them.
        self._is_laid_out = False
        self.attn_metadata: dict[str, AttentionMetadata] = {}  # By layer, once the target has run.
        self.may_branch = True
        self.is_checked = False  # Until then, a layer that cannot serve trees only takes note.

    def lay_out(self, batch: InputBatch) -> None:
        """Call once slots are mapped, since it replaces the positions that they come from."""
        if batch.num_tokens == batch.num_reqs:  # A lone row is its own root, and sees itself.
            self._is_laid_out = self.may_branch = False
            return
        lay_out_tree(
            tree_mask=self.tree_mask,
            positions=batch.positions,
            backend_seq_lens=self._fused_seq_lens,
            split_seq_lens=self._split_seq_lens,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            idx_mapping=batch.idx_mapping,
            prefill_len=self._req_states.prefill_len.gpu,
            parents=self.parents,
        )
        self._is_laid_out = True
        rows = batch.num_scheduled_tokens.tolist()
        trees = [i for i, count in enumerate(rows) if MIN_TREE_ROWS <= count <= self.tree_len]
        self.may_branch = bool(trees)
        self._beside_prompts = StepTrees(
            max_rows=max((rows[i] for i in trees), default=1),
            num_reqs=len(trees) or 1,
            end_token=sum(rows[: trees[-1] + 1]) if trees else 0,
            has_prompts=True,
        )

    def expect_any_batch(self) -> None:
        """For a pass that is being recorded, and will be replayed for other batches."""
        self._is_laid_out = False

    def trees_in(self, batch: CommonAttentionMetadata) -> StepTrees:
        """With no prompt in it, a graph's batch gives what its capture gave."""
        has_prompts = batch.max_query_len > self.tree_len
        if has_prompts and self._is_laid_out:
            return self._beside_prompts
        max_rows = min(batch.max_query_len, self.tree_len)
        return StepTrees(max_rows, batch.num_reqs, batch.num_actual_tokens, has_prompts)

    def lengths_for_backend(self, seq_lens: torch.Tensor, is_split: bool) -> torch.Tensor:
        """What a backend's own kernel gets in the place of `seq_lens`, at a fixed address."""
        lengths = (self._split_seq_lens if is_split else self._fused_seq_lens)[: len(seq_lens)]
        return lengths if self._is_laid_out else lengths.copy_(seq_lens)
