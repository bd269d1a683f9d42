"""Repetition, frequency and presence penalties, with each row's own path among its counts."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dflash_kernels.logits.row_tokens import RowTokens
from dflash_kernels.op import Op

_BLOCK = 2048


class Penalties(NamedTuple):
    repetition: torch.Tensor  # [max_num_reqs]
    frequency: torch.Tensor  # [max_num_reqs]
    presence: torch.Tensor  # [max_num_reqs]
    prompt_bits: torch.Tensor  # [max_num_reqs, vocabulary / 32]: the tokens of the prompt
    counts: torch.Tensor  # [max_num_reqs, vocabulary]: of the committed answer


def reference(
    logits: torch.Tensor,  # [rows, vocabulary], in float32
    row_tokens: RowTokens,
    penalties: Penalties,
) -> None:
    tokens = torch.arange(logits.shape[1], device=logits.device)
    for row, req_idx in enumerate(row_tokens.expanded_idx_mapping.tolist()):
        counts = penalties.counts[req_idx, tokens]
        for token in row_tokens.path(row):
            counts += tokens == token
        in_prompt = penalties.prompt_bits[req_idx, tokens // 32] >> tokens % 32 & 1
        repetition = penalties.repetition[req_idx]
        repeated = logits[row] * torch.where(logits[row] > 0, 1 / repetition, repetition)
        logits[row] = torch.where(in_prompt + counts > 0, repeated, logits[row])
        logits[row] -= penalties.frequency[req_idx] * counts
        logits[row] -= penalties.presence[req_idx] * (counts > 0)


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


penalise_paths = Op(launch, reference)
