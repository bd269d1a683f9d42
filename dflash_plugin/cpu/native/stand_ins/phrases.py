"""Bad words and the thinking budget. The kernels' parameters are named after vLLM's.

Both look for phrases in a row's text: the committed tokens, then the drafts that lead to that row.
"""

from dflash_kernels.logits.end_thinking import FORCED
from dflash_plugin.cpu.native.lang import Floats, Ints, helper
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.rows import NEG_INF


@helper
def _is_at(
    phrase: Ints, size: int, start: int, committed: Ints, num_committed: int, drafts: Ints
) -> bool:
    for i in range(start, start + size):
        token = committed[i] if i < num_committed else drafts[i - num_committed]
        if token != phrase[i - start]:
            return False
    return True


@helper
def _find_last(
    phrase: Ints,
    size: int,
    first: int,
    length: int,
    committed: Ints,
    num_committed: int,
    drafts: Ints,
) -> int:
    """Where it last starts, from `first` on, in a text of `length` tokens; or -1."""
    for start in range(length - size, max(first, 0) - 1, -1):
        if _is_at(phrase, size, start, committed, num_committed, drafts):
            return start
    return -1


@Kernel
def forbid_bad_words(
    programs_0: int,
    logits: Floats,
    logits_stride: int,
    expanded_idx_mapping: Ints,
    bad_word_token_ids: Ints,
    bad_word_token_ids_stride: int,
    bad_word_offsets: Ints,
    bad_word_offsets_stride: int,
    num_bad_words: Ints,
    all_token_ids: Ints,
    all_token_ids_stride: int,
    prompt_len: Ints,
    total_len: Ints,
    input_ids: Ints,
    expanded_local_pos: Ints,
) -> None:
    for row in range(programs_0):
        req_idx = expanded_idx_mapping[row]
        answer = all_token_ids + (req_idx * all_token_ids_stride + prompt_len[req_idx])
        known = total_len[req_idx] - prompt_len[req_idx]
        drafts = input_ids + (row - expanded_local_pos[row] + 1)
        offsets = bad_word_offsets + req_idx * bad_word_offsets_stride
        for i in range(num_bad_words[req_idx]):
            word = bad_word_token_ids + (req_idx * bad_word_token_ids_stride + offsets[i])
            last = offsets[i + 1] - offsets[i] - 1
            start = known + expanded_local_pos[row] - last
            if start >= 0 and _is_at(word, last, start, answer, known, drafts):
                logits[row * logits_stride + word[last]] = NEG_INF


@Kernel
def note_thinking_markers(
    programs_0: int,
    req_ids: Ints,
    thinking_token_budget: Ints,
    all_token_ids: Ints,
    all_token_ids_stride: int,
    total_len: Ints,
    cached_last_start: Ints,
    cached_last_end: Ints,
    cached_scan_pos: Ints,
    reasoning_start_token_ids: Ints,
    natural_reasoning_end_token_ids: Ints,
    start_len: int,
    natural_end_len: int,
    max_len: int,
) -> None:
    for request in range(programs_0):
        req_idx = req_ids[request]
        if thinking_token_budget[req_idx] < 0:
            continue
        text = all_token_ids + req_idx * all_token_ids_stride
        length = total_len[req_idx]
        if cached_scan_pos[req_idx] > length:
            cached_scan_pos[req_idx] = 0
            cached_last_start[req_idx] = -1
            cached_last_end[req_idx] = -1
        first = cached_scan_pos[req_idx]
        opened = _find_last(reasoning_start_token_ids, start_len, first, length, text, length, text)
        closed = _find_last(
            natural_reasoning_end_token_ids, natural_end_len, first, length, text, length, text
        )
        cached_last_start[req_idx] = max(cached_last_start[req_idx], opened)
        cached_last_end[req_idx] = max(cached_last_end[req_idx], closed)
        cached_scan_pos[req_idx] = max(length - max_len + 1, 0)


@Kernel
def end_chains_thinking(
    programs_0: int,
    logits: Floats,
    logits_stride: int,
    expanded_idx_mapping: Ints,
    thinking_token_budget: Ints,
    all_token_ids: Ints,
    all_token_ids_stride: int,
    total_len: Ints,
    input_ids: Ints,
    expanded_local_pos: Ints,
    cached_last_start: Ints,
    cached_last_end: Ints,
    reasoning_start_token_ids: Ints,
    natural_reasoning_end_token_ids: Ints,
    reasoning_end_token_ids: Ints,
    start_len: int,
    natural_end_len: int,
    end_len: int,
) -> None:
    for row in range(programs_0):
        req_idx = expanded_idx_mapping[row]
        budget = thinking_token_budget[req_idx]
        if budget < 0:
            continue
        known = total_len[req_idx]
        length = known + expanded_local_pos[row]
        drafts = input_ids + (row - expanded_local_pos[row] + 1)
        committed = all_token_ids + req_idx * all_token_ids_stride
        opening, closing = reasoning_start_token_ids, natural_reasoning_end_token_ids
        first = known - start_len + 1
        opened = _find_last(opening, start_len, first, length, committed, known, drafts)
        opened = max(opened, cached_last_start[req_idx])
        first = known - natural_end_len + 1
        closed = _find_last(closing, natural_end_len, first, length, committed, known, drafts)
        closed = max(closed, cached_last_end[req_idx])
        if opened <= closed or length - opened - start_len < budget:
            continue

        written = 0  # How much of the forced ending the text already ends with.
        for size in range(1, min(end_len, length + 1)):
            if _is_at(reasoning_end_token_ids, size, length - size, committed, known, drafts):
                written = size
        logits[row * logits_stride + reasoning_end_token_ids[written]] = FORCED
