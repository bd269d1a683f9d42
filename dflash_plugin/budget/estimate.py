"""What plain decoding would have taken for each step's work, going by the plain steps that ran."""

from typing import NamedTuple

import numpy as np

from dflash_plugin.budget.choices import DecodeBatchInfo
from dflash_plugin.budget.cost_model import BATCH_SIZES, CostModel

_LEAST_PLAIN_STEPS = 8  # With fewer, there is no estimate.


class Timing(NamedTuple):
    seconds: float  # Of a whole step.
    draft_seconds: float  # Of its draft pass, or 0.
    overhead_seconds: float = 0.0  # Of planning, lookup and a resting draft.
    catch_up_seconds: float = 0.0  # Of the draft's context of earlier steps.
    is_usual: bool = True  # If not, its time counts, but is not what such a step costs.
    num_steps: int = 1  # Several plain steps of one batch are timed together. This is their mean.

    @property
    def verify_seconds(self) -> float:
        """The target's share, and vLLM's own work. The cost model is fitted to it."""
        return self.seconds - self.draft_seconds - self.overhead_seconds - self.catch_up_seconds


class PlainTime(NamedTuple):
    prompt_seconds: float  # For a step's prompts.
    step_seconds: np.ndarray  # For a decoding step of each of `BATCH_SIZES`, at present.

    def of(self, num_reqs: np.ndarray | int) -> np.ndarray:
        return np.interp(num_reqs, BATCH_SIZES, self.step_seconds)


class PlainTimeEstimator:
    def __init__(self, cost_model: CostModel) -> None:
        self._cost_model = cost_model
        self._num_plain_steps = 0

    def estimate(
        self, batch: DecodeBatchInfo, draft_lens: np.ndarray, timing: Timing
    ) -> PlainTime | None:
        """Call for every timed step, once the cost model has seen it."""
        model, seconds, num_reqs = self._cost_model, timing.verify_seconds, len(draft_lens)
        is_fitted = num_reqs > 0 and not batch.num_prefill_tokens and timing.is_usual
        self._num_plain_steps += is_fitted and batch.is_plain(draft_lens)
        if self._num_plain_steps < _LEAST_PLAIN_STEPS:
            return None
        cost = model.of(batch.features(draft_lens)) if num_reqs else 0.0
        unit = seconds / cost if is_fitted else model.seconds_per_unit()
        has_prompts = batch.num_prefill_tokens > 0
        prompt_seconds = max(float(seconds - unit * cost), 0.0) if has_prompts else 0.0
        return PlainTime(prompt_seconds, unit * model.of_plain_steps(batch.plain_features()))
