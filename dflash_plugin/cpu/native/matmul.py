"""Matrix products on packed weights.

Weights keep their dtype and are widened to float32 in registers, so any SIMD unit will do. Every
output is summed in the same order whatever the number of rows: a token's result does not depend
on the batch that it is in.
"""

import contextlib
import mmap
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import llvmlite.binding as llvm
import torch
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from dflash_plugin.cpu.native import lang
from dflash_plugin.cpu.native.lang import (
    F32,
    I32,
    I64,
    Floats,
    Rows,
    heap_floats,
    helper,
    load,
    release,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.rows import copy, share

llvm.initialize_native_asmparser()
_LISTED = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = _LISTED.split(",")
LANES = 16 if "+avx512f" in FEATURES else 8
PANEL = 2 * LANES  # Output columns that are stored, and computed, together.
GROUP = 2 * PANEL
TILE_ROWS = 6  # 6 x 2 sums, two weights and one input fill 16 vector registers.
WIDE_TILE_ROWS = 2  # So few rows take both panels at once, to keep enough sums in flight.
_INPUT_FLOATS = 96 * 1024  # Inputs widened at a time: most of an L2 cache.


def _load_panel_row(b: ir.IRBuilder, weights: ir.Value, step: ir.Value, tag: int) -> list[ir.Value]:
    if tag == lang.BF16:  # A 32-bit word holds one column from each half of the panel.
        words = b.load(lang.address(b, weights, b.mul(step, I64(LANES)), I32, LANES), align=4)
        low = b.shl(words, lang.constant(words.type, 16))
        high = b.and_(words, lang.constant(words.type, 0xFFFF0000))
        return [b.bitcast(half, ir.VectorType(F32, LANES)) for half in (low, high)]
    index = b.mul(step, I64(PANEL))
    element = F32 if tag == lang.FP32 else lang.I16
    places = (lang.address(b, weights, b.add(index, I64(i)), element, LANES) for i in (0, LANES))
    return [lang.decode(b, b.load(place, align=2), tag) for place in places]


def _accumulate(b: ir.IRBuilder, total: ir.Value, x: ir.Value, y: ir.Value) -> ir.Value:
    """total + x * y, in place. LLVM's own choice of x86 registers spills and runs 2x slower."""
    if "+fma" not in FEATURES:
        return lang.call_llvm(b, "fmuladd", x, y, total)
    signature = ir.FunctionType(x.type, [x.type] * 3)
    return b.asm(signature, "vfmadd231ps $2, $1, $0", "=v,v,v,0", [x, y, total], True)


def out_of_line(b: ir.IRBuilder, name: str, args: Any, emit: Callable[..., None]) -> None:
    """Call `emit`'s code as a function of its own, which then has all registers to itself."""
    signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    function = cgutils.get_or_insert_function(b.module, signature, name)
    if function.is_declaration:
        function.linkage = "internal"
        function.attributes.add("noinline")
        inner = ir.IRBuilder(function.append_basic_block())
        emit(inner, *function.args)
        inner.ret_void()
    b.call(function, args)


def _emit_tile(rows: int, tag: int, b: ir.IRBuilder, *args: ir.Value) -> None:
    """out[rows, panels] = x[rows, :depth] @ weights[panels, :depth], in registers."""
    out, x, weights, depth, ahead, ahead_step = args
    panels = 2 if rows <= WIDE_TILE_ROWS else 1
    zero = ir.VectorType(F32, LANES)(None)
    sums = [[cgutils.alloca_once_value(b, zero) for _ in range(2 * panels)] for _ in range(rows)]
    inputs = [lang.address(b, x, b.mul(depth, I64(row)), F32) for row in range(rows)]
    with cgutils.for_range(b, depth) as loop:
        lang.prefetch(b, ahead, b.mul(loop.index, ahead_step))
        columns = []
        for panel in range(panels):
            step = b.add(loop.index, b.mul(depth, I64(panel)))
            columns += _load_panel_row(b, weights, step, tag)
        for row in range(rows):
            value = lang.broadcast(b, b.load(b.gep(inputs[row], [loop.index])), LANES)
            for column, total in zip(columns, sums[row], strict=True):
                b.store(_accumulate(b, b.load(total), value, column), total)
    for row in range(rows):
        for i, total in enumerate(sums[row]):
            place = lang.address(b, out, I64(row * GROUP + i * LANES), F32, LANES)
            b.store(b.load(total), place, align=4)


@intrinsic
def _tile(_: Any, rows: Any, out: Any, x: Any, w: Any, depth: Any, ahead: Any, step: Any) -> Any:
    """One tile, while prefetching `depth * step` bytes from `ahead`."""

    def body(b: ir.IRBuilder, count: ir.Value, *args: ir.Value) -> None:
        def emit(tag: int) -> None:
            for n in range(1, TILE_ROWS + 1):
                with b.if_then(b.icmp_signed("==", count, I64(n))):
                    out_of_line(b, f"tile_{n}_{tag}", args, partial(_emit_tile, n, tag))

        lang.for_each_tag(b, args[2], (lang.BF16, lang.FP16, lang.FP32), emit)

    return lang.emit_as(types.void(types.int64, out, x, w, types.int64, ahead, types.int64), body)


@helper
def _group_product(
    sums: Floats, x: Floats, weights: Floats, rows: int, depth: int, itemsize: int
) -> None:
    """All rows by one group. Its passes share the prefetching of the next group evenly."""
    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    passes = 1 if rows <= WIDE_TILE_ROWS else 2 * tiles
    step = (GROUP * itemsize + passes - 1) // passes
    for turn in range(passes):
        panel, tile = turn // tiles, turn % tiles
        first, end = rows * tile // tiles, rows * (tile + 1) // tiles
        out, w = sums + (first * GROUP + panel * PANEL), weights + panel * depth * PANEL
        ahead = weights + (depth * GROUP + depth * step * turn // itemsize)
        _tile(end - first, out, x + first * depth, w, depth, ahead, step)


@helper
def store_group(
    out: Floats, sums: Floats, bias: Floats, column: int, rows: int, width: int
) -> None:
    for row in range(rows):
        line = sums + row * GROUP
        if bias:
            line[0] = load(line, 0, GROUP) + load(bias, column, GROUP)
        copy(out + (row * width + column), line, min(GROUP, width - column))


@Kernel
def _matmul(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    weights: Floats,
    bias: Floats,
    rows: Annotated[Rows, Size("x", 0)],
    width: int,
    depth: int,
    x_stride: Annotated[int, Stride("x", 0)],
    itemsize: int,
) -> None:
    chunk = min(rows, max(_INPUT_FLOATS // depth // TILE_ROWS, 1) * TILE_ROWS)
    inputs, sums = heap_floats(chunk * depth), heap_floats(chunk * GROUP)
    for first in range(0, rows, chunk):
        count = min(chunk, rows - first)
        for row in range(count):
            copy(inputs + row * depth, x + (first + row) * x_stride, depth)
        for group in share((width + GROUP - 1) // GROUP, thread, threads):
            _group_product(sums, inputs, weights + group * GROUP * depth, count, depth, itemsize)
            store_group(out + first * width, sums, bias, group * GROUP, count, width)
    release(inputs)
    release(sums)


class _HugePages:
    """Hands out memory backed by huge pages, which stream faster than small ones."""

    _CHUNK = 64 << 20

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        size = -(-tensor.nbytes // 64) * 64
        if size > len(self._free):
            kv_blocks = mmap.mmap(-1, max(size, self._CHUNK), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            # The kernel may be built without them, and Python without their name.
            with contextlib.suppress(OSError, AttributeError):
                kv_blocks.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(kv_blocks, dtype=torch.uint8)
        space, self._free = self._free[: tensor.nbytes], self._free[size:]
        return space.view(tensor.dtype).view(tensor.shape).copy_(tensor)


_huge_pages = _HugePages()


def pad_columns(tensor: torch.Tensor) -> torch.Tensor:
    """Pad the first dimension with zeros to whole groups."""
    missing = -len(tensor) % GROUP
    return torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])]) if missing else tensor


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """`x` as a matrix whose rows are contiguous."""
    x = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


class PackedLinear:
    """`F.linear` with a fixed weight. It takes and ignores the weight, as vLLM passes one."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.width, self.depth = weight.shape
        panels = pad_columns(self._as_stored(weight.detach())).unflatten(0, (-1, 2, LANES))
        order = (0, 3, 2, 1) if panels.dtype == torch.bfloat16 else (0, 3, 1, 2)
        self._weights = _huge_pages.copy_of(panels.permute(order))
        self._columns = self._weights.permute([order.index(axis) for axis in range(4)])

    def _as_stored(self, weight: torch.Tensor) -> torch.Tensor:
        return weight

    def replace_columns(self, columns: torch.Tensor, weight: torch.Tensor) -> None:
        """`weight` has a row for each of these outputs."""
        places = (columns // PANEL, columns % PANEL // LANES, columns % LANES)
        self._columns[places] = self._as_stored(weight)

    def __call__(
        self, x: torch.Tensor, _weight: object = None, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if x.shape[-1] != self.depth:
            raise ValueError(f"Expected {self.depth} input features, got {x.shape[-1]}")
        out = torch.empty((*x.shape[:-1], self.width), dtype=x.dtype)
        x = as_rows(x)
        if x.shape[0]:
            self._multiply(out, x, None if bias is None else pad_columns(bias))
        return out

    def _multiply(self, out: torch.Tensor, x: torch.Tensor, bias: torch.Tensor | None) -> None:
        _matmul(
            out=out,
            x=x,
            weights=self._weights,
            bias=bias,
            width=self.width,
            depth=self.depth,
            itemsize=self._weights.itemsize,
        )
