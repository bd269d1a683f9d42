"""The paged caches of several layers, so that one launch can reach them all."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl


class PagedCaches:
    """Each tensor is [blocks, heads, block size, key and value], with any outer strides.

    `groups[i]` is the row of the slot mappings that layer i uses. A row of `table` holds a
    layer's address, group, block size, heads and width, then its block, head and token strides.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], groups: Sequence[int]) -> None:
        self.tensors, self.groups = list(tensors), list(groups)
        self.heads = max(cache.shape[1] for cache in tensors)
        self.width = max(cache.shape[3] for cache in tensors)
        rows = [
            [cache.data_ptr(), group, *(cache.shape[i] for i in (2, 1, 3)), *cache.stride()[:3]]
            for cache, group in zip(tensors, groups, strict=True)
        ]
        self.table = torch.tensor(rows, dtype=torch.int64, device=tensors[0].device)

    def entry(self, layer: int, slot: int) -> torch.Tensor:
        """A view of one token's [heads, key and value]."""
        kv_block, offset = divmod(slot, self.tensors[layer].shape[2])
        return self.tensors[layer][kv_block, :, offset]


@triton.jit
def entry_pointer(row, slot, like):
    """Where `slot` starts in the layer that `row` of the table describes."""
    kv_block_size = tl.load(row + 2)
    start = tl.load(row).to(tl.pointer_type(like.dtype.element_ty))
    return (
        start + slot // kv_block_size * tl.load(row + 5) + slot % kv_block_size * tl.load(row + 7)
    )
