"""The language that native kernels are written in: pointers and SIMD vectors for numba.

A pointer carries its element type at run time, so one compiled kernel serves every dtype.
`Ints` reads as int64 and `Floats` as float32. Both support `p[i]`, `p[i] = x`, `p + n` and
`if p`, which is false for an absent tensor.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
POINTER = ir.LiteralStructType([I8.as_pointer(), I64])  # address, tag

# The low two bits of a tag are log2 of the element's size.
FP8, BF16, FP32, FP16 = 0, 1, 2, 5
FLOAT_TAGS = {
    torch.float8_e4m3fn: FP8,
    torch.bfloat16: BF16,
    torch.float32: FP32,
    torch.float16: FP16,
}
INT_TAGS = {torch.bool: 0, torch.uint8: 0, torch.int32: 2, torch.int64: 3, torch.uint64: 3}
_ALIGNMENT = 64  # A cache line.
_INT_STORAGE = {0: I8, 2: I32, 3: I64}
_FLOAT_STORAGE = {FP8: I8, BF16: I16, FP16: I16, FP32: F32}

Ints = Annotated[Any, "ints"]
Floats = Annotated[Any, "floats"]
Rows = Annotated[int, "rows"]
Vector = Any

helper: Callable[..., Any] = numba.njit(error_model="numpy", no_cpython_wrapper=True, _nrt=False)


class PointerType(types.Type):
    def __init__(self, is_float: bool) -> None:
        self.is_float = is_float
        super().__init__("Floats" if is_float else "Ints")


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


INTS, FLOATS = PointerType(False), PointerType(True)
register_model(PointerType)(lambda dmm, kind: models.PrimitiveModel(dmm, kind, POINTER))
register_model(VectorType)(
    lambda dmm, kind: models.PrimitiveModel(dmm, kind, ir.VectorType(F32, kind.lanes))
)


def _like(value: ir.Value, element: ir.Type) -> ir.Type:
    """`element`, as a vector if `value` is one."""
    is_vector = isinstance(value.type, ir.VectorType)
    return ir.VectorType(element, value.type.count) if is_vector else element


def constant(kind: ir.Type, value: float) -> ir.Constant:
    return kind([value] * kind.count if isinstance(kind, ir.VectorType) else value)


def broadcast(b: ir.IRBuilder, value: ir.Value, lanes: int) -> ir.Value:
    first = b.insert_element(ir.VectorType(value.type, lanes)(ir.Undefined), value, I32(0))
    return b.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def call_llvm(b: ir.IRBuilder, name: str, *args: ir.Value) -> ir.Value:
    """Call an elementwise LLVM intrinsic on float32 vectors."""
    kind = args[0].type
    signature = ir.FunctionType(kind, [kind] * len(args))
    function = cgutils.get_or_insert_function(b.module, signature, f"llvm.{name}.v{kind.count}f32")
    return b.call(function, args)


def decode(b: ir.IRBuilder, raw: ir.Value, tag: int) -> ir.Value:
    """Stored bits -> float32."""
    floats, words = _like(raw, F32), _like(raw, I32)
    if tag == FP32:
        return raw
    if tag == FP16:
        return b.fpext(b.bitcast(raw, _like(raw, ir.HalfType())), floats)
    if tag == BF16:
        return b.bitcast(b.shl(b.zext(raw, words), constant(words, 16)), floats)
    # e4m3: move sign, exponent and mantissa into place, then correct the exponent's bias.
    bits = b.and_(b.shl(b.sext(raw, words), constant(words, 20)), constant(words, 0x87F00000))
    return b.fmul(b.bitcast(bits, floats), constant(floats, 2.0**120))


def _encode(b: ir.IRBuilder, value: ir.Value, tag: int) -> ir.Value:
    """float32 -> stored bits, rounding to the nearest even."""
    halves, words = _like(value, I16), _like(value, I32)
    if tag == FP32:
        return value
    if tag == FP16:
        return b.bitcast(b.fptrunc(value, _like(value, ir.HalfType())), halves)
    bits, sixteen = b.bitcast(value, words), constant(words, 16)
    is_odd = b.and_(b.lshr(bits, sixteen), constant(words, 1))
    return b.trunc(b.lshr(b.add(b.add(bits, is_odd), constant(words, 0x7FFF)), sixteen), halves)


def for_each_tag(
    b: ir.IRBuilder, pointer: ir.Value, tags: Any, emit: Callable[[int], ir.Value | None]
) -> ir.Value | None:
    """Emit one branch for each element type and merge their results."""
    blocks = {tag: b.append_basic_block() for tag in tags}
    done = b.append_basic_block()
    *others, last = blocks
    switch = b.switch(b.extract_value(pointer, 1), blocks[last])
    for tag in others:
        switch.add_case(I64(tag), blocks[tag])
    results = []
    for tag, block in blocks.items():
        b.position_at_end(block)
        results.append((emit(tag), block))
        b.branch(done)
    b.position_at_end(done)
    if results[0][0] is None:
        return None
    merged = b.phi(results[0][0].type)
    for value, block in results:
        merged.add_incoming(value, block)
    return merged


def address(
    b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, element: ir.Type, lanes: int = 1
) -> ir.Value:
    at = b.gep(b.bitcast(b.extract_value(pointer, 0), element.as_pointer()), [index])
    return at if lanes == 1 else b.bitcast(at, ir.VectorType(element, lanes).as_pointer())


def prefetch(b: ir.IRBuilder, pointer: ir.Value, offset: ir.Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I32, I32, I32])
    function = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
    b.call(function, [address(b, pointer, offset, I8), I32(0), I32(2), I32(1)])


def _load_floats(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, lanes: int) -> ir.Value:
    def emit(tag: int) -> ir.Value:
        at = address(b, pointer, index, _FLOAT_STORAGE[tag], lanes)
        return decode(b, b.load(at, align=1), tag)

    return for_each_tag(b, pointer, _FLOAT_STORAGE, emit)


def _store_floats(b: ir.IRBuilder, pointer: ir.Value, index: ir.Value, value: ir.Value) -> None:
    def emit(tag: int) -> None:
        at = address(b, pointer, index, _FLOAT_STORAGE[tag], getattr(value.type, "count", 1))
        b.store(_encode(b, value, tag), at, align=1)

    for_each_tag(b, pointer, (BF16, FP16, FP32), emit)


def _pointer(b: ir.IRBuilder, start: ir.Value, tag: ir.Value) -> ir.Value:
    return b.insert_value(b.insert_value(POINTER(ir.Undefined), start, 0), tag, 1)


def emit_as(signature: Any, body: Callable[..., ir.Value | None]) -> tuple[Any, Callable]:
    """The (signature, generator) pair that numba expects of an intrinsic."""

    def generate(context: Any, b: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        result = body(b, *args)
        return context.get_dummy_value() if result is None else result

    return signature, generate


def _operator(function: Callable, *patterns: Any) -> Callable:
    """Give `function` an inline meaning for operands of these types.

    The decorated rule maps operand types to `emit_as(...)`. Unlike numba's `overload`, this
    compiles no separate function for each use.
    """

    def define(rule: Callable) -> Callable:
        class Template(AbstractTemplate):
            key = function

            def generic(self, operands: Any, _: Any) -> Any:
                matches = len(operands) == len(patterns) and all(
                    map(isinstance, operands, patterns)
                )
                return rule(*operands)[0] if matches else None

        infer_global(function)(Template)
        lower_builtin(function, *patterns)(
            lambda context, b, signature, args: rule(*signature.args)[1](context, b, None, args)
        )
        return rule

    return define


@_operator(operator.getitem, PointerType, types.Integer)
def _get(pointer: Any, _: Any) -> Any:
    def load_int(b: ir.IRBuilder, p: ir.Value, i: ir.Value) -> ir.Value:
        def emit(tag: int) -> ir.Value:
            return b.sext(b.load(address(b, p, i, _INT_STORAGE[tag])), I64)

        return for_each_tag(b, p, _INT_STORAGE, emit)

    if pointer.is_float:
        return emit_as(
            types.float32(pointer, types.int64), lambda b, p, i: _load_floats(b, p, i, 1)
        )
    return emit_as(types.int64(pointer, types.int64), load_int)


@_operator(operator.setitem, PointerType, types.Integer, VectorType)
@_operator(operator.setitem, PointerType, types.Integer, types.Number)
def _set(pointer: Any, _: Any, value: Any) -> Any:
    def store_int(b: ir.IRBuilder, p: ir.Value, i: ir.Value, x: ir.Value) -> None:
        def emit(tag: int) -> None:
            b.store(b.trunc(x, _INT_STORAGE[tag]), address(b, p, i, _INT_STORAGE[tag]))

        for_each_tag(b, p, _INT_STORAGE, emit)

    if not pointer.is_float:
        return emit_as(types.void(pointer, types.int64, types.int64), store_int)
    stored = value if isinstance(value, VectorType) else types.float32
    return emit_as(types.void(pointer, types.int64, stored), _store_floats)


@_operator(operator.add, PointerType, types.Integer)
def _advance(pointer: Any, _: Any) -> Any:
    def body(b: ir.IRBuilder, p: ir.Value, n: ir.Value) -> ir.Value:
        tag = b.extract_value(p, 1)
        return _pointer(b, address(b, p, b.shl(n, b.and_(tag, I64(3))), I8), tag)

    return emit_as(pointer(pointer, types.int64), body)


@_operator(bool, PointerType)
def _is_present(pointer: Any) -> Any:
    return emit_as(
        types.boolean(pointer), lambda b, p: cgutils.is_not_null(b, b.extract_value(p, 0))
    )


@intrinsic
def pointer_at(_: Any, location: Any, like: Any) -> Any:
    """A pointer to a raw address, with the element type of `like`."""
    return emit_as(
        like(types.int64, like),
        lambda b, at, p: b.insert_value(p, b.inttoptr(at, I8.as_pointer()), 0),
    )


@intrinsic
def bytes_at(_: Any, location: Any) -> Any:
    """A pointer to a raw address, of bytes or booleans."""

    def body(b: ir.IRBuilder, at: ir.Value) -> ir.Value:
        return _pointer(b, b.inttoptr(at, I8.as_pointer()), I64(INT_TAGS[torch.uint8]))

    return emit_as(INTS(types.int64), body)


@intrinsic
def as_float32(_: Any, pointer: Any) -> Any:
    """The same pointer, known at compile time to be to float32."""
    return emit_as(pointer(pointer), lambda b, p: b.insert_value(p, I64(FP32), 1))


@intrinsic
def prefetch_at(_: Any, pointer: Any) -> Any:
    return emit_as(types.void(pointer), lambda b, p: prefetch(b, p, I64(0)))


@intrinsic
def move_bytes(_: Any, to: Any, source: Any, count: Any) -> Any:
    """memmove, between raw addresses."""

    def body(b: ir.IRBuilder, to: ir.Value, source: ir.Value, count: ir.Value) -> None:
        to, source = (b.inttoptr(at, I8.as_pointer()) for at in (to, source))
        cgutils.raw_memmove(b, to, source, count, 1)

    return emit_as(types.void(types.int64, types.int64, types.int64), body)


def _on_stack(kind: PointerType, element: ir.Type, tag: int) -> Any:
    def rule(_: Any, count: Any) -> Any:
        if not isinstance(count, types.IntegerLiteral):
            return None  # It does not compile.

        def body(b: ir.IRBuilder, _: ir.Value) -> ir.Value:
            space = cgutils.alloca_once(b, element, count.literal_value)
            space.align = _ALIGNMENT
            return _pointer(b, b.bitcast(space, I8.as_pointer()), I64(tag))

        return emit_as(kind(count), body)

    return intrinsic(prefer_literal=True)(rule)


def _on_heap(kind: PointerType, itemsize: int, tag: int) -> Any:
    def body(b: ir.IRBuilder, count: ir.Value) -> ir.Value:
        signature = ir.FunctionType(I8.as_pointer(), [I64, I64])
        allocate = cgutils.get_or_insert_function(b.module, signature, "aligned_alloc")
        size = b.and_(b.add(b.mul(count, I64(itemsize)), I64(_ALIGNMENT)), I64(-_ALIGNMENT))
        return _pointer(b, b.call(allocate, [I64(_ALIGNMENT), size]), I64(tag))

    return intrinsic(lambda _, count: emit_as(kind(types.int64), body))


# Uninitialised space. A thread's stack may be only 2 MiB, so it takes constant sizes alone. Space
# on the heap must be given to `release`.
stack_floats = _on_stack(FLOATS, F32, FP32)
stack_ints = _on_stack(INTS, I64, INT_TAGS[torch.int64])
heap_floats = _on_heap(FLOATS, 4, FP32)
heap_ints = _on_heap(INTS, 8, INT_TAGS[torch.int64])


@intrinsic
def release(_: Any, pointer: Any) -> Any:
    def body(b: ir.IRBuilder, p: ir.Value) -> None:
        signature = ir.FunctionType(ir.VoidType(), [I8.as_pointer()])
        free = cgutils.get_or_insert_function(b.module, signature, "free")
        b.call(free, [b.extract_value(p, 0)])

    return emit_as(types.void(pointer), body)


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, index: Any, lanes: Any) -> Any:
    """`lanes` consecutive elements as a vector. `p[i] = vector` stores one."""
    count = lanes.literal_value
    signature = VectorType(count)(pointer, types.int64, lanes)
    return emit_as(signature, lambda b, p, i, _: _load_floats(b, p, i, count))


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    count = lanes.literal_value
    return emit_as(VectorType(count)(types.float32, lanes), lambda b, x, _: broadcast(b, x, count))


def _elementwise(body: Callable[..., ir.Value], *operands: Any) -> Any:
    """An intrinsic over vectors, in which a scalar operand is broadcast."""
    vector = next(x for x in operands if isinstance(x, VectorType))
    kinds = [x if x == vector else types.float32 for x in operands]

    def widened(b: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        return body(b, *(broadcast(b, x, vector.lanes) if x.type == F32 else x for x in args))

    return emit_as(vector(*kinds), widened)


@intrinsic
def fma(_: Any, x: Any, y: Any, z: Any) -> Any:
    """x * y + z"""
    return _elementwise(lambda b, *args: call_llvm(b, "fmuladd", *args), x, y, z)


def _larger(b: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


@intrinsic
def maximum(_: Any, x: Any, y: Any) -> Any:
    """The larger of each pair; `y` where `x` is NaN."""
    return _elementwise(_larger, x, y)


@intrinsic
def where_at_least(_: Any, x: Any, bound: Any, value: Any) -> Any:
    """`value` where x >= bound, else 0."""

    def body(b: ir.IRBuilder, x: ir.Value, bound: ir.Value, value: ir.Value) -> ir.Value:
        return b.select(b.fcmp_ordered(">=", x, bound), value, value.type(None))

    return _elementwise(body, x, bound, value)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """e ** x within 2 ulp; 0 below -87 and capped at 88."""

    def body(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        floats, words = x.type, _like(x, I32)

        def muladd(u: ir.Value, v: ir.Value, w: ir.Value) -> ir.Value:
            return call_llvm(b, "fmuladd", u, v, w)

        top = constant(floats, 88.0)
        x = b.select(b.fcmp_ordered(">", x, top), top, x)
        # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low mantissa bits.
        shifter = constant(floats, 12582912.0)
        shifted = muladd(x, constant(floats, 1.4426950408889634), shifter)
        power = b.fsub(shifted, shifter)
        rest = muladd(power, constant(floats, -0.693359375), x)
        rest = muladd(power, constant(floats, 2.12194440e-4), rest)
        series = constant(floats, 1 / 5040)
        for factorial in (720, 120, 24, 6, 2, 1, 1):
            series = muladd(series, rest, constant(floats, 1 / factorial))
        scale = b.shl(b.add(b.bitcast(shifted, words), constant(words, 127)), constant(words, 23))
        result = b.fmul(series, b.bitcast(scale, floats))
        return b.select(b.fcmp_ordered("<", x, constant(floats, -87.0)), floats(None), result)

    return _elementwise(body, vector)


def _pick(b: ir.IRBuilder, x: ir.Value, y: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return b.shuffle_vector(x, y, ir.VectorType(I32, len(lanes))(list(lanes)))


def _reduction(combine: Callable[..., ir.Value]) -> Any:
    def body(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        while (half := x.type.count // 2) > 0:
            x = combine(b, _pick(b, x, x, range(half)), _pick(b, x, x, range(half, 2 * half)))
        return b.extract_element(x, I32(0))

    return intrinsic(lambda _, vector: emit_as(types.float32(vector), body))


lane_sum = _reduction(ir.IRBuilder.fadd)
lane_max = _reduction(_larger)


@intrinsic(prefer_literal=True)
def fold(_: Any, x: Any, y: Any, distance: Any) -> Any:
    """Add the lanes that are `distance` apart: `x`'s into the lower of the two, `y`'s the upper."""
    gap = distance.literal_value

    def body(b: ir.IRBuilder, x: ir.Value, y: ir.Value, _: ir.Value) -> ir.Value:
        lanes = range(x.type.count)
        stay = [i + len(lanes) if i & gap else i for i in lanes]
        cross = [lane ^ gap for lane in stay]
        return b.fadd(_pick(b, x, y, stay), _pick(b, x, y, cross))

    return emit_as(x(x, y, distance), body)


for _function, _instruction in (
    (operator.add, ir.IRBuilder.fadd),
    (operator.sub, ir.IRBuilder.fsub),
    (operator.mul, ir.IRBuilder.fmul),
    (operator.truediv, ir.IRBuilder.fdiv),
):
    for _right in (VectorType, types.Number):
        _operator(_function, VectorType, _right)(partial(_elementwise, _instruction))
