"""Moves the accepted path's keys and values to consecutive slots, in all layers.

Keys were rotated for their depth, which is their final position. A row only moves towards the
root, so going down the path never overwrites one that is still to move.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op
from dflash_kernels.paged import PagedCaches, entry_pointer


def reference(
    caches: PagedCaches,
    slot_mapping: torch.Tensor,  # [groups, tokens]
    query_start_loc: torch.Tensor,  # [requests + 1]
    idx_mapping: torch.Tensor,  # [requests]
    num_sampled: torch.Tensor,  # [requests]
    paths: torch.Tensor,  # [max_num_reqs, rows of a tree]
) -> None:
    for request, req_idx in enumerate(idx_mapping.tolist()):
        for depth, row in enumerate(paths[req_idx, : num_sampled[request]].tolist()):
            for layer, group in enumerate(caches.groups if row != depth else ()):
                to, source = slot_mapping[group, query_start_loc[request] :][[depth, row]].tolist()
                caches.entry(layer, to).copy_(caches.entry(layer, source))


@triton.jit
def _kernel(
    table,
    like,
    slot_mapping,
    slot_mapping_stride,
    query_start_loc,
    idx_mapping,
    num_sampled,
    paths,
    paths_stride,
    BLOCK_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, layer = tl.program_id(0), table + tl.program_id(1) * 8
    slot_mapping += tl.load(layer + 1) * slot_mapping_stride + tl.load(query_start_loc + request)
    path = paths + tl.load(idx_mapping + request) * paths_stride
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (head < tl.load(layer + 3)) & (channel < tl.load(layer + 4))
    offsets = head * tl.load(layer + 6) + channel
    for depth in range(1, tl.load(num_sampled + request)):
        row = tl.load(path + depth)
        if row != depth:
            entry = tl.load(
                entry_pointer(layer, tl.load(slot_mapping + row), like) + offsets, inside
            )
            tl.store(
                entry_pointer(layer, tl.load(slot_mapping + depth), like) + offsets, entry, inside
            )
            tl.debug_barrier()


def launch(
    caches: PagedCaches,
    slot_mapping: torch.Tensor,
    idx_mapping: torch.Tensor,
    paths: torch.Tensor,
    **others: Any,
) -> None:
    _kernel[len(idx_mapping), len(caches.tensors)](
        table=caches.table,
        like=caches.tensors[0],
        slot_mapping=slot_mapping,
        slot_mapping_stride=slot_mapping.stride(0),
        **others,
        idx_mapping=idx_mapping,
        paths=paths,
        paths_stride=paths.stride(0),
        BLOCK_HEADS=triton.next_power_of_2(caches.heads),
        BLOCK=triton.next_power_of_2(caches.width),
    )


move_path = Op(launch, reference)
