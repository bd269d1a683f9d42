"""What every server and engine would import and load again. It registers no plugin."""

import gc
import importlib

from vllm.platforms import current_platform

from harness.caches import inspect_models_in_process

MODULES = """
    pytest
    vllm.entrypoints.cli.benchmark.main vllm.entrypoints.cli.collect_env
    vllm.entrypoints.cli.launch vllm.entrypoints.cli.openai vllm.entrypoints.cli.run_batch
    vllm.entrypoints.cli.serve
    vllm.v1.core.sched.async_scheduler vllm.v1.engine.core vllm.v1.executor.multiproc_executor
    vllm.model_executor.models.deepseek_v2 vllm.model_executor.models.qwen3
    vllm.model_executor.models.qwen3_5 vllm.model_executor.models.qwen3_moe
    vllm.model_executor.layers.quantization.online.base
    dflash_plugin.engine.propose.dflash.model dflash_plugin.engine.propose.dflash.speculator
"""

if current_platform.is_cpu():  # On a GPU these imports may start CUDA, which no fork can then use.
    import dflash_plugin.cpu.worker  # noqa: F401
    from dflash_plugin.cpu.native.ahead import compile_all

    for module in MODULES.split():
        importlib.import_module(module)
    compile_all()
    inspect_models_in_process()
    gc.freeze()
