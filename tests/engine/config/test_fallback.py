"""A draft that goes to vLLM's own DFlash means there what it means here, or is refused."""

import json
import os
from dataclasses import replace

import pytest

from dflash_plugin.checkpoint.spec import DFlash2, Layer
from dflash_plugin.cli import main
from harness import checkpoints
from harness.engine import TINY, configure, dflash, engine, greedy
from harness.oracles import TorchOracle, assert_proposals
from harness.pairs import mla_draft, tiny_pair
from harness.tiny_models import DRAFT, prompts

HANDED_OVER = {"enable_adaptive_verification": True}
ASCENDING = replace(DRAFT, aux_layer_ids=(0, 2))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"aux_layer_ids": (2, 0)}, "would read target_layer_ids [2, 0] as [0, 2]"),
        ({"aux_layer_ids": (1, 1)}, "would read target_layer_ids [1, 1] as [1]"),
        ({"embedding_scale": 3.0}, "would leave out the embedding's scale of 3"),
        ({"activation": "gelu"}, "has only silu"),
        (None, "has no MLA"),
    ],
)
def test_the_server_and_doctor_refuse_by_name(changes, cause, tmp_path, capsys):
    pair, draft = tiny_pair("dense"), mla_draft()
    if changes:
        spec = replace(ASCENDING, **changes)
        draft = checkpoints.save(tmp_path, spec.to_config(), checkpoints.random_tensors(spec))
    with pytest.raises(ValueError, match="because enable_adaptive_verification is on") as refusal:
        configure(pair, dflash(draft, None, **HANDED_OVER))
    assert cause in str(refusal.value)
    flags = ["--speculative-config", json.dumps(HANDED_OVER)]
    assert main(["doctor", str(pair.target), str(draft), *flags]) == 1
    assert cause in capsys.readouterr().out


def as_its_trainer_writes_it(spec):
    """The built-in would make the full layer causal, and rotate half of each head."""
    config = spec.to_config()
    config["rope_parameters"] |= {"partial_rotary_factor": 0.5}
    return checkpoints.as_speculators(config, sliding_window_non_causal=False)


def without_aux_layers(spec):
    config = spec.to_config()
    del config["dflash_config"]["target_layer_ids"]
    return config


@pytest.mark.parametrize(
    ("changes", "write"),
    [
        ({"layers": (Layer(6, True), Layer(None, False))}, as_its_trainer_writes_it),
        (
            {"layers": DRAFT.layers[:1], "aux_layer_ids": (2,), "dflash2": DFlash2(2, 16, 16, 8)},
            without_aux_layers,
        ),
    ],
)
def test_what_the_builtin_would_take_otherwise_is_spelt_out(changes, write, tmp_path, monkeypatch):
    """No setting that falls back runs on the CPU, so this one is made up."""
    for module in ("config.speculative", "config.checkpoint"):
        monkeypatch.setattr(f"dflash_plugin.engine.{module}.reason_in_settings", lambda _: "a test")
    spec, target = replace(ASCENDING, **changes), tiny_pair("dense").target
    draft = checkpoints.save(tmp_path, write(spec), checkpoints.random_tensors(spec))
    with engine(target, dflash(draft, None)) as e:
        assert e.said("falls back to vLLM's own DFlash")
        for output in e.generate(prompts(9, 20), greedy(14)):
            assert_proposals(TorchOracle(target, draft, spec), output, e.proposals(output))


@pytest.mark.parametrize("settings", [{}, HANDED_OVER])
@pytest.mark.parametrize(("stream", "expected"), [("attn_res", True), ("prefix", False)])
def test_kimi_k3_is_told_which_stream_the_draft_reads(
    stream, expected, settings, tmp_path, monkeypatch
):
    from vllm import EngineArgs, envs
    from vllm.config import ParallelConfig

    name = "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"
    monkeypatch.setitem(os.environ, name, "0" if expected else "1")
    spec = replace(ASCENDING, aux_stream=stream)
    draft = checkpoints.save(tmp_path, spec.to_config(), checkpoints.random_tensors(spec))
    arguments = EngineArgs(
        str(tiny_pair("dense").target), speculative_config=dflash(draft, None, **settings), **TINY
    )
    arguments.create_speculative_config(arguments.create_model_config(), ParallelConfig())
    assert envs.environment_variables[name]() is expected
