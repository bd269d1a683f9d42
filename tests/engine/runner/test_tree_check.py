"""Where trees would be wrong, start-up finds it, says why, and serves chains."""

import pytest
import torch

from dflash_kernels.attention.move_path import move_path
from dflash_kernels.attention.tree_attention import tree_attention
from dflash_kernels.tree.lay_out_tree import lay_out_tree
from harness.engine import TREES, configure, dflash, engine, greedy
from harness.oracles import assert_greedy
from harness.pairs import BUNDLED, SMOL, tiny_pair
from harness.tiny_models import prompts
from tests.support.marks import slow
from tests.support.serving import complete, serve


def sees_siblings(right):
    def attend(tree_mask, **arguments):
        right(tree_mask=torch.ones_like(tree_mask).tril(), **arguments)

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
        assert e.said("failed their check") and not e.said("has checked trees")
        assert_serves_chains(e, pair.target, "a tree differs from its chain by")


@pytest.mark.parametrize(
    "arguments",
    [
        slow({"dtype": "bfloat16"}),
        slow({"dtype": "float16", "kv_cache_dtype": "fp8"}),
        slow({"dtype": "bfloat16", "quantization": "test_fp8"}),
        {"dtype": "bfloat16", "quantization": "test_nvfp4", "kv_cache_dtype": "fp8"},
    ],
    ids=lambda arguments: "-".join(arguments.values()),
)
@pytest.mark.newer_only
@pytest.mark.usefixtures("smol_files")
def test_on_a_real_model_each_fault_stands_out_from_rounding(arguments, monkeypatch):
    from dflash_plugin.engine.runner.tree_check import TreeCheck
    from tests.support import quantized  # noqa: F401

    base = {"max_model_len": 256, "kv_cache_memory_bytes": 64 << 20, "enforce_eager": True}
    with engine(SMOL, dflash(BUNDLED, TREES, 7), base, block_size=16, **arguments) as e:
        print(*e.said("has checked trees"))
        assert e.said("has checked trees")
        for fault in FAULTS:
            with monkeypatch.context() as patch:
                plant(fault, patch)
                worst = TreeCheck(e.runner, e.runner.tree_layers).measure()
            print(f"{fault}: {worst}")
            assert worst.share_of_limit > 1.5, fault


def reads_the_first_requests_blocks(right):
    def attend(block_table, **arguments):
        right(block_table=block_table[:1].expand_as(block_table).contiguous(), **arguments)

    return attend


def reads_one_block(right):
    def attend(block_table, **arguments):
        right(block_table=block_table[:, :1].expand_as(block_table).contiguous(), **arguments)

    return attend


def sees_one_more_key(right):
    return lambda window, **arguments: right(window=window + 1, **arguments)


@pytest.mark.parametrize(
    ("family", "spoil"),
    [
        ("dense", reads_the_first_requests_blocks),
        ("dense", reads_one_block),
        ("window", sees_one_more_key),
    ],
)
def test_it_covers_a_second_request_a_new_block_and_a_windows_edge(family, spoil, monkeypatch):
    monkeypatch.setitem(FAULTS, "this", (tree_attention, spoil))
    pair = tiny_pair(family)
    plant("this", monkeypatch)
    with engine(pair.target, dflash(pair.draft, TREES), block_size=32) as e:
        assert e.said("failed their check")


@pytest.mark.slow
def test_data_ranks_agree_on_the_verdict():
    pair, worker = tiny_pair("moe"), "tests.support.probe_worker.FaultyWorker"
    flags = ("-dp", "2", "--api-server-count", "1", "--worker-cls", worker)
    with serve(pair.target, dflash(pair.draft, TREES), *flags) as server:
        assert server.log.count("failed their check") == 2
        assert "has checked trees" not in server.log
        assert_greedy(pair.target, complete(server, prompts(9)[0]))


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
    monkeypatch.setattr("dflash_plugin.engine.config.fallback.envs", envs)
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        assert_serves_chains(e, pair.target, "VLLM_BATCH_INVARIANT")


def test_an_engine_too_small_for_the_check_serves_chains():
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, TREES), max_model_len=20) as e:
        assert e.said("because their check at start-up has no room: it needs a max_model_len of 21")
        assert_greedy(pair.target, e.generate(prompts(5), greedy(10))[0])
