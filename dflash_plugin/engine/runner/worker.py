"""The GPU worker, which chooses our runner and has it check its trees."""

import torch
from typing_extensions import override
from vllm.v1.worker.gpu_worker import Worker
from vllm.v1.worker.worker_base import CompilationTimes

from dflash_plugin.engine.compat.kv_cache import count_request_bytes
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.compat.runner import WorkerHooks
from dflash_plugin.engine.runner.history_worker import HistoryWorker
from dflash_plugin.engine.runner.model_runner import TreeRunner, make_runner
from dflash_plugin.engine.runner.pp_runner import PPRunner


class TreeWorker(WorkerHooks, Worker, HistoryWorker):
    def make_runner(self) -> PPRunner | None:
        if self.vllm_config.is_mm_encoder_only:
            return None
        return make_runner(self.vllm_config, self.device, self.runtime_pool)

    @override
    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        if isinstance(self.model_runner, TreeRunner):  # vLLM tells it only of the target's.
            self.model_runner.reset_learnt_state()

    @override
    def determine_available_memory(self) -> int:
        available = super().determine_available_memory()
        if not self.count_missing_history_tokens():
            return available
        if self.cache_config.kv_cache_memory_bytes:
            # PyTorch still holds the profile run's activations, so they do not count as free.
            self.allocate_history(torch.accelerator.get_memory_info(self.device)[0] - available)
            return available
        needed = count_request_bytes(self.vllm_config, self.get_kv_cache_layer_configs())
        if self.model_config.original_max_model_len == -1:  # vLLM will shorten it to what fits.
            needed = min(needed, available // 2)
        taken = self.allocate_history(available - needed)
        set_fields(  # vLLM suggests a kv_cache_memory_bytes from these.
            self,
            total_consumed=self.total_consumed + taken,
            available_kv_cache_memory_bytes=self.available_kv_cache_memory_bytes - taken,
        )
        return available - taken

    @override
    def compile_or_warm_up_model(self) -> CompilationTimes:
        self.allocate_history()  # An engine that joins others takes no memory profile.
        if isinstance(self.model_runner, TreeRunner):
            self.model_runner.check_trees()  # Graphs would keep the tree kernel, right or wrong.
            self.model_runner.speculator.warm_up()
        return super().compile_or_warm_up_model()
