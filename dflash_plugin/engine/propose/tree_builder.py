"""Each request's tree, from the draft's candidates and from lookup."""

from typing import NamedTuple

import torch

from dflash_kernels.calibration.calibrate_probs import calibrate_probs
from dflash_kernels.calibration.score_ngram_branches import score_ngram_branches
from dflash_kernels.calibration.state import CHAIN, MAX_NGRAM_BRANCHES, CalibrationState
from dflash_kernels.calibration.update_calibration import update_calibration
from dflash_kernels.tree.build_tree import build_tree
from dflash_kernels.tree.lookup import lookup
from dflash_plugin.engine.propose.candidates import Candidates
from dflash_plugin.engine.propose.noise import SharedNoise
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.options.schema import Options


class Trees:
    """Tree shapes by req_idx. They are chains until a `TreeBuilder` writes them."""

    def __init__(self, max_num_reqs: int, nodes: int, device: torch.device) -> None:
        self.nodes = nodes
        with device:
            # The rows that the last verification accepted, and how many of them lookup offered.
            self.paths = torch.arange(nodes + 1, dtype=torch.int32).repeat(max_num_reqs, 1)
            self.num_ngram_accepted = torch.zeros(max_num_reqs, dtype=torch.int32)
            self.parents = torch.arange(nodes, dtype=torch.int32).repeat(max_num_reqs, 1)
            self.probs = torch.zeros(max_num_reqs, nodes)
            self.is_ngram = torch.zeros(max_num_reqs, nodes, dtype=torch.bool)
            self.branching = torch.zeros(max_num_reqs, dtype=torch.bool)


class _Ngrams(NamedTuple):
    token_ids: torch.Tensor  # [branches, num_reqs, nodes]
    match_lens: torch.Tensor  # [branches, num_reqs]


