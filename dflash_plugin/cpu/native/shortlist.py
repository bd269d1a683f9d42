"""The shortlist as a packed matrix of its own, which multiplies faster than gathered rows do."""

import torch

from dflash_plugin.cpu.native.lang import Floats, Ints
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.matmul import PackedLinear, replace_column
from dflash_plugin.drafting.shortlist import Shortlist


@Kernel
def _admit(
    packed: Floats, entries: Ints, tokens: Ints, places: Ints, head: Floats, count: int,
    vocab_size: int, size: int, first_id: int, width: int, head_stride: int, is_paired: int,
) -> None:  # fmt: skip
    for i in range(count):
        place, row = places[min(tokens[i], vocab_size)], tokens[i] - first_id
        if place < size and entries[place] != row:
            entries[place] = row
            replace_column(packed, place, head + row * head_stride, width, is_paired)


class PackedShortlist(Shortlist):
    def __init__(self, head: torch.Tensor, first_id: int, count: int, vocab_size: int) -> None:
        super().__init__(head, first_id, count, vocab_size)
        self._product = PackedLinear(head[: len(self.rows)])

    def admit(self, tokens: torch.Tensor) -> None:
        head = self._head
        _admit(
            self._product.weights, self.rows, tokens, self._place, head, tokens.shape[0],
            self._place.shape[0] - 1, self.rows.shape[0], self._first_id, head.shape[1],
            head.stride(0), head.dtype == torch.bfloat16,
        )  # fmt: skip

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._product(hidden.float())
