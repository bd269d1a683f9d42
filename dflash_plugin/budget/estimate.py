"""What plain decoding would have taken for each step's work, going by the plain steps that ran."""

from typing import NamedTuple

import numpy as np

from dflash_plugin.budget.choices import DecodeBatchInfo
from dflash_plugin.budget.cost_model import BATCH_SIZES, CostModel

_LEAST_PLAIN_STEPS = 8  # With fewer, there is no estimate.
_SHARE_WEIGHT = 0.05


class Timing(NamedTuple):
    seconds: float  # Of a whole step.
    draft_seconds: float  # Of its draft pass, or 0.
    overhead_seconds: float = 0.0  # Of planning, lookup and the draft's context.
    catch_up_seconds: float = 0.0  # Of the draft's context of earlier steps.
    is_usual: bool = True  # Not if the step also compiled or recorded something.

    @property
    def verify_seconds(self) -> float:
        """What the cost model is fitted to."""
        return self.seconds - self.draft_seconds - self.catch_up_seconds


class PlainTime(NamedTuple):
    prompt_seconds: float  # For a step's prompts.
    step_seconds: np.ndarray  # For a decoding step of each of `BATCH_SIZES`, at present.

    def of(self, num_reqs: np.ndarray) -> np.ndarray:
        return np.interp(num_reqs, BATCH_SIZES, self.step_seconds)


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
        is_plain, num_reqs = batch.is_plain(draft_lens), len(draft_lens)
        is_fitted = num_reqs and not batch.num_prefill_tokens and timing.is_usual
        if is_plain and is_fitted:
            self._num_plain_steps += 1
            weight = max(1 / self._num_plain_steps, _SHARE_WEIGHT)
            self._overhead_share += weight * (1 - measured / seconds - self._overhead_share)
        if self._num_plain_steps < _LEAST_PLAIN_STEPS:
            return None

        cost = model.of(batch.features(draft_lens))
        unit = seconds / cost if is_fitted else model.seconds_per_unit()
        prompt_seconds = 0.0
        if batch.num_prefill_tokens or not num_reqs:
            decoding = unit * (cost - model.of_proposing(batch.speculates.sum())) if num_reqs else 0
            prompt_seconds = max(measured - decoding, 0.0)
        costs = model.of_plain_steps(batch.plain_features())
        return PlainTime(prompt_seconds, costs * (unit * (1 - self._overhead_share)))
