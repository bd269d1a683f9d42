"""vLLM's own sleep and wake on the CPU, over an allocator that destroys what it releases."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.gpu_emulation import emulate_gpu
from tests.support.graphs import use_graph_stand_in

DESTROYED = 0xFF  # Not a number in any float, and -1 in any integer.


def _storages(values):
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and not x.is_meta)
    return [tensor.untyped_storage() for tensor in tensors]


def bytes_of(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class _Pool(TorchDispatchMode):
    def __init__(self, tags, tag):
        super().__init__()
        self._tags, self._tag = tags, tag

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(storage) for storage in _storages((args, kwargs))}
        if function.overloadpacket is not torch.ops.aten.set_:
            for storage in (each for each in _storages(result) if id(each) not in given):
                self._tags[storage] = self._tag  # An inner pool comes last.
        return result


class Allocator:
    """It has the methods of vLLM's `MemAllocator` that sleeping uses."""

    def __init__(self):
        self._tags = weakref.WeakKeyDictionary()
        self._backups = {}

    def use_memory_pool(self, tag):
        return _Pool(self._tags, tag)

    def sleep(self, offload_tags, discardable):
        for storage, tag in list(self._tags.items()):
            if tag in offload_tags and storage.data_ptr() not in discardable:
                self._backups[storage] = bytes_of(storage).clone()
            bytes_of(storage).fill_(DESTROYED)

    def wake_up(self, tags):
        for storage in list(self._backups):
            if tags is None or self._tags[storage] != "weights" or "weights" in tags:
                bytes_of(storage).copy_(self._backups.pop(storage))


def use_sleep_stand_in(monkeypatch):
    """With the GPU's worker and graphs. The CPU's packed weights could not be loaded again."""
    from vllm.device_allocator.sleep_mode_backend import CuMemBackend
    from vllm.v1.worker.gpu_worker import Worker

    from dflash_plugin.cpu.gpu_emulation import GpuEmulationWorker
    from dflash_plugin.cpu.platform import GpuEmulationPlatform

    emulate_gpu(monkeypatch)
    use_graph_stand_in(monkeypatch)
    allocator, choose_runner = Allocator(), GpuEmulationWorker.choose_runner

    def choose_in_pool(worker):
        with allocator.use_memory_pool("runtime"):
            return choose_runner(worker)

    monkeypatch.setattr("dflash_plugin.cpu.layers.modules.make_native", lambda *_, **__: None)
    monkeypatch.setattr(GpuEmulationPlatform, "is_sleep_mode_available", lambda _: True)
    monkeypatch.setattr(GpuEmulationPlatform, "is_cumem_allocator_available", lambda _: False)
    monkeypatch.setattr(CuMemBackend, "_get_allocator", lambda _: allocator)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda *_: (0, 0))
    monkeypatch.setattr(GpuEmulationWorker, "choose_runner", choose_in_pool)
    monkeypatch.setattr(GpuEmulationWorker, "sleep", Worker.sleep)
    monkeypatch.setattr(GpuEmulationWorker, "wake_up", Worker.wake_up)
    monkeypatch.setattr(
        GpuEmulationWorker,
        "_maybe_get_memory_pool_context",
        lambda _, tag: allocator.use_memory_pool(tag),
    )
