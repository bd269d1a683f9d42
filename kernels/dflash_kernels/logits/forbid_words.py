"""Forbids the last token of each bad word that a row's own answer has otherwise spelt."""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.logits.row_tokens import RowTokens, has_phrase, tokens_at
from dflash_kernels.op import Array, HostOp


class BadWords(NamedTuple):
    tokens: Array  # [max_num_reqs, most tokens]: the words, one after another
    offsets: Array  # [max_num_reqs, most words + 1]
    num_words: Array  # [max_num_reqs]
    prompt_len: Array  # [max_num_reqs]: no word starts inside the prompt


def reference(
    logits: np.ndarray,  # [rows, vocabulary]
    row_tokens: RowTokens,
    words: BadWords,
) -> None:
    for row, req_idx in enumerate(row_tokens.expanded_idx_mapping):
        length = row_tokens.total_len[req_idx] + row_tokens.depths[row]
        offsets = words.offsets[req_idx]
        for index in range(words.num_words[req_idx]):
            word = words.tokens[req_idx, offsets[index] : offsets[index + 1]]
            start = length - len(word) + 1
            if start >= words.prompt_len[req_idx] and has_phrase(row_tokens, row, start, word[:-1]):
                logits[row, word[-1]] = -np.inf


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
    tokens,
    tokens_stride,
    offsets,
    offsets_stride,
    num_words,
    prompt_len,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    req_idx = tl.load(expanded_idx_mapping + row).to(tl.int64)
    known = tl.load(total_len + req_idx)
    length = known + tl.load(depths + row)
    answer_length = length - tl.load(prompt_len + req_idx)
    all_token_ids += req_idx * all_token_ids_stride
    offsets += req_idx * offsets_stride
    tokens += req_idx * tokens_stride

    word = tl.arange(0, BLOCK)
    exists = word < tl.load(num_words + req_idx)
    last = tl.load(offsets + word + 1, exists, 1) - 1
    opening = last - tl.load(offsets + word, exists, 0)  # The tokens before the last.
    matches = exists & (opening <= answer_length)
    for back in range(1, tl.max(tl.where(matches, opening, 0), 0) + 1):
        found = tokens_at(length - back, all_token_ids, known, paths + row * nodes, length)
        is_within = matches & (back <= opening)
        matches &= tl.load(tokens + last - back, is_within, found) == found
    forbidden = tl.load(tokens + last, matches, 0)
    tl.store(logits + row * logits_stride + forbidden, -float("inf"), matches)


def launch(logits: torch.Tensor, row_tokens: RowTokens, words: BadWords) -> None:
    _kernel[(len(logits),)](
        logits=logits,
        logits_stride=logits.stride(0),
        **row_tokens.arguments(),
        **words._asdict(),
        tokens_stride=words.tokens.stride(0),
        offsets_stride=words.offsets.stride(0),
        BLOCK=triton.next_power_of_2(words.offsets.shape[1] - 1),
    )


forbid_words = HostOp(launch, reference)
