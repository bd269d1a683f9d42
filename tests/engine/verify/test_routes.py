"""Attention's two routes, and how start-up chooses between them."""

import json
import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from dflash_kernels.checks import ATTENTION_OPS, GDN_OPS, merge_tree, tree_attention
from dflash_plugin.cpu.replay import tape
from harness.engine import TREES, configure, dflash, engine, greedy
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.answers import count_branches
from tests.support.backends import use_fp8_scales
from tests.support.clocks import price_routes
from tests.support.gpu_emulation import emulate_gpu
from tests.support.graphs import Graph, use_graph_stand_in
from tests.support.marks import slow

PACKAGE = "dflash_plugin.engine.verify.layers.attention"
PROMPTS = prompts(3, 17, 45)
SAMPLED = [greedy(n, temperature=0.9, seed=n) for n in (12, 24, 60)]  # So branches are taken.
WIDTHS = TREES | {"tree_nodes": 15, "p_min": 0.001}  # A graph for each of 1, 2, 4, 8 and 16 rows.


def start(family="dense", options=TREES, route="auto", **arguments):
    pair = tiny_pair(family)
    return engine(pair.target, dflash(pair.draft, options | {"tree_attention": route}), **arguments)


def texts(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def count_launches(monkeypatch, ops):
    launches = Counter()

    def counted(op, run):
        return lambda **arguments: (launches.update([op.name]), run(**arguments))

    for op in ops:
        monkeypatch.setattr(op, "implementation", counted(op, op.implementation))
    return launches


@pytest.fixture
def gpu(monkeypatch):
    with start():  # The first engine of a process puts the native kernels in place.
        emulate_gpu(monkeypatch)


@pytest.mark.newer_only
@pytest.mark.parametrize(
    ("family", "cache"),
    [
        ("dense", "auto"),
        ("hybrid", "fp8"),
        slow("dense", "fp8"),
        slow("hybrid", "auto"),
        slow("window", "auto"),
        slow("window", "fp8"),
    ],
)
def test_both_routes_give_one_text_in_bfloat16_on_the_interpreter(family, cache, gpu, monkeypatch):
    use_graph_stand_in(monkeypatch)
    settings = {"dtype": "bfloat16", "kv_cache_dtype": cache}
    if cache == "fp8":
        use_fp8_scales(monkeypatch)
    params = [greedy(n) for n in (4, 8, 20)]
    with engine(tiny_pair(family).target, **settings) as e:
        expected = texts(e.generate(PROMPTS, params))
    for op in ATTENTION_OPS:
        monkeypatch.setattr(op, "implementation", op.triton)
    launches = count_launches(monkeypatch, (merge_tree,))
    for route in ("fused", "split"):
        with start(family, TREES | {"tree_nodes": 7}, route, **settings) as e:
            assert e.said("has checked trees") and not e.said("leaves out")
            replays = Graph.all_replays
            outputs = e.generate(PROMPTS, params)
            assert texts(outputs) == expected and Graph.all_replays > replays
            assert e.tokens_per_step(outputs) > 2
        assert bool(launches) == (route == "split" and family != "window")


@pytest.mark.parametrize("path", ["cpu", "gpu"])
def test_the_split_route_beside_prompts_and_with_sinks_and_a_cap(path, monkeypatch):
    from dflash_plugin.cpu.layers.attention import PagedImpl

    def with_sinks(impl, *args, **kwargs):
        construct(impl, *args, **kwargs)
        impl.sinks, impl.logits_soft_cap = torch.linspace(-1, 2, impl.num_heads), 20.0

    construct = PagedImpl.__init__
    monkeypatch.setattr(PagedImpl, "__init__", with_sinks)
    with engine(tiny_pair("dense").target) as e:
        expected = e.generate(PROMPTS, SAMPLED)
    if path == "gpu":
        emulate_gpu(monkeypatch)
        use_graph_stand_in(monkeypatch)
    with start(route="split", long_prefill_token_threshold=16) as e:
        launches = count_launches(monkeypatch, (tree_attention,))
        outputs = e.generate(PROMPTS, SAMPLED)
        assert texts(outputs) == texts(expected) and count_branches(e, outputs)
        for output, wanted in zip(outputs, expected, strict=True):
            total = wanted.outputs[0].cumulative_logprob
            assert output.outputs[0].cumulative_logprob == pytest.approx(total, abs=2e-3)
        assert not launches and not e.said("which is slower")


@pytest.mark.parametrize("family", ["dense", "window", "hybrid", "mla"])
def test_a_step_with_no_proposal_runs_only_vllms_layers(family, gpu, monkeypatch):
    ops = [op for op in (*ATTENTION_OPS, *GDN_OPS) if op.name != "lay_out_tree"]
    with start(family, enforce_eager=True) as e:
        launches = count_launches(monkeypatch, ops)
        (output,) = e.generate(prompts(30), greedy(8, extra_args={"dflash": 0}))
        assert not launches
        assert_greedy(tiny_pair(family).text_model, output)
        e.generate(prompts(30), greedy(8))
        assert launches


def test_one_proposed_token_is_verified_by_the_backend_alone(gpu, monkeypatch):
    with start(options=TREES | {"tree_nodes": 1}, enforce_eager=True) as e:
        launches = count_launches(monkeypatch, ATTENTION_OPS)
        (output,) = e.generate(prompts(30), greedy(20))
        assert list(launches) == ["lay_out_tree"] and e.tokens_per_step([output]) > 1.5
        assert_greedy(tiny_pair("dense").target, output)


def wide_trees_split(choice, size, context):
    """Split wins from 32 rows in a batch, and twice the programs win otherwise."""
    if choice.is_split:
        return 1 if size.rows * size.num_reqs >= 32 else 4
    return 2 if choice.tiling.programs_per_multiprocessor == 2 else 3


def test_each_graph_is_captured_with_the_route_that_was_faster(gpu, monkeypatch):
    from vllm.v1.worker.gpu import cudagraph_utils

    use_graph_stand_in(monkeypatch)
    price_routes(monkeypatch, wide_trees_split)
    captured, prepare, sizes = {}, cudagraph_utils.prepare_inputs_to_capture, [None]

    def noted(num_reqs, num_tokens, *args, **kwargs):
        sizes.append((num_tokens // num_reqs, num_reqs))
        return prepare(num_reqs, num_tokens, *args, **kwargs)

    def noting(op, run):
        def launch(**arguments):
            if tape.is_recording():
                tiling = arguments.get("tiling")
                captured[sizes[-1]] = tiling.programs_per_multiprocessor if tiling else "split"
            run(**arguments)

        monkeypatch.setattr(op, "implementation", launch)

    monkeypatch.setattr(cudagraph_utils, "prepare_inputs_to_capture", noted)
    for op in (tree_attention, merge_tree):
        noting(op, op.implementation)
    with start(options=WIDTHS) as e:
        assert captured == {
            (4, 1): 2, (4, 4): 2, (8, 1): 2, (8, 4): "split", (16, 1): 2, (16, 4): "split"
        }  # fmt: skip
        (line,) = e.said("chose tree attention")
        assert "4 rows fused; 8 rows fused, split from 4 requests; 16 rows fused, split" in line
        outputs = e.generate(PROMPTS, [greedy(n) for n in (12, 24, 60)])
        for output in outputs:
            assert_greedy(tiny_pair("dense").target, output)


def test_timings_are_kept_by_shape_and_a_damaged_entry_is_measured_again(monkeypatch, tmp_path):
    with start():
        emulate_gpu(monkeypatch, keeps_timings=True)
    asked = price_routes(monkeypatch, wide_trees_split, is_kept=True)
    monkeypatch.setattr(f"{PACKAGE}.timing_cache.envs", SimpleNamespace(VLLM_CACHE_ROOT=tmp_path))

    def sizes_timed(**arguments):
        asked.clear()
        with start(options=WIDTHS, **arguments) as e:
            assert e.said("8 rows fused, split from 4 requests")
        return {size for _, size, _ in asked}

    every_size = sizes_timed()
    (path,) = tmp_path.glob("dflash_plugin/*")
    whole = path.read_text()
    assert len(every_size) == 6 and not sizes_timed()
    for damaged in (whole[:40], whole.replace("1.0", "-1.0", 1), "\xff"):
        path.write_text(damaged, "latin-1")
        assert sizes_timed() == every_size and path.read_text() == whole
    first, *others = json.loads(whole)
    path.write_text(json.dumps([[first[0], {"split": 1.0}], *others]))
    assert sizes_timed() == {tuple(first[0])}
    assert sizes_timed(kv_cache_dtype="fp8") == every_size


def test_with_no_time_left_it_times_nothing_and_splits(gpu, monkeypatch):
    asked = price_routes(monkeypatch)
    monkeypatch.setattr(f"{PACKAGE}.tuning.SECONDS", 0)
    with start() as e:
        assert not asked and e.said("4 rows split; 8 rows split; 12 rows split")


def test_the_real_clock_times_each_candidate(monkeypatch):
    with start():
        from dflash_plugin.engine.verify.layers.attention import trials

        time = trials.Trials.time
        emulate_gpu(monkeypatch)
    found = []
    monkeypatch.setattr(trials.Trials, "time", lambda *trial: found.append(time(*trial)) or 1)
    with start() as e:
        assert len(found) == 3 * 2 * 3 and all(0 < each < math.inf for each in found)
        assert_greedy(tiny_pair("dense").target, e.generate(prompts(30))[0])


def change_the_log_sum_exp(monkeypatch, change):
    from dflash_plugin.cpu.layers import attention

    def forward(*args, **kwargs):
        output = attend(*args, **kwargs)
        if found := attention.wanted_lse.get():
            found[:] = filter(None, [change(found[0], args[6])])
        return output

    attend = attention.PagedImpl.forward
    monkeypatch.setattr(attention.PagedImpl, "forward", forward)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda *_: None, "the kernel of CPU_ATTN gives no log-sum-exp"),
        (lambda lse, _: lse._replace(base=2.0), "it differs from its reference"),
        (lambda *_: 1 / 0, "it raised ZeroDivisionError"),
    ],
    ids=["none", "another base", "an error"],
)
def test_a_backend_that_cannot_split_is_not_given_the_route(change, reason, gpu, monkeypatch):
    change_the_log_sum_exp(monkeypatch, change)
    with start() as e:
        assert e.said("4 rows fused; 8 rows fused; 12 rows fused.") and e.said("has checked trees")
        for output in e.generate(PROMPTS):
            assert_greedy(tiny_pair("dense").target, output)
    with pytest.raises(ValueError, match=f'is "split", but {reason}.*"auto"'), start(route="split"):
        pass


def test_trees_that_a_backend_sends_down_its_path_for_prompts_are_fused(gpu, monkeypatch):
    """As FlashInfer does with all but a batch's first requests of one length."""
    change_the_log_sum_exp(
        monkeypatch, lambda lse, batch: lse._replace(values=lse.values[: batch.query_start_loc[1]])
    )
    with engine(tiny_pair("dense").target) as e:
        expected = texts(e.generate(PROMPTS, SAMPLED))
    with start(route="split", enforce_eager=True) as e:
        launches = count_launches(monkeypatch, (tree_attention, merge_tree))
        assert texts(e.generate(PROMPTS, SAMPLED)) == expected and len(launches) == 2


def test_mla_cannot_be_forced_onto_the_fused_route():
    pair = tiny_pair("mla")
    with pytest.raises(ValueError, match='tree_attention is "fused", but the target has MLA'):
        configure(pair, dflash(pair.draft, TREES | {"tree_attention": "fused"}))
