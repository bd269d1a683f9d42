"""The CPU worker: the GPU's own model runner, on native layers."""

import vllm.v1.worker.cpu.shm  # noqa: F401 (its stand-ins for streams must come first)

# isort: split
import os
from typing import Any

import psutil
import torch
from vllm.config import ModelConfig
from vllm.utils.torch_utils import set_random_seed, startup_omp_num_threads
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu_worker import init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from dflash_kernels.limits import MIN_TREE_ROWS
from dflash_plugin.cpu.activation import uses_native_kernels
from dflash_plugin.cpu.layers import modules, operators
from dflash_plugin.cpu.native.ahead import compile_all
from dflash_plugin.cpu.replay.by_shape import FORWARD, Replayed, StepShape, replay_model
from dflash_plugin.cpu.replay.shrinking import PRIMES
from dflash_plugin.cpu.replay.target import ReplayedTarget
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.config.hooks import SpecConfigHooks
from dflash_plugin.engine.config.resolved import is_recurrent
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.propose.dflash.source import DFlashSource
from dflash_plugin.engine.runner.history_worker import HistoryWorker
from dflash_plugin.engine.runner.model_runner import TreeRunner, make_runner

_USUAL_CACHE_BYTES = 2 << 30
_USUAL_ROWS = 64
_PATIENCE = 10  # Recording a step costs about as much as this many replays save.
_FEW_REQUESTS = 8  # Their eager draft pass is so much slower that the budget would misjudge it.
_REPLAYED_METHODS = ("dflash", "draft_model")  # vLLM's own drafts have graphs on a GPU.


def _is_dense(config: ModelConfig) -> bool:
    return not (config.is_moe or config.use_mla or is_recurrent(config))


def _patience_of_draft(num_reqs: int) -> int:
    return _PATIENCE if num_reqs > _FEW_REQUESTS else 0


