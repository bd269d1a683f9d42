"""A sixth of the head, for drafting alone."""

import torch

from dflash_kernels.dflash.shortlist_logits import shortlist_logits

_LEAST_SIZE = 256


class Shortlist:
    """Half holds the lowest ids, which a BPE vocabulary gives to its commonest tokens.

    The other half is a direct-mapped cache of the tokens that the target has lately read, so it
    follows public traffic into any language. It covers one rank's shard, `first_id` onwards.
    """

    def __init__(self, head: torch.Tensor, first_id: int, count: int, vocab_size: int) -> None:
        self._head, self._first_id = head, first_id
        size = min(count, max(count // 6, _LEAST_SIZE))
        fixed = size // 2
        self._entries = torch.arange(size + 1, device=head.device)  # The last takes no part.
        self.vocab_idx = self._entries[:size]
        index = torch.arange(vocab_size + 1, device=head.device) - first_id
        is_cached = (index >= fixed) & (index < count)
        self._place = torch.where(is_cached, fixed + (index - fixed) % (size - fixed), size)

    def admit(self, tokens: torch.Tensor) -> None:
        tokens = tokens.long().clamp(max=len(self._place) - 1)  # An image's ids may lie beyond.
        self._entries[self._place[tokens]] = tokens - self._first_id

    def reset(self) -> None:
        self.admit(torch.arange(len(self.vocab_idx), device=self.vocab_idx.device) + self._first_id)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """One column for each of `vocab_idx`."""
        logits = hidden.new_empty((len(hidden), len(self.vocab_idx)), dtype=torch.float32)
        shortlist_logits(
            logits=logits, hidden=hidden.contiguous(), head=self._head, listed=self.vocab_idx
        )
        return logits
