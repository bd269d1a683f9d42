"""The gated delta rule's recurrence, for one sequence."""

from typing import Annotated

import numpy as np
import torch

from dflash_plugin.cpu.native.lang import (
    Floats,
    Ints,
    as_float32,
    heap_floats,
    helper,
    load,
    release,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.rows import LANES, copy, dot, fill, share


@helper
def blend(x: Floats, keep: np.float32, y: Floats, add: np.float32, size: int) -> None:
    """x = keep * x + add * y"""
    x, y = as_float32(x), as_float32(y)
    whole = size - size % LANES
    for i in range(0, whole, LANES):
        x[i] = load(x, i, LANES) * keep + load(y, i, LANES) * add
    for i in range(whole, size):
        x[i] = x[i] * keep + y[i] * add


@Kernel
def _recur(
    thread: int,
    threads: int,
    out: Floats,
    mixed: Floats,
    decays: Floats,
    rates: Floats,
    states: Floats,
    state_indices: Ints,
    first_state: int,
    keeps_all: int,
    rows: int,
    channels: int,
    heads: Annotated[int, Size("states", 1)],
    value_size: Annotated[int, Size("states", 2)],
    key_size: Annotated[int, Size("states", 3)],
    state_stride: Annotated[int, Stride("states", 0)],
) -> None:
    size, key_width = value_size * key_size, (channels - heads * value_size) // 2
    state = heap_floats(size)
    for head in share(heads, thread, threads):
        if first_state < 0:
            fill(state, 0, size, 0.0)
        else:
            copy(state, states + (first_state * state_stride + head * size), size)
        for row in range(rows):
            query = mixed + (row * channels + head * (key_width // key_size) // heads * key_size)
            key = query + key_width
            value = mixed + (row * channels + 2 * key_width + head * value_size)
            query_scale = 1 / np.sqrt((dot(query, query, key_size) + 1e-6) * key_size)
            key_scale = 1 / np.sqrt(dot(key, key, key_size) + 1e-6)
            decay, rate = decays[row * heads + head], rates[row * heads + head]
            for i in range(value_size):
                line = state + i * key_size
                surprise = value[i] - decay * key_scale * dot(line, key, key_size)
                blend(line, decay, key, np.float32(surprise * rate * key_scale), key_size)
                out[(row * heads + head) * value_size + i] = query_scale * dot(
                    line, query, key_size
                )
            if keeps_all or row == rows - 1:
                copy(
                    states + (state_indices[row * keeps_all] * state_stride + head * size),
                    state,
                    size,
                )
    release(state)


def delta_rule(
    mixed: torch.Tensor,  # [rows, queries then keys then values]
    decays: torch.Tensor,  # [rows, heads]
    rates: torch.Tensor,  # [rows, heads]
    states: torch.Tensor,  # [states, heads, value size, key size]
    first_state: int,  # -1 starts from zero.
    state_indices: torch.Tensor,
    keeps_all: bool,  # Store each row's state at its own index, not just the last at the first.
) -> torch.Tensor:
    out = torch.empty(len(mixed), *states.shape[1:3], dtype=torch.float32)
    _recur(
        out=out,
        mixed=mixed.contiguous(),
        decays=decays.contiguous(),
        rates=rates.contiguous(),
        states=states,
        state_indices=state_indices,
        first_state=first_state,
        keeps_all=keeps_all,
        rows=mixed.shape[0],
        channels=mixed.shape[1],
    )
    return out
