"""The trees of one step, as every kind of layer reads them."""

import torch
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.states import RequestState

from dflash_kernels.tree.lay_out_tree import lay_out_tree
from dflash_plugin.engine.propose.tree_builder import Trees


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
        # [requests]: for the backend's kernel, which serves long prompts. Trees have no context
        # here, so it wastes no time on rows that a tree kernel then writes again.
        self.backend_seq_lens = torch.zeros_like(inputs.seq_lens)
        self.attn_metadata: dict[str, AttentionMetadata] = {}  # By layer, once the target has run.
        self.may_have_trees = True
        self.is_checked = False  # Until then, a layer that cannot serve trees only takes note.

    def lay_out(self, batch: InputBatch) -> None:
        """Call once slots are mapped, since it replaces the positions that they come from."""
        lay_out_tree(
            tree_mask=self.tree_mask,
            positions=batch.positions,
            backend_seq_lens=self.backend_seq_lens,
            query_start_loc=batch.query_start_loc,
            seq_lens=batch.seq_lens,
            idx_mapping=batch.idx_mapping,
            prefill_len=self._req_states.prefill_len.gpu,
            parents=self.parents,
        )
        rows = batch.num_scheduled_tokens.tolist()
        self.may_have_trees = any(1 < count <= self.tree_len for count in rows)

    def expect_any_batch(self) -> None:
        """For a pass that is being recorded, and will be replayed for other batches."""
        self.may_have_trees = True
