"""DFlash2's dynamic convolution, over the earlier rows of the same block."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op

_BLOCK = 1024


def reference(
    out: torch.Tensor,  # [rows, channels]
    x: torch.Tensor,  # [rows, channels], contiguous
    base: torch.Tensor,  # [kernel size, channels]; offset 0 is the row itself
    deltas: torch.Tensor,  # [rows, kernel size, groups]: added to `base` for each row
    block: int,
) -> None:
    weights = base.float() + deltas.float().repeat_interleave(x.shape[1] // deltas.shape[2], -1)
    place = torch.arange(len(x), device=x.device)[:, None] % block
    total = torch.zeros_like(x, dtype=torch.float32)
    for offset in range(len(base)):
        total += torch.where(place >= offset, weights[:, offset] * x.roll(offset, 0), 0)
    out.copy_(total)


@triton.jit
def _kernel(
    out,
    x,
    base,
    deltas,
    deltas_stride,
    block,
    CHANNELS: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = channel < CHANNELS
    delta = deltas + row * deltas_stride + channel // (CHANNELS // GROUPS)
    total = tl.zeros([BLOCK], tl.float32)
    for offset in tl.static_range(KERNEL_SIZE):
        weight = tl.load(base + offset * CHANNELS + channel, inside, 0.0).to(tl.float32)
        weight += tl.load(delta + offset * GROUPS, inside, 0.0).to(tl.float32)
        source = x + (row - offset) * CHANNELS + channel
        total += weight * tl.load(source, inside & (row % block >= offset), 0.0).to(tl.float32)
    tl.store(out + row * CHANNELS + channel, total, inside)


def launch(
    out: torch.Tensor, x: torch.Tensor, base: torch.Tensor, deltas: torch.Tensor, block: int
) -> None:
    rows, channels = x.shape
    _kernel[rows, triton.cdiv(channels, _BLOCK)](
        out, x, base, deltas, deltas.stride(0), block, channels, *deltas.shape[1:], _BLOCK
    )


block_conv = Op(launch, reference)
