"""The contract with vLLM: what we override still exists, and internals stay in one module."""

import ast
import importlib
import inspect
import logging
import pkgutil
from pathlib import Path

import pytest

import dflash_plugin
from dflash_plugin import compatibility

ENGINE = Path(dflash_plugin.__file__).parent / "engine"
# Constructors take what we choose, and vLLM's own decorator gives a compiled model its `__call__`.
OWN_SIGNATURES = {"__init__", "forward", "__call__"}


def our_subclasses():
    import dflash_plugin.cpu.worker  # Its stand-ins for streams must come first.
    from dflash_plugin.cpu.attention import PagedBackend
    from dflash_plugin.cpu.mla import LatentBackend
    from dflash_plugin.engine.verify import even_rows, latent, paged

    backends = [
        paged._tree_backend(PagedBackend),
        latent._tree_backend(LatentBackend),
        even_rows._even_backend(LatentBackend),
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


def parameters_of(member):
    if not callable(function_of(member)):  # A constant, in whose place we may have a property.
        return [("self", inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty)]
    parameters = inspect.signature(function_of(member)).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


def breaches(cls):
    """An override is a method marked as one, or a private one of a hook class in `upstream`."""
    for owner in (
        base for base in cls.__mro__ if base.__module__.startswith("dflash_plugin.engine")
    ):
        for name, member in vars(owner).items():
            if not inspect.isfunction(function_of(member)) or name in OWN_SIGNATURES:
                continue
            is_hook = owner.__module__.endswith(".upstream") and name.startswith("_")
            is_declared = is_hook or getattr(function_of(member), "__override__", False)
            theirs = [vars(b)[name] for b in cls.__mro__ if is_vllms(b) and name in vars(b)]
            if is_declared and not theirs:
                yield f"{name} is gone"
            elif theirs and not is_declared:
                yield f"{name} overrides vLLM's, and does not say so"
            elif theirs and name.startswith("_") and not is_hook:
                yield f"{name} is private, and belongs in upstream.py"
            elif theirs and parameters_of(member) != parameters_of(theirs[0]):
                yield f"{name} has changed its signature"


def test_every_override_has_its_original_and_its_signature():
    classes = our_subclasses()
    assert {"TreeWorker", "TreeSampler", "Proposer", "PluginConfig"} < {c.__name__ for c in classes}
    assert [(cls.__name__, breach) for cls in classes for breach in breaches(cls)] == []


@pytest.mark.parametrize("name", ["prepare_attn", "_get_num_drafted_and_verified"])
def test_a_change_in_vllm_breaks_the_contract(name, monkeypatch):
    (runner,) = (cls for cls in our_subclasses() if cls.__name__ == "TreeRunner")
    stock = next(filter(is_vllms, runner.__mro__))
    monkeypatch.setattr(stock, name, lambda self, input_batch, more=None: None)
    assert set(breaches(runner)) == {f"{name} has changed its signature"}
    monkeypatch.delattr(stock, name)
    assert set(breaches(runner)) == {f"{name} is gone"}


def private_names(path):
    """Those that the file takes from anything but its own objects."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            names = [node.attr]
        else:
            continue
        yield from (name for name in names if name.startswith("_") and not name.endswith("__"))


def test_only_upstream_uses_private_names():
    users = {path.name for path in ENGINE.rglob("*.py") if any(private_names(path))}
    assert users == {"upstream.py"}


def test_everything_in_upstream_says_when_it_can_go():
    definitions = [
        node
        for node in ast.parse((ENGINE / "upstream.py").read_text()).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
    ]
    reasons = {node.name: " ".join(ast.get_docstring(node).split()) for node in definitions}
    assert (
        reasons and [name for name, text in reasons.items() if "Remove this when" not in text] == []
    )


@pytest.mark.parametrize("version", ["0.34.2", "0.36.0", "0.350.0"])
def test_beside_another_vllm_we_warn_once_and_register_nothing(version, monkeypatch):
    def fail(*_):
        raise AssertionError("the plugin attached itself")

    monkeypatch.setattr("dflash_plugin.engine.registration.register_with_vllm", fail)
    monkeypatch.setattr("dflash_plugin.cpu.activation.activate", fail)
    monkeypatch.setattr(compatibility.metadata, "version", lambda _: version)
    warnings = []
    logger = logging.getLogger("vllm.dflash_plugin")
    monkeypatch.setattr(logger, "warning", lambda text, *values: warnings.append(text % values))
    compatibility.can_attach.cache_clear()
    try:
        assert dflash_plugin.cpu_platform() is None
        dflash_plugin.register()
    finally:
        compatibility.can_attach.cache_clear()
    (warning,) = warnings
    assert f"found {version}" in warning and "pip install 'vllm==0.35.*'" in warning
