"""The gated delta rule over a tree, from one state that it reads once and does not write.

With S the stored state, G_i the sum of the log decays on row i's path, and D_ij = exp(G_i - G_j)
where j is i or its ancestor, the recurrence along every path unrolls to

    A = diag(rate) (D * K K^T), without its diagonal
    M = (D * Q K^T) (I + A)^-1 diag(rate)
    O = (diag(exp G) Q - M diag(exp G) K) S^T + M V
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from dflash_kernels.gdn.records import (
    NORM_EPS,
    PER_STEP,
    Records,
    TreeRows,
    each_tree,
    load_ancestry,
    next_state,
    unit_length,
)
from dflash_kernels.op import Op

_EPS = tl.constexpr(NORM_EPS)
LEAST_LOG_DECAY = -100.0  # The decay is as good as 0 there, and sums of such logs stay exact.
_LEAST_LOG_DECAY = tl.constexpr(LEAST_LOG_DECAY)
_BLOCK_VALUES = 64


class Gating(NamedTuple):
    """In the model's own words."""

    a: torch.Tensor  # [tokens, heads], with any stride between rows
    b: torch.Tensor  # The same.
    a_log: torch.Tensor  # [heads]
    dt_bias: torch.Tensor  # [heads]
    beta_scale: float


def reference(
    out: torch.Tensor,  # out [tokens, heads, value size], contiguous: 0 for a tree with no state
    records: Records,  # It reads the keys and values, and writes the gates.
    queries: torch.Tensor,  # [capacity, key heads, key size]
    gating: Gating,
    states: torch.Tensor,  # [states, heads, value size, key size]
    trees: TreeRows,
) -> None:
    steps = F.softplus(gating.a.float() + gating.dt_bias.float())
    log_decays = (-gating.a_log.float().exp() * steps).clamp(min=LEAST_LOG_DECAY)
    gates = torch.stack([log_decays, gating.beta_scale * gating.b.float().sigmoid()], 1)
    heads, _, key_size = states.shape[1:]
    for tree in each_tree(trees, len(queries)):
        if tree.state_idx == 0:
            out[tree.first : tree.first + len(tree.paths)] = 0
            continue
        after: list[torch.Tensor] = []
        for row, path in enumerate(tree.paths):
            records.gates[tree.start + row] = gates[tree.first + row]
            before = after[path[-2]] if row else states[tree.state_idx].double()
            after.append(next_state(before, records, tree.start + row))
            query = unit_length(queries[tree.start + row].double()) * key_size**-0.5
            query = query.repeat_interleave(heads // len(query), 0)
            out[tree.first + row] = (after[row] * query[:, None, :]).sum(-1)


@triton.jit
def _softplus(x):
    """A steep layer multiplies a small result, which log(1 + y) would round coarsely."""
    y = tl.exp(-tl.abs(x))
    series = y * (1 - y * (1 / 2 - y * (1 / 3 - y / 4)))
    return tl.maximum(x, 0.0) + tl.where(y < 0.03, series, tl.log(1 + y))


@triton.jit
def _decays(log_decays, ancestry):
    """exp(G) and D. Whole parts are summed apart, so one steep gate blurs no difference."""
    wholes = tl.ceil(log_decays)
    whole = tl.sum(tl.where(ancestry, wholes[None, :], 0.0), 1)
    part = tl.sum(tl.where(ancestry, (log_decays - wholes)[None, :], 0.0), 1)
    between = (whole[:, None] - whole[None, :]) + (part[:, None] - part[None, :])
    return tl.exp(whole + part), tl.exp(tl.where(ancestry, between, float("-inf")))


@triton.jit
def _invert(lower, depths, ROWS: tl.constexpr, PRECISION: tl.constexpr):
    """(I + lower)^-1, for spans of depths that double in each round.

    The series in powers of `lower` is shorter, but cancels ruinously when keys are nearly equal.
    """
    rows = tl.arange(0, ROWS)
    differing = depths[:, None] ^ depths[None, :]
    inverse = tl.where(rows[:, None] == rows[None, :], 1.0, tl.where(differing == 1, -lower, 0.0))
    deepest = tl.max(depths)
    span = 2
    while span <= deepest:
        joining = tl.where((differing >= span) & (differing < 2 * span), lower, 0.0)
        joined = tl.dot(joining, inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, joined, input_precision=PRECISION)
        span *= 2
    return inverse


@triton.jit(do_not_specialize=PER_STEP)
def _kernel(
    out,
    queries,
    keys,
    values,
    gates,
    capacity,
    a,
    a_stride,
    b,
    b_stride,
    a_log,
    dt_bias,
    beta_scale,
    states,
    state_stride,
    start_loc,
    batch_rows,
    state_indices,
    state_indices_stride,
    tree_mask,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TREE_LEN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_VALUES: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDEN: tl.constexpr,
):
    head, tree = tl.program_id(0), tl.program_id(1)
    start = tl.load(start_loc + tree)
    count = tl.load(start_loc + tree + 1) - start
    if count == 0:
        return
    state_idx = tl.load(state_indices + tree * state_indices_stride).to(tl.int64)
    first = tl.load(batch_rows + start).to(tl.int64)
    has_state = (state_idx != 0) & (start + count <= capacity)
    rows = tl.arange(0, ROWS)
    is_live = (rows < count) & has_state  # Other rows load zeros, and so come out as zeros.
    record = start + rows

    step = tl.load(a + (first + rows) * a_stride + head, is_live, 0.0).to(tl.float32)
    step = _softplus(step + tl.load(dt_bias + head).to(tl.float32))
    log_decays = tl.maximum(-tl.exp(tl.load(a_log + head).to(tl.float32)) * step, _LEAST_LOG_DECAY)
    rates = tl.load(b + (first + rows) * b_stride + head, is_live, 0.0).to(tl.float32)
    rates = beta_scale * tl.sigmoid(rates)
    tl.store(gates + 2 * record * HEADS + head, log_decays, is_live)
    tl.store(gates + (2 * record + 1) * HEADS + head, rates, is_live)
    ancestry = load_ancestry(tree_mask, first, count, TREE_LEN, ROWS)
    from_state, decays = _decays(log_decays, ancestry)

    # Products of the stored values are exact, so their norms are applied afterwards.
    key_channel = tl.arange(0, BLOCK_KEYS)[None, :]
    key_head = head // (HEADS // KEY_HEADS)
    offsets = (record[:, None] * KEY_HEADS + key_head) * KEY_SIZE + key_channel
    q = tl.load(queries + offsets, is_live[:, None] & (key_channel < KEY_SIZE), 0.0)
    k = tl.load(keys + offsets, is_live[:, None] & (key_channel < KEY_SIZE), 0.0)
    if WIDEN:
        q, k = q.to(tl.float32), k.to(tl.float32)
    qk = tl.dot(q, tl.trans(k), input_precision="ieee")
    kk = tl.dot(k, tl.trans(k), input_precision="ieee")
    q, k = q.to(tl.float32), k.to(tl.float32)
    q_scales = tl.rsqrt((tl.sum(q * q, 1) + _EPS) * KEY_SIZE)
    k_scales = tl.rsqrt(tl.sum(k * k, 1) + _EPS)

    lower = kk * decays * (rates * k_scales)[:, None] * k_scales[None, :]
    lower = tl.where(rows[:, None] > rows[None, :], lower, 0.0)
    depths = tl.maximum(tl.sum(ancestry.to(tl.int32), 1) - 1, 0)
    inverse = _invert(lower, depths, ROWS, PRECISION)
    scores = qk * decays * q_scales[:, None] * k_scales[None, :]
    mix = tl.dot(scores, inverse, input_precision=PRECISION) * rates[None, :]
    erased = tl.dot(mix * (from_state * k_scales)[None, :], k, input_precision=PRECISION)
    probes = tl.trans(q * (from_state * q_scales)[:, None] - erased)
    mix = tl.trans(mix)

    # Transposed, so that the state is the operand with enough rows for a large tensor core.
    states += state_idx * state_stride + head * VALUE_SIZE * KEY_SIZE + key_channel
    values += (record[None, :] * HEADS + head) * VALUE_SIZE
    out += ((first + rows[None, :]) * HEADS + head) * VALUE_SIZE
    for block in range(0, VALUE_SIZE, BLOCK_VALUES):
        channel = block + tl.arange(0, BLOCK_VALUES)[:, None]
        inside = channel < VALUE_SIZE
        in_state = inside & (key_channel < KEY_SIZE) & has_state
        state = tl.load(states + channel * KEY_SIZE, in_state, 0.0).to(tl.float32)
        v = tl.load(values + channel, inside & is_live[None, :], 0.0).to(tl.float32)
        result = tl.dot(v, mix, input_precision=PRECISION)
        result = tl.dot(state, probes, result, input_precision=PRECISION)
        tl.store(out + channel, result, inside & (rows < count)[None, :])


def launch(
    out: torch.Tensor,
    records: Records,
    queries: torch.Tensor,
    gating: Gating,
    states: torch.Tensor,
    trees: TreeRows,
) -> None:
    capacity, key_heads, key_size = queries.shape
    heads, value_size = out.shape[1:]
    is_float32 = out.dtype == torch.float32
    _kernel[heads, len(trees.state_indices)](
        out=out,
        queries=queries,
        keys=records.keys,
        values=records.values,
        gates=records.gates,
        capacity=capacity,
        **gating._asdict(),
        a_stride=gating.a.stride(0),
        b_stride=gating.b.stride(0),
        states=states,
        state_stride=states.stride(0),
        **trees.arguments(),
        KEY_HEADS=key_heads,
        KEY_SIZE=key_size,
        HEADS=heads,
        VALUE_SIZE=value_size,
        BLOCK_KEYS=max(triton.next_power_of_2(key_size), 16),
        BLOCK_VALUES=_BLOCK_VALUES,
        PRECISION="ieee" if is_float32 else "tf32",
        WIDEN=triton.knobs.runtime.interpret,  # It cannot multiply bfloat16.
        num_warps=4 if trees.tile <= 32 else 8,
        num_stages=1,  # A second would halve the programs that fit on a multiprocessor.
    )


tree_delta = Op(launch, reference)
