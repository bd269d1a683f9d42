"""The deployments that vLLM's own DFlash serves and we do not."""

from vllm.config import SpeculativeConfig


def reason_in_settings(spec: SpeculativeConfig) -> str | None:
    from vllm.platforms import current_platform as platform

    parallel = spec.target_parallel_config
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    asks_for_budget = (spec.speculator_options or {}).get("budget") == "auto"
    reasons = {
        f"the accelerator is {platform.device_name}": not (platform.is_cuda() or platform.is_cpu()),
        "the GPU is older than sm_80": platform.is_cuda()
        and not platform.has_device_capability(80),
        "pipeline parallelism is on": parallel.pipeline_parallel_size > 1,
        "context parallelism is on": context_ranks > 1,
        "sleep mode is on": spec.target_model_config.enable_sleep_mode,
        "prefill_context_kv_only is on": spec.prefill_context_kv_only,
        "enable_adaptive_verification is on": spec.enable_adaptive_verification
        and not asks_for_budget,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
