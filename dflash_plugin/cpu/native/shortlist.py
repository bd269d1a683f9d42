"""The shortlist as a packed matrix of its own, which multiplies faster than gathered rows do."""

import torch

from dflash_plugin.cpu.native.fixed_point import pack
from dflash_plugin.drafting.shortlist import Shortlist


class PackedShortlist(Shortlist):
    def __init__(self, head: torch.Tensor, first_id: int, count: int, vocab_size: int) -> None:
        super().__init__(head, first_id, count, vocab_size)
        self._product = pack(head[: len(self.rows)])

    def admit(self, tokens: torch.Tensor) -> None:
        """In numpy, whose small operations are quicker. Most steps bring no new token."""
        entries, ids = self._entries.numpy(), tokens.numpy()
        places, rows = self._place.numpy().take(ids, mode="clip"), ids - self._first_id
        is_new = (entries[places] != rows) & (places < len(entries) - 1)
        if is_new.any():
            entries[places] = rows
            columns = torch.from_numpy(places[is_new])
            self._product.replace_columns(columns, self._head[self.rows[columns]])

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._product(hidden.float())
