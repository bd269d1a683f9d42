"""The native versions of `tree_conv`, `tree_delta` and `commit_states`."""

from typing import Annotated, Any

import numpy as np

from dflash_kernels.gdn.commit_states import Accepted
from dflash_kernels.gdn.records import NORM_EPS, GDNCaches, Records, TreeRows
from dflash_kernels.gdn.tree_delta import LEAST_LOG_DECAY, Gating
from dflash_plugin.cpu.native.delta_rule import blend
from dflash_plugin.cpu.native.lang import Floats, Ints, heap_floats, helper, release
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.rows import copy, dot, fill, share


@helper
def _parent(mask: Ints, row: int) -> int:
    """-1 for the root."""
    row -= 1
    while row >= 0 and not mask[row]:
        row -= 1
    return row


@helper
def _copy_to_length(to: Floats, source: Floats, size: int, length: float) -> None:
    copy(to, source, size)
    scale = np.float32(length / np.sqrt(dot(to, to, size) + NORM_EPS))
    blend(to, scale, to, np.float32(0), size)


@Kernel
def _conv(
    thread: int,
    threads: int,
    queries: Floats,
    inputs: Floats,
    keys: Floats,
    values: Floats,
    capacity: Annotated[int, Size("queries", 0)],
    key_width: Annotated[int, Stride("queries", 0)],
    x: Floats,
    x_stride: Annotated[int, Stride("x", 0)],
    weight: Floats,
    channels: Annotated[int, Size("weight", 0)],
    kernel_size: Annotated[int, Size("weight", 1)],
    windows: Floats,
    state_stride: Annotated[int, Stride("windows", 0)],
    past_stride: Annotated[int, Stride("windows", 1)],
    channel_stride: Annotated[int, Stride("windows", 2)],
    start_loc: Ints,
    batch_rows: Ints,
    state_indices: Ints,
    state_indices_stride: Annotated[int, Stride("state_indices", 0)],
    trees: Annotated[int, Size("state_indices", 0)],
    tree_mask: Ints,
    tree_len: Annotated[int, Size("tree_mask", 1)],
) -> None:
    mixed = heap_floats(channels)
    value_width = channels - 2 * key_width
    for tree in range(trees):
        start, end = start_loc[tree], start_loc[tree + 1]
        state_idx = state_indices[tree * state_indices_stride]
        if start == end or state_idx == 0 or end > capacity:
            continue
        first = batch_rows[start]
        for row in share(end - start, thread, threads):
            fill(mixed, 0, channels, 0.0)
            source = row  # Below 0, it counts back through the window.
            for offset in range(kernel_size - 1, -1, -1):
                if source >= 0:
                    line, stride = x + (first + source) * x_stride, 1
                    source = _parent(tree_mask + (first + row) * tree_len, source)
                else:
                    line = windows + (
                        state_idx * state_stride + (kernel_size - 1 + source) * past_stride
                    )
                    stride = channel_stride
                    source -= 1
                for i in range(channels):
                    mixed[i] += line[i * stride] * weight[i * kernel_size + offset]
            for i in range(channels):
                mixed[i] /= np.float32(1) + np.exp(-mixed[i])
            record = start + row
            copy(inputs + record * channels, x + (first + row) * x_stride, channels)
            copy(queries + record * key_width, mixed, key_width)
            copy(keys + record * key_width, mixed + key_width, key_width)
            copy(values + record * value_width, mixed + 2 * key_width, value_width)
    release(mixed)


def tree_conv(records: Records, trees: TreeRows, **others: Any) -> None:
    _conv(**records._asdict(), **trees._asdict(), **others)


