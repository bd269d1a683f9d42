"""Finishes the draft's context keys and values for all layers: norm, rotary, paged write."""

from typing import Any

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op
from dflash_kernels.paged import PagedCaches, entry_pointer


def reference(
    kv: torch.Tensor,  # [tokens, layers, 2, heads, head size], contiguous
    key_norms: torch.Tensor,  # [layers, head size]
    cos_sin: torch.Tensor,  # [positions, rotary width]
    positions: torch.Tensor,  # [tokens]
    slot_mapping: torch.Tensor,  # [groups, tokens]; -1 writes nothing
    caches: PagedCaches | None,  # None leaves the results in `kv`
    eps: float,
    value_scale: float,
    neox: bool,
) -> None:
    keys, values = kv.float().unbind(2)
    keys = keys * torch.rsqrt(keys.square().mean(-1, keepdim=True) + eps) * key_norms[:, None]
    cos, sin = cos_sin[positions].float()[:, None, None].chunk(2, -1)
    width = cos_sin.shape[1]
    first = slice(0, width // 2) if neox else slice(0, width, 2)
    second = slice(width // 2, width) if neox else slice(1, width, 2)
    x, y = keys[..., first], keys[..., second]
    keys[..., first], keys[..., second] = x * cos - y * sin, y * cos + x * sin
    values = values * value_scale
    if caches is None:
        kv.copy_(torch.stack([keys, values], 2))
        return
    entries = torch.cat([keys, values], -1).to(kv.dtype)
    for layer, (cache, group) in enumerate(zip(caches.tensors, caches.groups, strict=True)):
        kept = slot_mapping[group, : len(kv)] >= 0
        slot = slot_mapping[group, : len(kv)][kept]
        cache[slot // cache.shape[2], :, slot % cache.shape[2]] = entries[kept, layer]


@triton.jit
def _kernel(
    kv,
    key_norms,
    cos_sin,
    positions,
    slot_mapping,
    slot_mapping_stride,
    table,
    eps,
    value_scale,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTARY: tl.constexpr,
    NEOX: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
):
    token, layer = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_SIZE)[None, :]
    inside = (head < HEADS) & (channel < SIZE)
    keys = kv + ((token * tl.num_programs(1) + layer) * 2 * HEADS + head) * SIZE
    if table is None:
        key_out, value_out = keys, keys + HEADS * SIZE
    else:
        row = table + layer * 8
        slot = tl.load(slot_mapping + tl.load(row + 1) * slot_mapping_stride + token)
        if slot < 0:
            return
        key_out = entry_pointer(row, slot, kv) + head * tl.load(row + 6)
        value_out = key_out + SIZE

    half = ROTARY // 2
    rotates = channel < ROTARY
    if NEOX:
        is_first, pair, partner = channel < half, channel % half, (channel + half) % ROTARY
    else:
        is_first, pair, partner = channel % 2 == 0, channel // 2, channel ^ 1
    angles = cos_sin + tl.load(positions + token) * ROTARY + pair
    cos = tl.load(angles, rotates, 1.0).to(tl.float32)
    sin = tl.load(angles + half, rotates, 0.0).to(tl.float32)

    key = tl.load(keys + channel, inside, 0.0).to(tl.float32)
    other = tl.load(keys + partner, inside & rotates, 0.0).to(tl.float32)
    value = tl.load(keys + HEADS * SIZE + channel, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(key * key, 1)[:, None] / SIZE + eps)
    key *= tl.load(key_norms + layer * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
    other *= tl.load(key_norms + layer * SIZE + partner, rotates, 0.0).to(tl.float32)
    key = (key * cos + tl.where(is_first, -other, other) * sin) * scale
    tl.debug_barrier()  # In place, a channel is overwritten only once its partner has read it.
    tl.store(key_out + channel, key, inside)
    tl.store(value_out + channel, value * value_scale, inside)


def launch(
    kv: torch.Tensor,
    cos_sin: torch.Tensor,
    slot_mapping: torch.Tensor,
    caches: PagedCaches | None,
    neox: bool,
    **others: Any,
) -> None:
    tokens, layers, _, heads, size = kv.shape
    _kernel[tokens, layers](
        kv=kv,
        **others,
        cos_sin=cos_sin,
        slot_mapping=slot_mapping,
        slot_mapping_stride=slot_mapping.stride(0),
        table=None if caches is None else caches.table,
        HEADS=heads,
        SIZE=size,
        ROTARY=cos_sin.shape[1],
        NEOX=neox,
        BLOCK_HEADS=triton.next_power_of_2(heads),
        BLOCK_SIZE=triton.next_power_of_2(size),
    )


store_context = Op(launch, reference)
