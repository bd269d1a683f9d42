"""The kernels that read each row's own text. `dflash_kernels` has the specification of each."""

import numpy as np
from torch import Tensor

from dflash_kernels.logits.end_thinking import Thinking
from dflash_kernels.logits.forbid_words import BadWords
from dflash_kernels.logits.penalise_paths import Penalties
from dflash_kernels.logits.row_tokens import RowTokens
from dflash_plugin.cpu.native.lang import Floats, Ints, heap_ints, helper, release
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.rows import share
from dflash_plugin.cpu.native.stand_ins.phrases import end_thinking_in_row, forbid_words_in_row


@Kernel
def _trace_paths(
    paths: Ints,
    depths: Ints,
    expanded_idx_mapping: Ints,
    expanded_local_pos: Ints,
    tokens: Ints,
    parents: Ints,
    rows: int,
    nodes: int,
) -> None:
    for row in range(rows):
        node = expanded_local_pos[row]
        depths[row] = 0
        if node > 0:
            place = expanded_idx_mapping[row] * nodes + node - 1
            parent = row - node + parents[place]
            for depth in range(depths[parent]):
                paths[row * nodes + depth] = paths[parent * nodes + depth]
            paths[row * nodes + depths[parent]] = max(tokens[place], 0)
            depths[row] = depths[parent] + 1


def trace_paths(
    paths: Tensor,
    depths: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    tokens: Tensor,
    parents: Tensor,
) -> None:
    _trace_paths(
        paths=paths,
        depths=depths,
        expanded_idx_mapping=expanded_idx_mapping,
        expanded_local_pos=expanded_local_pos,
        tokens=tokens,
        parents=parents,
        rows=paths.shape[0],
        nodes=paths.shape[1],
    )


