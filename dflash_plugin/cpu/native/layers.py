"""Norm, rotary embedding and gated activation."""

from typing import Annotated, Any

import numpy as np
import torch

from dflash_plugin.cpu.native.lang import (
    Floats,
    Ints,
    Rows,
    as_float32,
    exp,
    heap_floats,
    helper,
    load,
    release,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.matmul import as_rows
from dflash_plugin.cpu.native.rows import WIDE, copy, dot, share

_PARALLEL = 4096  # Elements, below which a second thread costs more than it saves.


def _serial(rows: torch.Tensor) -> int:
    return _PARALLEL * len(rows) // max(rows.numel(), 1)


@helper
def normalise(out: Floats, values: Floats, weight: Floats, size: int, eps: np.float32) -> None:
    values = as_float32(values)
    scale = np.float32(1) / np.sqrt(dot(values, values, size) / np.float32(size) + eps)
    whole = size - size % WIDE
    for i in range(0, whole, WIDE):
        out[i] = load(values, i, WIDE) * scale * load(weight, i, WIDE)
    for i in range(whole, size):
        out[i] = values[i] * scale * weight[i]


@helper
def rotate_head(x: Floats, cos_sin: Floats, half: int, neox: int) -> None:
    whole = half - half % WIDE if neox else 0
    for i in range(0, whole, WIDE):
        cos, sin = load(cos_sin, i, WIDE), load(cos_sin, half + i, WIDE)
        left, right = load(x, i, WIDE), load(x, half + i, WIDE)
        x[i], x[half + i] = left * cos - right * sin, right * cos + left * sin
    for i in range(whole, half):
        first, second = (i, half + i) if neox else (2 * i, 2 * i + 1)
        u, v = x[first], x[second]
        x[first] = u * cos_sin[i] - v * cos_sin[half + i]
        x[second] = v * cos_sin[i] + u * cos_sin[half + i]


@Kernel
def _rms_norm(
    thread: int,
    threads: int,
    out: Floats,
    summed: Floats,
    x: Floats,
    residual: Floats,
    weight: Floats,
    outer: Annotated[Rows, Size("x", 0)],
    inner: Annotated[int, Size("x", 1)],
    size: Annotated[int, Size("x", 2)],
    outer_stride: Annotated[int, Stride("x", 0)],
    inner_stride: Annotated[int, Stride("x", 1)],
    weight_stride: int,
    eps: float,
) -> None:
    values = heap_floats(size)
    whole = size - size % WIDE
    for row in share(outer * inner, thread, threads):
        copy(values, x + (row // inner * outer_stride + row % inner * inner_stride), size)
        if residual:
            for i in range(0, whole, WIDE):
                values[i] = load(values, i, WIDE) + load(residual, row * size + i, WIDE)
            for i in range(whole, size):
                values[i] += residual[row * size + i]
            copy(summed + row * size, values, size)
        normalise(out + row * size, values, weight + row // inner * weight_stride, size, eps)
    release(values)


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, residual: torch.Tensor | None = None
) -> Any:
    """With `residual` it also returns the sum. A 2-D `weight` has a row for each `x[i]`."""
    out = torch.empty(x.shape, dtype=x.dtype)
    summed = None if residual is None else torch.empty(x.shape, dtype=x.dtype)
    if x.numel():
        rows = x[0] if x.dim() > 2 and len(x) == 1 and weight.dim() == 1 else x  # Transformers'.
        if rows.dim() != 3:
            rows = rows.reshape(len(rows) if rows.dim() > 1 else 1, -1, x.shape[-1])
        rows = rows if rows.stride(2) == 1 else rows.contiguous()
        _rms_norm(
            out=out,
            summed=summed,
            x=rows,
            residual=residual if residual is None else residual.contiguous(),
            weight=weight,
            weight_stride=weight.stride(0) if weight.dim() == 2 else 0,
            eps=eps,
            serial_rows=_serial(rows),
        )
    return out if summed is None else (out, summed)


@Kernel
def _rotate(
    thread: int,
    threads: int,
    x: Floats,
    positions: Ints,
    cos_sin: Floats,
    tokens: Annotated[Rows, Size("x", 0)],
    heads: Annotated[int, Size("x", 1)],
    token_stride: Annotated[int, Stride("x", 0)],
    head_stride: Annotated[int, Stride("x", 1)],
    width: Annotated[int, Size("cos_sin", 1)],
    neox: int,
) -> None:
    for token in share(tokens, thread, threads):
        angles = cos_sin + positions[token] * width
        for head in range(heads):
            rotate_head(x + (token * token_stride + head * head_stride), angles, width // 2, neox)


def rotate(
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None,
    head_size: int,
    cos_sin: torch.Tensor,
    neox: bool,
) -> None:
    """In place."""
    positions = positions.reshape(-1).contiguous()
    for x in (query, key):
        if x is not None and x.numel():
            heads = x.view(positions.shape[0], -1, head_size)
            _rotate(
                x=heads, positions=positions, cos_sin=cos_sin, neox=neox, serial_rows=_serial(heads)
            )


@Kernel
def _rotate_halves(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    cos: Floats,
    sin: Floats,
    heads: Annotated[int, Size("x", 1)],
    tokens: Annotated[Rows, Size("x", 2)],
    size: Annotated[int, Size("x", 3)],
    head_stride: Annotated[int, Stride("x", 1)],
    token_stride: Annotated[int, Stride("x", 2)],
) -> None:
    angles, values = heap_floats(size), heap_floats(size)
    for token in share(tokens, thread, threads):
        copy(angles, cos + token * size, size // 2)
        copy(angles + size // 2, sin + token * size, size // 2)
        for head in range(heads):
            copy(values, x + (token * token_stride + head * head_stride), size)
            rotate_head(values, angles, size // 2, True)
            copy(out + (token * heads + head) * size, values, size)
    release(angles)
    release(values)


def rotate_halves(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """As in transformers: x is [1, heads, tokens, size] and the angles [1, tokens, size]."""
    _, heads, tokens, size = x.shape
    out = torch.empty((1, tokens, heads, size), dtype=x.dtype)
    _rotate_halves(out=out, x=x, cos=cos, sin=sin, serial_rows=_serial(out[0]))
    return out.transpose(1, 2)


@Kernel
def _silu_and_mul(
    thread: int,
    threads: int,
    out: Floats,
    x: Floats,
    rows: Annotated[Rows, Size("x", 0)],
    size: Annotated[int, Size("out", -1)],
    stride: Annotated[int, Stride("x", 0)],
) -> None:
    whole = size - size % WIDE
    for row in share(rows, thread, threads):
        gates, result = x + row * stride, out + row * size
        for i in range(0, whole, WIDE):
            gate = load(gates, i, WIDE)
            result[i] = gate / (exp(gate * -1.0) + 1.0) * load(gates, size + i, WIDE)
        for i in range(whole, size):
            result[i] = gates[i] / (1 + np.exp(-gates[i])) * gates[size + i]


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty((*x.shape[:-1], x.shape[-1] // 2), dtype=x.dtype)
    rows = as_rows(x)
    _silu_and_mul(out=out, x=rows, serial_rows=_serial(rows))
    return out
