"""Gives each node of a tree the grammar's mask for its own path. This runs beside the scheduler.

The worker sends a request's nodes as its draft tokens, which the scheduler only counts and cuts.
Above each token's bits stands the number of rows between the node and its parent. In a chain that
is always zero, so a chain is sent as it always was, and vLLM's own code masks it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import numpy as np
import torch

from dflash_plugin.engine.compat.scheduler import after_reasoning, fill_mask

if TYPE_CHECKING:
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

_TOKEN_BITS = 32
_ALLOW_ALL = -1


def pack_nodes(tokens: torch.Tensor, parents: torch.Tensor) -> torch.Tensor:
    """Both are [requests, nodes]. Past a tree's last node, tokens are -1 and stay so."""
    rows_before = torch.arange(tokens.shape[1], device=tokens.device)
    return torch.where(tokens < 0, tokens, tokens + ((rows_before - parents) << _TOKEN_BITS))


def has_branches(nodes: list[int]) -> bool:
    return max(nodes, default=0) >> _TOKEN_BITS > 0


def _children_by_row(nodes: list[int]) -> dict[int, list[tuple[int, int]]]:
    """Each child's row and token."""
    children = defaultdict(list)
    for index, packed in enumerate(nodes):
        if packed >= 0:
            rows_between, token = divmod(packed, 1 << _TOKEN_BITS)
            children[index - rows_between].append((index + 1, token))
    return children


def _allows(mask: np.ndarray, token: int) -> bool:
    word, bit = divmod(token, 32)
    return word < len(mask) and bool(mask[word] >> bit & 1)


def mask_nodes(
    manager: StructuredOutputManager,
    request: Request,
    nodes: list[int],
    masks: np.ndarray,  # The batch's, in which the root's is filled.
    root: int,
) -> None:
    """Depth first: accept a node's token, fill its row, visit its children, and roll back.

    A node that its parent's mask forbids is never reached, so it and all below it stay unmasked.
    """
    grammar = request.structured_output_request.grammar
    children = _children_by_row(nodes)
    masks[root + 1 : root + 1 + len(nodes)] = _ALLOW_ALL

    def visit_children(parent: int, path: list[int], is_past_reasoning: bool) -> None:
        for row, token in children[parent]:
            if grammar.is_terminated() or not _allows(masks[root + parent], token):
                continue
            own_path = [*path, token]
            if is_past_reasoning:
                content: list[int] | None = [token]
            else:
                content = after_reasoning(manager, request, own_path)
            if content and not grammar.accept_tokens(request.request_id, content):
                continue
            fill_mask(manager, request, root + row, is_reasoning=content is None)
            visit_children(row, own_path, is_past_reasoning=content is not None)
            if content:
                grammar.rollback(len(content))

    visit_children(0, [], after_reasoning(manager, request, []) is not None)
