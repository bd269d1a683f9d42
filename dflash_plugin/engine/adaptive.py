"""`budget: auto` on a GPU is vLLM's adaptive verification. Where that cannot run, it is `fixed`."""

from vllm.config import SpeculativeConfig, VllmConfig, set_current_vllm_config
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_plugin.engine.config import is_gpu_path, options_of
from dflash_plugin.engine.log import logger


def _obstacle(config: VllmConfig) -> str | None:
    compilation = config.compilation_config
    has_graphs = (
        compilation.cudagraph_mode.has_full_cudagraphs()
        and compilation.decode_cudagraph_capture_request_sizes
    )
    obstacles = {
        "needs full CUDA graphs": not has_graphs,
        "cannot serve LoRA": config.lora_config is not None,
        "cannot export per-token outputs": config.aux_output_config.enabled,
        "cannot return sampling masks": config.model_config.return_sampling_mask,
    }
    with set_current_vllm_config(config):
        for backend in (
            config.attention_config.backend,
            config.speculative_config.attention_backend,
        ):
            if backend and not backend.get_class().supports_device_cpu_query_lens_mismatch():
                obstacles[f"cannot use the {backend.name} backend"] = True
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


def _use_fixed_budget(spec: SpeculativeConfig, obstacle: str) -> None:
    logger.warning('dflash-plugin uses budget "fixed": on a GPU, "auto" %s.', obstacle)
    spec.enable_adaptive_verification = False
    spec.speculator_options = spec.speculator_options | {"budget": "fixed"}


def turn_on_if_possible(config: VllmConfig) -> None:
    """The worker does it, since vLLM would refuse the config where we want a warning."""
    spec = config.speculative_config
    if not is_gpu_path() or options_of(spec).budget != "auto":
        return
    if obstacle := _obstacle(config):
        return _use_fixed_budget(spec, obstacle)
    spec.enable_adaptive_verification = True
    # Attention backends size their buffers by this.
    compilation = config.compilation_config
    sizes = config.get_varlen_decode_cudagraph_token_sizes(config.uniform_decode_query_len)
    compilation.max_cudagraph_capture_size = max([compilation.max_cudagraph_capture_size, *sizes])


def turn_off(runner: GPUModelRunner, refusal: ValueError) -> None:
    """For an attention backend that turns out to lack it, once the models have loaded."""
    cause = str(refusal).partition(". ")[0]  # The rest advises a setting that is ours.
    _use_fixed_budget(runner.speculative_config, f"is refused by vLLM ({cause})")
    runner.rejection_sampler.enable_adaptive_verification = False
    runner.speculator.enable_adaptive_verification = False
    runner.speculator.options = options_of(runner.speculative_config)
