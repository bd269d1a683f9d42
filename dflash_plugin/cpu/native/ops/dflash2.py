"""The kernels of DFlash2's convolution and selector. `dflash_kernels` specifies each."""

from typing import Annotated

from dflash_plugin.cpu.native.lang import Floats, Ints, fma, heap_floats, load, release
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.rows import LANES, WIDE, copy, dot, fill, share


@Kernel
def block_conv(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    base: Floats,
    deltas: Floats,
    block: int,
    rows: Annotated[int, Size("x", 0)],
    channels: Annotated[int, Size("x", 1)],
    kernel_size: Annotated[int, Size("deltas", 1)],
    groups: Annotated[int, Size("deltas", 2)],
    deltas_stride: Annotated[int, Stride("deltas", 0)],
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


@Kernel
def lattice(
    thread: int,
    threads: int,
    scores: Floats,
    ids: Ints,
    logits: Floats,
    gates: Floats,
    anchors: Ints,
    predecessors: Floats,
    successors: Floats,
    requests: Annotated[int, Size("ids", 0)],
    depth: Annotated[int, Size("ids", 1)],
    count: Annotated[int, Size("ids", 2)],
    rank: Annotated[int, Size("gates", 2)],
    anchors_stride: Annotated[int, Stride("anchors", 0)],
) -> None:
    gated, after = heap_floats(rank), heap_floats(count * rank)
    whole = rank - rank % LANES
    for row in share(requests * depth, thread, threads):
        for b in range(count):
            copy(after + b * rank, successors + ids[row * count + b] * rank, rank)
        for a in range(count):
            anchor = anchors[row // depth * anchors_stride]
            token = ids[(row - 1) * count + a] if row % depth else anchor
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
