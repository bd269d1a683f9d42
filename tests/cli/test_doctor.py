import itertools
import json
import subprocess
import sys
from importlib import metadata

import pytest

from dflash_plugin.cli import doctor, main
from tests.support.pairs import BUNDLED, SHARED

SMOL = {"model_type": "llama", "hidden_size": 576, "num_hidden_layers": 30, "vocab_size": 49152}


def examine(capsys, *arguments):
    status = main(["doctor", "--json", *map(str, arguments)])
    report = json.loads(capsys.readouterr().out)
    assert status == (not report["ok"])
    return {f["check"]: f for f in report["findings"] if f["level"] != "ok"}


def written(path, config):
    path.write_text(json.dumps(config))
    return path


@pytest.mark.parametrize(
    ("target", "flags", "expected"),
    [
        ({}, [], {}),
        ({"text_config": SMOL, "hidden_size": 1}, [], {}),
        ({"hidden_size": 640}, [], {"hidden_size": "error"}),
        ({"vocab_size": 16}, [], {"vocabulary": "error", "mask_token_id": "error"}),
        ({"num_hidden_layers": 24}, [], {"depth": "error", "taps": "error"}),
        ({"torch_dtype": "float16"}, [], {"dtype": "warning"}),
        ({}, ["--num-speculative-tokens", "8"], {"block": "warning"}),
        ({}, ["--tensor-parallel-size", "2"], {"tensor_parallel": "error"}),
    ],
)
def test_each_finding_has_a_fix(target, flags, expected, capsys, tmp_path):
    found = examine(capsys, written(tmp_path / "target.json", SMOL | target), BUNDLED, *flags)
    assert {check: finding["level"] for check, finding in found.items()} == expected
    assert all(finding["fix"] for finding in found.values())


def test_four_stream_taps_are_explained(capsys, tmp_path):
    draft = json.loads((BUNDLED / "config.json").read_text()) | {"target_hidden_size": 4 * 576}
    found = examine(
        capsys,
        written(tmp_path / "t.json", SMOL | {"hc_mult": 4}),
        written(tmp_path / "d.json", draft),
    )
    assert "only their mean" in found["hidden_size"]["message"]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published configs")
def test_published_pairs(capsys):
    qwen36 = ("z-lab--Qwen3.6-35B-A3B-DFlash", "speculators-layout--Qwen3.6-35B-A3B-DFlash")
    true_pairs = {
        ("Qwen--Qwen3-8B", "specforge--qwen3-8b-dflash"),
        ("Qwen--Qwen3.5-27B", "z-lab--Qwen3.8-27B-DFlash2"),
        *itertools.product(("Qwen--Qwen3.5-35B-A3B", "nvidia--Qwen3.6-35B-A3B-NVFP4"), qwen36),
    }
    pairs = itertools.product(
        *((SHARED / "configs" / kind).iterdir() for kind in ("targets", "drafts"))
    )
    assert {(t.stem, d.stem) for t, d in pairs if not examine(capsys, t, d)} == true_pairs


def test_it_imports_nothing_heavy(tmp_path):
    code = "import sys; from dflash_plugin.cli import main; "
    code += "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = ["doctor", written(tmp_path / "target.json", SMOL), BUNDLED]
    assert (
        subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True).returncode
        == 0
    )


def test_faults_in_the_install(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_gpu_count", lambda: 0)
    monkeypatch.setattr(doctor, "gpu_files", list)
    assert "no GPU" in examine(capsys, "--require-gpu")["platform"]["message"]
    monkeypatch.setattr(doctor, "gpu_files", lambda: ["/dev/nvidia0"])
    monkeypatch.setenv("VLLM_PLUGINS", "dflash_cpu")
    assert set(examine(capsys)) == {"platform", "entry_points"}


def test_an_unsupported_vllm_is_an_error(capsys, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: "0.36.1" if name == "vllm" else version(name)
    )
    assert "found 0.36.1" in examine(capsys)["versions"]["message"]


def test_running_the_kernels():
    run = subprocess.run(
        [sys.executable, "-m", "dflash_plugin.cli", "doctor", "--run-kernels"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "equal their references" in run.stdout
