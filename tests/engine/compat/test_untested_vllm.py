"""Beside a vLLM that we have not tested. Only its version's number is planted."""

import json
from importlib import metadata

import pytest

import dflash_plugin
from dflash_plugin.cli import main
from dflash_plugin.engine.compat import versions
from dflash_plugin.engine.compat.patch import Patch
from dflash_plugin.engine.config.resolved import tree_check_mode
from dflash_plugin.porting import changes
from harness.engine import TREES, dflash, vllm_log
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.marks import slow
from tests.support.serving import complete, serve
from tests.support.warm import PYTHONPATH

NEWER = "0.99.0"
NIGHTLY = f"{versions.TESTED_VLLM[-1]}.1rc1.dev84+g0123abc"


def plant_version(monkeypatch, version):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version if name == "vllm" else real(name))


@pytest.fixture
def register():
    """As in a new process."""
    versions.can_attach.cache_clear()
    yield dflash_plugin.register.__wrapped__
    versions.can_attach.cache_clear()


@pytest.mark.parametrize("version", ["0.34.2", NEWER, "0.350.0", NIGHTLY, "dev"])
def test_we_warn_once_and_register_nothing(version, register, monkeypatch):
    attached = []
    for name in ("engine.plugin.register_with_vllm", "cpu.activation.activate"):
        monkeypatch.setattr(f"dflash_plugin.{name}", lambda: attached.append(True))
    plant_version(monkeypatch, version)
    with vllm_log() as log:
        assert dflash_plugin.cpu_platform() is None
        register()
    (warning,) = log
    assert not attached and f"found {version}" in warning
    assert all(f"{minor}.x" in warning for minor in versions.TESTED_VLLM)
    assert "no trees, lookup, budget" in warning and versions.ALLOW_UNTESTED in warning
    assert f"pip install 'vllm=={versions.TESTED_VLLM[-1]}.*'" in warning


@pytest.mark.parametrize("suffix", [".1", ".0+cu129", ".2.post1"])
def test_any_release_of_a_tested_minor_version_counts_as_tested(suffix, monkeypatch):
    plant_version(monkeypatch, versions.TESTED_VLLM[0] + suffix)
    assert versions.describe_untested_vllm() is None


def test_a_registration_that_fails_is_taken_back_and_stops_no_server(register, monkeypatch):
    from vllm.config import VllmConfig

    def register_with_vllm():
        Patch("vllm.config.VllmConfig.__post_init__", "a test", "it ends").replace(None)
        Patch("vllm.config.VllmConfig.renamed", "a test", "it ends").replace(None)

    monkeypatch.setattr("dflash_plugin.engine.plugin.register_with_vllm", register_with_vllm)
    before = VllmConfig.__post_init__
    with vllm_log() as log:
        register()
    assert VllmConfig.__post_init__ is before and "so it is not active" in log[0]


def test_the_check_cannot_be_waived(monkeypatch):
    monkeypatch.setenv("DFLASH_PLUGIN_TREE_PROOF", "warn")
    assert tree_check_mode() == "warn"
    plant_version(monkeypatch, NEWER)
    assert tree_check_mode() == "enforce"


@pytest.mark.newer_only
def test_with_the_variable_it_serves_checked_trees(tmp_path):
    (planted := tmp_path / f"vllm-{NEWER}.dist-info").mkdir()
    (planted / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {NEWER}\n")
    variables = {"PYTHONPATH": f"{tmp_path}:{PYTHONPATH}", versions.ALLOW_UNTESTED: "1"}
    pair = tiny_pair("dense")
    with serve(pair.target, dflash(pair.draft, TREES), **variables) as server:
        assert f"found {NEWER}. It runs regardless" in server.log
        assert "has checked trees" in server.log
        assert_greedy(pair.target, complete(server, prompts(9)[0]))


@pytest.mark.parametrize(("allowed", "status"), [("", 1), slow("1", 0)])
@pytest.mark.newer_only
def test_doctor_lists_what_has_changed(allowed, status, monkeypatch, capsys):
    """Here, what differs between the two tested versions."""
    (other,) = set(changes.recorded_versions()) - {metadata.version("vllm")}
    monkeypatch.setattr(changes, "_closest_version", lambda _: other)
    monkeypatch.setenv(versions.ALLOW_UNTESTED, allowed)
    plant_version(monkeypatch, NEWER)
    assert main(["doctor", "--json"]) == status
    findings = json.loads(capsys.readouterr().out)["findings"]
    (finding,) = (each for each in findings if each["check"] == "versions")
    assert f"found {NEWER}" in finding["message"]
    listed = [each["message"] for each in findings if each["check"] == "vllm_changes"]
    assert any("GPUModelRunner.load_model has another signature" in each for each in listed)
    assert all(f"Since vLLM {other}" in each and "; see " in each for each in listed)
