"""The model runner's bookkeeping. Parameters are named after the Triton arguments they take."""

from dflash_plugin.cpu.native.lang import Floats, Ints, bytes_at, pointer_at
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.rows import copy


@Kernel
def prompt_inputs(
    programs_0: int,
    input_ids: Ints,
    next_prefill_tokens: Ints,
    next_prefill_tokens_stride: int,
    num_lookahead: int,
    idx_mapping: Ints,
    query_start_loc: Ints,
    all_token_ids: Ints,
    all_token_ids_stride: int,
    prefill_lens: Ints,
    num_computed_tokens: Ints,
) -> None:
    for request in range(programs_0):
        state, start = idx_mapping[request], query_start_loc[request]
        count = query_start_loc[request + 1] - start
        left = prefill_lens[state] - num_computed_tokens[state]
        remaining = all_token_ids + (state * all_token_ids_stride + num_computed_tokens[state])
        if left > 0:
            for i in range(count):
                input_ids[start + i] = remaining[i]
            for i in range(num_lookahead):
                token = remaining[count + i] if count + i < left else 0
                next_prefill_tokens[i * next_prefill_tokens_stride + state] = token


@Kernel
def positions_and_lengths(
    programs_0: int,
    pos: Ints,
    seq_lens: Ints,
    idx_mapping: Ints,
    query_start_loc: Ints,
    num_computed_tokens: Ints,
    max_num_reqs: int,
) -> None:
    for request in range(max_num_reqs):
        length = 0
        if request < programs_0 - 1:
            length = num_computed_tokens[idx_mapping[request]]
            for row in range(query_start_loc[request], query_start_loc[request + 1]):
                pos[row] = length
                length += 1
        seq_lens[request] = length


@Kernel
def decode_inputs(
    programs_0: int,
    input_ids: Ints,
    idx_mapping: Ints,
    last_sampled_tokens: Ints,
    query_start_loc: Ints,
    seq_lens: Ints,
    prefill_len: Ints,
    draft_tokens: Ints,
    draft_tokens_stride: int,
    cu_num_logits: Ints,
    logits_indices: Ints,
    num_new_sampled_tokens: int,
) -> None:
    for request in range(programs_0):
        state, count = idx_mapping[request], cu_num_logits[request + 1] - cu_num_logits[request]
        first = query_start_loc[request + 1] - count
        past_prompt = seq_lens[request] - prefill_len[state]
        for i in range(count):
            logits_indices[cu_num_logits[request] + i] = first + i
            node = i - num_new_sampled_tokens
            if node >= 0 and past_prompt > 0:
                input_ids[first + i] = draft_tokens[state * draft_tokens_stride + node]
            elif past_prompt >= count:
                input_ids[first + i] = last_sampled_tokens[state]


@Kernel
def count_rejected(
    programs_0: int,
    num_sampled: Ints,
    num_rejected: Ints,
    seq_lens: Ints,
    cu_num_logits: Ints,
    idx_mapping: Ints,
    prefill_len: Ints,
    is_single_token: int,
) -> None:
    for request in range(programs_0):
        if is_single_token:  # Then `num_sampled` comes uninitialised.
            num_sampled[request] = 1
        if seq_lens[request] < prefill_len[idx_mapping[request]]:
            num_sampled[request] = num_rejected[request] = 0
        else:
            num_rejected[request] = (
                cu_num_logits[request + 1] - cu_num_logits[request] - num_sampled[request]
            )


@Kernel
def commit_tokens(
    programs_0: int,
    idx_mapping: Ints,
    num_computed_tokens: Ints,
    last_sampled_tokens: Ints,
    output_bin_counts: Ints,
    output_bin_counts_stride: int,
    sampled_tokens: Ints,
    sampled_tokens_stride: int,
    num_sampled: Ints,
    num_rejected: Ints,
    query_start_loc: Ints,
    all_token_ids: Ints,
    all_token_ids_stride: int,
    total_len: Ints,
    draft_tokens: Ints,
    draft_tokens_out: Ints,
    num_draft_tokens: int,
) -> None:
    for request in range(programs_0):
        state = idx_mapping[request]
        if state < 0:
            continue
        for i in range(num_draft_tokens):
            draft_tokens_out[state * num_draft_tokens + i] = draft_tokens[
                request * num_draft_tokens + i
            ]
        for i in range(num_sampled[request]):
            token = last_sampled_tokens[state] = sampled_tokens[request * sampled_tokens_stride + i]
            if total_len[state] < all_token_ids_stride:  # A step past the end is dropped.
                all_token_ids[state * all_token_ids_stride + total_len[state]] = token
            total_len[state] += 1
            if output_bin_counts:
                output_bin_counts[state * output_bin_counts_stride + token] += 1
        rows = query_start_loc[request + 1] - query_start_loc[request] if query_start_loc else 0
        num_computed_tokens[state] += rows - num_rejected[request]


@Kernel
def expand_states(
    programs_0: int,
    idx_mapping: Ints,
    expanded_idx_mapping: Ints,
    expanded_local_pos: Ints,
    cu_num_logits: Ints,
) -> None:
    for request in range(programs_0):
        for row in range(cu_num_logits[request], cu_num_logits[request + 1]):
            expanded_idx_mapping[row] = idx_mapping[request]
            expanded_local_pos[row] = row - cu_num_logits[request]


