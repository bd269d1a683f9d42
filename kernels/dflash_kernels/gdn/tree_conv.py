"""A Gated DeltaNet layer's short convolution, in which a row's past is its ancestors."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from dflash_kernels import device
from dflash_kernels.gdn.records import PER_STEP, Records, TreeRows, each_tree, load_ancestry
from dflash_kernels.op import Op

_BLOCK = 128


def reference(
    queries: torch.Tensor,  # out [capacity, key heads, key size]
    records: Records,  # out: the inputs, keys and values
    x: torch.Tensor,  # [tokens, channels], with any stride between rows
    weight: torch.Tensor,  # [channels, kernel size]; the last is for the row itself
    windows: torch.Tensor,  # [states, kernel size - 1, channels]: the inputs before each root
    trees: TreeRows,
) -> None:
    kernel_size, key_width = weight.shape[1], queries[0].numel()
    for tree in each_tree(trees, len(queries)):
        if tree.state_idx == 0:
            continue
        for row, path in enumerate(tree.paths):
            past = torch.cat([windows[tree.state_idx].float(), x[tree.first :][path].float()])
            mixed = F.silu((past[-kernel_size:].T * weight.float()).sum(1))
            record = tree.start + row
            records.inputs[record] = x[tree.first + row]
            queries[record].view(-1).copy_(mixed[:key_width])
            records.keys[record].view(-1).copy_(mixed[key_width : 2 * key_width])
            records.values[record].view(-1).copy_(mixed[2 * key_width :])


@triton.jit(do_not_specialize=PER_STEP)
def _kernel(
    queries,
    inputs,
    keys,
    values,
    capacity,
    x,
    x_stride,
    weight,
    windows,
    state_stride,
    past_stride,
    channel_stride,
    start_loc,
    batch_rows,
    state_indices,
    state_indices_stride,
    tree_mask,
    KEY_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    TREE_LEN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    tree = tl.program_id(1)
    start = tl.load(start_loc + tree)
    count = tl.load(start_loc + tree + 1) - start
    state_idx = tl.load(state_indices + tree * state_indices_stride).to(tl.int64)
    if (count == 0) | (state_idx == 0) | (start + count > capacity):
        return
    first = tl.load(batch_rows + start).to(tl.int64)
    ancestry = load_ancestry(tree_mask, first, count, TREE_LEN, ROWS)
    depths = tl.sum(ancestry.to(tl.int32), 1) - 1
    rows = tl.arange(0, ROWS)
    channel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (rows < count)[:, None] & (channel < CHANNELS)
    x += first * x_stride + channel
    windows += state_idx * state_stride + channel * channel_stride
    weight += channel * KERNEL_SIZE

    own = tl.load(x + rows[:, None] * x_stride, inside, 0.0)
    total = own.to(tl.float32) * tl.load(weight + KERNEL_SIZE - 1, channel < CHANNELS, 0.0).to(
        tl.float32
    )
    for back in tl.static_range(1, KERNEL_SIZE):
        depth = depths[:, None] - back  # Below 0, it lies in the window.
        is_source = ancestry & (depths[None, :] == depth)
        source = tl.sum(tl.where(is_source, rows[None, :], 0), 1)[:, None]
        in_tree = tl.load(x + source * x_stride, inside & (depth >= 0), 0.0)
        in_window = tl.load(
            windows + (KERNEL_SIZE - 1 + depth) * past_stride, inside & (depth < 0), 0.0
        )
        offset = tl.load(weight + KERNEL_SIZE - 1 - back, channel < CHANNELS, 0.0)
        total += (in_tree.to(tl.float32) + in_window.to(tl.float32)) * offset.to(tl.float32)
    mixed = total * tl.sigmoid(total)

    record = start + rows[:, None]
    is_query = channel < KEY_WIDTH
    is_value = channel >= 2 * KEY_WIDTH
    value_width = CHANNELS - 2 * KEY_WIDTH
    tl.store(inputs + record * CHANNELS + channel, own, inside)
    tl.store(queries + record * KEY_WIDTH + channel, mixed, inside & is_query)
    tl.store(keys + record * KEY_WIDTH + channel - KEY_WIDTH, mixed, inside & ~is_query & ~is_value)
    tl.store(values + record * value_width + channel - 2 * KEY_WIDTH, mixed, inside & is_value)


def launch(
    queries: torch.Tensor,
    records: Records,
    x: torch.Tensor,
    weight: torch.Tensor,
    windows: torch.Tensor,
    trees: TreeRows,
) -> None:
    channels, kernel_size = weight.shape
    is_interpreted = device.limits(x.device).architecture == 0  # It pays for each program.
    block = triton.next_power_of_2(channels) if is_interpreted else _BLOCK
    _kernel[triton.cdiv(channels, block), len(trees.state_indices)](
        queries=queries,
        inputs=records.inputs,
        keys=records.keys,
        values=records.values,
        capacity=len(queries),
        x=x,
        x_stride=x.stride(0),
        weight=weight,
        windows=windows,
        state_stride=windows.stride(0),
        past_stride=windows.stride(1),
        channel_stride=windows.stride(2),
        **trees.arguments(),
        KEY_WIDTH=queries.stride(0),
        CHANNELS=channels,
        KERNEL_SIZE=kernel_size,
        BLOCK=block,
        num_warps=trees.tile // 4,
    )


tree_conv = Op(launch, reference)
