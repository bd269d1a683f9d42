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


@helper
def forbid_words_in_row(
    values: Floats,
    answer: Ints,
    known: int,
    drafts: Ints,
    depth: int,
    words: Ints,
    offsets: Ints,
    num_words: int,
) -> None:
    for i in range(num_words):
        word = words + offsets[i]
        last = offsets[i + 1] - offsets[i] - 1
        start = known + depth - last
        if start >= 0 and _is_at(word, last, start, answer, known, drafts):
            values[word[last]] = NEG_INF


@helper
def end_thinking_in_row(
    values: Floats,
    committed: Ints,
    known: int,
    drafts: Ints,
    depth: int,
    budget: int,
    last_markers: tuple[int, int],
    phrases: tuple[Ints, Ints, Ints],
    sizes: tuple[int, int, int],
) -> None:
    """`phrases` open, close and forcibly end reasoning. `last_markers` are the committed text's."""
    if budget < 0:
        return
    opening, closing, ending = phrases
    length = known + depth
    opened = _find_last(opening, sizes[0], known - sizes[0] + 1, length, committed, known, drafts)
    closed = _find_last(closing, sizes[1], known - sizes[1] + 1, length, committed, known, drafts)
    opened = max(opened, last_markers[0])
    closed = max(closed, last_markers[1])
    if opened <= closed or length - opened - sizes[0] < budget:
        return

    written = 0  # How much of the forced ending the text already ends with.
    for size in range(1, min(sizes[2], length + 1)):
        if _is_at(ending, size, length - size, committed, known, drafts):
            written = size
    values[ending[written]] = FORCED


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
        forbid_words_in_row(
            values=logits + row * logits_stride,
            answer=all_token_ids + (req_idx * all_token_ids_stride + prompt_len[req_idx]),
            known=total_len[req_idx] - prompt_len[req_idx],
            drafts=input_ids + (row - expanded_local_pos[row] + 1),
            depth=expanded_local_pos[row],
            words=bad_word_token_ids + req_idx * bad_word_token_ids_stride,
            offsets=bad_word_offsets + req_idx * bad_word_offsets_stride,
            num_words=num_bad_words[req_idx],
        )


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
        end_thinking_in_row(
            values=logits + row * logits_stride,
            committed=all_token_ids + req_idx * all_token_ids_stride,
            known=total_len[req_idx],
            drafts=input_ids + (row - expanded_local_pos[row] + 1),
            depth=expanded_local_pos[row],
            budget=thinking_token_budget[req_idx],
            last_markers=(cached_last_start[req_idx], cached_last_end[req_idx]),
            phrases=(
                reasoning_start_token_ids,
                natural_reasoning_end_token_ids,
                reasoning_end_token_ids,
            ),
            sizes=(start_len, natural_end_len, end_len),
        )
