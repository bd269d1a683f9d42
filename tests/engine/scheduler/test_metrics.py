"""The `dflash:` metrics, against the test's own record of each step."""

import re

import numpy as np
import pytest

from harness.engine import PLAIN, TREES, configure, dflash, engine, greedy, no_draft, vllm_log
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.clocks import price_steps
from tests.support.gpu_emulation import emulate_gpu

PROMPTS = prompts(9, 120)


def count_accepted(e, outputs):
    return sum(length - 1 for output in outputs for length in e.step_lengths(output))


@pytest.mark.parametrize("source", ["draft", "lookup", "both"])
def test_accepted_tokens_are_credited_to_their_source(source):
    pair = tiny_pair("dense")
    speculative = {
        "draft": dflash(pair.draft, PLAIN),
        "lookup": no_draft(budget="fixed"),
        "both": dflash(pair.draft, TREES),
    }[source]
    with engine(pair.target, speculative) as e:
        outputs = e.generate(PROMPTS, greedy(60))
        drafted = e.own_metric("accepted_draft_tokens")
        is_ngram = e.own_metric("accepted_lookup_tokens")
        assert drafted + is_ngram == count_accepted(e, outputs)
        assert (drafted > 0, is_ngram > 0) == (source != "lookup", source != "draft")
        # The step that asynchronous scheduling runs after the last may not have been read.
        unread = sum(sum(e.widths(output)) for output in outputs) - e.own_metric("verified_rows")
        assert unread in (0, e.runner.speculator.trees.nodes)
        on_chains = len(PROMPTS) if source == "draft" else 0
        assert e.own_metric("chain_requests", reason="options") == on_chains
        assert e.own_metric("chain_requests") == on_chains

        e.llm.llm_engine.do_log_stats()
        (line,) = e.said("dflash: ")
        assert f"draft: {drafted:.0f} tokens, From lookup: {is_ngram:.0f} tokens" in line


def test_opted_out_steps_do_not_dilute_tokens_per_step():
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        outputs = e.generate(PROMPTS, [greedy(30), greedy(90, extra_args={"dflash": 0})])
        steps = e.metric("spec_decode_num_drafts")
        reported = 1 + e.metric("spec_decode_num_accepted_tokens") / steps
        assert reported == pytest.approx(e.tokens_per_step(outputs[:1])) and reported > 2


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "gpu"])
def test_the_estimated_speed_up_is_that_of_the_machine(on_gpu, monkeypatch):
    """All rows are free on it, so a step costs a plain one and a draft pass."""
    if on_gpu:
        emulate_gpu(monkeypatch)
    pair, prices = tiny_pair("dense"), price_steps(monkeypatch, free_rows=99, row=0, draft=0.4)
    with engine(pair.target, dflash(pair.draft, TREES | {"budget": "auto"})) as e:
        e.generate(prompts(9), greedy(30))
        assert not e.own_metric("step_seconds")  # Too few plain steps have been timed.
        for prompt in prompts(10, 11):
            e.generate([prompt], greedy(240))
        e.llm.llm_engine.do_log_stats()
        names = ("plain_seconds", "step_seconds", "draft_passes", "steps")
        before = np.array([e.own_metric(name) for name in names])
        outputs = [e.generate([prompt], greedy(240))[0] for prompt in prompts(9, 12, 13)]
        plain_seconds, seconds, passes, steps = [e.own_metric(name) for name in names] - before
        wanted = pytest.approx(
            e.tokens_per_step(outputs) / (1 + prices.draft * passes / steps), rel=0.05
        )
        assert plain_seconds / seconds == wanted
        e.llm.llm_engine.do_log_stats()
        line = e.said("dflash: ")[-1]
        assert float(re.search(r"Estimated speed-up: ([\d.]+)x", line)[1]) == wanted


@pytest.mark.parametrize("options", [PLAIN, TREES], ids=["a chain", "trees"])
def test_the_acceptance_rate_is_over_the_most_that_a_step_could_accept(options):
    def depth_of(tree):
        depths = [0]
        for parent in tree.parents[: len(tree.tokens)]:
            depths.append(depths[parent] + 1)
        return max(depths)

    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, options), async_scheduling=False) as e:
        (output,) = e.generate(prompts(9), greedy(60))
        verified = list(e.trees(output).values())[: len(e.step_lengths(output))]
        assert e.metric("spec_decode_num_draft_tokens") == sum(map(depth_of, verified))
        has_branches = e.own_metric("verified_rows") > 1.3 * sum(map(depth_of, verified))
        assert has_branches == (options == TREES)


def test_the_log_says_that_the_rust_frontend_has_none_of_our_metrics(monkeypatch):
    pair = tiny_pair("dense")
    for is_rust in (0, 1):
        monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", str(is_rust))
        with vllm_log() as log:
            configure(pair, dflash(pair.draft, TREES))
        assert sum("no dflash: metrics" in line for line in log) == is_rust
