"""Imports point one way."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ENGINE = ROOT / "dflash_plugin" / "engine"
SHARED = {"options", "budget", "checkpoint", "dflash_kernels"}
MAY_IMPORT = {
    "kernels/dflash_kernels": {"dflash_kernels"},
    "dflash_plugin/checkpoint": {"checkpoint"},
    "dflash_plugin/options": {"options", "dflash_kernels"},
    "dflash_plugin/budget": {"budget"},
    "dflash_plugin/outputs": {"outputs", "checkpoint"},
    "dflash_plugin/distill": {"distill", "outputs", "checkpoint", "dflash_kernels"},
    "dflash_plugin/engine": {"engine", "vllm", *SHARED},
    "dflash_plugin/cpu": {"cpu", "engine", "dflash_kernels", "vllm"},
    "dflash_plugin/porting": {"porting"},
    "dflash_plugin/cli": {"cli", "cpu", "engine", "distill", "outputs", "porting", "vllm", *SHARED},
}
# Each may import those after it.
ENGINE_ORDER = [
    "plugin",
    "runner",
    "verify",
    "propose",
    "config",
    "scheduler",
    "compat",
    "ranks",
    "log",
]


def imports_of(path):
    """Whole dotted names, so that `from package import module` names the module."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imports_in(folder):
    paths = folder.rglob("*.py") if folder.is_dir() else [folder.with_suffix(".py")]
    return {name for path in paths for name in imports_of(path)}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_packages(package):
    names = (name for name in imports_in(ROOT / package) if name.startswith(("dflash_", "vllm")))
    used = {name.removeprefix("dflash_plugin.").partition(".")[0] for name in names}
    assert used and used <= MAY_IMPORT[package]


def test_the_engine_has_these_folders_and_at_most_four_loose_files():
    parts = {path.relative_to(ENGINE).parts[0] for path in ENGINE.rglob("*.py")}
    assert {part.removesuffix(".py") for part in parts} == {"__init__", *ENGINE_ORDER}
    assert len(list(ENGINE.glob("*.py"))) <= 4


@pytest.mark.parametrize("part", ENGINE_ORDER)
def test_the_engines_folders_import_downwards(part):
    names = (name for name in imports_in(ENGINE / part) if name.startswith("dflash_plugin.engine."))
    assert {name.split(".")[2] for name in names} <= set(ENGINE_ORDER[ENGINE_ORDER.index(part) :])


def test_the_engines_modules_form_no_circle():
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ENGINE.rglob("*.py")
    }
    graph = {
        module: {x if x in modules else x.rpartition(".")[0] for x in imports_of(path)}
        for module, path in modules.items()
    }
    assert set(TopologicalSorter(graph).static_order()) >= modules.keys()  # Or it raises.


@pytest.mark.parametrize("folder", ["benchmarks", "harness"])
def test_only_the_tests_import_the_tests(folder):
    names = imports_in(ROOT / folder)
    assert names and not [name for name in names if name.startswith("tests.")]
