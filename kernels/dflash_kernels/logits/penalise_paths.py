"""Repetition, frequency and presence penalties, with each row's own path among its counts."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.logits.row_tokens import RowTokens
from dflash_kernels.op import Array, HostOp

_BLOCK = 2048


class Penalties(NamedTuple):
    repetition: Array  # [max_num_reqs]
    frequency: Array  # [max_num_reqs]
    presence: Array  # [max_num_reqs]
    prompt_bits: Array  # [max_num_reqs, vocabulary / 32]: the tokens of the prompt
    counts: Array  # [max_num_reqs, vocabulary]: of the committed answer


def _list_tokens(counts: Array, prompt_bits: Array) -> list[int]:
    """Those of the committed answer and of the prompt. They are few of the vocabulary's."""
    tokens = [int(token) for token in np.flatnonzero(counts)]
    for word in np.flatnonzero(prompt_bits):
        for token in range(32 * word, min(32 * word + 32, len(counts))):
            if prompt_bits[word] >> token % 32 & 1:
                tokens.append(token)
    return tokens


def reference(
    logits: np.ndarray,  # [rows, vocabulary], in float32
    row_tokens: RowTokens,
    penalties: Penalties,
) -> None:
    listed_for, committed = -1, [0]
    for row in range(len(logits)):
        req_idx = int(row_tokens.expanded_idx_mapping[row])
        repetition = penalties.repetition[req_idx]
        frequency = penalties.frequency[req_idx]
        presence = penalties.presence[req_idx]
        if repetition == 1 and frequency == 0 and presence == 0:
            continue
        counts = penalties.counts[req_idx, : logits.shape[1]]
        if req_idx != listed_for:  # A request's rows are neighbours, so this is done once for it.
            listed_for, committed = req_idx, _list_tokens(counts, penalties.prompt_bits[req_idx])
        path = [int(token) for token in row_tokens.paths[row, : row_tokens.depths[row]]]
        for token in set(committed + path):
            count = counts[token] + path.count(token)
            is_positive = logits[row, token] > 0
            logits[row, token] *= np.float32(1) / repetition if is_positive else repetition
            if count > 0:
                logits[row, token] -= frequency * np.float32(count)
                logits[row, token] -= presence


@triton.jit
def _kernel(
    logits,
    logits_stride,
    expanded_idx_mapping,
    paths,
    depths,
    repetition,
    frequency,
    presence,
    prompt_bits,
    bits_stride,
    counts,
    counts_stride,
    vocabulary,
    NODES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    req_idx = tl.load(expanded_idx_mapping + row).to(tl.int64)
    factor = tl.load(repetition + req_idx)
    for_each = tl.load(frequency + req_idx)
    for_any = tl.load(presence + req_idx)
    if (factor == 1) & (for_each == 0) & (for_any == 0):
        return

    tokens = first + tl.arange(0, BLOCK)
    exists = tokens < vocabulary
    count = tl.load(counts + req_idx * counts_stride + tokens, exists, 0)
    for depth in range(tl.load(depths + row)):
        count += (tokens == tl.load(paths + row * NODES + depth)).to(tl.int32)
    words = tl.load(prompt_bits + req_idx * bits_stride + tokens // 32, exists, 0)

    # A text has few of the vocabulary's tokens, so most logits are neither read nor written.
    was_seen = exists & ((count > 0) | (words >> tokens % 32 & 1 != 0))
    places = logits + row * logits_stride + tokens
    values = tl.load(places, was_seen, 0.0)
    values *= tl.where(values > 0, 1.0 / factor, factor)
    values -= for_each * count
    values -= tl.where(count > 0, for_any, 0.0)
    tl.debug_barrier()  # The load and the store may give a logit to different threads.
    tl.store(places, values, was_seen)


def launch(logits: torch.Tensor, row_tokens: RowTokens, penalties: Penalties) -> None:
    rows, vocabulary = logits.shape
    _kernel[rows, triton.cdiv(vocabulary, _BLOCK)](
        logits=logits,
        logits_stride=logits.stride(0),
        expanded_idx_mapping=row_tokens.expanded_idx_mapping,
        paths=row_tokens.paths,
        depths=row_tokens.depths,
        **penalties._asdict(),
        bits_stride=penalties.prompt_bits.stride(0),
        counts_stride=penalties.counts.stride(0),
        vocabulary=vocabulary,
        NODES=row_tokens.paths.shape[1],
        BLOCK=_BLOCK,
    )


penalise_paths = HostOp(launch, reference)
