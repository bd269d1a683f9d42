"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "kernels/dflash_kernels": {"dflash_kernels"},
    "dflash_plugin/checkpoint": {"checkpoint"},
    "dflash_plugin/drafting": {"drafting", "dflash_kernels"},
    "dflash_plugin/outputs": {"outputs", "checkpoint"},
    "dflash_plugin/distill": {"distill", "outputs", "checkpoint", "dflash_kernels"},
    "dflash_plugin/engine": {"engine", "drafting", "checkpoint", "dflash_kernels", "vllm"},
    "dflash_plugin/cpu": {"cpu", "engine", "drafting", "dflash_kernels", "vllm"},
    "dflash_plugin/porting": {"porting"},
    "dflash_plugin/cli": {
        "cli",
        "cpu",
        "engine",
        "distill",
        "outputs",
        "drafting",
        "checkpoint",
        "porting",
        "dflash_kernels",
    },
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in (
                [node.module] if isinstance(node, ast.ImportFrom) else [x.name for x in node.names]
            ):
                if name.startswith(("dflash_", "vllm")):
                    yield name.removeprefix("dflash_plugin.").partition(".")[0]


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports(package):
    used = {name for path in (ROOT / package).rglob("*.py") for name in imported_by(path)}
    assert used and used <= MAY_IMPORT[package]