@Kernel
def _delta(
    thread: int,
    threads: int,
    out: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    gates: Floats,
    capacity: Annotated[int, Size("queries", 0)],
    key_heads: Annotated[int, Size("queries", 1)],
    key_size: Annotated[int, Size("queries", 2)],
    heads: Annotated[int, Size("out", 1)],
    value_size: Annotated[int, Size("out", 2)],
    a: Floats,
    a_stride: Annotated[int, Stride("a", 0)],
    b: Floats,
    b_stride: Annotated[int, Stride("b", 0)],
    a_log: Floats,
    dt_bias: Floats,
    beta_scale: float,
    states: Floats,
    state_stride: Annotated[int, Stride("states", 0)],
    start_loc: Ints,
    batch_rows: Ints,
    state_indices: Ints,
    state_indices_stride: Annotated[int, Stride("state_indices", 0)],
    trees: Annotated[int, Size("state_indices", 0)],
    tree_mask: Ints,
    tree_len: Annotated[int, Size("tree_mask", 1)],
) -> None:
    """A row's state is the stored one, decayed, plus an update from each row of its path."""
    state, query = heap_floats(value_size * key_size), heap_floats(key_size)
    unit_keys, updates = heap_floats(tree_len * key_size), heap_floats(tree_len * value_size)
    decays, result = heap_floats(tree_len), heap_floats(value_size)
    one = np.float32(1)
    for job in share(trees * heads, thread, threads):
        tree, head = divmod(job, heads)
        start, end = start_loc[tree], start_loc[tree + 1]
        state_idx = state_indices[tree * state_indices_stride]
        if start == end:
            continue
        first = batch_rows[start]
        if state_idx == 0 or end > capacity:
            for row in range(first, first + end - start):
                fill(out + (row * heads + head) * value_size, 0, value_size, 0.0)
            continue
        size = value_size * key_size
        copy(state, states + (state_idx * state_stride + head * size), size)
        for row in range(end - start):
            record, token = start + row, first + row
            step = np.logaddexp(np.float32(0), a[token * a_stride + head] + dt_bias[head])
            log_decay = max(-np.exp(a_log[head]) * step, np.float32(LEAST_LOG_DECAY))
            rate = beta_scale / (one + np.exp(-b[token * b_stride + head]))
            gates[2 * record * heads + head] = log_decay
            gates[(2 * record + 1) * heads + head] = rate
            decays[row] = np.exp(log_decay)

            place = (record * key_heads + head // (heads // key_heads)) * key_size
            key, update = unit_keys + row * key_size, updates + row * value_size
            _copy_to_length(key, keys + place, key_size, 1.0)
            _copy_to_length(query, queries + place, key_size, key_size**-0.5)
            copy(update, values + (record * heads + head) * value_size, value_size)
            fill(result, 0, value_size, 0.0)
            decay = decays[row]
            for other in range(row - 1, -1, -1):
                if tree_mask[token * tree_len + other]:
                    its_key, its_update = unit_keys + other * key_size, updates + other * value_size
                    blend(update, one, its_update, -decay * dot(its_key, key, key_size), value_size)
                    blend(
                        result, one, its_update, decay * dot(its_key, query, key_size), value_size
                    )
                    decay *= decays[other]
            overlap = dot(key, query, key_size)
            for i in range(value_size):
                line = state + i * key_size
                update[i] = rate * (update[i] - decay * dot(line, key, key_size))
                result[i] += decay * dot(line, query, key_size) + overlap * update[i]
            copy(out + (token * heads + head) * value_size, result, value_size)
    release(state)
    release(query)
    release(unit_keys)
    release(updates)
    release(decays)
    release(result)


def tree_delta(records: Records, gating: Gating, trees: TreeRows, **others: Any) -> None:
    _delta(**records._asdict(), **gating._asdict(), **trees._asdict(), **others)


@helper
def _advance_window(
    to: Floats,
    old: Floats,
    inputs: Floats,
    path: Ints,
    count: int,
    past: int,
    channels: int,
    past_stride: int,
    channel_stride: int,
) -> None:
    """Oldest first, so `to` may be `old`."""
    for place in range(past):
        depth = count - past + place
        if depth >= 0:
            line, stride = inputs + path[depth] * channels, 1
        else:
            line, stride = old + (place + count) * past_stride, channel_stride
        for i in range(channels):
            to[place * past_stride + i * channel_stride] = line[i * stride]


@Kernel
def _commit(
    thread: int,
    threads: int,
    table: Ints,
    windows: Floats,
    past: Annotated[int, Size("windows", 1)],
    channels: Annotated[int, Size("windows", 2)],
    window_stride: Annotated[int, Stride("windows", 0)],
    past_stride: Annotated[int, Stride("windows", 1)],
    channel_stride: Annotated[int, Stride("windows", 2)],
    states: Floats,
    state_stride: Annotated[int, Stride("states", 0)],
    heads: Annotated[int, Size("states", 1)],
    value_size: Annotated[int, Size("states", 2)],
    inputs: Floats,
    keys: Floats,
    values: Floats,
    gates: Floats,
    layers: Annotated[int, Size("keys", 0)],
    capacity: Annotated[int, Size("keys", 1)],
    key_heads: Annotated[int, Size("keys", 2)],
    key_size: Annotated[int, Size("keys", 3)],
    start_loc: Ints,
    requests: Ints,
    query_start_loc: Ints,
    idx_mapping: Ints,
    num_sampled: Ints,
    paths: Ints,
    trees: Annotated[int, Size("requests", 0)],
    path_stride: Annotated[int, Stride("paths", 0)],
    slot_mapping: Ints,
    slot_mapping_stride: Annotated[int, Stride("slot_mapping", 0)],
    kv_block_size: int,
) -> None:
    size = value_size * key_size
    state, key = heap_floats(size), heap_floats(key_size)
    for job in share(trees * layers * heads, thread, threads):
        tree, layer, head = job // (layers * heads), job // heads % layers, job % heads
        request, start, end = requests[tree], start_loc[tree], start_loc[tree + 1]
        own = slot_mapping + (table[3 * layer + 2] * slot_mapping_stride + query_start_loc[request])
        home = own[end - start - 1] // kv_block_size
        if home <= 0 or end > capacity:
            continue
        path, length = paths + idx_mapping[request] * path_stride, max(num_sampled[request], 1)
        filled, to_fill = own[0] // kv_block_size, kv_block_size - own[0] % kv_block_size
        fills = to_fill <= length and filled != home and filled > 0
        start += layer * capacity

        if head == 0:
            layers_windows, rows = windows + table[3 * layer], inputs + start * channels
            old = layers_windows + home * window_stride
            layout = (past, channels, past_stride, channel_stride)
            if fills:
                to = layers_windows + filled * window_stride
                _advance_window(to, old, rows, path, to_fill, *layout)
            _advance_window(old, old, rows, path, length, *layout)

        heads_states = states + (table[3 * layer + 1] + head * size)
        copy(state, heads_states + home * state_stride, size)
        for depth in range(length):
            record = start + path[depth]
            place = (record * key_heads + head // (heads // key_heads)) * key_size
            _copy_to_length(key, keys + place, key_size, 1.0)
            value = values + (record * heads + head) * value_size
            decay = np.exp(gates[2 * record * heads + head])
            rate = gates[(2 * record + 1) * heads + head]
            for i in range(value_size):
                line = state + i * key_size
                surprise = value[i] - decay * dot(line, key, key_size)
                blend(line, decay, key, rate * surprise, key_size)
            if fills and depth + 1 == to_fill:
                copy(heads_states + filled * state_stride, state, size)
        copy(heads_states + home * state_stride, state, size)
    release(state)
    release(key)


def commit_states(caches: GDNCaches, records: Records, accepted: Accepted, **others: Any) -> None:
    first_layer: dict[str, Any] = {"windows": caches.windows[0], "states": caches.states[0]}
    _commit(table=caches.table, **first_layer, **records._asdict(), **accepted._asdict(), **others)
