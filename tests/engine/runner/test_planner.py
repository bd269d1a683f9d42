"""The budget on the GPU's path: late readings, one width for a batch, and a graph for each."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

from dflash_kernels.matches.lookup import lookup
from dflash_kernels.matches.merge_matches import merge_matches
from dflash_kernels.tree.build_tree import build_tree
from dflash_kernels.tree.walk_tree import walk_tree
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.clocks import price_steps
from tests.support.gpu_emulation import HOST_TENSORS, HostWaits, emulate_gpu
from tests.support.graphs import count_steps_off_graphs, use_graph_stand_in
from tests.support.marks import slow

AUTO = TREES | {"budget": "auto"}
OPTED_OUT = {"extra_args": {"dflash": 0}}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    emulate_gpu(monkeypatch)
    use_graph_stand_in(monkeypatch)


def usual_width(e, outputs):
    widths = Counter(width for output in outputs for width in e.widths(output))
    return widths.most_common(1)[0][0]


@pytest.mark.parametrize("family", ["dense", slow("moe"), "hybrid", slow("mla")])
def test_it_moves_between_graphs_as_rows_cost_more_and_skips_the_draft(family, monkeypatch):
    pair, prices = tiny_pair(family), price_steps(monkeypatch, free_rows=12, row=0.5, draft=0.1)
    with engine(pair.target, dflash(pair.draft, AUTO)) as e:
        off_graphs = count_steps_off_graphs(e)
        for count in (1, 2, 4):  # Each load starts with plain decoding.
            e.generate(prompts(*[9] * count, seed=5), greedy(120))
        names = ("steps", "rested_steps", "plain_steps")
        before = np.array([e.own_metric(name) for name in names])
        alone = e.generate(prompts(9), greedy(120))
        assert usual_width(e, alone) >= 7 and e.tokens_per_step(alone) > 2.5
        steps, rested_steps, plain_steps = [e.own_metric(name) for name in names] - before
        assert rested_steps - plain_steps < steps / 5
        large = e.generate(prompts(7, 14, 30, 11), greedy(120))  # Lookup alone may be as good.
        assert usual_width(e, large) in (1, 3)
        steps, _, plain_steps = [e.own_metric(name) for name in names] - before
        assert plain_steps < steps / 4
        rests = e.own_metric("rested_steps")

        prices.draft = 8
        rested = e.generate(prompts(8, 15, 31, 12), greedy(200))
        assert e.own_metric("rested_steps") - rests > len(e.widths(rested[0])) / 3
        assert not off_graphs
    for output in (*alone, *large, *rested):
        assert_greedy(pair.text_model, output)


def test_no_step_of_it_waits_for_the_device(monkeypatch):
    pair, prices = tiny_pair("dense"), price_steps(monkeypatch, free_rows=12, row=0.5, draft=0.1)
    with engine(pair.target, dflash(pair.draft, AUTO)) as e:
        del e.runner.speculator.propose  # The test's own record reads every proposal.
        with HostWaits() as waits:
            e.generate(prompts(7, 14, 30), [greedy(60), greedy(30, **OPTED_OUT), greedy(60)])
            prices.draft = 8
            e.generate(prompts(8, 15, 31), greedy(200))
        assert e.own_metric("rested_steps")
    assert waits.functions <= HOST_TENSORS


@pytest.mark.parametrize("cut", [{"p_min": 0.995}, {"p_min": 0.995, "n_min": 3}], ids=str)
def test_a_cut_saves_rows_and_keeps_the_batch_on_graphs(cut):
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, TREES | cut)) as e:
        off_graphs = count_steps_off_graphs(e)
        outputs = e.generate(prompts(7, 14, 30), greedy(80))
        assert usual_width(e, outputs) < TREES["tree_nodes"] and not off_graphs
    for output in outputs:
        assert_greedy(pair.target, output)


@pytest.mark.parametrize("options", [PLAIN, AUTO], ids=["plain", "auto"])
def test_opted_out_requests_keep_the_batch_on_graphs(options):
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, options)) as e:
        off_graphs = count_steps_off_graphs(e)
        outputs = e.generate(prompts(7, 14, 30), [greedy(90), greedy(20, **OPTED_OUT), greedy(90)])
        assert e.tokens_per_step(outputs[1:2]) == 1 and e.tokens_per_step(outputs[::2]) > 1.5
        (alone,) = e.generate(prompts(9), greedy(20, **OPTED_OUT))
        assert options == PLAIN or set(e.widths(alone)) == {0}  # Plain DFlash has one width.
        assert not off_graphs
    for output in (*outputs, alone):
        assert_greedy(pair.target, output)


@pytest.mark.parametrize("layout", ["block", "rows"])
def test_a_pass_for_some_of_the_batch_proposes_what_the_authors_do(layout):
    """A request that has been left out must find its context whole when it comes back."""
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, PLAIN | {"block_layout": layout})) as e:
        speculator, turns = e.runner.speculator, iter(range(10_000))

        def follow_with_one_skipped(follow, plan):
            req_ids = sorted(e.runner.req_states.req_id_to_index) or [""]
            follow(plan._replace(skipped=frozenset({req_ids[next(turns) // 2 % len(req_ids)]})))

        speculator.follow = partial(follow_with_one_skipped, speculator.follow)
        for output in e.generate(prompts(7, 14, 30, 41), greedy(50)):
            drafted = {anchor: tokens for anchor, tokens in e.proposals(output).items() if tokens}
            assert 5 < len(drafted) < len(e.proposals(output))
            assert_greedy(pair.target, output)
            assert_proposals(AuthorsOracle(pair.target, pair.draft), output, drafted)


def test_the_gpus_kernels_go_on_with_lookup_while_the_draft_is_skipped(monkeypatch):
    pair = tiny_pair("dense")
    price_steps(monkeypatch, free_rows=8, row=0.5, draft=50)
    with engine(pair.target, dflash(pair.draft, AUTO | {"tree_nodes": 3}, depth=3)) as e:
        for prompt in prompts(9, 10, 11):  # The monitor must have rated the draft.
            e.generate([prompt], greedy(240))
        for op in (lookup, merge_matches, build_tree, walk_tree):
            monkeypatch.setattr(op, "implementation", op.triton)
        rested, is_ngram = e.own_metric("rested_steps"), e.own_metric("accepted_lookup_tokens")
        (output,) = e.generate(prompts(150), greedy(24))
        assert e.own_metric("rested_steps") - rested >= len(e.step_lengths(output)) - 1
        assert e.own_metric("accepted_lookup_tokens") - is_ngram >= 8
    assert_greedy(pair.target, output)