@Kernel
def gather_tables(
    programs_0: int,
    programs_1: int,
    batch_idx_to_req_idx: Ints,
    src_block_table_ptrs: Ints,
    dst_block_table_ptrs: Ints,
    block_table_strides: Ints,
    num_blocks: Ints,
    num_blocks_stride: int,
    num_reqs: int,
    num_computed_tokens: Ints,
    sliding_window_reach: Ints,
    block_sizes: Ints,
    mask_sliding_window: int,
) -> None:
    for group in range(programs_0):
        width, reach = block_table_strides[group], sliding_window_reach[group] * mask_sliding_window
        for request in range(programs_1):
            row = pointer_at(dst_block_table_ptrs[group], block_sizes) + request * width
            blank, owned, state = width, 0, 0
            if request < num_reqs:
                state = batch_idx_to_req_idx[request]
                owned = num_blocks[group * num_blocks_stride + state]
                blank = (
                    max(num_computed_tokens[state] - reach, 0) // block_sizes[group] if reach else 0
                )
                blank = min(blank, owned)
            source = pointer_at(src_block_table_ptrs[group], block_sizes) + state * width
            for i in range(max(blank, owned)):
                row[i] = 0 if i < blank else source[i]


@Kernel
def map_slots(
    programs_0: int,
    programs_1: int,
    max_num_tokens: int,
    idx_mapping: Ints,
    query_start_loc: Ints,
    pos: Ints,
    block_table_ptrs: Ints,
    block_table_strides: Ints,
    block_sizes: Ints,
    slot_mapping_enabled: Ints,
    slot_mappings: Ints,
    slot_mappings_stride: int,
) -> None:
    for group in range(programs_0):
        slots, size = slot_mappings + group * slot_mappings_stride, block_sizes[group]
        for row in range(max_num_tokens):
            slots[row] = -1
        for request in range(programs_1 - 1 if slot_mapping_enabled[group] else 0):
            state = idx_mapping[request]
            table = pointer_at(block_table_ptrs[group], block_sizes)
            kv_blocks = table + state * block_table_strides[group]
            for row in range(
                query_start_loc[request], query_start_loc[request + 1] if state >= 0 else 0
            ):
                slots[row] = kv_blocks[pos[row] // size] * size + pos[row] % size


@Kernel
def staged_writes(
    programs_0: int,
    output: Ints,
    output_stride: int,
    output_strides: Ints,
    write_indices: Ints,
    write_starts: Ints,
    write_contents: Ints,
    write_cu_lens: Ints,
    write_group_ids: Ints,
) -> None:
    done = 0
    for write in range(programs_0):
        row = output + write_indices[write] * output_stride
        if write_group_ids:
            group = write_group_ids[write]
            tensor = pointer_at(output[group], write_contents)
            row = tensor + write_indices[write] * output_strides[group]
        for i in range(write_cu_lens[write] - done):
            row[write_starts[write] + i] = write_contents[done + i]
        done = write_cu_lens[write]


@Kernel
def gather_drafts(
    draft_sampled: Ints,
    pos: Ints,
    input_ids: Ints,
    positions: Ints,
    logits_indices: Ints,
    expanded_idx_mapping: Ints,
    expanded_local_pos: Ints,
    prefill_len: Ints,
    num_logits: int,
) -> None:
    for i in range(num_logits):
        row, local = logits_indices[i], expanded_local_pos[i]
        pos[i] = positions[row]
        is_padding = local > 0 and positions[row] - local < prefill_len[expanded_idx_mapping[i]]
        draft_sampled[i] = -1 if is_padding else input_ids[row]


@Kernel
def rope_positions(
    programs_0: int,
    positions: Ints,
    positions_stride: int,
    prefill_positions: Ints,
    prefill_positions_stride0: int,
    prefill_positions_stride1: int,
    prefill_delta: Ints,
    idx_mapping: Ints,
    query_start_loc: Ints,
    prefill_lens: Ints,
    input_positions: Ints,
    num_dims: int,
) -> None:
    """M-RoPE: a prompt's come from its table, and an answer's follow at a fixed distance."""
    for request in range(programs_0):
        req_idx = idx_mapping[request]
        start = query_start_loc[request]
        table = prefill_positions + req_idx * prefill_positions_stride0
        for row in range(start, query_start_loc[request + 1]):
            for axis in range(num_dims):
                if input_positions[start] < prefill_lens[req_idx]:
                    position = table[axis * prefill_positions_stride1 + input_positions[row]]
                else:
                    position = input_positions[row] + prefill_delta[req_idx]
                positions[axis * positions_stride + row] = position


@Kernel
def overlay_prompt_embeds(
    programs_0: int,
    inputs_embeds: Floats,
    inputs_embeds_stride: int,
    embeds_ptrs: Ints,
    mask_ptrs: Ints,
    embeds_lens: Ints,
    idx_mapping: Ints,
    query_start_loc: Ints,
    num_computed_tokens: Ints,
    hidden_size: int,
) -> None:
    for request in range(programs_0):
        req_idx = idx_mapping[request]
        start = query_start_loc[request]
        done = num_computed_tokens[req_idx]
        embeds = pointer_at(embeds_ptrs[req_idx], inputs_embeds)
        is_token = bytes_at(mask_ptrs[req_idx])
        for i in range(min(query_start_loc[request + 1] - start, embeds_lens[req_idx] - done)):
            if not (is_token and is_token[done + i]):
                row = inputs_embeds + (start + i) * inputs_embeds_stride
                copy(row, embeds + (done + i) * hidden_size, hidden_size)
