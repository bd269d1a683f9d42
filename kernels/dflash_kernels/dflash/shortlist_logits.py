"""Logits for some rows of the head, read where they lie."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

FEW_ROWS = 16  # These take a smaller tile.


def reference(
    logits: torch.Tensor,  # out [rows, listed], float32
    hidden: torch.Tensor,  # [rows, width], contiguous
    head: torch.Tensor,  # [vocabulary, width]
    listed: torch.Tensor,  # [listed]
) -> None:
    logits.copy_(hidden.double() @ head[listed].double().T)


@triton.jit(do_not_specialize=["rows"])
def _kernel(
    logits,
    hidden,
    head,
    head_stride,
    listed,
    rows,
    count,
    WIDTH: tl.constexpr,
    WIDEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    row = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(listed + column, column < count, 0).to(tl.int64)[:, None]
    total = tl.zeros([BLOCK_ROWS, BLOCK], tl.float32)
    for first in range(0, WIDTH, BLOCK_WIDTH):
        channel = first + tl.arange(0, BLOCK_WIDTH)[None, :]
        x = tl.load(hidden + row * WIDTH + channel, (row < rows) & (channel < WIDTH), 0.0)
        weights = tl.load(head + tokens * head_stride + channel, channel < WIDTH, 0.0)
        if WIDEN:
            x, weights = x.to(tl.float32), weights.to(tl.float32)
        total += tl.dot(x, tl.trans(weights), input_precision="ieee")
    tl.store(logits + row * count + column, total, (row < rows) & (column < count))


def launch(
    logits: torch.Tensor, hidden: torch.Tensor, head: torch.Tensor, listed: torch.Tensor
) -> None:
    (rows, width), count = hidden.shape, len(listed)
    block_rows = FEW_ROWS if rows <= FEW_ROWS else 64
    _kernel[triton.cdiv(rows, block_rows), triton.cdiv(count, 64)](
        logits=logits,
        hidden=hidden,
        head=head,
        head_stride=head.stride(0),
        listed=listed,
        rows=rows,
        count=count,
        WIDTH=width,
        WIDEN=triton.knobs.runtime.interpret,  # It cannot multiply bfloat16.
        BLOCK_ROWS=block_rows,
        BLOCK=64,
        BLOCK_WIDTH=64,
    )


shortlist_logits = Op(launch, reference)
