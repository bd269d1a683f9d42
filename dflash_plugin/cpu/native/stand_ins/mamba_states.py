"""The runner's copies of recurrent states, which prefix caching aligns to block boundaries.

Parameters are named after the Triton arguments they take.
"""

from dflash_plugin.cpu.native.lang import Ints, bytes_at, helper, move_bytes, pointer_at
from dflash_plugin.cpu.native.launch import Kernel


@Kernel
def note_accepted(
    programs_0: int, idx_mapping: Ints, num_sampled: Ints, num_accepted: Ints
) -> None:
    for request in range(programs_0):
        if idx_mapping[request] >= 0:
            num_accepted[idx_mapping[request]] = max(num_sampled[request], 1)


@Kernel
def choose_state_blocks(
    idx_mapping: Ints,
    state_idx: Ints,
    num_computed_tokens: Ints,
    query_start_loc: Ints,
    num_accepted_tokens: Ints,
    src_col: Ints,
    src_off: Ints,
    num_reqs: int,
    mamba_block_size: int,
) -> None:
    for request in range(num_reqs):
        state = idx_mapping[request]
        if state >= 0:
            end = (
                num_computed_tokens[state] + query_start_loc[request + 1] - query_start_loc[request]
            )
            src_col[state] = state_idx[state]
            src_off[state] = max(num_accepted_tokens[state] - 1, 0)
            state_idx[state] = (end - 1) // mamba_block_size
            if 0 <= src_col[state] != state_idx[state]:
                num_accepted_tokens[state] = 1


@helper
def _move(
    kv_blocks: Ints, to: int, source: int, row: int, start: int, stride: int, size: int, window: int
) -> None:
    """Make the state after `row` the first at column `to`. A window's rows share one block."""
    if window:
        move_bytes(
            start + kv_blocks[to] * stride,
            start + kv_blocks[source] * stride + row * size,
            (window - row) * size,
        )
    else:
        move_bytes(start + kv_blocks[to] * stride, start + kv_blocks[source + row] * stride, size)


@Kernel
def carry_states(
    programs_1: int,
    mamba_state_idx: Ints,
    src_col: Ints,
    token_bias: Ints,
    block_table_ptrs: Ints,
    block_table_stride_req: int,
    state_base_addrs: Ints,
    state_block_strides: Ints,
    state_elem_sizes: Ints,
    state_inner_sizes: Ints,
    state_conv_widths: Ints,
    state_group_indices: Ints,
    idx_mapping: Ints,
    num_reqs: int,
) -> None:
    for request in range(num_reqs):
        state = idx_mapping[request]
        for i in range(
            programs_1 if state >= 0 and 0 <= src_col[state] != mamba_state_idx[state] else 0
        ):
            table = pointer_at(block_table_ptrs[state_group_indices[i]], src_col)
            kv_blocks = table + state * block_table_stride_req
            _move(
                kv_blocks=kv_blocks,
                to=mamba_state_idx[state],
                source=src_col[state],
                row=token_bias[state],
                start=state_base_addrs[i],
                stride=state_block_strides[i],
                size=state_inner_sizes[i] * state_elem_sizes[i],
                window=state_conv_widths[i],
            )


@Kernel
def keep_boundary_states(
    programs_1: int,
    num_accepted_tokens: Ints,
    mamba_state_idx: Ints,
    num_computed_tokens: Ints,
    block_table_ptrs: Ints,
    block_table_stride_req: int,
    state_base_addrs: Ints,
    state_block_strides: Ints,
    state_elem_sizes: Ints,
    state_inner_sizes: Ints,
    state_conv_widths: Ints,
    state_group_indices: Ints,
    num_accepted_tokens_out: Ints,
    idx_mapping: Ints,
    num_reqs: int,
    block_size: int,
) -> None:
    for request in range(num_reqs):
        state = idx_mapping[request]
        if state < 0:
            continue
        row = num_accepted_tokens[state] - 1 - num_computed_tokens[state] % block_size
        to = num_computed_tokens[state] // block_size - 1
        if row >= 0 and to == mamba_state_idx[state]:
            num_accepted_tokens_out[state] = 1
        for i in range(programs_1 if row >= 0 else 0):
            kv_blocks = pointer_at(block_table_ptrs[state_group_indices[i]], mamba_state_idx)
            _move(
                kv_blocks=kv_blocks + state * block_table_stride_req,
                to=to,
                source=mamba_state_idx[state],
                row=row,
                start=state_base_addrs[i],
                stride=state_block_strides[i],
                size=state_inner_sizes[i] * state_elem_sizes[i],
                window=state_conv_widths[i],
            )


@Kernel
def zero_kv_blocks(
    programs_0: int,
    programs_1: int,
    seg_addrs: Ints,
    seg_block_strides: Ints,
    seg_page_sizes: Ints,
    block_ids: Ints,
) -> None:
    """A new block of keys may have held a state. Sizes count words of four bytes."""
    for segment in range(programs_1):
        for i in range(programs_0):
            kv_block = bytes_at(seg_addrs[segment] + 4 * block_ids[i] * seg_block_strides[segment])
            for byte in range(4 * seg_page_sizes[segment]):
                kv_block[byte] = 0
