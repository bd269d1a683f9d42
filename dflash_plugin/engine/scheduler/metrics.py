"""The `dflash:` metrics and log line. This runs in the API server."""

import collections
import math
from functools import cache

from prometheus_client import Counter, Gauge
from typing_extensions import override
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase
from vllm.v1.metrics.stats import IterationStats, MultiModalCacheStats, SchedulerStats

from dflash_plugin.engine.log import logger
from dflash_plugin.engine.scheduler.stats import ChainReason, Counts

_LABELS = ("model_name", "engine")
_RECENT_SECONDS = 60.0  # Of steps, that the gauge follows.
_LEAST_SECONDS = 1.0  # With fewer, there is no estimate.
_COUNTERS = {  # By the field of `Counts`.
    "draft_tokens": ("accepted_draft_tokens", "Accepted tokens that only the draft offered."),
    "lookup_tokens": ("accepted_lookup_tokens", "Accepted tokens from a request's own text."),
    "history_tokens": ("accepted_history_tokens", "Accepted tokens from earlier answers."),
    "prediction_tokens": ("accepted_prediction_tokens", "Accepted tokens from a prediction."),
    "steps": ("steps", "Steps of the engine."),
    "draft_passes": ("draft_passes", "Steps in which the draft ran."),
    "rested_steps": ("rested_steps", "Steps in which the budget skipped the draft pass."),
    "plain_steps": ("plain_steps", "Steps of plain decoding, by the budget's choice."),
    "request_steps": ("request_steps", "Decoding steps, summed over the requests."),
    "verified_rows": ("verified_rows", "Rows that the target ran for proposals."),
    "seconds": ("step_seconds", "The time of the steps that the budget timed."),
    "plain_seconds": ("plain_seconds", "Its estimate of their time with plain decoding."),
}


@cache
def _register() -> tuple[dict[str, Counter], Counter, Gauge]:
    """Once in a process, which may run one engine after another."""
    counters = {
        key: Counter(f"dflash:{name}", text, _LABELS) for key, (name, text) in _COUNTERS.items()
    }
    chains = Counter("dflash:chain_requests", "Requests verified as chains.", (*_LABELS, "reason"))
    speed_up = Gauge(
        "dflash:estimated_speed_up",
        "Over plain decoding, in about the last minute of steps.",
        _LABELS,
        multiprocess_mode="mostrecent",
    )
    return counters, chains, speed_up


def warn_if_unreported() -> None:
    if envs.VLLM_USE_RUST_FRONTEND:
        logger.warning_once(
            "dflash-plugin has no dflash: metrics or log line with the Rust frontend, which loads "
            "no Python plugin. vLLM's spec_decode metrics are still right. For the plugin's, set "
            "VLLM_USE_RUST_FRONTEND=0."
        )


class _EngineMetrics:
    def __init__(self, model_name: str, index: int) -> None:
        self._labels = (model_name, str(index))
        counters, self._chains, self._speed_up = _register()
        self._counters = {key: each.labels(*self._labels) for key, each in counters.items()}
        for reason in ChainReason:
            self._chains.labels(*self._labels, reason)
        self._recent_seconds = 0.0
        self._recent_plain_seconds = 0.0

    def record(self, counts: Counts) -> None:
        for key, counter in self._counters.items():
            if amount := getattr(counts, key):
                counter.inc(amount)
        for reason, amount in counts.chain_requests.items():
            self._chains.labels(*self._labels, reason).inc(amount)
        kept = math.exp(-counts.seconds / _RECENT_SECONDS)
        self._recent_seconds = kept * self._recent_seconds + counts.seconds
        self._recent_plain_seconds = kept * self._recent_plain_seconds + counts.plain_seconds
        if counts.seconds and self._recent_seconds >= _LEAST_SECONDS:
            speed_up = self._recent_plain_seconds / self._recent_seconds
            self._speed_up.labels(*self._labels).set(speed_up)


class Metrics(AggregateStatLoggerBase):
    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int], logs: bool) -> None:
        name = vllm_config.model_config.served_model_name
        self._engines = {index: _EngineMetrics(name, index) for index in engine_indexes}
        self._logs = logs
        self._unlogged: dict[str, float] = dict.fromkeys(_COUNTERS, 0)
        self._unlogged_chains: collections.Counter[str] = collections.Counter()

    @override
    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: IterationStats | None,
        mm_cache_stats: MultiModalCacheStats | None = None,
        engine_idx: int = 0,
    ) -> None:
        counts: Counts | None = getattr(scheduler_stats, "dflash", None)
        if counts is None:
            return
        self._engines[engine_idx].record(counts)
        for key in self._unlogged:
            self._unlogged[key] += getattr(counts, key)
        self._unlogged_chains.update(counts.chain_requests)

    @override
    def log(self) -> None:
        sums, chains = self._unlogged, self._unlogged_chains
        self._unlogged = dict.fromkeys(_COUNTERS, 0)
        self._unlogged_chains = collections.Counter()
        if not (self._logs and sums["steps"]):
            return
        others = {"history": sums["history_tokens"], "predictions": sums["prediction_tokens"]}
        parts = [
            f"Accepted from the draft: {sums['draft_tokens']} tokens",
            f"From lookup: {sums['lookup_tokens']} tokens",
            *(f"From {name}: {count} tokens" for name, count in others.items() if count),
            f"Verified: {sums['verified_rows']} rows",
            f"Draft skipped: {sums['rested_steps']} of {sums['steps']} steps",
            f"Plain decoding: {sums['plain_steps']} steps",
            *(f"On chains ({reason}): {count} requests" for reason, count in chains.items()),
        ]
        if sums["seconds"] >= _LEAST_SECONDS:
            parts.append(f"Estimated speed-up: {sums['plain_seconds'] / sums['seconds']:.2f}x")
        logger.info("dflash: %s", ", ".join(parts))

    @override
    def log_engine_initialized(self) -> None:
        """The worker has announced the plugin."""
