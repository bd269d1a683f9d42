import itertools
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from dflash_plugin.checkpoint.inspection import inspect_draft
from dflash_plugin.cli import install_findings, main
from harness.pairs import BUNDLED, SHARED
from tests.support.real_sizes import KIMI_K3
from tests.support.warm import run_warm

AS_PUBLISHED = Path(__file__).parents[1] / "checkpoint" / "z_lab_config.json"
SMOL = {"model_type": "llama", "hidden_size": 576, "num_hidden_layers": 30, "vocab_size": 49152}


def examine(capsys, *arguments):
    status = main(["doctor", "--json", *map(str, arguments)])
    report = json.loads(capsys.readouterr().out)
    assert status == (not report["ok"])
    return {f["check"]: f for f in report["findings"] if f["level"] != "ok"}


def levels(found):
    return {check: finding["level"] for check, finding in found.items()}


def written(path, config):
    path.write_text(json.dumps(config))
    return path


@pytest.mark.parametrize(
    ("target", "flags", "expected"),
    [
        ({}, [], {}),
        ({"text_config": SMOL, "hidden_size": 1}, [], {}),
        ({"hidden_size": 640}, [], {"hidden_size": "error"}),
        ({"vocab_size": 16}, [], {"vocabulary": "warning", "mask_token_id": "error"}),
        ({"vocab_size": 49152 + 512}, [], {"vocabulary": "warning"}),
        ({"vocab_size": 49152 + 512, "unpadded_vocab_size": 49152}, [], {}),
        ({"vocab_size": None}, [], {}),
        ({"num_hidden_layers": 24}, [], {"depth": "warning", "taps": "error"}),
        ({"num_hidden_layers": 31}, [], {"depth": "warning"}),
        ({"num_hidden_layers": None, "num_layers": 30}, [], {}),
        ({"thinker_config": {"text_config": SMOL}, "hidden_size": 1}, [], {}),
        ({"hidden_size": None}, [], {"sizes": "warning"}),
        ({"torch_dtype": "float16"}, [], {"dtype": "warning"}),
        ({}, ["--num-speculative-tokens", "8"], {"block": "warning"}),
        ({}, ["--num-speculative-tokens", "256"], {"block": "error"}),
        ({"num_attention_heads": 8}, ["--tensor-parallel-size", "3"], {"tensor_parallel": "error"}),
        ({}, ["--tensor-parallel-size", "2"], {"tensor_parallel": "error"}),
    ],
)
def test_each_finding_has_a_fix(target, flags, expected, capsys, tmp_path):
    found = examine(capsys, written(tmp_path / "target.json", SMOL | target), BUNDLED, *flags)
    assert levels(found) == expected
    assert all(finding["fix"] for finding in found.values())


def test_four_stream_aux_layers_are_explained(capsys, tmp_path):
    draft = json.loads((BUNDLED / "config.json").read_text()) | {"target_hidden_size": 4 * 576}
    found = examine(
        capsys,
        written(tmp_path / "t.json", SMOL | {"hc_mult": 4}),
        written(tmp_path / "d.json", draft),
    )
    assert "only their mean" in found["hidden_size"]["message"]

    deepseek = written(tmp_path / "t.json", SMOL | {"hc_mult": 4, "model_type": "deepseek_v4"})
    assert examine(capsys, deepseek, tmp_path / "d.json") == {}
    found = examine(capsys, deepseek, tmp_path / "d.json", "--pipeline-parallel-size", 2)
    assert "between pipeline ranks" in found["hidden_size"]["message"]


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published configs")
def test_kimi_k3s_published_mla_draft(capsys, tmp_path):
    target = written(tmp_path / "t.json", {"text_config": KIMI_K3})
    draft = SHARED / "configs" / "drafts" / "Kimi-K3.1-DFlash2-Preview.json"
    flags = ["--tensor-parallel-size=8", "--speculative-config", '{"speculator_options": {}}']
    assert examine(capsys, target, draft, *flags) == {}
    main(["doctor", str(target), str(draft), *flags])
    said = capsys.readouterr().out
    assert (
        "chains of up to 4 tokens, because the target has recurrent layers other than Gated" in said
    )
    assert "its cache up to 5.6 MiB for each request" in said  # 5 layers of 1,024 latents.
    assert "holds 5 recurrent states" in said


def test_an_mla_draft_whose_blocks_do_not_fit_a_hybrids(capsys, tmp_path):
    sizes = {
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
    }
    draft = json.loads(AS_PUBLISHED.read_text()) | sizes | {"attention_mode": "MLA"}
    hybrid = SMOL | {"num_attention_heads": 4, "head_dim": 256, "linear_num_value_heads": 8}
    found = examine(
        capsys, written(tmp_path / "t.json", hybrid), written(tmp_path / "d.json", draft)
    )
    assert levels(found) == {"pages": "error"}


