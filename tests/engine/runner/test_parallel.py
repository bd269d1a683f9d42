"""Tensor, data and expert parallelism, in real multi-process servers."""

import json
import threading
import urllib.request
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from dflash_plugin.cli.client import StepCounter, StepCounts
from dflash_plugin.cli.errors import CommandError
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.oracles import AuthorsOracle, TorchOracle, assert_greedy
from harness.pairs import mla_draft, tiny_pair, wrapped_pair
from harness.tiny_models import VOCAB, prompts
from tests.support.answers import ERRATIC, count_branches
from tests.support.gpu_emulation import HOST_TENSORS
from tests.support.graph_ranks import graph_environment
from tests.support.marks import slow
from tests.support.probes import PROBE, assert_oracles_proposals, steps_of
from tests.support.serving import complete, serve, together

pytestmark = [pytest.mark.timeout(420), pytest.mark.newer_only]
PROMPTS = prompts(5, 18, 40)
DP = ("-dp", "2", "--api-server-count", "1")  # Each further one would import vLLM again.


def assert_authors_proposals(pair, steps):
    assert_oracles_proposals(AuthorsOracle(pair.text_model, pair.draft), steps)


def assert_same_totals(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.outputs[0].token_ids == list(wanted.token_ids)
        total = pytest.approx(wanted.cumulative_logprob, abs=2e-3)
        assert output.outputs[0].cumulative_logprob == total


def on_rank(server, rank, prompt, tokens):
    body = {
        "prompt": prompt,
        "max_tokens": tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    headers = {"Content-Type": "application/json", "X-data-parallel-rank": str(rank)}
    request = urllib.request.Request(
        f"{server.url}/v1/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        request, timeout=90
    ) as reply:
        (choice,) = json.load(reply)["choices"]
    return SimpleNamespace(
        prompt_token_ids=prompt,
        outputs=[SimpleNamespace(token_ids=choice["token_ids"], logprobs=None)],
    )


@pytest.mark.parametrize("family", ["dense", slow("moe"), slow("mla")])
def test_two_tensor_ranks_propose_what_one_does(family, tmp_path):
    """The draft has one KV head, so the ranks replicate it."""
    pair = tiny_pair(family)
    with engine(pair.target, dflash(pair.draft)) as e:
        e.generate(PROMPTS, greedy(30))
        alone = 1 + e.metric("spec_decode_num_accepted_tokens") / e.metric("spec_decode_num_drafts")
    with serve(
        pair.target, dflash(pair.draft), "-tp", "2", *PROBE, PROBE_FOLDER=str(tmp_path)
    ) as server:
        counter = StepCounter(server)
        for prompt in PROMPTS:
            assert_greedy(pair.text_model, complete(server, prompt))
        assert counter.tokens_per_step() == pytest.approx(alone) and alone >= 2
    first, second = steps_of(tmp_path, "0-0"), steps_of(tmp_path, "0-1")
    assert first == second
    assert_authors_proposals(pair, first)
    gathered = [
        shape
        for step in first
        for operation, shape in step["collectives"]
        if operation == "all_gather"
    ]
    assert gathered and all(shape[-1] < VOCAB // 2 for shape in gathered)


def test_trees_and_the_budget_on_two_tensor_ranks_with_skewed_clocks_then_a_killed_worker(tmp_path):
    pair = tiny_pair("dense")
    sampled = {"temperature": 1.1, "top_k": 9, "seed": 5}
    with engine(pair.target) as e:
        expected = list(e.generate(PROMPTS[:1], greedy(80, **sampled))[0].outputs[0].token_ids)
    with serve(
        pair.target, dflash(pair.draft, {}), "-tp", "2", *PROBE, PROBE_FOLDER=str(tmp_path)
    ) as server:
        counter = StepCounter(server)
        for output in together(*(partial(complete, server, prompt, 150) for prompt in PROMPTS)):
            assert_greedy(pair.target, output)
        assert complete(server, PROMPTS[0], 80, **sampled).outputs[0].token_ids == expected
        assert counter.tokens_per_step() > 1.5
        assert steps_of(tmp_path, "0-0")[:20] == steps_of(tmp_path, "0-1")[:20]

        workers = [
            p
            for p in psutil.Process(server.process.pid).children(True)
            if "Worker" in " ".join(p.cmdline())
        ]
        workers[-1].kill()
        with pytest.raises((CommandError, OSError)):
            complete(server, PROMPTS[0])
        server.process.wait(60)
        assert "died" in server.log


def run_uneven_loads(server, pair):
    """One rank idle; then uneven load; then one rank prefills while the other decodes."""
    (long,) = prompts(200)
    outputs = [on_rank(server, 1, PROMPTS[0], 20)]
    outputs += together(
        *(partial(on_rank, server, int(i == 0), p, 10 + 8 * i) for i, p in enumerate(PROMPTS))
    )
    has_prefilled, (generated,) = threading.Event(), server.metrics("generation_tokens_total")

    def keep_decoding():
        while not has_prefilled.is_set():
            outputs.append(on_rank(server, 0, PROMPTS[1], 200))

    def prefill():
        try:
            while server.metrics("generation_tokens_total") == [generated]:
                pass
            outputs.append(on_rank(server, 1, long, 8))
        finally:
            has_prefilled.set()

    together(keep_decoding, prefill)
    for output in outputs:
        assert_greedy(pair.text_model, output)


@pytest.mark.parametrize(
    ("flags", "options"),
    [slow((), PLAIN), (("--enable-expert-parallel",), {})],
    ids=["plain", "ep_trees"],
)
def test_two_data_ranks(flags, options, tmp_path):
    pair, flags = tiny_pair("moe"), (*DP, "--max-num-batched-tokens", "48", *flags, *PROBE)
    with serve(
        pair.target, dflash(pair.draft, options), *flags, PROBE_FOLDER=str(tmp_path)
    ) as server:
        counter = StepCounter(server)
        run_uneven_loads(server, pair)
        assert counter.tokens_per_step() > 1.5
    first, second = steps_of(tmp_path, "0-0"), steps_of(tmp_path, "1-0")
    idle = [step for step in first + second if step["idle"]]
    assert idle and not any(step["wrote"] for step in idle)
    assert any(
        b["prefills"] and a["proposals"] and not a["prefills"]
        for a, b in zip(first, second, strict=False)
    )
    if options == PLAIN:
        assert_authors_proposals(pair, first + second)


def assert_budgeted_on_graphs(steps):
    """Each of `steps` holds every rank's record of it."""
    decoding = [step for step in steps if not any(rank["prefills"] for rank in step)]
    widths = set()
    for step in decoding:
        (rows,) = {rows for rank in step for rows in rank["rows"]}
        widths.add(rows - 1)
        assert all(rank["on_graph"] for rank in step)
    assert len(widths) >= 3
    for step in steps:
        assert all(set(rank["waits"]) <= HOST_TENSORS for rank in step)


def with_the_budget(method, family):
    options = TREES | {"budget": "auto"}
    if method == "dflash":
        return tiny_pair(family), dflash(tiny_pair(family).draft, options)
    return (pair := wrapped_pair(method, family)), pair.with_key(options)


@pytest.mark.parametrize("method", ["dflash", "eagle3", slow("dspark"), slow("draft_model")])
def test_the_gpus_budget_and_routes_on_two_tensor_ranks_with_skewed_timings(method, tmp_path):
    pair, speculative = with_the_budget(method, "dense")
    flags, environment = ("-tp", "2", "--max-num-seqs", "4"), graph_environment(tmp_path)
    with serve(pair.target, speculative, *flags, **environment) as server:
        for _ in range(2):  # Each load starts with plain decoding.
            before = StepCounts.of(server)
            outputs = together(*(partial(complete, server, prompt, 100) for prompt in PROMPTS))
            for output in (*outputs, complete(server, PROMPTS[0], 100)):
                assert_greedy(pair.target, output)
        counts = StepCounts().plus(before, StepCounts.of(server))
        assert counts.tokens_per_step > 2 and counts.estimated_speed_up > 1.5
    first, second = steps_of(tmp_path, "0-0"), steps_of(tmp_path, "0-1")
    assert [step["rows"] for step in first] == [step["rows"] for step in second]
    assert_budgeted_on_graphs(list(zip(first, second, strict=True)))
    assert first[-1]["routes"] == second[-1]["routes"]
    assert [is_split for is_split, _ in first[-1]["routes"]] == [False, False, True, True]


@pytest.mark.parametrize("method", ["dflash", "mtp"])
def test_the_gpus_budget_on_two_data_ranks_with_skewed_timings(method, tmp_path):
    """The MTP layer has experts, so an idle rank must draft exactly when a busy one does."""
    pair, speculative = with_the_budget(method, "moe" if method == "dflash" else "mla")
    flags = (*DP, "--enable-expert-parallel", "--max-num-seqs", "4")
    environment = graph_environment(tmp_path)
    with serve(pair.target, speculative, *flags, **environment) as server:
        # One request at a time, so that the steps do not depend on when each arrives.
        for prompt in PROMPTS * 2:  # The draft always runs until the monitor has rated it.
            assert_greedy(pair.text_model, on_rank(server, 1, prompt, 200))
        assert_greedy(pair.text_model, on_rank(server, 0, PROMPTS[2], 60))
        assert min(server.metrics("dflash:rested_steps_total", "dflash:plain_steps_total")) > 10
        run_uneven_loads(server, pair)
    steps = list(zip(steps_of(tmp_path, "0-0"), steps_of(tmp_path, "1-0"), strict=False))
    steps = [step for step in steps if not all(rank["idle"] for rank in step)]
    assert_budgeted_on_graphs(steps)
    assert all(first["drafts"] == second["drafts"] for first, second in steps)
    # An idle rank follows the busy one, whatever its own clock would choose.
    assert any(first["idle"] and not first["drafts"] for first, _ in steps)
    assert any(second["idle"] and second["drafts"] and second["rows"][0] > 4 for _, second in steps)


@pytest.mark.parametrize(
    "flags", [("-tp", "2"), (*DP, "--enable-expert-parallel"), slow(("-pp", "2"))], ids=str
)
def test_the_history_and_a_prediction_on_two_ranks(flags, tmp_path):
    """Tensor ranks with unlike histories would verify unlike trees, and spoil the text."""
    pair, hot = tiny_pair("moe"), ERRATIC | {"seed": 1}
    with engine(pair.target) as e:
        expected = [
            list(each.outputs[0].token_ids) for each in e.generate(PROMPTS, greedy(60, **hot))
        ]
    environment = {} if "-pp" in flags else graph_environment(tmp_path)
    speculative = dflash(pair.draft, TREES | {"history_tokens": 9000})
    with serve(pair.target, speculative, *flags, "--max-num-seqs", "4", **environment) as server:
        ask = partial(complete, server, tokens=60, **hot)
        outputs = [ask(PROMPTS[0], vllm_xargs={"dflash_prediction": expected[0]})]
        assert server.metrics("dflash:accepted_prediction_tokens_total")[0] > 35
        for _ in range(3):  # A data rank has only the answers that it gave.
            outputs += together(*(partial(ask, prompt) for prompt in PROMPTS))
        assert server.metrics("dflash:accepted_history_tokens_total")[0] > 110
    assert [output.outputs[0].token_ids for output in outputs] == [expected[0], *expected * 3]


@pytest.mark.slow
def test_a_hybrid_on_data_and_tensor_ranks_with_experts_keeps_one_state():
    pair, texts = tiny_pair("hybrid_moe"), [*PROMPTS, *prompts(230)]
    sampled = [{}, *({"temperature": 1.0, "seed": seed} for seed in range(3))]
    lengths = [80, 80, 80, 10]
    with engine(pair.target) as e:
        params = [greedy(n, **more) for n, more in zip(lengths, sampled, strict=True)]
        expected = [output.outputs[0] for output in e.generate(texts, params)]
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        outputs = e.generate(texts, params)
        assert count_branches(e, outputs)

    flags = (*DP, "-tp", "2", "--enable-expert-parallel", "--max-num-batched-tokens", "144")
    with serve(pair.target, dflash(pair.draft, TREES), *flags) as server:
        assert "keeps one recurrent state" in server.log and "verifies chains" not in server.log
        counter = StepCounter(server)
        run_uneven_loads(server, pair)
        calls = [
            partial(complete, server, text, length, logprobs=0, **more)
            for text, length, more in zip(texts, lengths, sampled, strict=True)
        ]
        assert_same_totals(together(*calls), expected)
        assert counter.tokens_per_step() > 2

        # The schedulers have processes of their own, which must have our patch too.
        (before,) = server.metrics("prefix_cache_hits_total")
        for _ in range(2):
            on_rank(server, 0, prompts(230, seed=2)[0], 1)
        assert server.metrics("prefix_cache_hits_total")[0] - before >= 192


@pytest.mark.slow
def test_trees_on_mla_with_data_and_tensor_ranks_and_experts_beside_penalties_and_grammars():
    from vllm.sampling_params import StructuredOutputsParams

    pair, texts, regex = tiny_pair("mla"), [*PROMPTS, PROMPTS[0]], "([a-w][a-zA-N]{3}){30}"
    kinds = [{}, {}, {"presence_penalty": 1.5}, {"structured_outputs": {"regex": regex}}]
    bodies = [kind | {"temperature": min(i, 1.0), "seed": i} for i, kind in enumerate(kinds)]
    params = [greedy(80, **body) for body in bodies[:3]]
    grammar = {"structured_outputs": StructuredOutputsParams(regex=regex)}
    params.append(greedy(80, **bodies[3] | grammar))
    with engine(pair.target) as e:
        expected = [output.outputs[0] for output in e.generate(texts, params)]
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        outputs = e.generate(texts, params)
        assert all(count_branches(e, [output]) for output in outputs[1:])
        alone = e.tokens_per_step(outputs)

    flags = (*DP, "-tp", "2", "--enable-expert-parallel", "--max-num-batched-tokens", "144")
    with serve(pair.target, dflash(pair.draft, TREES), *flags) as server:
        assert "has checked trees" in server.log and "verifies chains" not in server.log
        counter = StepCounter(server)
        calls = [
            partial(complete, server, text, 80, logprobs=0, **body)
            for text, body in zip(texts, bodies, strict=True)
        ]
        assert_same_totals(together(*calls), expected)
        assert counter.tokens_per_step() == pytest.approx(alone, rel=0.15)
        run_uneven_loads(server, pair)
        assert "ERROR" not in server.log


@pytest.mark.slow
def test_idle_and_busy_ranks_run_the_same_draft_collectives(tmp_path):
    pair, flags = (
        tiny_pair("moe"),
        (*DP, "-tp", "2", "--max-num-batched-tokens", "48", *PROBE),
    )
    with serve(pair.target, dflash(pair.draft), *flags, PROBE_FOLDER=str(tmp_path)) as server:
        run_uneven_loads(server, pair)
    ranks = [steps_of(tmp_path, name) for name in ("0-0", "0-1", "1-0", "1-1")]
    steps = list(zip(*ranks, strict=False))
    assert any(
        step[0]["idle"] and step[2]["proposals"] and step[0]["collectives"] for step in steps
    )
    for step in steps:
        assert len({tuple(operation for operation, _ in rank["collectives"]) for rank in step}) == 1
    assert_authors_proposals(pair, ranks[0] + ranks[3])


@pytest.mark.slow
def test_an_mla_draft_on_data_and_tensor_ranks_with_one_idle(tmp_path):
    pair = tiny_pair("mla")._replace(draft=mla_draft())
    flags = (*DP, "-tp", "2", "--max-num-batched-tokens", "48", *PROBE)
    with serve(pair.target, dflash(pair.draft), *flags, PROBE_FOLDER=str(tmp_path)) as server:
        counter = StepCounter(server)
        run_uneven_loads(server, pair)
        assert counter.tokens_per_step() > 2
    ranks = [steps_of(tmp_path, name) for name in ("0-0", "0-1", "1-0", "1-1")]
    idle = [step for steps in ranks for step in steps if step["idle"]]
    assert idle and not any(step["wrote"] for step in idle)
    assert_oracles_proposals(TorchOracle(pair.target, pair.draft), ranks[0] + ranks[3])
