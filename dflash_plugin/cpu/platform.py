"""vLLM's CPU platform, for the official CUDA wheel, which has no CPU extension."""

import os
from typing import Any

from vllm.platforms.cpu import CpuPlatform

from dflash_plugin.engine.compat.patch import set_fields


class PortableCpuPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # Inductor would need a C++ compiler.

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel has none for the CPU. The worker registers ours."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        from dflash_plugin.cpu.overrides import install

        install()

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: Any = None
    ) -> str:
        from dflash_plugin.cpu.layers.attention import PagedBackend

        wanted = attn_selector_config
        if wanted.use_sparse or wanted.attn_type != "decoder":
            kind = "sparse" if wanted.use_sparse else wanted.attn_type
            raise ValueError(
                f"The CPU platform has no {kind} attention. Serve this model on a GPU."
            )
        kinds = PagedBackend.supported_kv_cache_dtypes
        if (wanted.kv_cache_dtype or "auto") not in kinds:
            raise ValueError(
                f"--kv-cache-dtype is {wanted.kv_cache_dtype}; on the CPU use {' or '.join(kinds)}."
            )
        backend = "mla.CpuMLABackend" if wanted.use_mla else "attention.PagedBackend"
        return f"dflash_plugin.cpu.layers.{backend}"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from dflash_plugin.engine.propose.dflash.model.mla import NoPrefillBackend

        return NoPrefillBackend

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "dflash_plugin.cpu.communicator.GlooCommunicator"

    @classmethod
    def opaque_attention_op(cls) -> bool:
        """A compiler needs an operator that it cannot see into; a tape needs the opposite."""
        from vllm.config import get_current_vllm_config_or_none

        config = get_current_vllm_config_or_none()
        return bool(config and config.compilation_config.mode)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        if not isinstance(vllm_config.compilation_config.mode, int):  # None, or a sentinel.
            set_fields(vllm_config.compilation_config, mode=CompilationMode.NONE)

    @classmethod
    def refuse_replayssm(cls, vllm_config: Any) -> None:
        if vllm_config.cache_config.use_replayssm:
            raise ValueError("The CPU platform has no kernels for --use-replayssm. Leave it out.")

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Unlike vLLM's CPU platform, this leaves scheduling and caching as they are on a GPU."""
        from vllm.config import CompilationMode, CUDAGraphMode

        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        cls.refuse_replayssm(vllm_config)
        if parallel.worker_cls == "auto":
            set_fields(parallel, worker_cls="dflash_plugin.cpu.worker.CpuWorker")
        set_fields(parallel, enable_dbo=False)
        set_fields(compilation, cudagraph_mode=CUDAGraphMode.NONE)
        if compilation.mode == CompilationMode.VLLM_COMPILE:
            set_fields(
                compilation,
                mode=CompilationMode.DYNAMO_TRACE_ONCE,
                backend=compilation.backend or "inductor",
                ir_enable_torch_wrap=False,
            )
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE"):
            size = int(float(gibibytes) * 2**30)
            set_fields(vllm_config.cache_config, kv_cache_memory_bytes=size)
        os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # Ranks may share one node.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # OpenMP hangs after a fork.


class GpuEmulationPlatform(PortableCpuPlatform):
    """The plugin takes its GPU's defaults, worker and start-up, so that tests can run them."""

    emulates_gpu = True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from dflash_plugin.engine.config.resolved import GPU_WORKER

        parallel = vllm_config.parallel_config
        if parallel.worker_cls == GPU_WORKER:
            set_fields(parallel, worker_cls="dflash_plugin.cpu.gpu_emulation.GpuEmulationWorker")
        super().check_and_update_config(vllm_config)
