"""Where trees would be wrong, start-up finds it, says why, and serves chains."""

import pytest
import torch

from dflash_kernels.lay_out_tree import lay_out_tree
from dflash_kernels.move_path import move_path
from dflash_kernels.tree_attention import tree_attention
from tests.support.engine import TREES, configure, dflash, engine, greedy
from tests.support.oracles import assert_greedy
from tests.support.pairs import BUNDLED, SMOL, tiny_pair
from tests.support.tiny_models import prompts


def sees_siblings(right):
    def attend(visible, **arguments):
        right(visible=torch.ones_like(visible).tril(), **arguments)

    return attend


def keeps_positions_by_row(right):
    def lay_out(positions, **arguments):
        right(positions=positions.clone(), **arguments)

    return lay_out


FAULTS = {
    "a mask that shows siblings": (tree_attention, sees_siblings),
    "positions by row": (lay_out_tree, keeps_positions_by_row),
    "a path that is not moved": (move_path, lambda right: lambda **_: None),
    "NaN": (tree_attention, lambda right: lambda out, **_: out.fill_(torch.nan)),
}


def plant(fault, monkeypatch):
    from dflash_plugin.cpu import overrides

    overrides.install()
    op, spoil = FAULTS[fault]
    monkeypatch.setattr(op, "implementation", spoil(op.implementation))


def assert_serves_chains(e, target, reason):
    (line,) = e.said("verifies chains, not trees")
    assert reason in line
    outputs = e.generate(prompts(9, 30))
    for output in outputs:
        assert_greedy(target, output)
        for tree in e.trees(output).values():
            assert tree.parents[: len(tree.tokens)] == list(range(len(tree.tokens)))
    assert e.tokens_per_step(outputs) > 2


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_leads_to_chains(fault, monkeypatch):
    pair = tiny_pair("dense")
    plant(fault, monkeypatch)
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        assert e.said("failed their proof") and not e.said("has proved trees")
        assert_serves_chains(e, pair.target, "a tree differs from its chain by")


@pytest.mark.parametrize(("dtype", "cache"), [("bfloat16", "auto"), ("float16", "fp8")])
@pytest.mark.usefixtures("smol_files")
def test_on_a_real_model_each_fault_stands_out_from_rounding(dtype, cache, monkeypatch):
    from dflash_plugin.engine.verify.proof import TreeProof, tolerance_of

    base = {"max_model_len": 256, "kv_cache_memory_bytes": 64 << 20, "enforce_eager": True}
    with engine(SMOL, dflash(BUNDLED, TREES, 7), base, dtype=dtype, kv_cache_dtype=cache) as e:
        assert e.said("has proved trees")
        for fault in FAULTS:
            with monkeypatch.context() as patch:
                plant(fault, patch)
                error = TreeProof(e.runner, e.runner.tree_layers).measure_error()
            assert not error <= 1.5 * tolerance_of(e.runner), fault


def test_the_verdict_can_be_turned_into_a_warning(monkeypatch):
    pair = tiny_pair("dense")
    plant("a path that is not moved", monkeypatch)
    monkeypatch.setenv("DFLASH_PLUGIN_TREE_PROOF", "warn")
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        assert e.said("keeps trees as asked, though a tree differs") and e.runner.tree_layers
    monkeypatch.setenv("DFLASH_PLUGIN_TREE_PROOF", "off")
    with pytest.raises(ValueError, match="is 'off'; set it to enforce or warn"):
        configure(pair, dflash(pair.draft, TREES))


def test_an_argument_that_the_tree_kernel_does_not_know_leads_to_chains(monkeypatch):
    """As when a compiler pass fuses the quantization of attention's output."""
    from vllm.model_executor.layers.attention import attention

    pair, attend, scale = tiny_pair("dense"), attention.unified_attention_with_output, torch.ones(1)

    def fused(*args, **kwargs):
        return attend(*args, **kwargs, output_scale=scale)

    with monkeypatch.context() as patch:
        patch.setattr(attention, "unified_attention_with_output", fused)
        with engine(pair.target, dflash(pair.draft, TREES)) as e:
            assert_serves_chains(e, pair.target, "is given output_scale")

    with engine(pair.target, dflash(pair.draft, TREES), enforce_eager=True) as e:
        monkeypatch.setattr(attention, "unified_attention_with_output", fused)
        with pytest.raises(RuntimeError, match=r"was given \['output_scale'\]"):
            e.generate(prompts(9))


def test_batch_invariance_leads_to_chains(monkeypatch):
    pair = tiny_pair("dense")
    # vLLM's own mode needs a GPU, so only we are told.
    envs = type("envs", (), {"VLLM_BATCH_INVARIANT": True})
    monkeypatch.setattr("dflash_plugin.engine.verify.settings.envs", envs)
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        assert_serves_chains(e, pair.target, "VLLM_BATCH_INVARIANT")


def test_an_engine_too_small_for_the_proof_serves_chains():
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, TREES), max_model_len=20) as e:
        assert e.said("because their proof at start-up has no room: it needs a max_model_len of 21")
        assert_greedy(pair.target, e.generate(prompts(5), greedy(10))[0])
