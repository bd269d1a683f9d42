"""Each request's tree, from the draft's candidates and from lookup."""

import torch

from dflash_kernels.calibration.place_bets import place_bets
from dflash_kernels.calibration.settle_bets import settle_bets
from dflash_kernels.calibration.state import WAYS, Ledger
from dflash_kernels.calibration.weigh_rivals import weigh_rivals
from dflash_kernels.tree.build_tree import build_tree
from dflash_kernels.tree.lookup import lookup
from dflash_plugin.engine.propose.token_ids import Texts
from dflash_plugin.options.schema import Options


class Trees:
    """Tree shapes by req_idx. They are chains until a `TreeBuilder` writes them."""

    def __init__(self, max_num_reqs: int, nodes: int, device: torch.device) -> None:
        self.nodes = nodes
        rows = torch.arange(nodes + 1, dtype=torch.int32, device=device).repeat(max_num_reqs, 1)
        self.parents = rows[:, :-1].clone(memory_format=torch.contiguous_format)
        self.paths = rows  # The rows that the last verification accepted.
        self.probs = torch.zeros(max_num_reqs, nodes, device=device)
        self.copied = torch.zeros_like(self.probs, dtype=torch.bool)  # Offered by lookup.
        self.num_copied = torch.zeros(max_num_reqs, dtype=torch.int32, device=device)  # In `paths`.
        self.branching = torch.zeros(max_num_reqs, dtype=torch.bool, device=device)


class TreeBuilder:
    def __init__(
        self, trees: Trees, texts: Texts, options: Options, candidates: int, is_lattice: bool
    ) -> None:
        self._trees = trees
        self._texts = texts
        self._options = options
        self.ledger = Ledger(
            max_num_reqs=len(texts.lengths),
            nodes=trees.nodes,
            depth=options.depth,
            candidates=candidates,
            is_lattice=is_lattice,
            device=texts.lengths.device,
        )
        self._no_copies = torch.full_like(trees.parents, -1, dtype=torch.int64)
        self._no_matches = torch.zeros_like(trees.branching, dtype=torch.int64)

    def forget_request(self, req_idx: int) -> None:
        self.ledger.forget_request(req_idx)
        self._trees.probs[req_idx].zero_()

    def build(
        self,
        tokens: torch.Tensor,  # out [requests, nodes]
        drafting: torch.Tensor,  # [requests]: the req_idx, or -1
        ids: torch.Tensor,  # [requests, depth, candidates]
        edges: torch.Tensor,  # [requests, depth, 1 or predecessors, candidates]: probabilities
    ) -> None:
        """With the draft's candidates, lookup adds only its first way."""
        copies, matches = self._no_copies[None, : len(ids)], self._no_matches[None, : len(ids)]
        if self._options.lookup:
            copies, matches = self._find_copies(drafting, ways=1)
        edge_chances, copy_chances = self._bet(drafting, ids, edges, copies[0], matches[0])
        self._grow(tokens, drafting, ids, edge_chances, copies[0], copy_chances, False)

    def look_up(self, req_idx: torch.Tensor) -> torch.Tensor:
        """Trees from lookup alone. Returns their tokens."""
        count, probs = len(req_idx), self._trees.probs
        drafting = req_idx.long()
        copies, matches = self._find_copies(drafting, WAYS)
        no_ids, no_edges = drafting.new_empty(count, 0, 1), probs.new_empty(count, 0, 1, 1)
        _, copy_chances = self._bet(drafting, no_ids, no_edges, copies[0], matches[0])
        ids = drafting.new_empty(count, self._trees.nodes, WAYS)
        edges = probs.new_empty(count, self._trees.nodes, WAYS, WAYS)
        weigh_rivals(ids, edges, self.ledger, drafting, copies, matches, self._texts.temperatures)
        tokens = drafting.new_full((count, self._trees.nodes), -1)
        self._grow(tokens, drafting, ids, edges, copies[0], copy_chances, True)
        return tokens

    def _find_copies(self, drafting: torch.Tensor, ways: int) -> tuple[torch.Tensor, torch.Tensor]:
        copies = drafting.new_empty(ways, len(drafting), self._trees.nodes)
        matches = drafting.new_empty(ways, len(drafting))
        texts = self._texts
        lookup(copies, matches, drafting, texts.tokens, texts.lengths, texts.vocab_size)
        return copies, matches

    def _bet(
        self,
        drafting: torch.Tensor,
        ids: torch.Tensor,
        edges: torch.Tensor,
        copies: torch.Tensor,
        matches: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Settles the last step's bets. Returns the calibrated chances of edges and of copies."""
        texts = self._texts
        settle_bets(self.ledger, drafting, texts.tokens, texts.lengths)
        edge_chances = torch.empty(edges.shape, dtype=torch.float32, device=edges.device)
        copy_chances = torch.empty(copies.shape, dtype=torch.float32, device=edges.device)
        place_bets(
            edge_chances=edge_chances,
            copy_chances=copy_chances,
            ledger=self.ledger,
            drafting=drafting,
            ids=ids,
            edges=edges,
            copies=copies,
            matches=matches,
            lengths=texts.lengths,
            temperatures=texts.temperatures,
        )
        return edge_chances, copy_chances

    def _grow(
        self,
        tokens: torch.Tensor,
        drafting: torch.Tensor,
        ids: torch.Tensor,
        edge_chances: torch.Tensor,
        copies: torch.Tensor,
        copy_chances: torch.Tensor,
        ids_are_copies: bool,
    ) -> None:
        build_tree(
            tokens=tokens,
            parents=self._trees.parents,
            probs=self._trees.probs,
            copied=self._trees.copied,
            drafting=drafting,
            branching=self._trees.branching,
            ids=ids,
            edges=edge_chances.expand(-1, -1, ids.shape[2], -1),
            copies=copies,
            copy_probs=copy_chances,
            p_min=self._options.p_min,
            n_min=self._options.n_min,
            ids_are_copies=ids_are_copies,
        )
