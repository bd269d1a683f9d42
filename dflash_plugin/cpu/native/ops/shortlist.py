"""The shortlist as a packed matrix of its own, which multiplies faster than gathered rows do."""

import numpy as np
import torch

from dflash_plugin.cpu.native.fixed_point import pack
from dflash_plugin.engine.propose.shortlist import Shortlist


class PackedShortlist(Shortlist):
    def __init__(self, head: torch.Tensor, first_id: int, count: int, vocab_size: int) -> None:
        super().__init__(head, first_id, count, vocab_size)
        self._product = pack(head[: len(self.vocab_idx)])
        self._packed_idx = self.vocab_idx.numpy().copy()

    def admit(self, tokens: torch.Tensor) -> None:
        super().admit(tokens)
        changed = np.flatnonzero(self.vocab_idx.numpy() != self._packed_idx)
        if len(changed):  # Most steps bring no new token.
            self._packed_idx = self.vocab_idx.numpy().copy()
            columns = torch.from_numpy(changed)
            self._product.replace_columns(columns, self._head[self.vocab_idx[columns]])

    def reset(self) -> None:
        """The head may have new weights."""
        super().reset()
        self._product.replace_columns(self.vocab_idx, self._head[self.vocab_idx])

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._product(hidden.float())
