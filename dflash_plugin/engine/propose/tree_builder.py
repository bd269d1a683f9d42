"""Each request's tree, from the draft's candidates and from lookup."""

import torch

from dflash_kernels.calibration.calibrate_probs import calibrate_probs
from dflash_kernels.calibration.score_ngram_branches import score_ngram_branches
from dflash_kernels.calibration.state import MAX_NGRAM_BRANCHES, CalibrationState
from dflash_kernels.calibration.update_calibration import update_calibration
from dflash_kernels.tree.build_tree import build_tree
from dflash_kernels.tree.lookup import lookup
from dflash_plugin.engine.propose.token_ids import RequestTokens
from dflash_plugin.options.schema import Options


class Trees:
    """Tree shapes by req_idx. They are chains until a `TreeBuilder` writes them."""

    def __init__(self, max_num_reqs: int, nodes: int, device: torch.device) -> None:
        self.nodes = nodes
        rows = torch.arange(nodes + 1, dtype=torch.int32, device=device).repeat(max_num_reqs, 1)
        self.parents = rows[:, :-1].clone(memory_format=torch.contiguous_format)
        self.paths = rows  # The rows that the last verification accepted.
        self.probs = torch.zeros(max_num_reqs, nodes, device=device)
        self.is_ngram = torch.zeros_like(self.probs, dtype=torch.bool)  # Offered by lookup.
        self.num_ngram_accepted = torch.zeros(
            max_num_reqs, dtype=torch.int32, device=device
        )  # In `paths`.
        self.branching = torch.zeros(max_num_reqs, dtype=torch.bool, device=device)


class TreeBuilder:
    def __init__(
        self,
        trees: Trees,
        req_tokens: RequestTokens,
        options: Options,
        candidates: int,
        is_lattice: bool,
    ) -> None:
        self._trees = trees
        self._req_tokens = req_tokens
        self._options = options
        self.calibration = CalibrationState(
            max_num_reqs=len(req_tokens.total_len),
            nodes=trees.nodes,
            depth=options.depth,
            candidates=candidates,
            is_lattice=is_lattice,
            device=req_tokens.total_len.device,
        )
        self._no_ngrams = torch.full_like(trees.parents, -1, dtype=torch.int64)
        self._no_match_lens = torch.zeros_like(trees.branching, dtype=torch.int64)

    def forget_request(self, req_idx: int) -> None:
        self.calibration.forget_request(req_idx)
        self._trees.probs[req_idx].zero_()

    def build(
        self,
        tokens: torch.Tensor,  # out [requests, nodes]
        draft_idx_mapping: torch.Tensor,  # [requests]: the req_idx, or -1
        ids: torch.Tensor,  # [requests, depth, candidates]
        cond_probs: torch.Tensor,  # [requests, depth, 1 or predecessors, candidates]: probabilities
    ) -> None:
        """With the draft's candidates, lookup adds only its first way."""
        ngram_token_ids, match_lens = (
            self._no_ngrams[None, : len(ids)],
            self._no_match_lens[None, : len(ids)],
        )
        if self._options.lookup:
            ngram_token_ids, match_lens = self._find_ngrams(draft_idx_mapping, num_branches=1)
        calibrated_probs, ngram_probs = self._calibrate(
            draft_idx_mapping, ids, cond_probs, ngram_token_ids[0], match_lens[0]
        )
        self._build_tree(
            tokens, draft_idx_mapping, ids, calibrated_probs, ngram_token_ids[0], ngram_probs, False
        )

    def look_up(self, req_idx: torch.Tensor) -> torch.Tensor:
        """Trees from lookup alone. Returns their tokens."""
        count, probs = len(req_idx), self._trees.probs
        draft_idx_mapping = req_idx.long()
        ngram_token_ids, match_lens = self._find_ngrams(draft_idx_mapping, MAX_NGRAM_BRANCHES)
        no_ids, no_probs = draft_idx_mapping.new_empty(count, 0, 1), probs.new_empty(count, 0, 1, 1)
        _, ngram_probs = self._calibrate(
            draft_idx_mapping, no_ids, no_probs, ngram_token_ids[0], match_lens[0]
        )
        ids = draft_idx_mapping.new_empty(count, self._trees.nodes, MAX_NGRAM_BRANCHES)
        cond_probs = probs.new_empty(
            count, self._trees.nodes, MAX_NGRAM_BRANCHES, MAX_NGRAM_BRANCHES
        )
        score_ngram_branches(
            ids,
            cond_probs,
            self.calibration,
            draft_idx_mapping,
            ngram_token_ids,
            match_lens,
            self._req_tokens.temperatures,
        )
        tokens = draft_idx_mapping.new_full((count, self._trees.nodes), -1)
        self._build_tree(
            tokens, draft_idx_mapping, ids, cond_probs, ngram_token_ids[0], ngram_probs, True
        )
        return tokens

    def _find_ngrams(
        self, draft_idx_mapping: torch.Tensor, num_branches: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        ngram_token_ids = draft_idx_mapping.new_empty(
            num_branches, len(draft_idx_mapping), self._trees.nodes
        )
        match_lens = draft_idx_mapping.new_empty(num_branches, len(draft_idx_mapping))
        req_tokens = self._req_tokens
        lookup(
            ngram_token_ids,
            match_lens,
            draft_idx_mapping,
            req_tokens.all_token_ids,
            req_tokens.total_len,
            req_tokens.vocab_size,
        )
        return ngram_token_ids, match_lens

    def _calibrate(
        self,
        draft_idx_mapping: torch.Tensor,
        ids: torch.Tensor,
        cond_probs: torch.Tensor,
        ngram_token_ids: torch.Tensor,
        match_lens: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Settles the last step's bets. Returns the calibrated chances of edges and of copies."""
        req_tokens = self._req_tokens
        update_calibration(
            self.calibration, draft_idx_mapping, req_tokens.all_token_ids, req_tokens.total_len
        )
        calibrated_probs = torch.empty(
            cond_probs.shape, dtype=torch.float32, device=cond_probs.device
        )
        ngram_probs = torch.empty(
            ngram_token_ids.shape, dtype=torch.float32, device=cond_probs.device
        )
        calibrate_probs(
            calibrated_probs=calibrated_probs,
            ngram_probs=ngram_probs,
            calibration=self.calibration,
            draft_idx_mapping=draft_idx_mapping,
            ids=ids,
            cond_probs=cond_probs,
            ngram_token_ids=ngram_token_ids,
            match_lens=match_lens,
            total_len=req_tokens.total_len,
            temperatures=req_tokens.temperatures,
        )
        return calibrated_probs, ngram_probs

    def _build_tree(
        self,
        tokens: torch.Tensor,
        draft_idx_mapping: torch.Tensor,
        ids: torch.Tensor,
        calibrated_probs: torch.Tensor,
        ngram_token_ids: torch.Tensor,
        ngram_probs: torch.Tensor,
        ids_are_ngrams: bool,
    ) -> None:
        build_tree(
            tokens=tokens,
            parents=self._trees.parents,
            probs=self._trees.probs,
            is_ngram=self._trees.is_ngram,
            draft_idx_mapping=draft_idx_mapping,
            branching=self._trees.branching,
            ids=ids,
            cond_probs=calibrated_probs.expand(-1, -1, ids.shape[2], -1),
            ngram_token_ids=ngram_token_ids,
            ngram_probs=ngram_probs,
            p_min=self._options.p_min,
            n_min=self._options.n_min,
            ids_are_ngrams=ids_are_ngrams,
        )
