"""The wheel holds all that the checkout does, asks for no other vLLM, and works by itself."""

import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

from dflash_plugin.porting.changes import recorded_versions
from harness.engine import TREES, dflash
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.serving import complete, serve

ROOT = Path(__file__).parents[1]
PACKAGES = (ROOT / "dflash_plugin", ROOT / "kernels" / "dflash_kernels")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return folder / "site"


def files_in(package):
    paths = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package): path.read_bytes() for path in paths if path.is_file()}


def test_it_holds_both_packages_whole_and_nothing_else(installed):
    (distribution,) = metadata.distributions(path=[str(installed)])
    assert {point.group: point.name for point in distribution.entry_points} == {
        "console_scripts": "dflash-plugin",
        "vllm.general_plugins": "dflash",
        "vllm.platform_plugins": "dflash_cpu",
    }
    assert len(list(installed.iterdir())) == len(PACKAGES) + 1
    for package in PACKAGES:
        assert files_in(installed / package.name) == files_in(package)


def test_installing_it_changes_no_package_that_is_there(installed):
    (distribution,) = metadata.distributions(path=[str(installed)])
    needed = {r.name: r.specifier for r in map(Requirement, distribution.requires) if not r.marker}
    assert all(version in needed["vllm"] for version in recorded_versions())
    assert [name for name, wanted in needed.items() if metadata.version(name) not in wanted] == []


@pytest.mark.parametrize("command", [["dflash_plugin.cli", "doctor"], ["dflash_plugin.porting"]])
def test_its_commands_run_outside_the_checkout(command, installed):
    run = subprocess.run([sys.executable, "-m", *command], cwd=installed, capture_output=True)
    assert run.returncode == 0, run.stdout + run.stderr


@pytest.mark.slow  # numba compiles every kernel again for the new folder.
def test_it_serves_outside_the_checkout(installed, monkeypatch, tmp_path):
    monkeypatch.chdir(installed)
    pair, variables = tiny_pair("dense"), {"PYTHONPATH": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    with serve(pair.target, dflash(pair.draft, TREES), is_cold=True, **variables) as server:
        assert "has checked trees" in server.log
        assert_greedy(pair.target, complete(server, prompts(9)[0]))
    assert list(installed.glob("dflash_plugin/engine/__pycache__/plugin.*"))
