"""The kernels of vLLM's `suffix`, which would be an unfair baseline on the interpreter."""

from typing import Any

import numba
import numpy as np

from dflash_plugin.cpu.native.lang import Ints, helper
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.stand_ins.baselines import latest_match

_POSITION = 0xFFFFFFFF  # Of an entry in the table. Its document's number lies above.
_allocating: Any = numba.njit(error_model="numpy", no_cpython_wrapper=True)


@helper
def _bucket_of(text: Ints, end: int, size: int, multiplier: int, num_buckets: int) -> int:
    key = 0
    for back in range(1, size + 1):
        key = (key ^ text[end - back]) * multiplier
    return (key ^ key >> 29) & (num_buckets - 1)


@Kernel
def scan(
    programs_0: int,
    token_ids: Ints,
    token_ids_stride: int,
    idx_mapping: Ints,
    total_len: Ints,
    num_sampled: Ints,
    scratch: Ints,
    scratch_stride: int,
    lp1: int,
    max_depth: int,
) -> None:
    """The whole text's best match takes the first block's place."""
    for request in range(programs_0):
        state = idx_mapping[request]
        size, end = latest_match(token_ids + state * token_ids_stride, total_len[state], max_depth)
        for block in range(scratch_stride):
            is_found = block == 0 and num_sampled[request] > 0
            scratch[request * scratch_stride + block] = size * lp1 + end if is_found else 0


@_allocating
def _vote(
    corpus: Ints, corpus_len: int, entries: np.ndarray, votes: np.ndarray, chain: np.ndarray
) -> tuple[int, int]:
    """Fills `chain` by majority among the entries that `votes`. Returns its votes and length."""
    total, following = 0, np.empty(len(entries), np.int64)
    for step in range(len(chain)):
        for index in range(len(entries)):
            place = (entries[index] & _POSITION) + step
            following[index] = corpus[place] if votes[index] and place < corpus_len else -1
        most, newest = 0, -1
        for index in range(len(entries)):
            count = 0
            for other in range(len(entries) if following[index] >= 0 else 0):
                count += following[other] == following[index]
            if count > most or (0 < count == most and entries[index] > newest):
                most, newest, chain[step] = count, entries[index], following[index]
        if not most:
            return total, step
        total += most
        for index in range(len(entries)):
            votes[index] = following[index] == chain[step]
    return total, len(chain)


@_allocating
def _choose_chain(
    corpus: Ints, corpus_len: int, entries: np.ndarray, sizes: np.ndarray, best: np.ndarray
) -> tuple[int, int]:
    """The chain with the most votes for each voter, among matches of at least some size."""
    best_total, best_voters, best_size, best_length = -1, 1, 0, 0
    chain = np.empty_like(best)
    for size in range(1, sizes.max() + 1):
        if size not in sizes:
            continue
        votes = sizes >= size
        voters = votes.sum()
        total, length = _vote(corpus, corpus_len, entries, votes, chain)
        if total * best_voters >= best_total * voters:
            best_total, best_voters, best_size, best_length = total, voters, size, length
            best[:] = chain
    return best_size, best_length


@Kernel
def choose(
    programs_0: int,
    token_ids: Ints,
    token_ids_stride: int,
    idx_mapping: Ints,
    total_len: Ints,
    num_sampled: Ints,
    last_sampled: Ints,
    scratch: Ints,
    scratch_stride: int,
    lp1: int,
    corpus: Ints,
    corpus_len: int,
    table: Ints,
    drafts: Ints,
    num_valid: Ints,
    has_corpus: int,
    hash_mul: int,
    num_buckets: int,
    slots: int,
    max_depth: int,
    k: int,
) -> None:
    chain = np.empty(k, np.int64)
    for request in range(programs_0):
        state = idx_mapping[request]
        text, length = token_ids + state * token_ids_stride, total_len[state]
        entries, sizes = np.zeros(2 * slots, np.int64), np.zeros(2 * slots, np.int64)
        for index in range(2 * slots if has_corpus else 0):
            half, key_len = index // slots, 4 if index < slots else 2
            if length < key_len:
                continue
            bucket = half * num_buckets + _bucket_of(text, length, key_len, hash_mul, num_buckets)
            entry = entries[index] = table[bucket * slots + index % slots]
            end, size = entry & _POSITION, 0
            if entry < 0 or end >= corpus_len or corpus[end] < 0:
                continue
            while (
                size < min(max_depth, end, length)
                and corpus[end - 1 - size] == text[length - 1 - size]
            ):
                size += 1
            for earlier in range(index):
                if sizes[earlier] and entries[earlier] & _POSITION == end:
                    size = 0
            sizes[index] = size if size >= key_len else 0
        size, count = _choose_chain(corpus, corpus_len, entries, sizes, chain)

        own_size, start = divmod(scratch[request * scratch_stride], lp1)
        if own_size >= size:
            count = min(k, length - start) if own_size else 0
            for step in range(count):
                chain[step] = text[start + step]
        count = num_valid[request] = count if num_sampled[request] else 0
        for step in range(k):
            drafts[request * k + step] = chain[step] if step < count else last_sampled[state]


@Kernel
def ingest(
    token_ids: Ints,
    token_ids_stride: int,
    docs: Ints,
    num_docs: int,
    total_len: Ints,
    corpus: Ints,
    corpus_len: int,
    head: Ints,
    doc_seq: Ints,
    head_out: Ints,
    doc_seq_out: Ints,
    table: Ints,
    hash_mul: int,
    num_buckets: int,
    slots: int,
) -> None:
    first = head[0]
    for doc in range(num_docs):
        state, number = docs[2 * doc], doc_seq[0] + doc
        start = max(docs[2 * doc + 1], total_len[state] - corpus_len + 1)
        text, length = (
            token_ids + state * token_ids_stride + start,
            max(total_len[state] - start, 0),
        )
        first = first if first + length < corpus_len else 0
        for end in range(length):
            corpus[first + end] = text[end]
            for half, key_len in enumerate((4, 2)):
                if end >= key_len:
                    bucket = half * num_buckets + _bucket_of(
                        text, end, key_len, hash_mul, num_buckets
                    )
                    place = bucket * slots + number % slots
                    table[place] = max(table[place], number << 32 | first + end)
        corpus[first + length] = -1
        first += length + 1
    head_out[0], doc_seq_out[0] = first, doc_seq[0] + num_docs
