"""The kernels of DFlash2's convolution and selector. `dflash_kernels` specifies each."""

from typing import Any

import torch

from dflash_plugin.cpu.native.lang import (
    Floats,
    Ints,
    fma,
    heap_floats,
    load,
    release,
)
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.rows import (
    LANES,
    WIDE,
    copy,
    dot,
    fill,
    share,
)

Tensor = torch.Tensor


@Kernel
def _block_conv(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    base: Floats,
    deltas: Floats,
    block: int,
    rows: int,
    channels: int,
    kernel_size: int,
    groups: int,
    deltas_stride: int,
) -> None:
    total, size = heap_floats(channels), channels // groups
    for row in share(rows, thread, threads):
        fill(total, 0, channels, 0.0)
        for offset in range(min(kernel_size, row % block + 1)):
            source, weights = x + (row - offset) * channels, base + offset * channels
            for group in range(groups):
                delta = deltas[row * deltas_stride + offset * groups + group]
                first, whole = group * size, (group + 1) * size - size % WIDE
                for i in range(first, whole, WIDE):
                    weight = load(weights, i, WIDE) + delta
                    total[i] = fma(weight, load(source, i, WIDE), load(total, i, WIDE))
                for i in range(whole, first + size - size % LANES, LANES):
                    weight = load(weights, i, LANES) + delta
                    total[i] = fma(weight, load(source, i, LANES), load(total, i, LANES))
                whole = first + size - size % LANES
                for i in range(whole, first + size):
                    total[i] += (weights[i] + delta) * source[i]
        copy(out + row * channels, total, channels)
    release(total)


def block_conv(out: Tensor, x: Tensor, base: Tensor, deltas: Tensor, block: int) -> None:
    _block_conv(
        out=out,
        x=x,
        base=base,
        deltas=deltas,
        block=block,
        rows=x.shape[0],
        channels=x.shape[1],
        kernel_size=deltas.shape[1],
        groups=deltas.shape[2],
        deltas_stride=deltas.stride(0),
    )


@Kernel
def _lattice(
    thread: int,
    threads: int,
    scores: Floats,
    ids: Ints,
    logits: Floats,
    gates: Floats,
    anchors: Ints,
    predecessors: Floats,
    successors: Floats,
    requests: int,
    depth: int,
    count: int,
    rank: int,
    anchors_stride: int,
) -> None:
    gated, after = heap_floats(rank), heap_floats(count * rank)
    whole = rank - rank % LANES
    for row in share(requests * depth, thread, threads):
        for b in range(count):
            copy(after + b * rank, successors + ids[row * count + b] * rank, rank)
        for a in range(count):
            token = (
                ids[(row - 1) * count + a]
                if row % depth
                else anchors[row // depth * anchors_stride]
            )
            for i in range(0, whole, LANES):
                gated[i] = load(predecessors, token * rank + i, LANES) * load(
                    gates, row * rank + i, LANES
                )
            for i in range(whole, rank):
                gated[i] = predecessors[token * rank + i] * gates[row * rank + i]
            for b in range(count):
                scores[(row * count + a) * count + b] = logits[row * count + b] + dot(
                    gated, after + b * rank, rank
                )
    release(gated)
    release(after)


def lattice(ids: Tensor, gates: Tensor, anchors: Tensor, **others: Any) -> None:
    _lattice(
        **others,
        ids=ids,
        gates=gates,
        anchors=anchors,
        requests=ids.shape[0],
        depth=ids.shape[1],
        count=ids.shape[2],
        rank=gates.shape[2],
        anchors_stride=anchors.stride(0),
    )
