"""A GPU compiles no kernel of ours once it serves. Every request would wait for that."""

import pytest

from harness.engine import dflash, engine, greedy, no_draft
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.clocks import price_steps
from tests.support.compiles import describe_new, note_variants
from tests.support.gpu_emulation import Launches, emulate_gpu
from tests.support.graphs import use_graph_stand_in
from tests.support.marks import slow

LARGE = {"max_num_seqs": 304, "max_num_batched_tokens": 4096, "kv_cache_memory_bytes": 128 << 20}
WIDE = {"preset": "full", "tree_nodes": 47}  # Recurrent layers then have three tiles.
WIDE |= {"history_tokens": 3000}


def serve_many_kinds_of_step(e, prices):
    llm = e.llm.llm_engine
    processors = greedy(12, presence_penalty=1, bad_words=["c"], temperature=1)
    processors.extra_args = {"dflash_prediction": [8, 9, 10]}
    e.generate(prompts(1, 5, 20, 100), [greedy(30), processors, greedy(9), greedy(20)])
    for index, prompt in enumerate(prompts(*[2] * 300, 150)):
        while index == 300 and len(e.core.scheduler.running) < 300:
            llm.step()
        llm.add_request(f"r{index}", {"prompt_token_ids": prompt}, greedy(24, logprobs=None))
    most = 0
    while llm.has_unfinished_requests():
        llm.step()
        most = max(most, len(e.core.scheduler.running))
    assert most == 301
    prices.draft = 50
    e.generate(prompts(9, 9, 9), greedy(200, logprobs=None))
    assert e.own_metric("rested_steps")


@pytest.mark.parametrize(
    ("family", "has_graphs"),
    [("dense", False), ("hybrid", False), slow("hybrid", True), slow("mla", True)],
)
def test_start_up_has_run_every_variant_that_serving_needs(family, has_graphs, monkeypatch):
    pair = tiny_pair(family)
    with engine(pair.target):  # The first engine of a process puts the native kernels in place.
        emulate_gpu(monkeypatch)
    if has_graphs:
        use_graph_stand_in(monkeypatch)
    prices = price_steps(monkeypatch, free_rows=1024, row=0.001, draft=0.1)
    variants = note_variants(monkeypatch)
    with engine(pair.target, dflash(pair.draft, WIDE), **LARGE) as e:
        at_start = set(variants)
        variants.clear()
        serve_many_kinds_of_step(e, prices)
    assert describe_new(at_start, variants) == [] and len(variants) > 20


def test_lookup_alone_runs_in_a_graph_and_proposes_what_it_does_eagerly(monkeypatch):
    target, speculative = tiny_pair("dense").target, no_draft(budget="fixed")
    texts = [prompt * 3 for prompt in prompts(5, 9, 14)]
    params = [greedy(n) for n in (6, 20, 60)]
    emulate_gpu(monkeypatch)
    with engine(target, speculative, enforce_eager=True) as e:
        expected = [e.trees(output) for output in e.generate(texts, params)]
    use_graph_stand_in(monkeypatch)
    with engine(target, speculative) as e:
        outputs = e.generate(texts, params)
        assert [e.trees(output) for output in outputs] == expected
        assert_greedy(target, outputs[2])
        graphs = e.runner.speculator.lookup_graphs.graphs.values()
        assert len(graphs) == 2 and all(graph.replays for graph in graphs)

        del e.runner.speculator.propose
        e.llm.llm_engine.add_request("0", {"prompt_token_ids": texts[2]}, greedy(logprobs=None))
        e.llm.llm_engine.step()
        with (launches := Launches(only_proposing=True)).counting(monkeypatch):
            e.llm.llm_engine.step()
    assert launches.names == ["copy_"]
