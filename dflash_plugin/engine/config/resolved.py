"""What vLLM's config says of where and how the target runs."""

import os

from vllm import envs
from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.platforms import current_platform

from dflash_plugin.checkpoint.geometry import read_geometry
from dflash_plugin.checkpoint.parse import parse_draft
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import TargetSpec
from dflash_plugin.engine.compat.versions import describe_untested_vllm
from dflash_plugin.options.connectors import list_connectors
from dflash_plugin.options.presets import SampleMethods
from dflash_plugin.options.schema import Options
from dflash_plugin.options.support import Deployment

GPU_WORKER = "dflash_plugin.engine.runner.worker.TreeWorker"


def is_gpu_path() -> bool:
    """Whether to behave as on a GPU. The CPU platform can ask for that, to test it."""
    return not current_platform.is_cpu() or hasattr(type(current_platform), "emulates_gpu")


def is_recurrent(target: ModelConfig) -> bool:
    return bool(target.is_hybrid or target.is_attention_free or target.has_inner_state)


def uses_monokernel(config: VllmConfig) -> bool:
    """Whether kernels of the model's own run its decode steps. vLLM has two names for that."""
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    return config.kernel_config.monokernel or extra.get("decode_backend") == "latency_specialized"


def connectors_of(config: VllmConfig) -> list[str]:
    cache, transfer = config.cache_config, config.kv_transfer_config
    if cache.kv_offloading_size is None:
        return list(list_connectors(vars(transfer))) if transfer else []
    if cache.kv_offloading_backend == "lmcache":  # vLLM names these only after it has asked us.
        return ["LMCacheMPConnector"]
    return [f"{'SimpleCPUOffload' if envs.VLLM_USE_SIMPLE_KV_OFFLOAD else 'Offloading'}Connector"]


def can_use_our_worker(parallel: ParallelConfig) -> bool:
    is_free = parallel.worker_cls in ("auto", "vllm.v1.worker.gpu_worker.Worker", GPU_WORKER)
    return is_free and "checkpoint" not in str(parallel.distributed_executor_backend).lower()


def deployment_of(spec: SpeculativeConfig) -> Deployment:
    target, parallel = spec.target_model_config, spec.target_parallel_config
    return Deployment(
        on_gpu=is_gpu_path(),
        config=target.hf_text_config.to_dict() | {"model_type": target.hf_text_config.model_type},
        has_experts=target.is_moe,
        is_mla=target.use_mla,
        is_recurrent=is_recurrent(target),
        is_two_sided=target.is_mm_prefix_lm or target.rswa_window is not None,
        dp_size=parallel.data_parallel_size,
        pp_size=parallel.pipeline_parallel_size,
        has_our_worker=can_use_our_worker(parallel),
    )


def target_of(spec: SpeculativeConfig) -> TargetSpec:
    return read_target(spec.target_model_config)


def read_target(config: ModelConfig) -> TargetSpec:
    text = config.hf_text_config
    return TargetSpec(
        family=text.model_type,
        hidden_size=config.get_hidden_size(),
        layers=config.get_total_num_hidden_layers(),
        vocab_size=config.get_vocab_size(),
        dtype=str(config.dtype).removeprefix("torch."),
        streams=getattr(text, "hc_mult", 1),
        geometry=read_geometry(text.to_dict()),
    )


def draft_of(spec: SpeculativeConfig) -> DraftSpec:
    return parse_draft(spec.draft_model_config.hf_config.to_dict(), spec.model)


def options_of(spec: SpeculativeConfig) -> Options:
    return Options(**spec.speculator_options)


def sample_methods_of(spec: SpeculativeConfig) -> SampleMethods:
    return SampleMethods(spec.draft_sample_method, spec.rejection_sample_method)


def tree_check_mode() -> str:
    mode = os.environ.get("DFLASH_PLUGIN_TREE_PROOF") or "enforce"
    if mode not in ("enforce", "warn"):
        raise ValueError(f"DFLASH_PLUGIN_TREE_PROOF is {mode!r}; set it to enforce or warn.")
    return "enforce" if describe_untested_vllm() else mode