class TreeBuilder:
    """Each `idx_mapping` holds a req_idx for each request, or -1 for one that gets no tree."""

    def __init__(
        self,
        trees: Trees,
        req_tokens: RequestTokens,
        options: Options,
        top_k: int,
        form: int,
        uses_fp64_noise: bool = False,
    ) -> None:
        self._trees = trees
        self._req_tokens = req_tokens
        self._options = options
        self.noise = SharedNoise(req_tokens, top_k, uses_fp64_noise)
        if not options.shared_noise or top_k == 1:
            self.noise.turn_off()
        max_num_reqs, nodes = trees.parents.shape
        with trees.parents.device:
            self.calibration = CalibrationState.allocate(
                max_num_reqs, nodes, options.depth, top_k, form
            )
            self._no_token_ids = torch.full((1, max_num_reqs, nodes), -1)
            self._no_match_lens = torch.zeros(1, max_num_reqs, dtype=torch.int64)

    def forget_request(self, req_idx: int) -> None:
        self.calibration.forget_request(req_idx)
        self.noise.state.forget_request(req_idx)
        self._trees.probs[req_idx].zero_()

    def reset(self) -> None:
        self.calibration.reset()
        self.noise.state.reset()

    def build(self, tokens: torch.Tensor, idx_mapping: torch.Tensor, drafted: Candidates) -> None:
        """Writes `tokens` [num_reqs, nodes]. Beside a draft, lookup adds only its best match."""
        if self._options.lookup:
            ngrams = self._find_ngrams(idx_mapping, num_branches=1)
        else:
            count = len(idx_mapping)
            ngrams = _Ngrams(self._no_token_ids[:, :count], self._no_match_lens[:, :count])
        self.noise.share(idx_mapping, drafted)
        drafted, ngram_probs = self._calibrate(idx_mapping, drafted, ngrams)
        self._build_tree(tokens, idx_mapping, drafted, ngrams, ngram_probs, ids_are_ngrams=False)

    def look_up(self, idx_mapping: torch.Tensor) -> torch.Tensor:
        """Trees from lookup alone. Returns their tokens."""
        idx_mapping = idx_mapping.long()
        ngrams = self._find_ngrams(idx_mapping, MAX_NGRAM_BRANCHES)
        nothing = self._empty_lattice(idx_mapping, depth=0, top_k=1)
        _, ngram_probs = self._calibrate(idx_mapping, nothing, ngrams)
        branches = self._empty_lattice(idx_mapping, self._trees.nodes, MAX_NGRAM_BRANCHES)
        score_ngram_branches(
            ids=branches.token_ids,
            cond_probs=branches.probs,
            calibration=self.calibration,
            draft_idx_mapping=idx_mapping,
            ngram_token_ids=ngrams.token_ids,
            match_lens=ngrams.match_lens,
            temperatures=self._req_tokens.temperatures,
        )
        tokens = idx_mapping.new_full(ngram_probs.shape, -1)
        self._build_tree(tokens, idx_mapping, branches, ngrams, ngram_probs, ids_are_ngrams=True)
        return tokens

    def _empty_lattice(self, idx_mapping: torch.Tensor, depth: int, top_k: int) -> Candidates:
        size = (len(idx_mapping), depth, top_k)
        return Candidates(idx_mapping.new_empty(size), self._trees.probs.new_empty(*size, top_k))

    def _find_ngrams(self, idx_mapping: torch.Tensor, num_branches: int) -> _Ngrams:
        size = (num_branches, len(idx_mapping))
        ngrams = _Ngrams(
            idx_mapping.new_empty(*size, self._trees.nodes), idx_mapping.new_empty(size)
        )
        lookup(
            ngram_token_ids=ngrams.token_ids,
            match_lens=ngrams.match_lens,
            draft_idx_mapping=idx_mapping,
            all_token_ids=self._req_tokens.all_token_ids,
            total_len=self._req_tokens.total_len,
            vocab_size=self._req_tokens.vocab_size,
        )
        return ngrams

    def _calibrate(
        self, idx_mapping: torch.Tensor, drafted: Candidates, ngrams: _Ngrams
    ) -> tuple[Candidates, torch.Tensor]:
        """Learns from the last step, and then rates the candidates and lookup's best match."""
        update_calibration(
            calibration=self.calibration,
            draft_idx_mapping=idx_mapping,
            all_token_ids=self._req_tokens.all_token_ids,
            total_len=self._req_tokens.total_len,
        )
        probs = self._trees.probs.new_empty(drafted.probs.shape)
        ngram_probs = probs.new_empty(ngrams.token_ids.shape[1:])
        calibrate_probs(
            calibrated_probs=probs,
            ngram_probs=ngram_probs,
            calibration=self.calibration,
            draft_idx_mapping=idx_mapping,
            ids=drafted.token_ids,
            cond_probs=drafted.probs,
            ngram_token_ids=ngrams.token_ids[0],
            match_lens=ngrams.match_lens[0],
            total_len=self._req_tokens.total_len,
            temperatures=self._req_tokens.temperatures,
        )
        return Candidates(drafted.token_ids, probs), ngram_probs

    def _build_tree(
        self,
        tokens: torch.Tensor,
        idx_mapping: torch.Tensor,
        candidates: Candidates,
        ngrams: _Ngrams,
        ngram_probs: torch.Tensor,
        ids_are_ngrams: bool,
    ) -> None:
        build_tree(
            tokens=tokens,
            parents=self._trees.parents,
            probs=self._trees.probs,
            is_ngram=self._trees.is_ngram,
            draft_idx_mapping=idx_mapping,
            branching=self._trees.branching,
            ids=candidates.token_ids,
            cond_probs=candidates.probs.expand(-1, -1, candidates.token_ids.shape[2], -1),
            ngram_token_ids=ngrams.token_ids[0],
            ngram_probs=ngram_probs,
            p_min=self._options.p_min,
            n_min=self._options.n_min,
            ids_are_ngrams=ids_are_ngrams,
            is_chain=self.calibration.form == CHAIN and not ids_are_ngrams,
        )
