"""Kernels of vLLM's own speculators, which would be unfair baselines on the interpreter."""

from dflash_plugin.cpu.native.lang import Floats, Ints, helper
from dflash_plugin.cpu.native.launch import Kernel


@helper
def _slot(kv_blocks: Ints, width: int, position: int, size: int, stride: int) -> int:
    kv_block = kv_blocks[min(position // size, width - 1)]
    return kv_block * stride + position % size if kv_block else -1


@Kernel
def dflash_inputs(
    out_input_ids: Ints,
    out_query_positions: Ints,
    out_is_padding: Ints,
    out_query_start_loc: Ints,
    out_seq_lens: Ints,
    out_query_slot_mapping: Ints,
    out_context_positions: Ints,
    out_context_slot_mapping: Ints,
    out_sample_indices: Ints,
    out_sample_pos: Ints,
    out_sample_idx_mapping: Ints,
    out_temperature: Floats,
    out_seeds: Ints,
    target_positions: Ints,
    target_query_start_loc: Ints,
    idx_mapping: Ints,
    last_sampled: Ints,
    next_prefill_tokens: Ints,
    num_sampled: Ints,
    num_rejected: Ints,
    temperature: Floats,
    seeds: Ints,
    block_table: Ints,
    block_table_stride: int,
    parallel_drafting_token_id: int,
    block_size: int,
    block_stride: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    num_reqs: int,
    sample_from_anchor: int,
) -> None:
    rows, depth = num_query_per_req, num_speculative_steps
    for row in range(num_reqs * rows, max_num_tokens):
        out_input_ids[row] = out_query_positions[row] = 0
        out_is_padding[row], out_query_slot_mapping[row] = 1, -1
    for i in range(num_reqs * depth, max_num_reqs * depth):
        out_sample_indices[i], out_sample_pos[i], out_sample_idx_mapping[i] = 0, 0, -1
    for request in range(max_num_reqs):
        out_query_start_loc[request + 1] = min(request + 1, num_reqs) * rows
        out_seq_lens[request] = 0
    out_query_start_loc[0] = 0

    for request in range(num_reqs):
        state, kv_blocks = idx_mapping[request], block_table + request * block_table_stride
        out_temperature[state], out_seeds[state] = temperature[state], seeds[state]
        kept_end = target_query_start_loc[request + 1] - num_rejected[request]
        for row in range(target_query_start_loc[request], target_query_start_loc[request + 1]):
            position = out_context_positions[row] = target_positions[row] if row < kept_end else 0
            slot = _slot(kv_blocks, block_table_stride, position, block_size, block_stride)
            out_context_slot_mapping[row] = slot if row < kept_end else -1
        root = target_positions[kept_end - 1] + 1
        anchor = last_sampled[state] if num_sampled[request] else next_prefill_tokens[state]
        out_seq_lens[request] = min(root + rows, max_model_len)
        for i in range(rows):
            row = request * rows + i
            out_input_ids[row], out_is_padding[row] = parallel_drafting_token_id if i else anchor, 0
            out_query_positions[row] = min(root + i, max_model_len - 1)
            out_query_slot_mapping[row] = _slot(
                kv_blocks, block_table_stride, root + i, block_size, block_stride
            )
        for step in range(depth):
            i = request * depth + step
            out_sample_indices[i] = request * rows + step + 1 - sample_from_anchor
            out_sample_pos[i], out_sample_idx_mapping[i] = root + step + 1, state


@Kernel
def dflash2_walk(
    programs_0: int,
    scores: Floats,
    candidate: Ints,
    req_state: Ints,
    tokens: Ints,
    realized_scores: Floats,
    num_steps: int,
    top_k: int,
) -> None:
    """Greedy drafts only."""
    for request in range(programs_0):
        is_real, chosen = req_state[request * num_steps] >= 0, 0
        for row in range(request * num_steps, (request + 1) * num_steps):
            offered, chosen = scores + (row * top_k + chosen) * top_k, 0
            for i in range(top_k if is_real else 0):
                realized_scores[row * top_k + i] = offered[i]
                chosen = i if offered[i] > offered[chosen] else chosen
            if is_real:
                tokens[row] = candidate[row * top_k + chosen]


@Kernel
def draft_model_inputs(
    programs_0: int,
    target_input_ids: Ints,
    target_positions: Ints,
    last_sampled: Ints,
    idx_mapping: Ints,
    out_input_ids: Ints,
    out_positions: Ints,
    last_token_indices: Ints,
    out_query_start_loc: Ints,
    out_seq_lens: Ints,
    query_start_loc: Ints,
    seq_lens: Ints,
    num_rejected: Ints,
    max_num_reqs: int,
    max_model_len: int,
) -> None:
    """Each request's rows, and one more: the newest token follows the accepted ones."""
    for request in range(max_num_reqs + 1):
        real = min(request, programs_0)
        out_query_start_loc[request] = query_start_loc[real] + real
    for request in range(programs_0, max_num_reqs):
        out_seq_lens[request] = last_token_indices[request] = 0
    for request in range(programs_0):
        start, end = query_start_loc[request], query_start_loc[request + 1]
        kept_end = end - num_rejected[request]
        for row in range(start, end + 1):
            out_input_ids[row + request] = target_input_ids[row] if row < kept_end else 0
            out_positions[row + request] = min(
                target_positions[start] + row - start, max_model_len - 1
            )
        out_input_ids[kept_end + request] = last_sampled[idx_mapping[request]]
        last_token_indices[request] = kept_end + request
        out_seq_lens[request] = min(seq_lens[request] + 1, max_model_len)


@helper
def latest_match(text: Ints, length: int, most: int) -> tuple[int, int]:
    """The size and end of the longest, then latest, earlier occurrence of the text's ending."""
    best, best_end = 0, 0
    for end in range(length - 1, 0, -1):
        if text[end - 1] == text[length - 1]:
            size = 1
            while size < min(most, end) and text[end - 1 - size] == text[length - 1 - size]:
                size += 1
            if size > best:
                best, best_end = size, end
                if size == most:
                    break
    return best, best_end


@Kernel
def ngram_scan(
    programs_0: int,
    token_ids: Ints,
    token_ids_stride: int,
    idx_mapping: Ints,
    total_len: Ints,
    num_sampled: Ints,
    scratch: Ints,
    scratch_stride: int,
    min_n: int,
    max_n: int,
) -> None:
    """Leaves where the continuation starts, or 0, for `ngram_copy`."""
    for request in range(programs_0):
        state = idx_mapping[request]
        size, end = latest_match(token_ids + state * token_ids_stride, total_len[state], max_n)
        scratch[request * scratch_stride] = end if size >= min_n and num_sampled[request] else 0


@Kernel
def ngram_copy(
    programs_0: int,
    token_ids: Ints,
    token_ids_stride: int,
    idx_mapping: Ints,
    total_len: Ints,
    last_sampled: Ints,
    scratch: Ints,
    scratch_stride: int,
    drafts: Ints,
    k: int,
) -> None:
    for request in range(programs_0):
        state, start = idx_mapping[request], scratch[request * scratch_stride]
        for i in range(k):
            is_copied = start > 0 and start + i < total_len[state]
            token = (
                token_ids[state * token_ids_stride + start + i]
                if is_copied
                else last_sampled[state]
            )
            drafts[request * k + i] = token
