"""Forces the end of reasoning on each row whose own text has spent the thinking budget."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.logits.row_tokens import RowTokens, has_phrase, tokens_at
from dflash_kernels.op import Array, HostOp

FORCED = 1e9  # The logit that vLLM gives a token that must come next.


class Thinking(NamedTuple):
    budgets: Array  # [max_num_reqs]: -1 for none
    opened_at: Array  # [max_num_reqs]: the committed text's last `opening`, or -1
    closed_at: Array  # [max_num_reqs]: and its last `closing`
    opening: Array  # The tokens that start reasoning
    closing: Array  # Those with which the model ends it
    ending: Array  # Those that are forced on it


def reference(
    logits: np.ndarray,  # [rows, vocabulary]
    row_tokens: RowTokens,
    thinking: Thinking,
) -> None:
    for row, req_idx in enumerate(row_tokens.expanded_idx_mapping):
        length = row_tokens.total_len[req_idx] + row_tokens.depths[row]
        opened, closed = thinking.opened_at[req_idx], thinking.closed_at[req_idx]
        for end in range(row_tokens.total_len[req_idx] + 1, length + 1):
            if has_phrase(row_tokens, row, end - len(thinking.opening), thinking.opening):
                opened = max(opened, end - len(thinking.opening))
            if has_phrase(row_tokens, row, end - len(thinking.closing), thinking.closing):
                closed = max(closed, end - len(thinking.closing))
        spent = length - opened - len(thinking.opening)
        if opened > closed and 0 <= thinking.budgets[req_idx] <= spent:
            written = len(thinking.ending) - 1  # How much of the ending the text already ends with.
            while not has_phrase(row_tokens, row, length - written, thinking.ending[:written]):
                written -= 1
            logits[row, thinking.ending[written]] = FORCED


@triton.jit
def _find_last(phrase, size, all_token_ids, known, path, length, BLOCK: tl.constexpr):
    starts = known - size + 1 + tl.arange(0, BLOCK)
    matches = starts >= 0
    for i in range(size):
        matches &= tokens_at(starts + i, all_token_ids, known, path, length) == tl.load(phrase + i)
    return tl.max(tl.where(matches, starts, -1), 0)


@triton.jit
def _kernel(
    logits,
    logits_stride,
    expanded_idx_mapping,
    all_token_ids,
    all_token_ids_stride,
    total_len,
    paths,
    nodes,
    depths,
    budgets,
    opened_at,
    closed_at,
    opening,
    closing,
    ending,
    OPENING: tl.constexpr,
    CLOSING: tl.constexpr,
    ENDING: tl.constexpr,
    FORCED: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    BLOCK_ENDING: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    req_idx = tl.load(expanded_idx_mapping + row).to(tl.int64)
    budget = tl.load(budgets + req_idx)
    if budget < 0:
        return
    known = tl.load(total_len + req_idx)
    length = known + tl.load(depths + row)
    all_token_ids += req_idx * all_token_ids_stride
    path = paths + row * nodes

    opened = _find_last(opening, OPENING, all_token_ids, known, path, length, BLOCK_NODES)
    closed = _find_last(closing, CLOSING, all_token_ids, known, path, length, BLOCK_NODES)
    opened = tl.maximum(opened, tl.load(opened_at + req_idx))
    closed = tl.maximum(closed, tl.load(closed_at + req_idx))
    if (opened <= closed) | (length - opened - OPENING < budget):
        return

    sizes = tl.arange(0, BLOCK_ENDING)  # How much of the ending the text may already end with.
    matches = sizes < ENDING
    for i in range(ENDING - 1):
        found = tokens_at(length - sizes + i, all_token_ids, known, path, length)
        matches &= (i >= sizes) | (found == tl.load(ending + i))
    written = tl.max(tl.where(matches, sizes, 0), 0)
    tl.store(logits + row * logits_stride + tl.load(ending + written), FORCED)


def launch(logits: torch.Tensor, row_tokens: RowTokens, thinking: Thinking) -> None:
    _kernel[(len(logits),)](
        logits=logits,
        logits_stride=logits.stride(0),
        **row_tokens.arguments(),
        **thinking._asdict(),
        OPENING=len(thinking.opening),
        CLOSING=len(thinking.closing),
        ENDING=len(thinking.ending),
        FORCED=FORCED,
        BLOCK_NODES=triton.next_power_of_2(row_tokens.paths.shape[1]),
        BLOCK_ENDING=triton.next_power_of_2(len(thinking.ending)),
        num_warps=1,
    )


end_thinking = HostOp(launch, reference)
