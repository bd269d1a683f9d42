"""The GPU's path on the CPU platform, and what can be counted of it."""

import sys
import weakref
from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dflash_plugin.cpu.replay import tape
from tests.support.clocks import price_routes

_HOST_READS = {"tolist", "item", "numpy", "cpu", "nonzero"}
_HOST_READS |= {"__int__", "__bool__", "__float__", "__index__"}
# On the CPU every tensor is the host's. These functions read ones that are so on a GPU as well.
HOST_TENSORS = {
    "BlockLayout._build",
    "AcceptanceMonitor.poll",
    "start_copy",
    "agree_across_data_ranks",
}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}


def emulate_gpu(monkeypatch, checks_kernels=False, keeps_timings=False):
    """As DFLASH_PLUGIN_CPU_PATH=gpu does, in a process whose platform is already chosen."""
    from vllm.platforms import current_platform

    from dflash_plugin.cpu.platform import GpuEmulationPlatform

    monkeypatch.setattr(current_platform, "__class__", GpuEmulationPlatform)
    # A worker would leave this process's objects frozen, and its compilers watched.
    monkeypatch.setattr("vllm.v1.worker.gpu_worker.freeze_gc_heap", lambda: None)
    monkeypatch.setattr("vllm.utils.jit_monitor.activate", lambda **_: None)
    price_routes(monkeypatch, is_kept=keeps_timings)
    if not checks_kernels:  # It takes seconds.
        monkeypatch.setattr("dflash_kernels.checks.replace_faulty", lambda *_: {})


def _is_ours(code):
    return "/dflash_" in code.co_filename and "/cpu/" not in code.co_filename


class HostWaits(TorchFunctionMode):
    """The functions of ours that would make the host wait, if their tensors were on a GPU."""

    def __init__(self):
        super().__init__()
        self.functions = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        waits = function.__name__ in _HOST_READS
        if function.__name__ == "__setitem__":  # A number is copied from the host, and awaited.
            waits = not isinstance(args[2], torch.Tensor)
        if function.__name__ in ("tensor", "as_tensor"):
            waits = "device" in (kwargs or {})
        if waits and _is_ours(code := sys._getframe(1).f_code):
            self.functions.add(code.co_qualname)
        return function(*args, **kwargs or {})


class Launches(TorchDispatchMode):
    """What our code launches, other than by a graph: PyTorch's kernels and our own."""

    def __init__(self, only_proposing=False):
        super().__init__()
        self._only_proposing = only_proposing
        self.names = []

    def _note(self, name):
        """It is ours if it is the speculator's, or if our code is nearer to it than vLLM's."""
        frame = sys._getframe(1)
        stack = []
        while frame:
            stack.append(frame.f_code)
            frame = frame.f_back
        in_graph = any(code.co_name == "run_fullgraph" for code in stack)
        in_speculator = any(code.co_qualname == "TreeSpeculator.propose" for code in stack)
        caller = next(c for c in stack if _is_ours(c) or "/vllm/" in c.co_filename)
        if not in_graph and (in_speculator or (_is_ours(caller) and not self._only_proposing)):
            self.names.append(name)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        memory = {x.untyped_storage().data_ptr() for x in inputs}
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        is_view = all(x.untyped_storage().data_ptr() in memory for x in outputs)
        name = op.overloadpacket.__name__
        if name not in _ALLOCATIONS and (op._schema.is_mutable or not is_view):
            self._note(name)
        return result

    @contextmanager
    def counting(self, monkeypatch):
        launch = tape.launch

        def counted(*arguments):
            self._note("kernel")
            launch(*arguments)

        with monkeypatch.context() as patch, self:
            patch.setattr(tape, "launch", counted)
            yield


class PeakMemory(TorchDispatchMode):
    """The most bytes that new tensors held at once. Tensors on the meta device count as well."""

    def __init__(self):
        super().__init__()
        self._live = {}
        self.bytes = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if id(storage) not in self._live and not any(storage is each for each in given):
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.bytes = max(self.bytes, sum(self._live.values()))
        return result