class CpuWorker(CPUWorker, HistoryWorker):
    model_runner: Any
    _is_native = False

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        operators.supply_extension()
        operators.supply_device_functions()
        operators.hide_bfloat16_units()
        parallel = vllm_config.parallel_config
        set_fields(parallel, assigned_physical_gpu_ids=None)  # Or a rank needs its own NUMA node.
        super().__init__(vllm_config, *args, **kwargs)
        self._neighbours = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
        self._threads = torch.get_num_threads()
        if "OMP_NUM_THREADS" not in os.environ:
            self._threads = min(
                max(self._threads // self._neighbours, 1), startup_omp_num_threads(self._neighbours)
            )

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        torch.set_num_threads(self._threads)
        init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        set_random_seed(self.model_config.seed)
        self.model_runner = self.choose_runner()

    def choose_runner(self) -> GPUModelRunner:
        spec = self.speculative_config
        if spec is not None and isinstance(spec.speculator_config, SpecConfigHooks):
            return make_runner(self.vllm_config, self.device)
        return GPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        torch.set_num_threads(self._threads)  # A GPU worker has just gone down to one.
        runner = self.model_runner
        operators.supply_gated_delta(runner.get_model())
        models = torch.nn.ModuleList(filter(None, [runner.get_model(), runner.get_draft_model()]))
        self._has_experts = modules.pack_experts(models)
        if not self.compilation_config.mode:  # Or the user has asked torch.compile for the layers.
            self._is_native = modules.make_native(models, frees_weights=self.lora_config is None)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self._refuse_if_packed()
        super().reload_weights(*args, **kwargs)

    def init_weight_transfer_engine(self, init_info: dict) -> None:
        self._refuse_if_packed()
        super().init_weight_transfer_engine(init_info)

    def _refuse_if_packed(self) -> None:
        if self._has_experts or self._is_native:
            raise ValueError(
                "The CPU platform has packed its weights, and cannot replace them. Restart the "
                "server with the new weights."
            )

    def _can_replay(self) -> bool:
        is_eager = self.model_config.enforce_eager or self.compilation_config.mode
        if self.vllm_config.kv_transfer_config:  # A replay would skip the connector's hooks.
            return False
        return uses_native_kernels() and not is_eager and self.parallel_config.world_size == 1

    def _replay_steps(self) -> None:
        runner, config = self.model_runner, self.model_config
        if _is_dense(config) and not (self._has_experts or self.lora_config):
            self._replay_target()
        spec, draft = self.speculative_config, runner.get_draft_model()
        if isinstance(source := getattr(runner.speculator, "source", None), DFlashSource):
            replayed = Replayed(source.forward, int, self._on_record, _patience_of_draft)
            source.forward = replayed  # type: ignore[method-assign]
        elif (
            draft is not None
            and spec.method in _REPLAYED_METHODS
            and _is_dense(spec.draft_model_config)
        ):
            replay_model(draft, runner.decode_query_len + 1, self._on_record)

    def _replay_target(self) -> None:
        runner, lone_rows = self.model_runner, self.model_runner.decode_query_len
        part = replay_model(runner.model, lone_rows, self._on_record, self._patience)
        rows = next((n for n in PRIMES if n <= runner.max_num_tokens), None)
        runs_dummies_alone = self.parallel_config.data_parallel_size == 1
        if part is None or rows is None or not runs_dummies_alone:
            return
        by_shape: Any = part.forward
        lengths = (
            sorted({MIN_TREE_ROWS - 1, lone_rows}) if getattr(runner, "tree_layers", None) else ()
        )
        target = ReplayedTarget(by_shape, rows, lengths, self._on_record)
        FORWARD.replace(target, on=part)
        self._run_dummy(1)  # What a model makes on first use must not be on a tape.
        self._run_dummy(rows)
        with torch.inference_mode():
            target.prepare(min(runner.max_num_reqs, _USUAL_ROWS))

    def _run_dummy(self, rows: int) -> None:
        """The target alone. vLLM's own dummy run would also sample and draft."""
        runner, step = self.model_runner, SchedulerOutput.make_empty()
        set_fields(step, num_scheduled_tokens={"dummy": rows}, total_num_scheduled_tokens=rows)
        runner.kv_connector.set_disabled(True)
        runner.execute_model(step, dummy_run=True)
        set_fields(runner, execute_model_state=None)
        runner.kv_connector.set_disabled(False)

    def _on_record(self) -> None:
        if isinstance(self.model_runner, TreeRunner):
            self.model_runner.planner.note_unusual_step()

    def _patience(self, shape: StepShape) -> int:
        """A lone request's shapes must not look costly as they wait, or the budget avoids them."""
        return _PATIENCE if shape.num_tokens > self.model_runner.decode_query_len else 0

    def determine_available_memory(self) -> int:
        size = self._choose_cache_bytes()
        self.allocate_history(psutil.virtual_memory().available // self._neighbours - size)
        return size

    def _choose_cache_bytes(self) -> int:
        """Enough for two requests of full length or 2 GiB, within a third of what is free."""
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None:
            return cache.kv_cache_memory_bytes
        if cache.gpu_memory_utilization is not None:
            return super().determine_available_memory()
        specs = [layer.spec for layer in self.model_runner.get_kv_cache_layer_configs().values()]
        length = self.model_config.max_model_len + 2 * cache.block_size
        num_states = self.model_runner.decode_query_len + 2  # In a recurrent layer, for a request.
        kv_blocks = [
            length // spec.block_size if hasattr(spec, "num_kv_heads") else num_states
            for spec in specs
        ]
        request = 2 * sum(
            count * spec.page_size_bytes for count, spec in zip(kv_blocks, specs, strict=True)
        )
        wanted = min(max(request, _USUAL_CACHE_BYTES), request * self.scheduler_config.max_num_seqs)
        size = min(wanted, psutil.virtual_memory().available // (3 * self._neighbours))
        logger.info(
            "The KV cache takes %.2f GiB; --kv-cache-memory-bytes changes that.", size / 2**30
        )
        return size

    def _should_warm_up_model(self) -> bool:
        return False

    def compile_or_warm_up_model(self) -> CompilationTimes:
        compile_all()
        self.allocate_history()
        runner = self.model_runner
        if isinstance(runner, TreeRunner):
            runner.check_trees()  # A tape would keep the tree kernel, right or wrong.
        if self._can_replay():
            self._replay_steps()
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        return CompilationTimes(
            language_model=self.compilation_config.compilation_time, encoder=0.0
        )
