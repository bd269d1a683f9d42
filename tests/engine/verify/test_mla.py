"""Trees on latent attention (MLA), as each kind of backend on a GPU would serve them."""

import math
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from dflash_kernels.attention.merge_tree import merge_tree
from dflash_kernels.attention.move_path import move_path
from dflash_kernels.tree.lay_out_tree import lay_out_tree
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.answers import assert_same, count_branches
from tests.support.backends import use_mla_of_one_width
from tests.support.graphs import use_graph_stand_in

# Shorter than a tree, as long as one, and longer.
PROMPTS = prompts(1, 5, TREES["tree_nodes"] + 1, 40, 21, 3)
OPTED_OUT = 1


def settings(tokens):
    seeded = [greedy(tokens - i, temperature=1.0, seed=i) for i in range(1, len(PROMPTS))]
    params = [greedy(tokens), *seeded]
    params[OPTED_OUT].extra_args = {"dflash": 0}
    params[OPTED_OUT].max_tokens = tokens // 4  # Once it has left, a batch fits a graph.
    return params


@cache
def plain_decoding():
    with engine(tiny_pair("mla").target) as e:
        return e.generate(PROMPTS, settings(60))


@pytest.fixture
def serve():
    """Plain decoding runs before any patch."""
    pair, expected = tiny_pair("mla"), plain_decoding()

    def run(options, tokens=60, **arguments):
        with engine(pair.target, dflash(pair.draft, options), **arguments) as e:
            outputs = e.generate(PROMPTS, settings(tokens))
            for output, wanted in zip(outputs, expected, strict=True):
                assert_same(output, wanted)
            graphs = e.runner.cudagraph_manager.graphs.values()
            return SimpleNamespace(
                branches=count_branches(e, outputs),
                reasons=e.said("verifies chains, not trees"),
                preemptions=e.metric("num_preemptions"),
                replays=sum(graph.replays for graph in graphs),
            )

    return run


@pytest.mark.parametrize("has_one_width", [False, True], ids=["any widths", "one width"])
def test_cut_trees_beside_chunks_and_preemption(has_one_width, serve, monkeypatch):
    if has_one_width:
        use_mla_of_one_width(monkeypatch)
    limits = {"long_prefill_token_threshold": 16, "num_gpu_blocks_override": 14}
    served = serve(
        {"budget": "fixed", "tree_nodes": 11, "p_min": 0.02}, max_model_len=128, **limits
    )
    assert served.branches >= 5 and served.preemptions and not served.reasons


@pytest.mark.newer_only
def test_triton_mla_and_the_merge_on_the_interpreter_under_graphs(serve, monkeypatch):
    use_mla_of_one_width(monkeypatch, interprets=True)
    use_graph_stand_in(monkeypatch)
    for op in (lay_out_tree, merge_tree, move_path):
        monkeypatch.setattr(op, "implementation", op.triton)
    served = serve(TREES | {"tree_nodes": 5}, tokens=12)
    assert served.branches and served.replays and not served.reasons


def test_an_opted_out_request_beside_chains_needs_the_padding_too(serve, monkeypatch):
    use_mla_of_one_width(monkeypatch)
    serve(PLAIN)
    monkeypatch.setattr("dflash_plugin.engine.verify.layers.mla_padding.pad_rows", lambda _: None)
    with pytest.raises(AssertionError, match=r"At index|approx"):
        serve(PLAIN)


def test_a_log_sum_exp_in_base_two(serve, monkeypatch):
    from dflash_plugin.cpu.layers.mla import CpuMLAImpl

    attend = CpuMLAImpl.forward_mqa

    def in_base_two(*arguments):
        out, lse = attend(*arguments)
        return out, lse / math.log(2)

    monkeypatch.setattr(CpuMLAImpl, "forward_mqa", in_base_two)
    (reason,) = serve(TREES, tokens=12).reasons
    assert "a tree differs from its chain" in reason
    monkeypatch.setattr(CpuMLAImpl, "lse_base_on_e", False)
    assert serve(TREES).branches >= 5


@pytest.mark.parametrize("op", [move_path, merge_tree], ids=["unmoved latent", "no merge"])
def test_a_planted_fault_fails_the_check(op, serve, monkeypatch):
    monkeypatch.setattr(op, "implementation", lambda **_: None)
    (reason,) = serve(TREES, tokens=12).reasons
    assert "a tree differs from its chain" in reason


@pytest.mark.parametrize("lack", ["log-sum-exp", "only one row"])
def test_a_backend_that_cannot_serve_trees_keeps_chains(lack, serve, monkeypatch):
    from vllm.model_executor.layers.attention.mla_attention import QueryLenSupport

    from dflash_plugin.cpu.layers.mla import CpuMLABuilder, CpuMLAImpl

    if lack == "log-sum-exp":
        monkeypatch.setattr(CpuMLAImpl, "can_return_lse_for_decode", False)
    else:
        monkeypatch.setattr(CpuMLABuilder, "query_len_support", QueryLenSupport.SINGLE_ONLY)
    served = serve(TREES, tokens=12)
    assert lack in served.reasons[0] and not served.branches


def test_vllms_flashinfer_call_takes_the_path_that_returns_a_natural_log_sum_exp(monkeypatch):
    """FlashInfer's kernel needs a Blackwell GPU, so this holds only what it is asked for."""
    from vllm.v1.attention.backends.mla import flashinfer_mla

    from dflash_plugin.engine.compat.layers import make_flashinfer_return_lse

    asked = {}

    def kernel(query, **arguments):
        asked.update(arguments, shape=query.shape)
        return query[..., :512], query[..., 0]

    monkeypatch.setattr(flashinfer_mla, "trtllm_batch_decode_with_kv_cache_mla", kernel)
    monkeypatch.setattr(flashinfer_mla, "_get_workspace_buffer", lambda _: None)
    impl = object.__new__(flashinfer_mla.FlashInferMLAImpl)
    vars(impl).update(bmm1_scale=1.0, bmm2_scale=1.0, dcp_world_size=1, kv_lora_rank=512)
    vars(impl).update(qk_nope_head_dim=128, qk_rope_head_dim=64, need_to_return_lse_for_decode=True)
    metadata = SimpleNamespace(num_decodes=2, num_decode_tokens=10, causal=True, max_seq_len=9)
    metadata.decode = flashinfer_mla.FlashInferMLADecodeMetadata(
        None, None, None, query_start_loc=torch.tensor([0, 5, 10]), max_query_len=5
    )
    layer = SimpleNamespace(impl=impl)
    arguments = (torch.zeros(10, 16, 576), torch.zeros(1, 16, 576), metadata, layer)
    with pytest.raises(AssertionError, match="cannot return LSE"):
        impl.forward_mqa(*arguments)

    make_flashinfer_return_lse(layer)
    out, lse = impl.forward_mqa(*arguments)
    assert (out.shape, lse.shape, asked["shape"]) == ((10, 16, 512), (10, 16), (2, 5, 16, 576))
    assert asked["return_lse"] and asked["return_lse_base"] == "basee"
