"""Gives the target's rows their tree: positions by depth, and the rows that each may see."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

_BLOCK_ROWS = 16


def reference(
    visible: torch.Tensor,  # out [tokens, rows of a tree]: itself and its ancestors
    positions: torch.Tensor,  # out [tokens]
    starts: torch.Tensor,  # [requests + 1]
    seq_lens: torch.Tensor,  # [requests]
    states: torch.Tensor,  # [requests]
    prompt_lens: torch.Tensor,  # [states]: rows that start inside the prompt are a chain
    parents: torch.Tensor,  # [states, nodes]
) -> None:
    """A request with more rows than a tree has is left alone."""
    for request, state in enumerate(states.tolist()):
        start, end = starts[request : request + 2].tolist()
        if end - start > visible.shape[1]:
            continue
        root = int(seq_lens[request]) - (end - start)
        links = parents[state].tolist() if root >= prompt_lens[state] else range(end - start)
        visible[start:end] = 0
        for row in range(end - start):
            if row:
                visible[start + row] = visible[start + links[row - 1]]
            visible[start + row, row] = 1
        positions[start:end] = root + visible[start:end].sum(1) - 1


@triton.jit
def _kernel(
    visible, positions, starts, seq_lens, states, prompt_lens, parents,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    request, first = tl.program_id(0), tl.program_id(1) * BLOCK_ROWS
    start = tl.load(starts + request)
    count = tl.load(starts + request + 1) - start
    if (count > WIDTH) | (first >= count):
        return
    state = tl.load(states + request)
    root = tl.load(seq_lens + request) - count
    row, column = first + tl.arange(0, BLOCK_ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    seen = column <= row
    if root >= tl.load(prompt_lens + state):
        ancestor = tl.where(row < count, row, 0)
        seen = column == ancestor
        while tl.max(ancestor) > 0:
            ancestor = tl.load(parents + state * (WIDTH - 1) + ancestor - 1, ancestor > 0, 0)
            seen |= column == ancestor
    depth = tl.sum(seen.to(tl.int32), 1)[:, None] - 1
    out = visible + (start + row) * WIDTH + column
    tl.store(out, seen.to(tl.uint8), (row < count) & (column < WIDTH))
    tl.store(positions + start + row, root + depth, row < count)


def launch(
    visible: torch.Tensor,
    positions: torch.Tensor,
    starts: torch.Tensor,
    seq_lens: torch.Tensor,
    states: torch.Tensor,
    prompt_lens: torch.Tensor,
    parents: torch.Tensor,
) -> None:
    width = visible.shape[1]
    _kernel[len(states), triton.cdiv(width, _BLOCK_ROWS)](
        visible, positions, starts, seq_lens, states, prompt_lens, parents,
        width, _BLOCK_ROWS, triton.next_power_of_2(width),
    )  # fmt: skip


lay_out_tree = Op(launch, reference)
