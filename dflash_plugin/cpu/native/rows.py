"""Helpers over one row of floats, shared by the kernels."""

import numpy as np

from dflash_plugin.cpu.native.lang import (
    Floats,
    fma,
    helper,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
)
from dflash_plugin.cpu.native.lang import exp as vector_exp

LANES = 8
WIDE = 32  # Four vectors hide a running sum's latency, and share one test of the element type.
NEG_INF = np.float32(-np.inf)


@helper
def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


@helper
def share(count: int, thread: int, threads: int) -> range:
    """This thread's consecutive part of `range(count)`."""
    return range(count * thread // threads, count * (thread + 1) // threads)


@helper
def copy(to: Floats, source: Floats, count: int) -> None:
    """Copy, converting between the two element types."""
    wide, whole = count - count % WIDE, count - count % LANES
    for i in range(0, wide, WIDE):
        to[i] = load(source, i, WIDE)
    for i in range(wide, whole, LANES):
        to[i] = load(source, i, LANES)
    for i in range(whole, count):
        to[i] = source[i]


@helper
def fill(to: Floats, start: int, stop: int, value: float) -> None:
    for i in range(start, stop):
        to[i] = value


@helper
def dot(x: Floats, y: Floats, count: int) -> np.float32:
    whole = count - count % WIDE
    sums = splat(0.0, WIDE)
    for i in range(0, whole, WIDE):
        sums = fma(load(x, i, WIDE), load(y, i, WIDE), sums)
    total = lane_sum(sums)
    for i in range(whole, count):
        total += x[i] * y[i]
    return total


@helper
def largest(x: Floats, count: int) -> np.float32:
    """The largest element, ignoring NaNs."""
    whole = count - count % WIDE
    tops = splat(NEG_INF, WIDE)
    for i in range(0, whole, WIDE):
        tops = maximum(load(x, i, WIDE), tops)
    top = lane_max(tops)
    for i in range(whole, count):
        if x[i] > top:
            top = x[i]
    return top


@helper
def argmax(x: Floats, count: int) -> int:
    """The first index of the largest element, ignoring NaNs."""
    top, start = NEG_INF, 0
    for chunk in range(0, count, 512):
        value = largest(x + chunk, min(512, count - chunk))
        if value > top:
            top, start = value, chunk
    for i in range(start, count):
        if x[i] == top:
            return i
    return 0


@helper
def logsumexp(x: Floats, count: int, divisor: np.float32) -> np.float32:
    """log(sum(exp(x / divisor)))"""
    whole = count - count % LANES
    top = largest(x, count)
    factor = np.float32(1) / divisor
    sums = splat(0.0, LANES)
    for i in range(0, whole, LANES):
        sums = sums + vector_exp((load(x, i, LANES) - top) * factor)
    total = lane_sum(sums)
    for i in range(whole, count):
        total += np.exp((x[i] - top) * factor)
    return top / divisor + np.log(total)
