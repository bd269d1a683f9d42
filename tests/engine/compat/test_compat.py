"""The contract with vLLM: what we override still exists, and internals stay in `compat`."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import dflash_plugin
from dflash_plugin.engine.compat.patch import find_refused_call

PACKAGE = Path(dflash_plugin.__file__).parent
ENGINE, COMPAT = PACKAGE / "engine", PACKAGE / "engine" / "compat"
# Constructors take what we choose, and vLLM's own decorator gives a compiled model its `__call__`.
OWN_SIGNATURES = {"__init__", "forward", "__call__"}


def our_subclasses():
    import dflash_plugin.cpu.worker  # Its stand-ins for streams must come first.
    from dflash_plugin.cpu.layers.attention import PagedBackend
    from dflash_plugin.cpu.layers.mla import CpuMLABackend
    from dflash_plugin.engine.verify.layers import mla, mla_padding
    from dflash_plugin.engine.verify.layers.attention.forward import tree_backend

    backends = [
        tree_backend(PagedBackend),
        mla._tree_backend(CpuMLABackend),
        mla_padding._padded_backend(CpuMLABackend),
    ]
    found = [backend.get_builder_cls() for backend in backends]
    for module in pkgutil.walk_packages([str(ENGINE)], "dflash_plugin.engine."):
        members = inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
        found += [cls for _, cls in members if cls.__module__ == module.name]
    assert dflash_plugin.cpu.worker.TreeRunner in found
    return [cls for cls in found if any(is_vllms(base) for base in cls.__mro__)]


def is_vllms(cls):
    return cls.__module__.startswith("vllm.")


def function_of(member):
    return getattr(member, "fget", None) or getattr(member, "__func__", member)


def refused_call(ours, theirs):
    if not callable(function_of(theirs)):  # A constant, in whose place we may have a property.
        return None
    return find_refused_call(function_of(ours), function_of(theirs), is_method=True)


def breaches(cls):
    """An override is a method marked as one, or a private one of a hook class in `compat`."""
    for owner in (
        base for base in cls.__mro__ if base.__module__.startswith("dflash_plugin.engine")
    ):
        for name, member in vars(owner).items():
            if not inspect.isfunction(function_of(member)) or name in OWN_SIGNATURES:
                continue
            is_hook = ".compat." in owner.__module__ and name.startswith("_")
            is_declared = is_hook or getattr(function_of(member), "__override__", False)
            theirs = [vars(b)[name] for b in cls.__mro__ if is_vllms(b) and name in vars(b)]
            if is_declared and not theirs:
                yield f"{name} is gone"
            elif theirs and not is_declared:
                yield f"{name} overrides vLLM's, and does not say so"
            elif theirs and name.startswith("_") and not is_hook:
                yield f"{name} is private, and belongs in compat"
            elif theirs and (fault := refused_call(member, theirs[0])):
                yield f"{name} {fault}"


def test_every_override_has_its_original_and_takes_its_calls():
    classes = our_subclasses()
    assert {"TreeWorker", "TreeSampler", "DFlashTreeSpeculator", "PluginConfig"} < {
        c.__name__ for c in classes
    }
    assert [(cls.__name__, breach) for cls in classes for breach in breaches(cls)] == []


@pytest.mark.parametrize("name", ["prepare_attn", "_get_num_drafted_and_verified"])
def test_a_change_in_vllm_breaks_the_contract(name, monkeypatch):
    (runner,) = (cls for cls in our_subclasses() if cls.__name__ == "TreeRunner")
    original = next(filter(is_vllms, runner.__mro__))
    monkeypatch.setattr(original, name, lambda self, input_batch, more=None: None)
    assert set(breaches(runner)) == {f"{name} does not take more by position"}
    monkeypatch.delattr(original, name)
    assert set(breaches(runner)) == {f"{name} is gone"}


def private_names(code):
    """Those that it takes from anything but its own objects."""
    for node in ast.walk(code):
        if isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        else:
            continue
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def test_only_compat_uses_private_names():
    users = (
        path for path in ENGINE.rglob("*.py") if any(private_names(ast.parse(path.read_text())))
    )
    assert {path.parent for path in users} == {COMPAT}


def test_only_compat_asks_which_version_is_installed():
    sources = [path for folder in (ENGINE, PACKAGE / "cpu") for path in folder.rglob("*.py")]
    asking = re.compile(r"metadata\.version|__version|TESTED_VLLM")
    assert [path for path in sources if asking.search(path.read_text())] == [COMPAT / "versions.py"]


# Objects of our own, of PyTorch's, Triton's and numba's, as the code names them.
NOT_VLLMS = {
    "engine": (
        "draft forward Forwarding layers.tree parameter plan report self._report "
        "self._running self.tree_layers.tree source"
    ),
    "cpu": (
        "builder DraftHead function interpreter interpreter.GridExecutor module.weight "
        "numba.config op _openmp.GOMP_parallel source space weight"
    ),
}


def assigned_objects(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            yield ast.unparse(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            yield ast.unparse(node.args[0])


@pytest.mark.parametrize(
    ("sources", "others"),
    [(ENGINE.rglob("*.py"), NOT_VLLMS["engine"]), (PACKAGE.glob("cpu/**/*.py"), NOT_VLLMS["cpu"])],
    ids=NOT_VLLMS,
)
def test_nothing_is_assigned_into_vllm_but_through_a_patch(sources, others):
    exempt = (COMPAT / "patch.py", PACKAGE / "cpu" / "activation.py")  # That one changes Triton.
    owners = {name for path in sources if path not in exempt for name in assigned_objects(path)}
    assert owners == {"self", *others.split()}


def test_each_use_of_a_private_name_says_when_it_can_go():
    """A patch cannot be made without saying so."""
    reasons = {}
    for path in COMPAT.glob("*.py"):
        for node in ast.parse(path.read_text()).body if path.name != "patch.py" else []:
            is_plain = isinstance(node, ast.FunctionDef) and ".replace(" not in ast.unparse(node)
            if isinstance(node, ast.ClassDef) or (is_plain and any(private_names(node))):
                reasons[node.name] = " ".join((ast.get_docstring(node) or "").split())
    assert len(reasons) > 10
    assert [name for name, text in reasons.items() if "Remove this when" not in text] == []
