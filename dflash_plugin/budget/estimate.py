"""What plain decoding would have taken for each step's work, going by the plain steps that ran."""

from typing import NamedTuple

import numpy as np

from dflash_plugin.budget.choices import DecodeBatchInfo
from dflash_plugin.budget.cost_model import CostModel

_LEAST_PLAIN_STEPS = 8  # With fewer, there is no estimate.
_SHARE_WEIGHT = 0.05


class Timing(NamedTuple):
    seconds: float  # Of a whole step.
    draft_seconds: float  # Of its draft pass, or 0.
    overhead_seconds: float = 0.0  # Of planning, lookup and the draft's context.
    catch_up_seconds: float = 0.0  # Of the draft's context of earlier steps.

    @property
    def verify_seconds(self) -> float:
        """What the cost model is fitted to."""
        return self.seconds - self.draft_seconds - self.catch_up_seconds


class PlainTime(NamedTuple):
    step_seconds: float  # For a step's prompts, and one token for each request.
    token_seconds: float  # For each further token.


class PlainTimeEstimator:
    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._num_plain_steps = 0
        self._overhead_share = 0.0  # Of a plain step, which vLLM alone would not spend.

    def estimate(
        self, batch: DecodeBatchInfo, draft_lens: np.ndarray, timing: Timing
    ) -> PlainTime | None:
        """Call for every timed step, once the cost model has seen it."""
        model, seconds = self._cost_model, timing.verify_seconds
        measured = max(seconds - timing.overhead_seconds, 0.0)
        is_plain = batch.is_plain(draft_lens)
        if is_plain and len(draft_lens) and not batch.num_prefill_tokens:
            self._num_plain_steps += 1
            weight = max(1 / self._num_plain_steps, _SHARE_WEIGHT)
            self._overhead_share += weight * (1 - measured / seconds - self._overhead_share)
        if self._num_plain_steps < _LEAST_PLAIN_STEPS:
            return None
        if not len(draft_lens):
            return PlainTime(measured, 0.0)

        cost = model.of(batch.features(draft_lens))
        plain_cost = model.of(batch.plain_features()) * (1 - self._overhead_share)
        if batch.num_prefill_tokens:
            unit = model.seconds_per_unit()
            for_nodes = unit * (cost - model.of(batch.features_without_nodes()))
            return PlainTime(max(measured - for_nodes, 0.0), unit * plain_cost / len(draft_lens))
        plain_seconds = measured if is_plain else seconds * plain_cost / cost
        return PlainTime(plain_seconds, plain_seconds / len(draft_lens))