@helper
def _in_prompt(bits: Ints, token: int) -> bool:
    return bits[token // 32] >> token % 32 & 1 != 0


@helper
def _list_seen(seen: Ints, counts: Ints, bits: Ints, vocabulary: int) -> int:
    """The tokens of the committed text. They are few, so it looks at 32 at a time."""
    size = 0
    for first in range(0, vocabulary, 32):
        end = min(first + 32, vocabulary)
        anything = bits[first // 32]
        for token in range(first, end):
            anything |= counts[token]
        for token in range(first, end if anything else first):
            if counts[token] or _in_prompt(bits, token):
                seen[size] = token
                size += 1
    return size


@helper
def _count_in(path: Ints, length: int, token: int) -> int:
    count = 0
    for depth in range(length):
        if path[depth] == token:
            count += 1
    return count


@Kernel
def _penalise_paths(
    thread: int,
    threads: int,
    logits: Floats,
    expanded_idx_mapping: Ints,
    paths: Ints,
    depths: Ints,
    repetition: Floats,
    frequency: Floats,
    presence: Floats,
    prompt_bits: Ints,
    counts: Ints,
    rows: int,
    vocabulary: int,
    nodes: int,
    logits_stride: int,
    bits_stride: int,
    counts_stride: int,
) -> None:
    seen = heap_ints(vocabulary + nodes)
    listed_for = -1
    total_len = 0
    for row in share(rows, thread, threads):
        req_idx = expanded_idx_mapping[row]
        factor = repetition[req_idx]
        if factor == 1 and frequency[req_idx] == 0 and presence[req_idx] == 0:
            continue
        own_counts = counts + req_idx * counts_stride
        bits = prompt_bits + req_idx * bits_stride
        if req_idx != listed_for:
            total_len = _list_seen(seen, own_counts, bits, vocabulary)
            listed_for = req_idx

        path = paths + row * nodes
        size = total_len
        for depth in range(depths[row]):
            token = path[depth]
            is_listed = own_counts[token] or _in_prompt(bits, token)
            if not is_listed and not _count_in(path, depth, token):
                seen[size] = token
                size += 1

        values = logits + row * logits_stride
        for i in range(size):
            token = seen[i]
            count = own_counts[token] + _count_in(path, depths[row], token)
            values[token] *= np.float32(1) / factor if values[token] > 0 else factor
            if count > 0:
                values[token] -= frequency[req_idx] * np.float32(count)
                values[token] -= presence[req_idx]
    release(seen)


def penalise_paths(logits: Tensor, row_tokens: RowTokens, penalties: Penalties) -> None:
    _penalise_paths(
        logits=logits,
        expanded_idx_mapping=row_tokens.expanded_idx_mapping,
        paths=row_tokens.paths,
        depths=row_tokens.depths,
        repetition=penalties.repetition,
        frequency=penalties.frequency,
        presence=penalties.presence,
        prompt_bits=penalties.prompt_bits,
        counts=penalties.counts,
        rows=logits.shape[0],
        vocabulary=logits.shape[1],
        nodes=row_tokens.paths.shape[1],
        logits_stride=logits.stride(0),
        bits_stride=penalties.prompt_bits.stride(0),
        counts_stride=penalties.counts.stride(0),
    )


@Kernel
def _forbid_words(
    logits: Floats,
    expanded_idx_mapping: Ints,
    all_token_ids: Ints,
    total_len: Ints,
    paths: Ints,
    depths: Ints,
    tokens: Ints,
    offsets: Ints,
    num_words: Ints,
    prompt_len: Ints,
    rows: int,
    nodes: int,
    logits_stride: int,
    all_token_ids_stride: int,
    tokens_stride: int,
    offsets_stride: int,
) -> None:
    for row in range(rows):
        req_idx = expanded_idx_mapping[row]
        forbid_words_in_row(
            values=logits + row * logits_stride,
            answer=all_token_ids + (req_idx * all_token_ids_stride + prompt_len[req_idx]),
            known=total_len[req_idx] - prompt_len[req_idx],
            drafts=paths + row * nodes,
            depth=depths[row],
            words=tokens + req_idx * tokens_stride,
            offsets=offsets + req_idx * offsets_stride,
            num_words=num_words[req_idx],
        )


def forbid_words(logits: Tensor, row_tokens: RowTokens, words: BadWords) -> None:
    _forbid_words(
        logits=logits,
        expanded_idx_mapping=row_tokens.expanded_idx_mapping,
        all_token_ids=row_tokens.all_token_ids,
        total_len=row_tokens.total_len,
        paths=row_tokens.paths,
        depths=row_tokens.depths,
        tokens=words.tokens,
        offsets=words.offsets,
        num_words=words.num_words,
        prompt_len=words.prompt_len,
        rows=row_tokens.paths.shape[0],
        nodes=row_tokens.paths.shape[1],
        logits_stride=logits.stride(0),
        all_token_ids_stride=row_tokens.all_token_ids.stride(0),
        tokens_stride=words.tokens.stride(0),
        offsets_stride=words.offsets.stride(0),
    )


@Kernel
def _end_thinking(
    logits: Floats,
    expanded_idx_mapping: Ints,
    all_token_ids: Ints,
    total_len: Ints,
    paths: Ints,
    depths: Ints,
    budgets: Ints,
    opened_at: Ints,
    closed_at: Ints,
    opening: Ints,
    closing: Ints,
    ending: Ints,
    opening_size: int,
    closing_size: int,
    ending_size: int,
    rows: int,
    nodes: int,
    logits_stride: int,
    all_token_ids_stride: int,
) -> None:
    for row in range(rows):
        req_idx = expanded_idx_mapping[row]
        end_thinking_in_row(
            values=logits + row * logits_stride,
            all_token_ids=all_token_ids + req_idx * all_token_ids_stride,
            known=total_len[req_idx],
            drafts=paths + row * nodes,
            depth=depths[row],
            budget=budgets[req_idx],
            last_markers=(opened_at[req_idx], closed_at[req_idx]),
            phrases=(opening, closing, ending),
            sizes=(opening_size, closing_size, ending_size),
        )


def end_thinking(logits: Tensor, row_tokens: RowTokens, thinking: Thinking) -> None:
    _end_thinking(
        logits=logits,
        expanded_idx_mapping=row_tokens.expanded_idx_mapping,
        all_token_ids=row_tokens.all_token_ids,
        total_len=row_tokens.total_len,
        paths=row_tokens.paths,
        depths=row_tokens.depths,
        budgets=thinking.budgets,
        opened_at=thinking.opened_at,
        closed_at=thinking.closed_at,
        opening=thinking.opening,
        closing=thinking.closing,
        ending=thinking.ending,
        opening_size=len(thinking.opening),
        closing_size=len(thinking.closing),
        ending_size=len(thinking.ending),
        rows=row_tokens.paths.shape[0],
        nodes=row_tokens.paths.shape[1],
        logits_stride=logits.stride(0),
        all_token_ids_stride=row_tokens.all_token_ids.stride(0),
    )
