"""Each request's tree, from the draft's candidates and from lookup."""

import torch

from dflash_kernels.build_tree import build_tree
from dflash_kernels.lookup import lookup
from dflash_plugin.drafting.calibration import Calibration
from dflash_plugin.drafting.options import Options
from dflash_plugin.drafting.texts import Texts


class Trees:
    """Tree shapes by state index. They are chains until a `TreeBuilder` writes them."""

    def __init__(self, states: int, nodes: int, device: torch.device) -> None:
        self.nodes = nodes
        rows = torch.arange(nodes + 1, dtype=torch.int32, device=device).repeat(states, 1)
        self.parents = rows[:, :-1].contiguous()
        self.paths = rows  # The rows that the last verification accepted.
        self.probs = torch.zeros(states, nodes, device=device)
        self.branching = torch.zeros(states, dtype=torch.bool, device=device)


class TreeBuilder:
    calibration_class = Calibration  # A platform may have a faster one.

    def __init__(
        self, trees: Trees, texts: Texts, options: Options, candidates: int, is_lattice: bool
    ) -> None:
        self._trees, self._texts, self._options = trees, texts, options
        self.calibration = self.calibration_class(
            texts, trees.nodes, options.depth, candidates, is_lattice
        )
        self._copies = torch.full_like(trees.parents, -1, dtype=torch.int64)
        self._matches = torch.zeros_like(trees.branching, dtype=torch.int64)

    def build(
        self,
        tokens: torch.Tensor,  # out [requests, nodes]
        drafting: torch.Tensor,  # [requests]: the state index, or -1
        ids: torch.Tensor,  # [requests, depth, candidates]
        edges: torch.Tensor,  # [requests, depth, 1 or predecessors, candidates]: probabilities
    ) -> None:
        trees, options = self._trees, self._options
        copies, matches = self._copies[: len(tokens)], self._matches[: len(tokens)]
        if options.lookup:
            lookup(copies, matches, drafting, self._texts.tokens, self._texts.lengths)
        self.calibration.settle(drafting)
        edges, copy_probs = self.calibration.weigh(drafting, ids, edges, copies, matches)
        build_tree(
            tokens, trees.parents, trees.probs, drafting, trees.branching, ids,
            edges.expand(-1, -1, ids.shape[2], -1), copies, copy_probs, options.p_min,
            options.n_min,
        )  # fmt: skip

    def build_from_lookup(self, tokens: torch.Tensor, drafting: torch.Tensor) -> None:
        no_ids = drafting.new_empty(len(drafting), 0, 1)
        self.build(tokens, drafting, no_ids, self._trees.probs.new_empty(len(drafting), 0, 1, 1))
