"""The GPU's worker on the CPU's device: its runner, memory profile, proof and warm-up."""

from dflash_plugin.cpu.worker import CpuWorker  # Its stand-ins for streams must come first.

# isort: split
import torch
from vllm.model_executor.warmup import kernel_warmup
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.worker_base import CompilationTimes

from dflash_plugin.engine.budget.meters import HostEvent
from dflash_plugin.engine.worker import TreeWorker


class LateEvent(HostEvent):
    """A CUDA event on a device that runs behind the host: it is never reached when first asked."""

    def __init__(self, *_: object, **__: object) -> None:
        super().__init__()
        self._was_asked = False

    def record(self, *_: object) -> None:
        super().__init__()

    def wait(self, *_: object) -> None:
        """There is one stream."""

    def synchronize(self) -> None:
        self._was_asked = True

    def query(self) -> bool:
        is_reached = self._was_asked
        self._was_asked = True
        return is_reached


class RehearsalWorker(CpuWorker, TreeWorker):
    def choose_runner(self) -> GPUModelRunner:
        torch.cuda.Event = LateEvent  # type: ignore[misc, assignment]
        return self._make_model_runner()

    def determine_available_memory(self) -> int:
        self.model_runner.profile_run()
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        # Triton's interpreter cannot compile kernels ahead. The warm-up's requests still run.
        self.model_runner.jit_warmup_registry.warmup = lambda: None
        kernel_warmup.qwen_triton_warmup = lambda *_: None  # Its kernels insist on a GPU.
        return TreeWorker.compile_or_warm_up_model(self)
