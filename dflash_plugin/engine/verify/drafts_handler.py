"""Sends the scheduler each node's parent with its token, for `grammars.py`."""

import torch
from typing_extensions import override
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler

from dflash_plugin.engine.propose.tree_builder import Trees
from dflash_plugin.engine.scheduler.grammar import pack_nodes


class TreeDraftsHandler(DraftTokensHandler):
    def __init__(self, trees: Trees) -> None:
        super().__init__(trees.parents.device)
        self._trees = trees

    @override
    def set_draft_tokens(self, input_batch: InputBatch, draft_tokens: torch.Tensor) -> None:
        if input_batch.has_structured_output_reqs:  # Or vLLM sends only their number.
            parents = self._trees.parents[input_batch.idx_mapping, : draft_tokens.shape[1]]
            draft_tokens = pack_nodes(draft_tokens, parents)
        super().set_draft_tokens(input_batch, draft_tokens)
