"""Plain decoding as the budget's choice: what such a step runs, and the way in and out of it."""

import itertools
from unittest import mock

import pytest
import torch

from benchmarks.useless_draft import shuffled
from dflash_kernels.op import Op
from dflash_plugin.budget.policy import Budget
from dflash_plugin.checkpoint.stored import StoredDraft, read_safetensors, write_draft
from harness.engine import PLAIN, TREES, dflash, engine, greedy, no_draft
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals
from harness.pairs import tiny_pair, wrapped_pair
from harness.tiny_models import DEPTH, MAX_LENGTH, prompts
from tests.support.clocks import price_steps
from tests.support.gpu_emulation import emulate_gpu
from tests.support.graphs import count_steps_off_graphs, use_graph_stand_in
from tests.support.marks import slow

AUTO = TREES | {"budget": "auto"}
CHAINS = PLAIN | {"budget": "auto"}
EVERY_LOAD = frozenset(range(9))
COUNT_REPEATS, COMMIT_REPEATS = Budget.count_repeats, Budget.commit_repeats


def choose(monkeypatch, speculates):
    """In place of the budget. `speculates` has a truth value for each step."""
    turns = iter(speculates)

    def count_repeats(budget, plan):
        """Up to the next step that speculates."""
        nonlocal turns
        turns, ahead = itertools.tee(turns)
        return [*itertools.islice(ahead, COUNT_REPEATS(budget, plan)), True].index(True)

    def commit_repeats(budget, plan, count):
        """The budget was not asked in those steps."""
        list(itertools.islice(turns, count))
        COMMIT_REPEATS(budget, plan, count)

    monkeypatch.setattr(Budget, "count_repeats", count_repeats)
    monkeypatch.setattr(Budget, "commit_repeats", commit_repeats)
    monkeypatch.setattr(
        Budget, "loads_to_speculate_at", lambda *_: EVERY_LOAD if next(turns) else frozenset()
    )


@pytest.mark.parametrize("has_draft", [True, False])
def test_a_plain_step_reserves_nothing_and_runs_nothing_of_speculation(has_draft, monkeypatch):
    emulate_gpu(monkeypatch)
    choose(monkeypatch, itertools.repeat(False))
    pair, steps = tiny_pair("dense"), []
    with engine(pair.target, dflash(pair.draft, AUTO) if has_draft else no_draft()) as e:
        execute, call = e.runner.execute_model, Op.__call__

        def record_step(step, *args, **kwargs):
            steps.append([step])
            return execute(step, *args, **kwargs)

        def record_op(op, *args, **kwargs):
            steps[-1].append(op.name)
            return call(op, *args, **kwargs)

        e.runner.execute_model = record_step
        monkeypatch.setattr(Op, "__call__", record_op)
        monkeypatch.setattr(Budget, "count_repeats", lambda *_: 11)
        propose = e.runner.speculator.propose = mock.Mock(wraps=e.runner.speculator.propose)
        outputs = e.generate(prompts(7, 14, 30), greedy(70))
        assert e.own_metric("plain_steps") >= 60 and propose.call_count < 25
        assert e.own_metric("request_steps") == sum(len(e.step_lengths(x)) for x in outputs)
    for step, *ops in steps[4:64]:
        assert step.total_num_scheduled_tokens == 3 and not step.num_spec_tokens_to_schedule
        assert ops in ([], ["context_inputs", "store_context"] * has_draft)  # That writes zeros.
    assert sum(bool(ops) for _, *ops in steps[14:64]) <= 50 // DEPTH
    for output in outputs:
        assert_greedy(pair.target, output)


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "gpu"])
@pytest.mark.parametrize("kind", ["hybrid", "mtp", slow("dense"), slow("mla"), slow("sync")])
def test_going_in_and_out_changes_no_text(kind, on_gpu, monkeypatch):
    if on_gpu:
        emulate_gpu(monkeypatch)
        use_graph_stand_in(monkeypatch)
    choose(monkeypatch, itertools.cycle([0, 1, 1, 1, 0, 0, 0, 0, 0, 1, 0, 1, 1, 0, 0]))
    if kind == "mtp":
        pair = wrapped_pair("mtp", "hybrid")
        config = pair.with_key(AUTO)
    else:
        pair = tiny_pair("hybrid" if kind == "sync" else kind)
        config = dflash(pair.draft, AUTO)
    with engine(pair.target, config, async_scheduling=kind != "sync") as e:
        off_graphs = count_steps_off_graphs(e) if on_gpu else []
        outputs = e.generate(prompts(7, 14, 30, 11, 9, 21), [greedy(n) for n in (90, 40, 70) * 2])
        assert e.own_metric("plain_steps") > 10 and e.tokens_per_step(outputs) > 1.3
        assert not off_graphs
    for output in outputs:
        assert_greedy(pair.text_model, output)


