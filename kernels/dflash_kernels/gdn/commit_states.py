"""Advances every Gated DeltaNet layer's window and state along each tree's accepted path.

It replays the plain recurrence in float32, so that the rounding of `tree_delta`'s matrix products
never reaches a state. A request's state lives in the block of its last scheduled row. When the path
fills an earlier block, the state at that token is left there, for the prefix cache.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dflash_kernels import device
from dflash_kernels.gdn.records import NORM_EPS, GDNCaches, Records, next_state
from dflash_kernels.op import Op

_EPS = tl.constexpr(NORM_EPS)
_BLOCK_VALUES = 32


class Accepted(NamedTuple):
    """The trees of a step, once it has been sampled."""

    start_loc: torch.Tensor  # [trees + 1]: in the records
    requests: torch.Tensor  # [trees]: each one's place in the batch
    query_start_loc: torch.Tensor  # [requests + 1]
    idx_mapping: torch.Tensor  # [requests]
    num_sampled: torch.Tensor  # [requests]: a root inside the prompt samples none, and is kept
    paths: torch.Tensor  # [max_num_reqs, rows of a tree]


def reference(
    caches: GDNCaches,
    records: Records,  # Of all layers.
    accepted: Accepted,
    slot_mapping: torch.Tensor,  # [groups, tokens]
    kv_block_size: int,  # No tree has more rows.
) -> None:
    for tree, request in enumerate(accepted.requests.tolist()):
        start, end = accepted.start_loc[tree : tree + 2].tolist()
        if end > records.inputs.shape[1]:
            continue
        length = max(int(accepted.num_sampled[request]), 1)
        path = accepted.paths[accepted.idx_mapping[request], :length].tolist()
        for layer, group in enumerate(caches.groups):
            own = slot_mapping[group, accepted.query_start_loc[request] :][: end - start].tolist()
            windows, states = caches.windows[layer], caches.states[layer]
            home = own[-1] // kv_block_size
            if home <= 0:
                continue
            window, state = windows[home].clone(), states[home].double()
            for depth, row in enumerate(path):
                window = torch.cat([window[1:], records.inputs[layer, start + row, None]])
                state = next_state(state, records.of_layer(layer), start + row)
                kv_block, place = divmod(own[depth], kv_block_size)
                if place == kv_block_size - 1 and kv_block not in (0, home):
                    windows[kv_block], states[kv_block] = window, state
            windows[home], states[home] = window, state


@triton.jit
def _window_after(
    count,
    window,
    past_stride,
    inputs,
    path,
    past,
    inside,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,
):
    depth = count - PAST + past  # Below 0, it lies in the old window.
    row = tl.load(path + depth, (past < PAST) & (depth >= 0), 0)
    new = tl.load(inputs + row * CHANNELS, inside & (depth >= 0), 0.0)
    old = tl.load(window + (past + count) * past_stride, inside & (depth < 0), 0.0)
    return tl.where(depth >= 0, new.to(tl.float32), old.to(tl.float32))


@triton.jit
def _kernel(
    table,
    windows,
    window_stride,
    past_stride,
    channel_stride,
    states,
    state_stride,
    inputs,
    keys,
    values,
    gates,
    capacity,
    start_loc,
    requests,
    query_start_loc,
    idx_mapping,
    num_sampled,
    paths,
    path_stride,
    slot_mapping,
    slot_mapping_stride,
    kv_block_size,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAST: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    BLOCK_PAST: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
):
    part, layer, tree = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = tl.load(start_loc + tree)
    count = tl.load(start_loc + tree + 1) - start
    request = tl.load(requests + tree)
    slot_mapping += tl.load(table + 3 * layer + 2) * slot_mapping_stride + tl.load(
        query_start_loc + request
    )
    home = tl.load(slot_mapping + count - 1) // kv_block_size
    if (home <= 0) | (start + count > capacity):
        return
    length = tl.maximum(tl.load(num_sampled + request), 1)
    path = paths + tl.load(idx_mapping + request) * path_stride
    root = tl.load(slot_mapping)
    filled = root // kv_block_size
    to_fill = (kv_block_size - root % kv_block_size).to(tl.int32)
    fills = (to_fill <= length) & (filled != home) & (filled > 0)
    start += layer.to(tl.int64) * capacity

    # Each program has a share of the window's channels, and a tile of one head's state.
    past = tl.arange(0, BLOCK_PAST)[:, None]
    channel = part * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    in_window = (past < PAST) & (channel < CHANNELS)
    windows += tl.load(table + 3 * layer) + channel * channel_stride
    inputs += start * CHANNELS + channel
    old = windows + home * window_stride
    if fills:
        window = _window_after(
            to_fill, old, past_stride, inputs, path, past, in_window, CHANNELS, PAST
        )
        tl.store(windows + filled * window_stride + past * past_stride, window, in_window)
    window = _window_after(length, old, past_stride, inputs, path, past, in_window, CHANNELS, PAST)
    tl.debug_barrier()  # Other threads have read what this one overwrites.
    tl.store(old + past * past_stride, window, in_window)

    tiles = tl.cdiv(VALUE_SIZE, BLOCK_VALUES)
    head = part // tiles
    line = part % tiles * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)
    column = tl.arange(0, BLOCK_KEYS)
    in_state = (line < VALUE_SIZE)[:, None] & (column < KEY_SIZE)[None, :]
    states += tl.multiple_of(tl.load(table + 3 * layer + 1), ALIGNMENT)
    states += (head * VALUE_SIZE + line[:, None]) * KEY_SIZE + column[None, :]
    keys += head // (HEADS // KEY_HEADS) * KEY_SIZE + column
    values += head * VALUE_SIZE + line
    state = tl.load(states + home * state_stride, in_state, 0.0).to(tl.float32)
    for depth in range(length):
        record = start + tl.load(path + depth)
        key = tl.load(keys + record * KEY_HEADS * KEY_SIZE, column < KEY_SIZE, 0.0).to(tl.float32)
        key *= tl.rsqrt(tl.sum(key * key) + _EPS)
        value = tl.load(values + record * HEADS * VALUE_SIZE, line < VALUE_SIZE, 0.0)
        state *= tl.exp(tl.load(gates + 2 * record * HEADS + head))
        surprise = value.to(tl.float32) - tl.sum(state * key[None, :], 1)
        surprise *= tl.load(gates + (2 * record + 1) * HEADS + head)
        state += surprise[:, None] * key[None, :]
        if fills & (depth + 1 == to_fill):
            tl.store(states + filled * state_stride, state, in_state)
    tl.debug_barrier()  # The load and the store may give a number to different threads.
    tl.store(states + home * state_stride, state, in_state)


def launch(
    caches: GDNCaches,
    records: Records,
    accepted: Accepted,
    slot_mapping: torch.Tensor,
    kv_block_size: int,
) -> None:
    windows, states = caches.windows[0], caches.states[0]
    layers, capacity, key_heads, key_size = records.keys.shape
    heads, value_size = states.shape[1:3]
    past, channels = windows.shape[1:]
    is_interpreted = device.limits(states.device).architecture == 0  # It pays for each program.
    block_values = 4 * _BLOCK_VALUES if is_interpreted else _BLOCK_VALUES
    parts = heads * triton.cdiv(value_size, block_values)
    _kernel[parts, layers, len(accepted.requests)](
        table=caches.table,
        windows=windows,
        window_stride=windows.stride(0),
        past_stride=windows.stride(1),
        channel_stride=windows.stride(2),
        states=states,
        state_stride=states.stride(0),
        **records._asdict(),
        capacity=capacity,
        **accepted._asdict(),
        path_stride=accepted.paths.stride(0),
        slot_mapping=slot_mapping,
        slot_mapping_stride=slot_mapping.stride(0),
        kv_block_size=kv_block_size,
        KEY_HEADS=key_heads,
        KEY_SIZE=key_size,
        HEADS=heads,
        VALUE_SIZE=value_size,
        CHANNELS=channels,
        PAST=past,
        ALIGNMENT=caches.alignment,
        BLOCK_KEYS=triton.next_power_of_2(key_size),
        BLOCK_VALUES=block_values,
        BLOCK_PAST=triton.next_power_of_2(past),
        BLOCK_CHANNELS=triton.next_power_of_2(triton.cdiv(channels, parts)),
    )


commit_states = Op(launch, reference)
