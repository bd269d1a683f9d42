"""vLLM's random draws, bit for bit: MurmurHash3 for Gumbel noise and Philox for acceptance."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dflash_plugin.cpu.native import lang
from dflash_plugin.cpu.native.lang import F32, I32, I64, helper
from dflash_plugin.cpu.native.rows import WIDE

_WORD = 0xFFFFFFFF


def _mix(b: ir.IRBuilder, state: ir.Value, key: ir.Value) -> ir.Value:
    def times(x: ir.Value, factor: int) -> ir.Value:
        return b.mul(x, lang.constant(x.type, factor))

    def rotated(x: ir.Value, bits: int) -> ir.Value:
        return b.or_(
            b.shl(x, lang.constant(x.type, bits)), b.lshr(x, lang.constant(x.type, 32 - bits))
        )

    key = times(rotated(times(key, 0xCC9E2D51), 15), 0x1B873593)
    return b.add(times(rotated(b.xor(state, key), 13), 5), lang.constant(state.type, 0xE6546B64))


@intrinsic
def token_uniforms(_: Any, seed: Any, position: Any, first_token: Any) -> Any:
    """One draw in (0, 1] for each of WIDE consecutive tokens."""

    def body(b: ir.IRBuilder, seed: ir.Value, position: ir.Value, first: ir.Value) -> ir.Value:
        words, floats = ir.VectorType(I32, WIDE), ir.VectorType(F32, WIDE)
        state = I32(0)
        for key in (seed, b.lshr(seed, I64(32)), position):
            state = _mix(b, state, b.trunc(key, I32))
        tokens = b.add(lang.broadcast(b, b.trunc(first, I32), WIDE), words(list(range(WIDE))))
        bits = b.xor(_mix(b, lang.broadcast(b, state, WIDE), tokens), lang.constant(words, 16))
        for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = b.mul(
                b.xor(bits, b.lshr(bits, lang.constant(words, shift))), lang.constant(words, factor)
            )
        high = b.sitofp(b.lshr(bits, lang.constant(words, 16)), floats)
        low = b.fadd(
            b.sitofp(b.and_(bits, lang.constant(words, 0xFFFF)), floats), lang.constant(floats, 0.5)
        )
        return b.fadd(
            b.fmul(high, lang.constant(floats, 2.0**-16)),
            b.fmul(low, lang.constant(floats, 2.0**-32)),
        )

    return lang.emit_as(lang.VectorType(WIDE)(types.int64, types.int64, types.int64), body)


@helper
def gumbel(uniform: np.float32) -> np.float32:
    return np.float32(-np.log(-np.log1p(-min(np.float64(uniform), 1 - 2.0**-24))))


@helper
def acceptance_uniform(seed: int, position: int) -> np.float32:
    a, b, c, d = position & _WORD, position >> 32, 0, 0
    for turn in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a = (second >> 32 ^ b ^ seed + turn * 0x9E3779B9) & _WORD
        c = (first >> 32 ^ d ^ (seed >> 32) + turn * 0xBB67AE85) & _WORD
        b, d = second & _WORD, first & _WORD
    return np.float32(max(min(a, _WORD - a), 1)) * np.float32(4.6566127342e-10)
