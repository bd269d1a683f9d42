"""Draws tokens as vLLM's Triton kernels do. Parameters are named after those they stand in for."""

from typing import Annotated

import numpy as np
import torch

from dflash_plugin.cpu.native.lang import (
    Floats,
    Ints,
    exp,
    helper,
    lane_max,
    load,
    maximum,
    stack_floats,
)
from dflash_plugin.cpu.native.launch import Kernel, Size, Stride
from dflash_plugin.cpu.native.matmul import as_rows
from dflash_plugin.cpu.native.rows import LANES, NEG_INF, WIDE, argmax, largest, logsumexp, share
from dflash_plugin.cpu.native.stand_ins.noise import acceptance_uniform, gumbel, token_uniforms

_DRAFT_SALT = 1 << 30


@helper
def _draw(
    logits: Floats, count: int, seed: int, position: int, divisor: np.float32, barred: int
) -> int:
    """The argmax of logits / divisor plus Gumbel noise.

    The noise is at most -log(u), so a token can win only if u < exp(logit - best). That spares
    nearly all the logarithms.
    """
    uniforms = stack_floats(WIDE)
    best, winner = NEG_INF, 0
    floor = (
        largest(logits, count) / divisor - np.float32(2.82) if barred < 0 else NEG_INF
    )  # The least noise.
    for first in range(0, count, WIDE):
        draws = token_uniforms(seed, position, first)
        if first + WIDE <= count and max(best, floor) > NEG_INF:
            odds = exp(load(logits, first, WIDE) * (1 / divisor) - max(best, floor))
            if not lane_max(maximum(odds * 1.001 - draws, -1.0)) >= 0:
                continue
        uniforms[0] = draws
        for token in range(first, min(first + WIDE, count)):
            value, uniform = logits[token] / divisor, uniforms[token - first]
            if (
                token != barred
                and value > NEG_INF
                and uniform <= np.exp(value - max(best, floor)) * 1.001
            ):
                value += gumbel(uniform)
                if value > best:
                    best, winner = value, token
    return winner


@Kernel
def _sample(
    thread: int,
    threads: int,
    out: Ints,
    logits: Floats,
    states: Ints,
    temperatures: Floats,
    seeds: Ints,
    positions: Ints,
    rows: Annotated[int, Size("logits", 0)],
    count: Annotated[int, Size("logits", 1)],
    stride: Annotated[int, Stride("logits", 0)],
    divides: int,
    salt: int,
) -> None:
    for row in share(rows, thread, threads):
        state = states[row] if states else -1
        if state < 0 or temperatures[state] == 0:
            out[row] = argmax(logits + row * stride, count)
        else:
            divisor = temperatures[state] if divides else np.float32(1)
            out[row] = _draw(
                logits + row * stride, count, seeds[state], positions[row] + salt, divisor, -1
            )


def gumbel_sample(
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    pos: torch.Tensor,
    apply_temperature: bool,
    is_drafting: bool,
) -> torch.Tensor:
    out, logits = torch.empty(len(logits), dtype=torch.int64), as_rows(logits)
    _sample(
        out=out,
        logits=logits,
        states=expanded_idx_mapping.contiguous(),
        temperatures=temperature,
        seeds=seed,
        positions=pos.contiguous(),
        divides=apply_temperature,
        salt=_DRAFT_SALT if is_drafting else 0,
    )
    return out


def greedy_argmax(logits: torch.Tensor) -> torch.Tensor:
    out, rows = torch.empty(logits.shape[:-1], dtype=torch.int64), as_rows(logits)
    _sample(
        out=out,
        logits=rows,
        states=None,
        temperatures=None,
        seeds=None,
        positions=None,
        divides=False,
        salt=0,
    )
    return out


@Kernel
def divide_by_temperature(
    thread: int,
    threads: int,
    programs_0: int,
    logits: Floats,
    logits_stride: int,
    expanded_idx_mapping: Ints,
    temperature: Floats,
    vocab_size: int,
) -> None:
    whole = vocab_size - vocab_size % LANES
    for row in share(programs_0, thread, threads):
        values, divisor = logits + row * logits_stride, temperature[expanded_idx_mapping[row]]
        if divisor != 0 and divisor != 1:
            for i in range(0, whole, LANES):
                values[i] = load(values, i, LANES) / divisor
            for i in range(whole, vocab_size):
                values[i] /= divisor


@Kernel
def _verify_chains(
    thread: int,
    threads: int,
    sampled: Ints,
    num_sampled: Ints,
    logits: Floats,
    drafts: Ints,
    starts: Ints,
    positions: Ints,
    states: Ints,
    temperatures: Floats,
    seeds: Ints,
    requests: Annotated[int, Size("sampled", 0)],
    tree_len: Annotated[int, Size("sampled", 1)],
    count: Annotated[int, Size("logits", 1)],
    stride: Annotated[int, Stride("logits", 0)],
) -> None:
    one = np.float32(1)
    for request in share(requests, thread, threads):
        seed, is_greedy = seeds[states[request]], temperatures[states[request]] == 0
        for row in range(starts[request], starts[request + 1]):
            values, step = logits + row * stride, row - starts[request]
            token = draft = drafts[row + 1] if row + 1 < starts[request + 1] else -1
            if is_greedy:
                token = argmax(values, count)
            elif draft < 0 or not (
                values[draft] - logsumexp(values, count, one)
                > np.log(acceptance_uniform(seed, positions[row]))
            ):
                token = _draw(values, count, seed, positions[row], one, draft)
            sampled[request * tree_len + step], num_sampled[request] = token, step + 1
            if token != draft:
                break


def verify_chains(
    target_logits: torch.Tensor,
    draft_sampled: torch.Tensor,
    cu_num_logits: torch.Tensor,
    pos: torch.Tensor,
    idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    num_speculative_steps: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """vLLM's rule for drafts that were not sampled."""
    sampled = torch.zeros(len(idx_mapping), num_speculative_steps + 1, dtype=torch.int64)
    num_sampled = torch.zeros(len(idx_mapping), dtype=torch.int32)
    _verify_chains(
        sampled=sampled,
        num_sampled=num_sampled,
        logits=target_logits,
        drafts=draft_sampled,
        starts=cu_num_logits,
        positions=pos,
        states=idx_mapping,
        temperatures=temperature,
        seeds=seed,
    )
    return sampled, num_sampled
