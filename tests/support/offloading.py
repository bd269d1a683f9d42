"""Lets vLLM's OffloadingConnector run on the CPU, for which it has no way to copy."""

import ctypes

import numpy as np
import pytest


def use_host_copies(monkeypatch):
    engines = pytest.importorskip("vllm.v1.kv_offload.cpu.engines.base")
    from vllm.platforms import PlatformEnum
    from vllm.v1.kv_offload.cpu.platforms import base, factory

    class Stream(engines.CopyStream):
        """A copy has ended when `submit` returns."""

        def submit(self, batch, num_ops):
            for i in range(num_ops):
                ctypes.memmove(int(batch.dst_ptrs[i]), int(batch.src_ptrs[i]), int(batch.sizes[i]))

        def done(self):
            return True

        def _do_nothing(self, *_):
            pass

        wait_for_compute = make_compute_wait = wait_for = abort = _do_nothing
        synchronize = elapsed_seconds = _do_nothing

    class Engine(engines.CopyEngine):
        def new_stream(self):
            return Stream()

        def new_batch(self, num_ops):
            kinds = (np.uint64, np.uint64, np.int64)
            return engines.CopyBatch(*(np.empty(num_ops, kind) for kind in kinds))

    class Runtime(base.DeviceRuntime):
        capabilities = base.RuntimeCapabilities(cpu_offload=True)

        def create_copy_engine(self, *, device_to_cpu, **_):
            engine = Engine()
            engine.device_to_cpu = device_to_cpu
            return engine

    monkeypatch.setitem(factory.DeviceRuntimeFactory._registry, PlatformEnum.CPU, lambda: Runtime)
