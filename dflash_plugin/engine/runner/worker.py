"""The GPU worker, which chooses our runner and has it check its trees."""

from typing_extensions import override
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from dflash_plugin.engine.compat.runner import WorkerHooks
from dflash_plugin.engine.runner.model_runner import TreeRunner, make_runner
from dflash_plugin.engine.runner.pp_runner import PPRunner


class TreeWorker(WorkerHooks, Worker):
    def make_runner(self) -> PPRunner | None:
        if self.vllm_config.is_mm_encoder_only:
            return None
        return make_runner(self.vllm_config, self.device)

    @override
    def compile_or_warm_up_model(self) -> CompilationTimes:
        if isinstance(self.model_runner, TreeRunner):
            self.model_runner.check_trees()  # Graphs would keep the tree kernel, right or wrong.
            self.model_runner.speculator.warm_up()
        return super().compile_or_warm_up_model()
