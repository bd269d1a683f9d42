"""The engine's settings under which the target's layers must run vLLM's own code."""

from vllm import envs
from vllm.config import VllmConfig


def reason_for_vllm_layers(config: VllmConfig) -> str | None:
    model, parallel = config.model_config, config.parallel_config
    is_two_sided = model.is_mm_prefix_lm or model.rswa_window is not None
    offloads = config.cache_config.kv_offloading_size is not None  # It becomes a connector later.
    has_connector = config.kv_transfer_config is not None or offloads
    reasons = {
        "the target has two-sided attention": is_two_sided,
        "a KV connector would save rows before they are moved": has_connector,
        "VLLM_BATCH_INVARIANT is set, and a tree's rounding varies": envs.VLLM_BATCH_INVARIANT,
        "elastic EP warms up on a live cache, where no proof can run": parallel.enable_elastic_ep,
        "micro-batching is on": parallel.use_ubatching,
        "batch-sharded sampling is on": parallel.enable_batch_sharded_sampling,
        "per-token outputs are exported": config.aux_output_config.enabled,
        "KV sharing's fast prefill is on": config.cache_config.kv_sharing_fast_prefill,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
