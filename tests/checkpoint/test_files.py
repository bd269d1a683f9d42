"""Weight files, GGUF and `convert`."""

import pickle
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from dflash_plugin.checkpoint import stored
from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.from_gguf import read_gguf
from dflash_plugin.checkpoint.inspection import inspect_draft
from dflash_plugin.checkpoint.spec import DFlash2, Layer
from dflash_plugin.cli import main
from harness import checkpoints
from harness.checkpoints import random_tensors
from harness.tiny_models import DRAFT
from tests.support.disks import files_of_at_most

RICH = replace(
    DRAFT, dflash2=DFlash2(2, 16, 32, 4), layers=(Layer(9, True), Layer(None, False)), bias=True,
    sinks=True, draft_vocab_size=64, intermediate_size=256, target_layers=None, eps=2.0**-20,
)  # fmt: skip
CONFIG, TENSORS = RICH.to_config(), random_tensors(RICH)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm.weight": None}, "lacks norm.weight"),
        (
            {"layers.2.mlp.up_proj.weight": torch.ones(1)},
            "has a tensor layers.2.mlp.up_proj.weight",
        ),
        (
            {"fc.weight": torch.ones(64, 64)},
            r"fc.weight has shape \[64, 64\] where its config gives \[64, 128\]",
        ),
    ],
)
def test_missing_extra_and_misshapen_tensors(change, message, tmp_path):
    checkpoints.save(
        tmp_path, CONFIG, {name: x for name, x in (TENSORS | change).items() if x is not None}
    )
    with pytest.raises(DraftError, match=rf"model\.safetensors: .*{message}"):
        stored.read_safetensors(str(tmp_path))


def test_a_mask_embedding_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "mask.pt").write_bytes(pickle.dumps(Payload(), 2))
    with pytest.raises(DraftError, match="more than tensors"):
        stored.read_mask_embedding(tmp_path / "mask.pt", DRAFT)
    assert not (tmp_path / "ran").exists()
    torch.save({"embedding": torch.ones(64), "mask_token_id": 9}, tmp_path / "mask.pt")
    with pytest.raises(DraftError, match="mask_token_id is 9"):
        stored.read_mask_embedding(tmp_path / "mask.pt", DRAFT)


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("F32", 0), ("F16", 1e-3), ("BF16", 5e-3), ("Q8_0", 1e-2)]
)
def test_gguf_gives_back_the_draft(kind, tolerance, tmp_path):
    path = checkpoints.save_gguf(tmp_path / "draft.gguf", CONFIG, TENSORS, kind)
    assert main(["convert", str(path), str(tmp_path / "out")]) == 0
    draft = stored.read_safetensors(str(tmp_path / "out"))
    assert draft.spec == RICH
    torch.testing.assert_close(draft.tensors, TENSORS, atol=tolerance, rtol=0, check_dtype=False)


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_k_quants(kind, tmp_path):
    """The gguf package reads these and cannot write them, so the blocks are random."""
    name, kind = "layers.1.mlp.down_proj.weight", gguf.GGMLQuantizationType[kind]
    blocks = np.random.default_rng(0).integers(
        0, 32, (64, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8
    )
    path = checkpoints.save_gguf(
        tmp_path / "draft.gguf", CONFIG, TENSORS, raw={name: (kind, blocks)}
    )
    expected = torch.from_numpy(gguf.dequantize(blocks, kind))
    torch.testing.assert_close(
        read_gguf(path).tensors[name].float(), expected, atol=1e-6, rtol=1e-3
    )


def test_other_dialects_and_damaged_files(tmp_path):
    path = checkpoints.save_gguf(
        tmp_path / "a.gguf", CONFIG, TENSORS, architecture="qwen35-dflash-draft"
    )
    with pytest.raises(DraftError, match="'qwen35-dflash-draft'"):
        read_gguf(path)
    path = checkpoints.save_gguf(
        tmp_path / "b.gguf", CONFIG, TENSORS | {"markov_w1.weight": torch.ones(2)}
    )
    with pytest.raises(DraftError, match="DSpark"):
        read_gguf(path)
    whole = path.read_bytes()
    for size in (0, 3, 300, len(whole) // 2):
        path.write_bytes(whole[:size])
        with pytest.raises(DraftError, match=r"b\.gguf is truncated"):
            read_gguf(path)


def test_convert_never_overwrites_unasked_or_leaves_half_a_draft(tmp_path, monkeypatch, capsys):
    first = checkpoints.save(tmp_path / "first", CONFIG, TENSORS)
    second = checkpoints.save(tmp_path / "second", DRAFT.to_config(), random_tensors(DRAFT))
    out = tmp_path / "out"
    assert main(["convert", str(first), str(out)]) == 0
    assert main(["convert", str(second), str(out)]) == 1
    assert "--overwrite" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(
            stored.shutil, "copymode", lambda *_: (_ for _ in ()).throw(OSError("disk full"))
        )
        assert main(["convert", str(second), str(out), "--overwrite"]) == 1
    assert stored.read_safetensors(str(out)).spec == RICH
    assert main(["convert", str(second), str(out), "--overwrite"]) == 0
    assert stored.read_safetensors(str(out)).spec == DRAFT
    assert sorted(path.name for path in tmp_path.iterdir()) == ["first", "out", "second"]

    (out / "notes.txt").write_text("mine")
    assert main(["convert", str(first), str(out), "--overwrite"]) == 1
    assert main(["convert", str(first), str(first), "--overwrite"]) == 1
    assert (out / "notes.txt").exists()


def test_convert_keeps_and_names_the_keys_that_we_do_not_read(tmp_path, capsys):
    config = DRAFT.to_config() | {"hc_mult": 1, "new_norm": [1, 2], "attention_dropout": 0.1}
    del config["is_causal"]
    config["dflash_config"] |= {"causal_head": True, "new_head": {"rank": 4}}
    config["rope_parameters"] |= {"new_base": 7}
    source = checkpoints.save(tmp_path / "source", config, random_tensors(DRAFT))
    out = tmp_path / "out"
    assert main(["convert", str(source), str(out)]) == 0
    said = capsys.readouterr().out
    assert all(key in said for key in ("hc_mult", "new_norm", "new_head", "new_base"))
    before, after = inspect_draft(str(source)), inspect_draft(str(out))
    assert after.spec == before.spec and all(layer.causal for layer in after.spec.layers)
    assert after.warnings == before.warnings != [] and checkpoints.load(out)[0]["hc_mult"] == 1


def test_convert_keeps_a_private_folder_private(tmp_path):
    source = checkpoints.save(tmp_path / "source", CONFIG, TENSORS)
    command = ["convert", str(source), str(out := tmp_path / "out"), "--overwrite"]
    assert main(command) == 0
    out.chmod(0o700)
    (out / "model.safetensors").chmod(0o600)
    assert main(command) == 0
    assert [x.stat().st_mode & 0o777 for x in (out, out / "model.safetensors")] == [0o700, 0o600]


def test_a_write_that_finds_no_room_is_named_and_loses_nothing(tmp_path, capsys):
    source = checkpoints.save(tmp_path / "source", CONFIG, TENSORS)
    command = ["convert", str(source), str(out := tmp_path / "out"), "--overwrite"]
    assert main(command) == 0
    with files_of_at_most(10_000):
        assert main(command) == 1
    assert "Cannot write" in capsys.readouterr().err
    assert stored.read_safetensors(str(out)).spec == RICH
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "source"]
