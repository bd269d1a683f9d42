"""Notices a draft that predicts nothing. Verification hides that: only the speed goes."""

import torch

from dflash_kernels.calibration.judge_guesses import judge_guesses
from dflash_kernels.calibration.state import NEVER
from dflash_plugin.engine.propose.token_ids import Texts

_WINDOW = 128  # The fewest first tokens that are judged at a time.
_LOWEST_RATE = 0.08
_PAUSE = 512  # Draft passes between verdicts.

CAUSES = (
    "Likely causes: a draft that was trained for too short a time; "
    "prompts sent without the chat template; a thinking mode that the draft was not "
    "trained for; a draft of another model or fine-tune of the same shape; wrong rotary settings "
    "or target_layer_ids; a draft that needs sample_from_anchor and does not declare it. "
    "The output is still correct."
)


class AcceptanceAlarm:
    """Compares the draft's own first token with the text, so lookup and cuts do not blur it."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        device = texts.lengths.device
        self._guesses = torch.zeros_like(texts.lengths, dtype=torch.int64)
        self._guessed_at = torch.empty_like(texts.lengths, dtype=torch.int32)
        self._counts = torch.empty(2, dtype=torch.int64, device=device)  # Hits, guesses.
        self._host_counts = torch.zeros(2, dtype=torch.int64, pin_memory=device.type == "cuda")
        self.reset()

    def reset(self) -> None:
        self._guessed_at.fill_(NEVER)
        self._counts.zero_()
        self._judged_hits = 0
        self._judged_guesses = 0
        self._pause = 0
        self._has_sounded = False

    @property
    def has_judged(self) -> bool:
        return self._judged_guesses > 0

    def forget_request(self, req_idx: int) -> None:
        self._guessed_at[req_idx].fill_(NEVER)  # An assignment would make the host wait for a GPU.

    def record(self, drafting: torch.Tensor, guesses: torch.Tensor) -> None:
        """Part of the draft pass, and so of its graph."""
        judge_guesses(
            counts=self._counts,
            last_guesses=self._guesses,
            guessed_at=self._guessed_at,
            guesses=guesses,
            drafting=drafting,
            history=self._texts.tokens,
            lengths=self._texts.lengths,
        )

    def poll(self) -> float | None:
        """Call after each draft pass. Returns the rate of hits, once, if it is near zero."""
        self._pause -= 1
        if self._pause > 0 or self._has_sounded:
            return None
        # The copy is not awaited, so on a GPU these may be the counts of an earlier poll.
        all_hits, all_guesses = self._host_counts.copy_(self._counts, non_blocking=True).tolist()
        guesses = all_guesses - self._judged_guesses
        if guesses < _WINDOW:
            return None
        rate = (all_hits - self._judged_hits) / guesses
        self._judged_hits = all_hits
        self._judged_guesses = all_guesses
        self._pause = _PAUSE
        self._has_sounded = rate < _LOWEST_RATE
        return rate if self._has_sounded else None
