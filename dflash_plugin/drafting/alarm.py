"""Notices a draft that predicts nothing. Verification hides that: only the speed goes."""

import torch

from dflash_plugin.drafting.texts import NEVER, Texts

_WINDOW = 128  # First tokens judged at a time.
_LOWEST_RATE = 0.08
_PAUSE = 512  # Draft passes between windows.

CAUSES = (
    "Likely causes: prompts sent without the chat template; a thinking mode that the draft was not "
    "trained for; a draft of another model or fine-tune of the same shape; wrong rotary settings "
    "or target_layer_ids; a draft that needs sample_from_anchor and does not declare it. "
    "The output is still correct."
)


class AcceptanceAlarm:
    """Compares the draft's own first token with the text, so lookup and cuts do not blur it."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        device, rows = texts.lengths.device, len(texts.lengths) + 1
        self._guesses = torch.zeros(rows, dtype=torch.int64, device=device)
        self._guessed_at = torch.full((rows,), NEVER, dtype=torch.int32, device=device)
        self._counts = torch.zeros(2, dtype=torch.int64, device=device)  # Hits, guesses.
        self._seen = torch.zeros(2, dtype=torch.int64, pin_memory=device.type == "cuda")
        self._pause = 0.0
        self.has_judged = False

    def forget(self, state: int) -> None:
        self._guessed_at[state] = NEVER

    def observe(self, drafting: torch.Tensor, guesses: torch.Tensor) -> float | None:
        """Call after each draft pass. Returns the rate, once, if it is near zero."""
        if self._pause > 0:
            self._pause -= 1
            return None
        lengths, at = self._texts.lengths[drafting], self._guessed_at[drafting]
        known = (drafting >= 0) & (at < lengths)
        hit = known & (self._texts.tokens[drafting, at * known] == self._guesses[drafting])
        self._counts += torch.stack([hit, known]).sum(1)
        self._guesses[drafting], self._guessed_at[drafting] = guesses, lengths

        # The copy is not awaited, so on a GPU these counts are a step or two old.
        hits, total = self._seen.copy_(self._counts, non_blocking=True).tolist()
        if total < _WINDOW:
            return None
        self._counts.zero_()
        self._seen.copy_(self._counts, non_blocking=True)
        is_near_zero = hits < _LOWEST_RATE * total
        self.has_judged, self._pause = True, float("inf") if is_near_zero else _PAUSE
        return hits / total if is_near_zero else None
