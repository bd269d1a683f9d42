"""The GPU's worker on the CPU's device: its runner, memory profile, tree check and warm-up."""

from dflash_plugin.cpu.worker import CpuWorker  # Its stand-ins for streams must come first.

# isort: split
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.worker_base import CompilationTimes

from dflash_plugin.engine.compat.patch import Patch
from dflash_plugin.engine.runner.timing import HostEvent
from dflash_plugin.engine.runner.worker import TreeWorker

_HAS_A_GPU = "the tests have a GPU"
_EVENT = Patch("torch.cuda.Event", cause="The budget times steps with it", until=_HAS_A_GPU)
_JIT_WARM_UP = Patch(
    "vllm.model_executor.warmup.jit_warmup.JitWarmupRegistry.warmup",
    cause="Triton's interpreter cannot compile kernels ahead. The warm-up's requests still run",
    until=_HAS_A_GPU,
)
_QWEN_WARM_UP = Patch(
    "vllm.model_executor.warmup.kernel_warmup.qwen_triton_warmup",
    cause="Its kernels insist on a GPU",
    until=_HAS_A_GPU,
)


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


class GpuEmulationWorker(CpuWorker, TreeWorker):
    def choose_runner(self) -> GPUModelRunner:
        _EVENT.replace(LateEvent)
        return self._make_model_runner()

    def determine_available_memory(self) -> int:
        self.model_runner.profile_run()
        return super().determine_available_memory()

    def compile_or_warm_up_model(self) -> CompilationTimes:
        _JIT_WARM_UP.replace(lambda: None, on=self.model_runner.jit_warmup_registry)
        _QWEN_WARM_UP.replace(lambda *_: None)
        return TreeWorker.compile_or_warm_up_model(self)
