"""bfloat16 matrix products on x86's 16-bit integer units, which are faster than its floats.

Weights and inputs are cut into blocks along the depth, and each block is scaled by a power of two
until its norm just fits 15 bits. So no sum of products can overflow, and a value is held exactly
unless it is below 1/128 of its block's norm. Each channel's size is first moved from the weights
to the inputs, so that a huge input with tiny weights does not coarsen its neighbours. The error is
then well below what rounding the inputs to bfloat16 has already cost.

As in `matmul`, a row's result does not depend on its batch.
"""

import math
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dflash_plugin.cpu.native import lang
from dflash_plugin.cpu.native.lang import (
    F32,
    I16,
    I32,
    I64,
    Floats,
    Ints,
    Rows,
    as_float32,
    heap_floats,
    helper,
    load,
    release,
    stack_floats,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.matmul import (
    FEATURES,
    GROUP,
    LANES,
    PANEL,
    TILE_ROWS,
    WIDE_TILE_ROWS,
    PackedLinear,
    as_rows,
    out_of_line,
    store_group,
)
from dflash_plugin.cpu.native.rows import WIDE, copy, dot, fill, share

_HAS_VNNI = "+avx512vnni" in FEATURES
_HAS_AVX2_ALONE = "+avx2" in FEATURES and LANES == 8
IS_FASTER = _HAS_VNNI or _HAS_AVX2_ALONE  # Without VNNI, AVX-512 multiplies floats as fast.
_MAX_BLOCK = 512
_UNROLL = 2
_CACHE_LINE = 64  # Bytes.
_INPUT_WORDS = 64 * 1024

# Memory is addressed in words, each a pair of neighbouring values or one float32 unit. A block of
# an input row is its pairs and then its unit. A block of a panel has the same for each column.


def _multiply_add(b: ir.IRBuilder, total: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """total + the dot products of pairs, in place. Left to LLVM, the sums would spill."""
    signature = ir.FunctionType(x.type, [x.type] * 3)
    if _HAS_VNNI:
        return b.asm(signature, "vpdpwssd $2, $1, $0", "=v,v,v,0", [x, y, total], True)
    code = "vpmaddwd $2, $1, %ymm15\nvpaddd %ymm15, $0, $0"
    return b.asm(signature, code, "=x,x,x,0,~{ymm15}", [x, y, total], True)


def _emit_tile(rows: int, b: ir.IRBuilder, *args: ir.Value) -> None:
    """out[rows, panels] = x[rows] @ weights[panels]"""
    out, x, weights, blocks, pairs, ahead, ahead_step = args
    panels = 2 if rows <= WIDE_TILE_ROWS else 1
    words, floats = ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)
    block_words = b.add(pairs, I64(1))
    length = b.mul(blocks, block_words)
    vectors = [(panel, half * LANES) for panel in range(panels) for half in range(2)]
    sums = [[cgutils.alloca_once(b, words) for _ in vectors] for _ in range(rows)]
    results = [
        [lang.address(b, out, I64(row * GROUP + p * PANEL + i), F32, LANES) for p, i in vectors]
        for row in range(rows)
    ]
    for place in (place for row in results for place in row):
        b.store(floats(None), place, align=4)
    inputs = [lang.address(b, x, b.mul(length, I64(row)), I32) for row in range(rows)]

    def words_at(step: ir.Value) -> list[ir.Value]:
        firsts = (b.mul(b.add(step, b.mul(length, I64(p))), I64(PANEL)) for p, _ in vectors)
        places = (b.add(first, I64(i)) for first, (_, i) in zip(firsts, vectors, strict=True))
        return [b.load(lang.address(b, weights, at, I32, LANES), align=4) for at in places]

    def input_at(row: int, step: ir.Value) -> ir.Value:
        return lang.broadcast(b, b.load(b.gep(inputs[row], [step])), LANES)

    with cgutils.for_range(b, blocks) as block:
        first = b.mul(block.index, block_words)
        for total in (total for row in sums for total in row):
            b.store(words(None), total)
        with cgutils.for_range(b, b.udiv(pairs, I64(_UNROLL))) as loop:
            for i in range(_UNROLL):
                step = b.add(first, b.add(b.mul(loop.index, I64(_UNROLL)), I64(i)))
                for line in range(0, 4 * PANEL * panels, _CACHE_LINE):
                    lang.prefetch(b, ahead, b.add(b.mul(step, ahead_step), I64(line)))
                columns = words_at(step)
                for row in range(rows):
                    value = input_at(row, step)
                    for column, total in zip(columns, sums[row], strict=True):
                        b.store(_multiply_add(b, b.load(total), value, column), total)
        last = b.add(first, pairs)
        for row in range(rows):
            unit = b.bitcast(input_at(row, last), floats)
            for units, total, place in zip(words_at(last), sums[row], results[row], strict=True):
                value = b.fmul(b.sitofp(b.load(total), floats), b.bitcast(units, floats))
                b.store(b.fadd(b.fmul(value, unit), b.load(place, align=4)), place, align=4)


@intrinsic
def _tile(
    _: Any, rows: Any, out: Any, x: Any, w: Any, blocks: Any, pairs: Any, ahead: Any, step: Any
) -> Any:
    def body(b: ir.IRBuilder, count: ir.Value, *args: ir.Value) -> None:
        for n in range(1, TILE_ROWS + 1 if IS_FASTER else 0):
            with b.if_then(b.icmp_signed("==", count, I64(n))):
                out_of_line(b, f"fixed_tile_{n}", args, partial(_emit_tile, n))

    number = types.int64
    return lang.emit_as(types.void(number, out, x, w, number, number, ahead, number), body)


@intrinsic
def _store_pairs(_: Any, to: Any, values: Any) -> Any:
    def body(b: ir.IRBuilder, to: ir.Value, values: ir.Value) -> None:
        lanes = values.type.count
        # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits.
        shifted = b.fadd(values, lang.constant(values.type, 12582912.0))
        rounded = b.trunc(b.bitcast(shifted, ir.VectorType(I32, lanes)), ir.VectorType(I16, lanes))
        b.store(rounded, lang.address(b, to, I64(0), I16, lanes), align=4)

    return lang.emit_as(types.void(to, values), body)


@intrinsic
def _power_below(_: Any, value: Any) -> Any:
    """The power of two at or below a positive value; infinity for one that is not finite."""
    return lang.emit_as(
        types.float32(types.float32),
        lambda b, x: b.bitcast(b.and_(b.bitcast(x, I32), I32(0x7F800000)), F32),
    )


@helper
def _encode(to: Floats, row: Floats, scales: Floats, depth: int, blocks: int, pairs: int) -> None:
    values, size = stack_floats(_MAX_BLOCK), 2 * pairs
    for block in range(blocks):
        present, words = min(size, depth - block * size), as_float32(to) + block * (pairs + 1)
        copy(values, row + block * size, present)
        fill(values, present, size, 0.0)
        for i in range(0, size, WIDE):
            values[i] = load(values, i, WIDE) * load(as_float32(scales), block * size + i, WIDE)
        norm = np.sqrt(dot(values, values, size) + np.float32(2.0**-120))
        unit = words[pairs] = _power_below(norm * np.float32(1.001)) * np.float32(2.0**-14)
        for i in range(0, size, WIDE):
            _store_pairs(words + i // 2, load(values, i, WIDE) * (np.float32(1) / unit))


@Kernel
def _encode_rows(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    scales: Floats,
    rows: Annotated[int, Size("x", 0)],
    depth: Annotated[int, Size("x", 1)],
    x_stride: Annotated[int, Stride("x", 0)],
    blocks: int,
    pairs: int,
) -> None:
    for row in share(rows, thread, threads):
        _encode(out + row * blocks * (pairs + 1), x + row * x_stride, scales, depth, blocks, pairs)


@Kernel
def _fixed_matmul(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    scales: Floats,
    weights: Ints,
    bias: Floats,
    rows: Annotated[Rows, Size("x", 0)],
    width: int,
    depth: int,
    x_stride: Annotated[int, Stride("x", 0)],
    blocks: int,
    pairs: int,
) -> None:
    length = blocks * (pairs + 1)
    chunk = min(rows, max(_INPUT_WORDS // length // TILE_ROWS, 1) * TILE_ROWS)
    inputs, sums = heap_floats(chunk * length), heap_floats(chunk * GROUP)
    for start in range(0, rows, chunk):
        count = min(chunk, rows - start)
        for row in range(count):
            source = x + (start + row) * x_stride
            _encode(inputs + row * length, source, scales, depth, blocks, pairs)
        tiles = (count + TILE_ROWS - 1) // TILE_ROWS
        passes = 1 if count <= WIDE_TILE_ROWS else 2 * tiles
        step = (4 * GROUP + passes - 1) // passes
        for group in share((width + GROUP - 1) // GROUP, thread, threads):
            own = weights + group * GROUP * length
            for turn in range(passes):
                panel, tile = turn // tiles, turn % tiles
                first, end = count * tile // tiles, count * (tile + 1) // tiles
                _tile(
                    end - first,
                    sums + (first * GROUP + panel * PANEL),
                    inputs + first * length,
                    own + panel * length * PANEL,
                    blocks,
                    pairs,
                    own + (length * GROUP + length * step * turn // 4),
                    step,
                )
            store_group(out + start * width, sums, bias, group * GROUP, count, width)
    release(inputs)
    release(sums)


class FixedPointLinear(PackedLinear):
    def __init__(self, weight: torch.Tensor) -> None:
        self._blocks = math.ceil(weight.shape[1] / _MAX_BLOCK)
        self._pairs = math.ceil(weight.shape[1] / self._blocks / WIDE) * WIDE // 2
        squares = torch.stack([part.float().square().sum(0) for part in weight.split(1024)]).sum(0)
        self._scales = torch.ones(2 * self._blocks * self._pairs, dtype=torch.float32)
        self._scales[: weight.shape[1]] = (squares.clamp(min=2**-60).log2() / 2).round().exp2()
        super().__init__(weight)

    def _as_stored(self, weight: torch.Tensor) -> torch.Tensor:
        weight = as_rows(weight)
        words = torch.empty((len(weight), self._blocks * (self._pairs + 1)), dtype=torch.float32)
        _encode_rows(
            out=words, x=weight, scales=1 / self._scales, blocks=self._blocks, pairs=self._pairs
        )
        return words.view(torch.int32)

    def _multiply(self, out: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None) -> None:
        _fixed_matmul(
            out=out,
            x=x,
            scales=self._scales,
            weights=self._weights,
            bias=bias,
            width=self.width,
            depth=self.depth,
            blocks=self._blocks,
            pairs=self._pairs,
        )


def pack(weight: torch.Tensor) -> PackedLinear:
    """The fastest product for this weight. Finer dtypes would notice fixed point's rounding."""
    is_coarse = weight.dtype == torch.bfloat16
    return (FixedPointLinear if IS_FASTER and is_coarse else PackedLinear)(weight.detach())
