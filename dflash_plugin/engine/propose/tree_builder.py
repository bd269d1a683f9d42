"""Each request's tree, from the draft's candidates and from lookup."""

import torch

from dflash_kernels.calibration.calibrate_probs import calibrate_probs
from dflash_kernels.calibration.state import CHAIN, CalibrationState
from dflash_kernels.calibration.update_calibration import update_calibration
from dflash_kernels.matches.branches import NUM_SOURCES, Branches
from dflash_kernels.matches.lookup import MAX_OWN_MATCHES
from dflash_kernels.tree.build_tree import build_tree
from dflash_plugin.engine.propose.candidates import Candidates
from dflash_plugin.engine.propose.lookup import Lookup
from dflash_plugin.engine.propose.noise import SharedNoise
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.options.schema import Options


class Trees:
    """Tree shapes by req_idx. They are chains until a `TreeBuilder` writes them."""

    def __init__(self, max_num_reqs: int, nodes: int, device: torch.device) -> None:
        self.nodes = nodes
        with device:
            # The rows that the last verification accepted, and how many each source of lookup gave.
            self.paths = torch.arange(nodes + 1, dtype=torch.int32).repeat(max_num_reqs, 1)
            self.num_ngram_accepted = torch.zeros(max_num_reqs, NUM_SOURCES, dtype=torch.int32)
            self.depths = torch.zeros(max_num_reqs, dtype=torch.int32)  # Of the verified rows.
            self.parents = torch.arange(nodes, dtype=torch.int32).repeat(max_num_reqs, 1)
            self.probs = torch.zeros(max_num_reqs, nodes)
            self.sources = torch.zeros(max_num_reqs, nodes, dtype=torch.int8)
            self.branching = torch.zeros(max_num_reqs, dtype=torch.bool)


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
        self.lookup = None
        if options.lookup:
            self.lookup = Lookup(req_tokens, nodes, top_k, options.history_tokens > 0)
        else:
            self._no_branches = Branches.like(trees.parents, max_num_reqs, 1, nodes)
            self._no_branches.clear()
        num_branches = self.lookup.num_branches if self.lookup else 1
        with trees.parents.device:
            self.calibration = CalibrationState.allocate(
                max_num_reqs, nodes, num_branches, options.depth, top_k, form
            )

    def forget_request(self, req_idx: int) -> None:
        self.calibration.forget_request(req_idx)
        self.noise.state.forget_request(req_idx)
        self._trees.probs[req_idx].zero_()

    def reset(self) -> None:
        self.calibration.reset()
        self.noise.state.reset()

    def build(self, tokens: torch.Tensor, idx_mapping: torch.Tensor, drafted: Candidates) -> None:
        """Writes `tokens` [num_reqs, nodes]. Beside a draft, a text's own best match is enough."""
        if self.lookup:
            branches = self.lookup.find(idx_mapping, num_own=1)
        else:
            branches = Branches(*(each[: len(idx_mapping)] for each in self._no_branches))
        self.noise.share(idx_mapping, drafted)
        self._build(tokens, idx_mapping, drafted, branches)

    def look_up(self, idx_mapping: torch.Tensor) -> torch.Tensor:
        """Trees from lookup alone. Returns their tokens."""
        assert self.lookup
        idx_mapping, size = idx_mapping.long(), (len(idx_mapping), 0, 1)
        nothing = Candidates(idx_mapping.new_empty(size), self._trees.probs.new_empty(*size, 1))
        tokens = idx_mapping.new_empty(len(idx_mapping), self._trees.nodes)
        self._build(tokens, idx_mapping, nothing, self.lookup.find(idx_mapping, MAX_OWN_MATCHES))
        return tokens

    def _build(
        self,
        tokens: torch.Tensor,
        idx_mapping: torch.Tensor,
        drafted: Candidates,
        branches: Branches,
    ) -> None:
        """Learns from the last step, rates the candidates and the branches, and takes the best."""
        update_calibration(
            calibration=self.calibration,
            draft_idx_mapping=idx_mapping,
            all_token_ids=self._req_tokens.all_token_ids,
            total_len=self._req_tokens.total_len,
        )
        probs = self._trees.probs.new_empty(drafted.probs.shape)
        ngram_probs = probs.new_empty(branches.priors.shape)
        calibrate_probs(
            calibrated_probs=probs,
            ngram_probs=ngram_probs,
            calibration=self.calibration,
            draft_idx_mapping=idx_mapping,
            ids=drafted.token_ids,
            cond_probs=drafted.probs,
            branches=branches,
            total_len=self._req_tokens.total_len,
            temperatures=self._req_tokens.temperatures,
        )
        build_tree(
            tokens=tokens,
            parents=self._trees.parents,
            probs=self._trees.probs,
            sources=self._trees.sources,
            draft_idx_mapping=idx_mapping,
            branching=self._trees.branching,
            ids=drafted.token_ids,
            cond_probs=probs.expand(-1, -1, drafted.token_ids.shape[2], -1),
            branches=branches,
            ngram_probs=ngram_probs,
            p_min=self._options.p_min,
            n_min=self._options.n_min,
            is_chain=self.calibration.form == CHAIN and drafted.token_ids.shape[1] > 0,
        )
