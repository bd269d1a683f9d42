"""A stand-in for CUDA graphs: vLLM's own graph managers capture onto tapes and replay them.

A tape refuses host reads and data-dependent shapes, bakes in Python values, and keeps the
addresses that it saw, as a graph does.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch

from dflash_plugin.cpu.replay import tape


class Graph(tape.Tape):
    replays = 0
    all_replays = 0  # Of every graph in this process.

    def replay(self):
        self.replays += 1
        Graph.all_replays += 1
        super().replay()


@contextmanager
def _capturing(graph, *_, **__):
    with graph.record():
        yield


def use_graph_stand_in(monkeypatch):
    """Engines started after this capture the target and the draft as they would on a GPU."""
    import vllm.compilation.backends  # Inductor reads every operator, and we replace one.
    import vllm.v1.worker.cpu.shm  # noqa: F401
    from triton.runtime.interpreter import InterpretedFunction
    from vllm.config import CUDAGraphMode
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
    from vllm.v1.worker.gpu import cudagraph_utils

    from dflash_plugin.cpu.layers.experts import PackedExperts
    from dflash_plugin.cpu.layers.gdn import dispatch, run_batch
    from dflash_plugin.cpu.platform import PortableCpuPlatform
    from dflash_plugin.cpu.worker import CpuWorker

    launch, update_config = InterpretedFunction.run, PortableCpuPlatform.check_and_update_config
    set_defaults = PortableCpuPlatform.apply_config_platform_defaults
    run_experts = PackedExperts.__call__
    warm_up = CpuWorker.compile_or_warm_up_model

    def recorded_launch(kernel, *args, **kwargs):
        tape.launch(partial(launch, kernel, *args, **kwargs), args)

    def recorded_experts(experts, **arguments):
        """A GPU's routing reads nothing on the host."""
        tape.launch(partial(run_experts, experts, **arguments), list(arguments.values()))

    def recorded_recurrence(*arguments):
        """Nor do vLLM's recurrent kernels. This keeps the metadata that the capture had."""
        tape.launch(partial(run_batch, *arguments), arguments)

    def ask_for_graphs(config):
        set_defaults(config)
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        config.compilation_config.decode_cudagraph_capture_request_sizes = [1, 4]

    def with_graphs(config):
        update_config(config)
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY

    def warm_up_and_capture(worker):
        times = warm_up(worker)
        worker.model_runner.capture_model()
        return times

    # A graph sees the kernels inside an operator, and a tape does not.
    gdn_attention.register_cpu_gdn_attention_ops()
    monkeypatch.setattr(torch.ops.vllm, "cpu_gdn_attention_core", dispatch)
    monkeypatch.setattr("dflash_plugin.cpu.layers.gdn.run_batch", recorded_recurrence)
    monkeypatch.setattr(PackedExperts, "__call__", recorded_experts)
    monkeypatch.setattr(InterpretedFunction, "run", recorded_launch)
    monkeypatch.setattr(PortableCpuPlatform, "check_and_update_config", staticmethod(with_graphs))
    monkeypatch.setattr(
        PortableCpuPlatform, "apply_config_platform_defaults", staticmethod(ask_for_graphs)
    )
    monkeypatch.setattr(
        PortableCpuPlatform, "support_static_graph_mode", staticmethod(lambda: True)
    )
    monkeypatch.setattr(PortableCpuPlatform, "get_global_graph_pool", lambda _: None)
    monkeypatch.setattr(CpuWorker, "compile_or_warm_up_model", warm_up_and_capture)
    monkeypatch.setattr(CpuWorker, "_replay_steps", lambda *_, **__: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", _capturing)
    monkeypatch.setattr(
        cudagraph_utils, "graph_capture", lambda *_: nullcontext(SimpleNamespace(stream=None))
    )
    monkeypatch.setattr(cudagraph_utils, "capture_pool", lambda *_: nullcontext())
    monkeypatch.setattr(cudagraph_utils, "current_stream", lambda: None)
    monkeypatch.setattr("vllm.v1.worker.gpu.model_runner.lock_workspace", lambda: None)


def count_steps_off_graphs(e):
    """A list that gains each step's rows by request, if it has no prompt and replays no graph."""
    runner, missed = e.runner, []
    execute = runner.execute_model

    def watched(*args, **kwargs):
        before = Graph.all_replays
        output = execute(*args, **kwargs)
        state = runner.execute_model_state
        if state and not state.input_batch.has_prefill and Graph.all_replays == before:
            missed.append(state.input_batch.num_scheduled_tokens.tolist())
        return output

    runner.execute_model = watched
    return missed
