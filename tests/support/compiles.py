"""Which variants of our kernels a GPU would compile, found with no compiler and no GPU."""

from functools import cache
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from dflash_kernels import device
from dflash_kernels.checks import ALL_OPS
from dflash_plugin.engine.propose.dflash.top_k import DraftHead
from dflash_plugin.engine.propose.shortlist import Shortlist
from harness.compiling import CARDS


@cache
def _binder(kernel):
    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    backend = make_backend(GPUTarget("cuda", 90, 32))
    return create_function_from_signature(compiled.signature, compiled.params, backend)


def note_variants(monkeypatch):
    """A set that gains Triton's own key for each launch. Native kernels still do the work."""
    from dflash_plugin.cpu.native.ops.registry import NATIVE_OPS

    variants = set()

    def note(kernel, *args, grid, warmup, **kwargs):
        bound, specialization, options = _binder(kernel)(*args, **kwargs)
        pairs = tuple(zip(bound, map(repr, specialization), strict=True))
        variants.add((f"{kernel.fn.__module__}.{kernel.fn.__name__}", pairs, repr(options)))

    def noting(op, native):
        def run(**arguments):
            with mock.patch.object(InterpretedFunction, "run", note):
                op.triton(**arguments)
            native(**arguments)

        return run

    monkeypatch.setattr(DraftHead, "shortlist_class", Shortlist)
    monkeypatch.setattr(device, "limits", lambda _: CARDS["H100"])
    for op in ALL_OPS:
        monkeypatch.setattr(op, "implementation", noting(op, NATIVE_OPS.get(op, op.reference)))
    return variants


def describe_new(before, after):
    """Each new variant's kernel, with the arguments that set it apart from the nearest old one."""
    found = set()
    for name, pairs, _ in after - before:
        differences = [set(pairs) - set(old) for kernel, old, _ in before if kernel == name]
        found.add(f"{name}: {sorted(min(differences, key=len, default=['never run']))}")
    return sorted(found)
