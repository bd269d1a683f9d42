"""The GPU worker, which exists to choose our runner."""

from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import Worker

from dflash_plugin.engine.runner import TreeRunner


class TreeWorker(Worker):
    def _make_model_runner(self) -> GPUModelRunner:
        if self.vllm_config.is_mm_encoder_only:
            return super()._make_model_runner()
        return TreeRunner(self.vllm_config, self.device)
