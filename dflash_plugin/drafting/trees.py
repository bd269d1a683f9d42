"""Each request's tree, from the draft's candidates and from lookup."""

import torch

from dflash_kernels.build_tree import build_tree
from dflash_kernels.ledger import Ledger
from dflash_kernels.lookup import lookup
from dflash_kernels.place_bets import place_bets
from dflash_kernels.settle_bets import settle_bets
from dflash_plugin.drafting.options import Options
from dflash_plugin.drafting.texts import Texts


class Trees:
    """Tree shapes by req_idx. They are chains until a `TreeBuilder` writes them."""

    def __init__(self, max_num_reqs: int, nodes: int, device: torch.device) -> None:
        self.nodes = nodes
        rows = torch.arange(nodes + 1, dtype=torch.int32, device=device).repeat(max_num_reqs, 1)
        self.parents = rows[:, :-1].clone(memory_format=torch.contiguous_format)
        self.paths = rows  # The rows that the last verification accepted.
        self.probs = torch.zeros(max_num_reqs, nodes, device=device)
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
        self._copies = torch.full_like(trees.parents, -1, dtype=torch.int64)
        self._matches = torch.zeros_like(trees.branching, dtype=torch.int64)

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
        texts, options = self._texts, self._options
        copies, matches = self._copies[: len(tokens)], self._matches[: len(tokens)]
        if options.lookup:
            lookup(copies, matches, drafting, texts.tokens, texts.lengths)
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
        build_tree(
            tokens=tokens,
            parents=self._trees.parents,
            probs=self._trees.probs,
            drafting=drafting,
            branching=self._trees.branching,
            ids=ids,
            edges=edge_chances.expand(-1, -1, ids.shape[2], -1),
            copies=copies,
            copy_probs=copy_chances,
            p_min=options.p_min,
            n_min=options.n_min,
        )

    def build_from_lookup(self, tokens: torch.Tensor, drafting: torch.Tensor) -> None:
        no_ids = drafting.new_empty(len(drafting), 0, 1)
        self.build(tokens, drafting, no_ids, self._trees.probs.new_empty(len(drafting), 0, 1, 1))
