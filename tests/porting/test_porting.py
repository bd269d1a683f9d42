"""`python -m dflash_plugin.porting`, and the records that it compares with."""

import ast
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.util import find_spec
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from dflash_plugin.engine.compat.versions import TESTED_VLLM
from dflash_plugin.porting import uses
from dflash_plugin.porting.__main__ import main
from dflash_plugin.porting.changes import make_record, read_record, recorded_versions
from dflash_plugin.porting.fingerprints import hash_code
from dflash_plugin.porting.vllm_source import VllmSource
from tests.support.marks import slow

ROOT = Path(__file__).parents[2]
INSTALLED = Path(find_spec("vllm").origin).parent
RUNNER = "vllm.v1.worker.gpu.model_runner.GPUModelRunner"
# A file of vLLM's, a text in it, and its replacement; then what the command must say, and where.
PLANTED = [
    (
        "v1/worker/gpu/block_table.py",
        "self.input_block_tables",
        "self.batch_block_tables",
        "BlockTables.input_block_tables is gone",
        "engine/propose/dflash/context_kv.py",
    ),
    (
        "v1/worker/gpu/model_runner.py",
        "def add_requests(self, scheduler_output: SchedulerOutput",
        "def add_requests(self, scheduler_output: SchedulerOutput, early: bool",
        f"{RUNNER}.add_requests has another signature (+early)",
        "engine/runner/model_runner.py",
    ),
    (
        "v1/worker/gpu/sample/penalties.py",
        "logits -= freq_penalty",
        "logits += freq_penalty",
        "penalties._penalties_kernel has another body",
        "engine/verify/logits_processors.py",
    ),
    (
        "v1/structured_output/__init__.py",
        "def trim_spec_tokens",
        "def cut_spec_tokens",
        "StructuredOutputManager.trim_spec_tokens is gone",
        "engine/compat/scheduler.py",
    ),
    (
        "v1/worker/gpu/model_runner.py",
        "    def get_model(self)",
        "    def check_trees(self): ...\n\n    def get_model(self)",
        f"{RUNNER}.check_trees is new",
        "engine/runner/model_runner.py",
    ),
]


def test_the_installed_vllm_is_as_its_record_has_it():
    """After a change to what we use of vLLM, run `make records`."""
    source = VllmSource.installed()
    assert make_record(source, uses.find_uses(source)) == read_record(source.version)


def test_the_command_lists_nothing_for_it_and_imports_no_vllm():
    code = "import sys; from dflash_plugin.porting.__main__ import main; "
    code += "sys.exit(main([]) or 'vllm' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert run.returncode == 0 and run.stdout.endswith("rests on: 0\n"), run.stdout + run.stderr


def test_every_name_that_we_write_out_is_in_a_record():
    """A misspelt one would never be reported."""
    mirrored = tomllib.loads(uses._MIRRORED.read_text())
    assert [name for name in mirrored if not (ROOT / name).exists()] == []
    written = {name for names in mirrored.values() for name in names}
    for file in uses._our_files():
        written.update(file.dotted_strings(), file.names.values())
    recorded = {name for version in recorded_versions() for name in read_record(version)}
    assert len(written) > 300
    assert {name for name in written if name.startswith("vllm.")} - recorded == set()


def test_the_records_the_gate_and_the_dependency_name_the_same_versions():
    minors = [Version(version).release[:2] for version in recorded_versions()]
    assert tuple(dict.fromkeys(f"{major}.{minor}" for major, minor in minors)) == TESTED_VLLM
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (vllm,) = (r for r in map(Requirement, project["dependencies"]) if r.name == "vllm")
    admitted = [f"0.{minor}" for minor in range(100) if f"0.{minor}.0" in vllm.specifier]
    assert tuple(admitted) == TESTED_VLLM


@pytest.fixture(scope="module")
def changed_copy(tmp_path_factory):
    package = tmp_path_factory.mktemp("source") / "vllm"
    for path in INSTALLED.rglob("*.py"):
        (copy := package / path.relative_to(INSTALLED)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    for name, old, new, *_ in PLANTED:
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))
    return package


@pytest.mark.parametrize("form", [slow("checkout"), "wheel"])
def test_planted_changes_are_named_with_our_files(form, changed_copy, tmp_path, capsys):
    given = changed_copy.parent
    if form == "wheel":
        with zipfile.ZipFile(given := tmp_path / "vllm.whl", "w") as wheel:
            for path in changed_copy.rglob("*.py"):
                wheel.write(path, path.relative_to(changed_copy.parent))
    assert main([str(given)]) == 1
    entries = capsys.readouterr().out.replace("\n    ", " ").splitlines()
    for *_, change, file in PLANTED:
        assert any(change in entry and f"dflash_plugin/{file}" in entry for entry in entries), (
            change
        )
    assert len(entries) < 3 * len(PLANTED)  # Those that use the renamed attribute change too.


def test_comments_types_and_layout_are_no_change():
    plain = "def f(a, b=1):\n x = a + b\n return x"
    dressed = 'def f(a: int, b=1) -> int:\n "Adds."\n x: int = (a +\n b)  # A sum.\n return x'
    assert hash_code(ast.parse(plain)) == hash_code(ast.parse(dressed))
    for other in ("a - b", "b + a", "a + 1"):
        assert hash_code(ast.parse(plain)) != hash_code(ast.parse(plain.replace("a + b", other)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["README.md"], "README.md holds no vLLM"),
        (["nowhere"], "nowhere holds no vLLM"),
        (["--against", "0.1"], f"no record of vLLM 0.1. Use {recorded_versions()[0]} or"),
    ],
)
def test_bad_input_is_named(arguments, message, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err
