"""DFlash2's selector: the score of every candidate after every candidate of the step before."""

from typing import Any

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op


def reference(
    scores: torch.Tensor,  # out [requests, depth, predecessor, candidate]
    ids: torch.Tensor,  # [requests, depth, candidates]
    logits: torch.Tensor,  # [requests, depth, candidates]
    gates: torch.Tensor,  # [requests, depth, rank]: the projected hidden states
    anchors: torch.Tensor,  # [requests]: every predecessor of the first step
    predecessors: torch.Tensor,  # [vocabulary, rank]
    successors: torch.Tensor,  # [vocabulary, rank]
) -> None:
    before = torch.cat([anchors[:, None, None].expand_as(ids[:, :1]), ids[:, :-1]], 1)
    gated = predecessors[before].double() * gates[:, :, None]
    scores.copy_(logits[:, :, None] + gated @ successors[ids].double().mT)


@triton.jit
def _kernel(
    scores,
    ids,
    logits,
    gates,
    anchors,
    anchors_stride,
    predecessors,
    successors,
    COUNT: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
):
    request, step = tl.program_id(0), tl.program_id(1)
    row = request * tl.num_programs(1) + step
    choice = tl.arange(0, BLOCK)
    inside = choice < COUNT
    after = tl.load(ids + row * COUNT + choice, inside, 0)
    before = tl.load(ids + (row - 1) * COUNT + choice, inside & (step > 0), 0)
    before = tl.where(step > 0, before, tl.load(anchors + request * anchors_stride))
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for first in range(0, RANK, BLOCK_RANK):
        rank = first + tl.arange(0, BLOCK_RANK)[None, :]
        gate = tl.load(gates + row * RANK + rank, rank < RANK, 0.0).to(tl.float32)
        left = tl.load(predecessors + before[:, None] * RANK + rank, rank < RANK, 0.0)
        right = tl.load(successors + after[:, None] * RANK + rank, rank < RANK, 0.0)
        left, right = left.to(tl.float32) * gate, tl.trans(right.to(tl.float32))
        total += tl.dot(left, right, input_precision="ieee")
    total += tl.load(logits + row * COUNT + choice, inside, 0.0)[None, :]
    out = scores + (row * COUNT + choice[:, None]) * COUNT + choice[None, :]
    tl.store(out, total, inside[:, None] & inside[None, :])


def launch(ids: torch.Tensor, gates: torch.Tensor, anchors: torch.Tensor, **others: Any) -> None:
    requests, depth, count = ids.shape
    _kernel[requests, depth](
        **others,
        ids=ids,
        gates=gates,
        anchors=anchors,
        anchors_stride=anchors.stride(0),
        COUNT=count,
        RANK=gates.shape[2],
        BLOCK=max(16, triton.next_power_of_2(count)),
        BLOCK_RANK=64,
    )


lattice = Op(launch, reference)