def test_a_pipeline_that_may_drop_the_aux_layers_is_doubted(capsys, tmp_path):
    target = SMOL | {"model_type": "deepseek_v32", "num_attention_heads": 9}
    found = examine(
        capsys, written(tmp_path / "t.json", target), BUNDLED, "--pipeline-parallel-size=2"
    )
    assert levels(found) == {"pipeline": "warning"}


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


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published configs")
def test_mimos_draft_fits_its_padded_target(capsys, tmp_path):
    sizes = {"hidden_size": 6144, "num_hidden_layers": 70, "vocab_size": 152576}
    draft = SHARED / "configs" / "drafts" / "XiaomiMiMo--MiMo-V2.5-Pro-FP4-DFlash.json"
    found = examine(capsys, written(tmp_path / "target.json", SMOL | sizes), draft)
    assert levels(found) == {"vocabulary": "warning", "unknown_keys": "warning"}
    assert found["unknown_keys"]["message"].endswith(
        ": dflash_config.backbone_rotary_base (5000000)."
    )


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published configs")
def test_published_bookkeeping_is_not_reported(tmp_path):
    folders = (SHARED / "configs" / kind for kind in ("drafts", "abridged"))
    doubted = []
    for path in (path for folder in folders for path in folder.iterdir()):
        config = json.loads(path.read_text())
        if "transformer_layer_config" not in config:
            config.setdefault("intermediate_size", 64)  # An abridged one may lack it.
        if inspect_draft(str(written(tmp_path / "d.json", config))).warnings:
            doubted.append(path.stem)
    assert doubted == ["XiaomiMiMo--MiMo-V2.5-Pro-FP4-DFlash"]


MUSE = {"architectures": ["MuseGlimmerAssistantModel"], "model_type": "muse_glimmer_assistant"}
DYNAMIC = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}


@pytest.mark.parametrize(
    ("changes", "check", "level", "words"),
    [
        (MUSE, "pair", "warning", "own DFlash will serve it, because its architecture is Muse"),
        (MUSE | {"target_hidden_size": 640}, "hidden_size", "error", "is 640"),
        ({"architectures": ["LagunaForCausalLM"]}, "pair", "warning", "DFlashLagunaForCausalLM"),
        ({"architectures": ["DSparkDraftModel"]}, "pair", "error", '"method": "dspark"'),
        ({"architectures": ["QwenDFlashDraftModel"]}, "pair", "error", "set architectures to"),
        ({"projector_type": "domino"}, "pair", "error", "has a Domino head"),
        ({"projector_type": "new"}, "unknown_keys", "warning", "projector_type ('new')"),
        ({"v_head_dim": 8}, "unknown_keys", "warning", "v_head_dim (8)"),
        ({"rope_scaling": {"alpha": 2}}, "unknown_keys", "warning", "rope_scaling.alpha (2)"),
        ({"quantization_config": {"bits": 4}}, "pair", "error", "MLX"),
        (DYNAMIC, "pair", "warning", "own DFlash will serve it"),
        (DYNAMIC | {"hidden_act": "gelu"}, "pair", "error", "only silu"),
        (DYNAMIC | {"target_hidden_size": 640}, "hidden_size", "error", "is 640"),
    ],
)
def test_verdicts_from_a_config_alone(changes, check, level, words, capsys, tmp_path):
    draft = written(tmp_path / "d.json", json.loads(AS_PUBLISHED.read_text()) | changes)
    found = examine(capsys, written(tmp_path / "t.json", SMOL), draft)
    assert levels(found) == {check: level}
    assert words in f"{found[check]['message']} {found[check]['fix']}"


def test_it_imports_nothing_heavy(tmp_path):
    code = "import sys; from dflash_plugin.cli import main; "
    code += "sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = ["doctor", written(tmp_path / "target.json", SMOL), BUNDLED]
    assert (
        subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True).returncode
        == 0
    )


def test_faults_in_the_install(capsys, monkeypatch):
    monkeypatch.setattr(install_findings, "_gpu_count", lambda: 0)
    monkeypatch.setattr(install_findings, "gpu_files", list)
    assert "no GPU" in examine(capsys, "--require-gpu")["platform"]["message"]
    monkeypatch.setattr(install_findings, "gpu_files", lambda: ["/dev/nvidia0"])
    monkeypatch.setenv("VLLM_PLUGINS", "dflash_cpu")
    assert set(examine(capsys)) == {"platform", "entry_points"}


def test_running_the_kernels():
    status, output = run_warm("dflash_plugin.cli", "doctor", "--run-kernels")
    assert status == 0 and "equal their references" in output


def test_a_history_is_shown_with_its_memory(capsys, tmp_path):
    speculative = json.dumps({"speculator_options": {"history_tokens": 10**7}})
    target = written(tmp_path / "config.json", SMOL)
    assert main(["doctor", str(target), "--speculative-config", speculative]) == 0
    assert "keeps 10000000 tokens of finished answers, in 573.2 MiB" in capsys.readouterr().out


def offers(capsys, target):
    assert main(["doctor", "--json", str(target)]) == 0
    findings = json.loads(capsys.readouterr().out)["findings"]
    return [f for f in findings if f["check"] in ("lookup", "published", "distill")]


def test_a_target_alone_is_offered_lookup_and_distill_in_commands_that_keep_its_name(
    capsys, tmp_path
):
    (folder := tmp_path / "my 'own' $model").mkdir()
    written(folder / "config.json", SMOL)
    lookup, distill = offers(capsys, folder)
    *_, model, flag, speculative = shlex.split(lookup["fix"])
    assert (model, flag) == (str(folder), "--speculative-config")
    assert "model" not in json.loads(speculative)
    assert str(folder) in shlex.split(distill["fix"]) and "no published" in distill["message"]


@pytest.mark.parametrize(
    "name", ["Qwen3-8B", "qwen3-8b-FP8", "models--Qwen--Qwen3-8B/snapshots/0a1b"]
)
def test_a_target_alone_is_offered_its_published_draft(name, capsys, tmp_path):
    (folder := tmp_path / name).mkdir(parents=True)
    _, published, _ = offers(capsys, written(folder / "config.json", SMOL))
    assert json.loads(shlex.split(published["fix"])[-1])["model"] == "z-lab/Qwen3-8B-DFlash-b16"


def test_a_target_that_cannot_be_read_is_offered_nothing(capsys, tmp_path):
    assert levels(examine(capsys, tmp_path)) == {"target": "error"}