@pytest.mark.parametrize("family", ["dense", slow("mla")])
def test_the_draft_catches_up_on_a_short_rest(family, monkeypatch):
    """Its proposals are then those of a draft that has never rested."""
    emulate_gpu(monkeypatch)
    choose(monkeypatch, itertools.cycle([1] * 2 + [0] * 9))
    pair = tiny_pair(family)
    with engine(pair.target, dflash(pair.draft, CHAINS)) as e:
        for output in e.generate(
            prompts(7, 14, 30, 41, 9), [greedy(n) for n in (70, 15, 70, 70, 50)]
        ):
            proposals = {anchor: tokens for anchor, tokens in e.proposals(output).items() if tokens}
            assert_proposals(AuthorsOracle(pair.target, pair.draft), output, proposals)
            assert proposals


@pytest.mark.parametrize("room", [14, 16, 18])
def test_zeros_are_not_stored_past_the_end_of_the_longest_text(room, monkeypatch):
    """The next entry of the block table is another request's."""
    choose(monkeypatch, [False] * 24 + [True] * 99)
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, CHAINS), enable_prefix_caching=False) as e:
        _, output = e.generate(prompts(MAX_LENGTH - room, 9), greedy(40))
        proposals = {at: tokens for at, tokens in e.proposals(output).items() if tokens}
        assert max(proposals) > 9 + 24
        assert_proposals(AuthorsOracle(pair.target, pair.draft), output, proposals)


def test_a_long_rest_leaves_nothing_of_another_request_in_the_drafts_context(monkeypatch):
    """The cache is so small that the second request gets the first one's blocks."""
    pair, found = tiny_pair("dense"), []
    for earlier in prompts(200, 190):
        choose(monkeypatch, itertools.repeat(True))
        flags = {
            "max_model_len": 224,
            "num_gpu_blocks_override": 17,
            "enable_prefix_caching": False,
        }
        with engine(pair.target, dflash(pair.draft, CHAINS), **flags) as e:
            e.generate([earlier], greedy(20))
            choose(monkeypatch, [False] * 150 + [True] * 99)
            (output,) = e.generate(prompts(9), greedy(170))
            layer = e.runner.speculator.model.attentions[0].attn
            found.append(
                (layer.kv_cache.count_nonzero() / layer.kv_cache.numel(), e.proposals(output))
            )
    (filled, first), (_, second) = found
    anchors = [at for at in first.keys() & second.keys() if at > 150]
    assert anchors and all(first[at] == second[at] for at in anchors)
    assert 0.2 < filled < 0.65  # About 120 of its 272 entries are zeros again.


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "gpu"])
def test_a_draft_that_predicts_nothing_is_found_out_in_dozens_of_passes(
    on_gpu, monkeypatch, tmp_path
):
    if on_gpu:
        emulate_gpu(monkeypatch)
    pair = tiny_pair("dense")
    torch.manual_seed(0)
    stored = read_safetensors(str(pair.draft))
    tensors = {name: shuffled(tensor) for name, tensor in stored.tensors.items()}
    write_draft(StoredDraft(stored.spec, tensors), tmp_path / "draft")
    price_steps(monkeypatch, free_rows=4, row=0.05, draft=0.25, proposing=0.05)
    with engine(pair.target, dflash(tmp_path / "draft", AUTO | {"lookup": False})) as e:
        for prompt in prompts(9, 10):
            e.generate([prompt], greedy(200))
        assert e.own_metric("draft_passes") < 72 and e.own_metric("plain_steps") > 300
        assert e.said("acceptance is near zero")
        assert 0.9 < e.own_metric("plain_seconds") / e.own_metric("step_seconds") < 1
