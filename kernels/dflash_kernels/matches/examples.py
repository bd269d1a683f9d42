"""Valid random arguments for the kernels of lookup, and for those that read its branches."""

import torch

from dflash_kernels.calibration.state import (
    CHAIN,
    INDEPENDENT,
    LATTICE,
    MAX_COUNT,
    CalibrationState,
)
from dflash_kernels.examples import Arguments, Examples
from dflash_kernels.matches.branches import MAX_BRANCHES, UNIT, Branches
from dflash_kernels.matches.history import CONTEXT, NUM_MATCHES, HistoryState
from dflash_kernels.matches.index_history import index_history
from dflash_kernels.matches.lookup import MAX_MATCH, MAX_OWN_MATCHES
from dflash_kernels.matches.merge_matches import merge_matches

_SCOPES = (5, 2**61 + 9)


class MatchExamples(Examples):
    def lookup(self) -> Arguments:
        s = self.shape
        length = s.context * self._vary(1, 9)
        all_token_ids = self._below(self._vary(500, 1, 2, 5), self.max_num_reqs, length).int()
        total_len = [self._vary(length, 1, length // 2) for _ in range(self.max_num_reqs)]
        num_branches = self._vary(MAX_OWN_MATCHES, MAX_OWN_MATCHES, 1)
        return dict(
            ngram_token_ids=self._below(9, num_branches, s.requests, s.nodes),
            match_lens=self._below(9, num_branches, s.requests),
            draft_idx_mapping=self.draft_idx_mapping,
            all_token_ids=all_token_ids,
            total_len=self._ints(total_len),
            vocab_size=self._vary(500, 500, 450, 4, 1),
        )

    def _history(self) -> HistoryState:
        """Short answers in a ring that may have wrapped. The last is not yet in the index."""
        capacity = self._vary(500, 70)
        with torch.device(self.device):
            history = HistoryState.allocate(capacity, self.max_num_reqs, self._vary(99, 3))
            history.req_scopes.copy_(torch.tensor([self._scope() for _ in self.parents]))
            end = self._vary(0, 2**33)
            for scope in (*_SCOPES, _SCOPES[0], self._scope() or _SCOPES[1]):
                index_history.reference(history=history)
                start, end = end, end + CONTEXT + 1 + self._vary(12, 1, 20)
                places = torch.arange(start, end) % capacity
                history.token_ids[places] = self._below(self._vary(2, 1), len(places)).int()
                history.token_ids[places[0]] = -1
                history.scopes[places] = scope * (torch.arange(len(places)) > CONTEXT)
                history.newest.copy_(torch.tensor([start, end]))
        return history

    def _scope(self) -> int:
        return self._vary(_SCOPES[0], *_SCOPES, 0)

    def _matches(self, *size: int) -> Arguments:
        return dict(
            ngram_token_ids=self._below(9, *size, self.shape.nodes),
            match_lens=self._below(9, *size),
        )

    def _texts(self) -> Arguments:
        total_len = [self._vary(50, 50, 1, 9) for _ in self.parents]
        return dict(
            draft_idx_mapping=self.draft_idx_mapping,
            all_token_ids=self._below(self._vary(2, 1), self.max_num_reqs, 50).int(),
            total_len=self._ints(total_len),
        )

    def index_history(self) -> Arguments:
        return dict(history=self._history())

    def search_history(self) -> Arguments:
        index_history.reference(history=(history := self._history()))
        matches = self._matches(NUM_MATCHES, self.shape.requests)
        return dict(**matches, history=history, **self._texts())

    def search_prediction(self) -> Arguments:
        lengths = [self._vary(1500, 1500, 0, 1, 90) for _ in self.parents]
        starts = [MAX_MATCH + self._random.randrange(99) for _ in lengths]
        return dict(
            **self._matches(self.shape.requests),
            cursors=self._ints([self._random.randrange(length or 1) for length in lengths]),
            spans=self._ints(list(zip(starts, lengths, strict=True))),
            predicted_ids=self._below(self._vary(2, 2, 1, 40), 1700).int(),
            **self._texts(),
        )

    def merge_matches(self, num_branches: int = 0) -> Arguments:
        """Matches that agree for a while, and of which some end early."""
        s, num_own = self.shape, self._vary(MAX_OWN_MATCHES, 1)
        size = (1 + num_own + self._vary(NUM_MATCHES, NUM_MATCHES, 0), s.requests)
        match_lens = self._below(self._vary(MAX_MATCH + 1, 3), *size)
        token_ids = self._below(3, *size, s.nodes) * (self._below(4, *size, s.nodes) == 0)
        lengths = (1 + self._below(3 * s.nodes, *size)) * (match_lens > 0)
        is_past_end = torch.arange(s.nodes, device=self.device) >= lengths[..., None]
        num_branches = num_branches or self._vary(MAX_BRANCHES, 1, 3, 4)
        branches = Branches.like(token_ids, s.requests, num_branches, s.nodes)
        return dict(
            branches=Branches(*(each.fill_(7) for each in branches)),
            ngram_token_ids=token_ids.masked_fill(is_past_end, -1),
            match_lens=match_lens,
            num_own=num_own,
        )

    def _branches(self, ids: torch.Tensor, num_branches: int) -> Branches:
        """At every other depth, they hold the draft's candidates."""
        matches, shape = self.merge_matches(num_branches), self.shape
        token_ids = matches["ngram_token_ids"]
        for depth in range(0, min(ids.shape[1], shape.nodes), 2):
            choices = token_ids[..., depth].T
            drafted = ids[:, depth].gather(1, choices % shape.candidates)
            token_ids[..., depth] = torch.where(choices < 0, -1, drafted).T
        merge_matches.reference(**matches)
        return matches["branches"]

    def build_tree(self) -> Arguments:
        s = self.shape
        depth, predecessors = self._vary(s.depth, s.depth, s.depth, 0), self._vary(1, s.candidates)
        ids = self._candidates(depth)
        logits = self._floats(s.requests, depth, predecessors, s.candidates + 1)
        logits = self._vary(logits, logits.round())  # Rounding makes ties.
        cond_probs = (2 * logits).softmax(-1)[..., :-1]
        branches = self._branches(ids, self._vary(MAX_BRANCHES, 1, 3, 4))
        shares = self._below(8, *branches.priors.shape) / 8
        return dict(
            tokens=self._below(9, s.requests, s.nodes),
            parents=self.parents,
            probs=self._floats(self.max_num_reqs, s.nodes),
            draft_idx_mapping=self.draft_idx_mapping,
            branching=self._ints([self._vary(1, 1, 0) for _ in self.parents]).bool(),
            ids=ids,
            cond_probs=cond_probs.expand(-1, -1, s.candidates, -1),
            branches=branches,
            ngram_probs=shares * (branches.priors > 0),
            p_min=self._vary(0.0, 0.0, 0.2),
            n_min=self._vary(0, 0, 3),
            sources=self._sources(),
            is_chain=self._vary(False, True),
        )

    def _calibration(self) -> CalibrationState:
        s, form = self.shape, self._vary(INDEPENDENT, LATTICE, CHAIN)
        sizes = (
            self.max_num_reqs,
            s.nodes,
            self._vary(MAX_BRANCHES, 1, 3, 4),
            s.depth,
            s.candidates,
        )
        with torch.device(self.device):
            calibration = CalibrationState.allocate(*sizes, form)
        counts = calibration.hit_counts
        counts += self._below(MAX_COUNT + MAX_COUNT // 8, *counts.shape)
        calibration.req_hit_counts.add_(self._below(9 * UNIT, self.max_num_reqs, 2))
        size = (self.max_num_reqs, len(calibration.prediction_steps))
        calibration.predictions[:, 0] = self._below(2, *size)
        calibration.predictions[:, 1] = self._below(len(counts), *size)
        calibration.predictions[:, 2] = self._below(4, *size) * (UNIT // 4)
        calibration.predicted_at.copy_(self._predicted_positions())
        return calibration

    def update_calibration(self) -> Arguments:
        return dict(
            calibration=self._calibration(),
            draft_idx_mapping=self.draft_idx_mapping,
            **self._all_token_ids(),
        )

    def calibrate_probs(self) -> Arguments:
        s, calibration = self.shape, self._calibration()
        depth = self._vary(s.depth, s.depth, s.depth, 0)
        ids = self._candidates(depth)
        columns = s.candidates if calibration.form == LATTICE and depth else 1
        cond_probs = self._floats(s.requests, depth, columns, s.candidates)
        cond_probs = (2 * cond_probs).softmax(-1)
        cond_probs[:, -1:, :, -1] *= self._vary(1.0, torch.nan)
        branches = self._branches(ids, calibration.num_branches)
        return dict(
            calibrated_probs=torch.zeros_like(cond_probs),
            ngram_probs=self._floats(*branches.priors.shape),
            calibration=calibration,
            draft_idx_mapping=self.draft_idx_mapping,
            ids=ids,
            cond_probs=cond_probs,
            branches=branches,
            total_len=self._below(99, self.max_num_reqs).int(),
            temperatures=self._below(2, self.max_num_reqs) * 0.7,
        )
