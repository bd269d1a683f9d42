"""Looks up each text's ending in that text, in its prediction and in the history."""

import torch

from dflash_kernels.matches.branches import MAX_BRANCHES, Branches
from dflash_kernels.matches.history import NUM_MATCHES
from dflash_kernels.matches.lookup import MAX_OWN_MATCHES, lookup
from dflash_kernels.matches.merge_matches import merge_matches
from dflash_kernels.matches.search_history import search_history
from dflash_kernels.matches.search_prediction import search_prediction
from dflash_kernels.tree.build_tree import MAX_CHILDREN
from dflash_plugin.engine.propose.history import History
from dflash_plugin.engine.propose.predictions import Predictions
from dflash_plugin.engine.propose.request_tokens import RequestTokens


class Lookup:
    def __init__(
        self, req_tokens: RequestTokens, nodes: int, top_k: int, has_history: bool
    ) -> None:
        self._req_tokens, self._nodes = req_tokens, nodes
        total_len = req_tokens.total_len
        self.predictions = Predictions(req_tokens)
        self.history = History(len(total_len), total_len.device) if has_history else None
        wanted = MAX_BRANCHES if has_history else MAX_OWN_MATCHES
        self.num_branches = min(wanted, MAX_CHILDREN - top_k)

    def find(self, idx_mapping: torch.Tensor, num_own: int) -> Branches:
        """Each of the `num_own` matches in a request's own text takes a pass over it."""
        size = (1 + num_own + (NUM_MATCHES if self.history else 0), len(idx_mapping))
        token_ids, match_lens = (
            idx_mapping.new_empty(*size, self._nodes),
            idx_mapping.new_empty(size),
        )
        texts = dict(
            draft_idx_mapping=idx_mapping,
            all_token_ids=self._req_tokens.all_token_ids,
            total_len=self._req_tokens.total_len,
        )
        search_prediction(
            ngram_token_ids=token_ids[0],
            match_lens=match_lens[0],
            cursors=self.predictions.cursors,
            spans=self.predictions.spans,
            predicted_ids=self.predictions.token_ids,
            **texts,
        )
        lookup(
            ngram_token_ids=token_ids[1 : 1 + num_own],
            match_lens=match_lens[1 : 1 + num_own],
            vocab_size=self._req_tokens.vocab_size,
            **texts,
        )
        if self.history:
            search_history(
                ngram_token_ids=token_ids[1 + num_own :],
                match_lens=match_lens[1 + num_own :],
                history=self.history.state,
                **texts,
            )
        branches = Branches.like(idx_mapping, len(idx_mapping), self.num_branches, self._nodes)
        merge_matches(
            branches=branches, ngram_token_ids=token_ids, match_lens=match_lens, num_own=num_own
        )
        return branches
