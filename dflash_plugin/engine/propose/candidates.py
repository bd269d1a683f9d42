"""A draft's best tokens at each depth."""

from typing import NamedTuple

import torch

from dflash_plugin.options.schema import Options


class Candidates(NamedTuple):
    token_ids: torch.Tensor  # [num_reqs, depth, top_k]
    probs: torch.Tensor  # [num_reqs, depth, 1 or top_k, top_k]: given the candidate before


class Ranking(NamedTuple):
    values: torch.Tensor  # [rows, count], float32, best first
    ids: torch.Tensor  # [rows, count]
    totals: torch.Tensor | None  # [rows, 1]: the log-sum-exp of the whole row


def count_candidates(options: Options) -> int:
    """The tokens that are kept at each depth. Under noise, the best is often not the one."""
    if options.tree_nodes >= 64:
        return 32
    if options.shared_noise:
        return 16
    return min(options.tree_nodes, 16) or (8 if options.lookup else 1)
