"""Notices a draft that predicts nothing. Verification hides that: only the speed goes."""

import torch

from dflash_kernels.calibration.count_first_token_hits import count_first_token_hits
from dflash_kernels.calibration.state import NEVER
from dflash_plugin.engine.propose.request_tokens import RequestTokens

_FIRST_WINDOW = 48  # The draft must run until it has predicted so many, whatever that costs.
_WINDOW = 128  # The fewest first tokens in a later check.
_LOWEST_RATE = 0.08
_PAUSE = 512  # Draft passes between checks.

_CAUSES = (
    "Likely causes: a draft that was trained for too short a time; "
    "prompts sent without the chat template; a thinking mode that the draft was not "
    "trained for; a draft of another model or fine-tune of the same shape; wrong rotary settings "
    "or target_layer_ids; a draft that needs sample_from_anchor and does not declare it. "
    "The output is still correct."
)


class AcceptanceMonitor:
    """Compares the draft's own first token with the text, so lookup and cuts do not blur it."""

    def __init__(self, req_tokens: RequestTokens) -> None:
        self._req_tokens = req_tokens
        device = req_tokens.total_len.device
        self._predicted_ids = torch.zeros_like(req_tokens.total_len, dtype=torch.int64)
        self._predicted_at = torch.empty_like(req_tokens.total_len, dtype=torch.int32)
        self._counts = torch.empty(2, dtype=torch.int64, device=device)  # Hits, and predictions.
        self._host_counts = torch.zeros(2, dtype=torch.int64, pin_memory=device.type == "cuda")
        self.reset()

    def reset(self) -> None:
        self._predicted_at.fill_(NEVER)
        self._counts.zero_()
        self._checked_hits = 0
        self._checked_predictions = 0
        self._pause = 0
        self._has_warned = False

    @property
    def has_enough_samples(self) -> bool:
        return self._checked_predictions > 0

    def forget_request(self, req_idx: int) -> None:
        self._predicted_at[req_idx].fill_(NEVER)  # An assignment would wait for a GPU.

    def record(self, draft_idx_mapping: torch.Tensor, predicted_ids: torch.Tensor) -> None:
        """Part of the draft pass, and so of its graph."""
        count_first_token_hits(
            counts=self._counts,
            last_predicted_ids=self._predicted_ids,
            predicted_at=self._predicted_at,
            predicted_ids=predicted_ids,
            draft_idx_mapping=draft_idx_mapping,
            all_token_ids=self._req_tokens.all_token_ids,
            total_len=self._req_tokens.total_len,
        )

    def poll(self) -> str | None:
        """Call after each draft pass. Returns a warning, once, if the rate of hits is near zero."""
        self._pause -= 1
        if self._pause > 0 or self._has_warned:
            return None
        # The copy is not awaited, so on a GPU these may be the counts of an earlier poll.
        self._host_counts.copy_(self._counts, non_blocking=True)
        all_hits, all_predictions = self._host_counts.tolist()
        count = all_predictions - self._checked_predictions
        if count < (_WINDOW if self.has_enough_samples else _FIRST_WINDOW):
            return None
        rate = (all_hits - self._checked_hits) / count
        self._checked_hits = all_hits
        self._checked_predictions = all_predictions
        self._pause = _PAUSE
        self._has_warned = rate < _LOWEST_RATE
        if not self._has_warned:
            return None
        return (
            f"dflash-plugin: acceptance is near zero ({rate:.0%} of the draft's first tokens are "
            f"right). {_CAUSES}"
        )
