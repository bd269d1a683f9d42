"""The GPU's worker on the CPU's device: its runner, memory profile, proof and warm-up."""

from dflash_plugin.cpu.worker import CpuWorker  # Its stand-ins for streams must come first.

# isort: split
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.worker_base import CompilationTimes

from dflash_plugin.engine.worker import TreeWorker


class RehearsalWorker(CpuWorker, TreeWorker):
    def choose_runner(self) -> GPUModelRunner:
        return self._make_model_runner()

    def determine_available_memory(self) -> int:
        self.model_runner.profile_run()
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # Triton's interpreter cannot compile kernels ahead. The warm-up's requests still run.
        self.model_runner.jit_warmup_registry.warmup = lambda: None
        return TreeWorker.compile_or_warm_up_model(self)
