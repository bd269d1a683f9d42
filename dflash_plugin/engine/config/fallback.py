"""The settings under which vLLM's own DFlash serves, or the target's layers run its own code."""

from vllm import envs
from vllm.config import SpeculativeConfig, VllmConfig

from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.engine.compat.config import changed_settings
from dflash_plugin.engine.config.resolved import connectors_of, is_recurrent
from dflash_plugin.options.connectors import reason_in_connectors
from dflash_plugin.options.presets import reason_for_builtin


def reason_in_settings(spec: SpeculativeConfig) -> str | None:
    from vllm.platforms import current_platform as platform

    parallel = spec.target_parallel_config
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    reasons = {
        f"the accelerator is {platform.device_name}": not (platform.is_cuda() or platform.is_cpu()),
        "the GPU is older than sm_80": platform.is_cuda()
        and not platform.has_device_capability(80),
        "context parallelism is on": context_ranks > 1,
    }
    for reason, holds in reasons.items():
        if holds:
            return reason
    return reason_for_builtin(changed_settings(spec))


def restate_for_builtin(spec: SpeculativeConfig, draft: DraftSpec) -> None:
    """Spells out what vLLM's DFlash would take otherwise. The pair check refuses what remains."""
    config = spec.draft_model_config.hf_config
    nested = dict(getattr(config, "dflash_config", None) or {})
    nested["target_layer_ids"] = list(draft.aux_layer_ids or ())
    nested["input_embedding_scale"] = draft.embedding_scale
    nested.pop("causal", None)
    causal = {layer.causal for layer in draft.layers}
    is_causal = causal.pop() if len(causal) == 1 else None  # Then sliding layers are.
    config.update({"dflash_config": nested, "is_causal": is_causal})
    if "partial_rotary_factor" not in draft.rope:
        (getattr(config, "rope_parameters", None) or {}).pop("partial_rotary_factor", None)


def builtin_name(architecture: str) -> str:
    return f"{architecture}BuiltIn"


def reason_for_vllm_layers(config: VllmConfig) -> str | None:
    parallel = config.parallel_config
    if reason := reason_in_connectors(connectors_of(config), is_recurrent(config.model_config)):
        return reason
    reasons = {
        "VLLM_BATCH_INVARIANT is set, and a tree's rounding varies": envs.VLLM_BATCH_INVARIANT,
        "elastic EP warms up on a live cache, where no check can run": parallel.enable_elastic_ep,
        "micro-batching is on": parallel.use_ubatching,
        "batch-sharded sampling is on": parallel.enable_batch_sharded_sampling,
        "per-token outputs are exported": config.aux_output_config.enabled,
        "KV sharing's fast prefill is on": config.cache_config.kv_sharing_fast_prefill,
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
