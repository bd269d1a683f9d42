"""Every kind of request gets trees, in one batch, and plain decoding's text and logprobs."""

import itertools
import json
from functools import cache

import pytest
import torch

from dflash_kernels.attention.tree_attention import tree_attention
from dflash_kernels.checks import PATH_OPS
from dflash_kernels.logits.trace_paths import trace_paths
from harness.engine import TREES, dflash, engine, greedy
from harness.pairs import tiny_pair
from harness.tiny_models import CHARACTERS, FIRST_WORD, prompts
from tests.support.answers import assert_same, assert_same_in_fp8, count_branches
from tests.support.backends import use_fp8_scales
from tests.support.graphs import use_graph_stand_in
from tests.support.marks import slow

PROCESSORS = ("penalties", "bad words", "thinking")
SAMPLINGS = [{}, *({"temperature": 1.1, "seed": seed} for seed in range(3))]
WORD = {"type": "string", "pattern": "^[c-zA-N]{12}$"}
SCHEMA = {"type": "object", "properties": {"x": WORD, "y": WORD}, "required": ["x", "y"]}
TOOL = {"begin": "c", "content": {"type": "regex", "pattern": "[d-zA-N]{6}"}, "end": "d"}
TOOLS = {"type": "triggered_tags", "triggers": ["c"], "tags": [TOOL]}


def spelt(tokens):
    return "".join(CHARACTERS[token - FIRST_WORD] for token in tokens)


def kinds_of_request():
    """Each one's prompt and options. Under the parser, "a" opens reasoning and "b" closes it."""
    from vllm.sampling_params import StructuredOutputsParams

    def grammar(**constraint):
        return {"structured_outputs": StructuredOutputsParams(**constraint), "ignore_eos": False}

    phrases = [spelt(tokens) for tokens in prompts(*[3] * 40, *[2] * 10, seed=5)]
    # Four phrases that the draft can predict, in every order, so that a choice stays open.
    parts = [spelt(tokens) for tokens in prompts(*[5] * 4, seed=6)]
    choices = ["".join(order) for order in itertools.product(parts, repeat=4)]
    tools = json.dumps({"type": "structural_tag", "format": TOOLS})
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": 0.7, "presence_penalty": 1.5}
    return {
        "ordinary": ("bde", {}),
        "penalties": ("bdefg", penalties),
        "bad words": ("bhi", {"bad_words": phrases}),
        "thinking": ("bacd", {"thinking_token_budget": 7}),
        "regex": ("bjk", grammar(regex="([a-w][a-zA-N]{3}){12}")),
        "json": ("blm", grammar(json=SCHEMA)),
        "choice": ("bno", grammar(choice=choices)),
        "tools": ("bpq", grammar(structural_tag=tools)),
        "reasoning": ("ars", grammar(regex="([a-w][a-zA-N]{3}){12}")),
        "all at once": (
            "atu",
            # With no parser, the grammar also judges the forced end of reasoning, "XYb".
            grammar(regex="([b-wXY][b-zA-NXY]{3}){12}")
            | penalties
            | {"bad_words": phrases, "thinking_token_budget": 9},
        ),
    }


def answer(e, kinds=None, tokens=60, samplings=SAMPLINGS):
    names = list(kinds or kinds_of_request())
    requests = [
        (prompt, greedy(tokens, **options | sampling))
        for sampling in samplings
        for prompt, options in map(kinds_of_request().get, names)
    ]
    outputs = e.generate(*map(list, zip(*requests, strict=True)))
    return {name: outputs[index :: len(names)] for index, name in enumerate(names)}


def start(family, cache_dtype, options, has_parser=True, **arguments):
    from vllm.config import ReasoningConfig

    from tests.support.reasoning import CLOSING, OPENING

    pair = tiny_pair(family)
    markers = ReasoningConfig(reasoning_start_str=OPENING, reasoning_end_str=f"XY{CLOSING}")
    return engine(
        pair.target,
        options and dflash(pair.draft, options),
        kv_cache_dtype=cache_dtype,
        reasoning_parser="letters" if has_parser else "",
        reasoning_config=markers,
        language_model_only=family == "kimi",
        **{"max_num_seqs": 8} | arguments,
    )


@cache
def plain_decoding(family, cache_dtype, has_parser=True):
    with pytest.MonkeyPatch.context() as patch:
        if cache_dtype == "fp8":
            use_fp8_scales(patch)
        with start(family, cache_dtype, None, has_parser) as e:
            return answer(e)


def assert_all_same(found, expected, cache_dtype):
    pairs = [pair for kind in found for pair in zip(found[kind], expected[kind], strict=True)]
    for output, wanted in pairs:
        assert output.outputs[0].finish_reason == wanted.outputs[0].finish_reason
    if cache_dtype == "fp8":
        assert_same_in_fp8(pairs)
    else:
        for output, wanted in pairs:
            assert_same(output, wanted)


@pytest.mark.parametrize("mode", ["async", slow("sync"), "graphs"])
@pytest.mark.parametrize(
    ("family", "cache_dtype"),
    [
        ("dense", "auto"),
        slow("dense", "fp8"),
        ("hybrid", "fp8"),
        slow("kimi", "auto"),
        ("mla", "fp8"),
    ],
)
def test_each_kind_accepts_branches(family, cache_dtype, mode, monkeypatch, capfd):
    has_parser = (family, cache_dtype) != ("dense", "fp8")
    expected = plain_decoding(family, cache_dtype, has_parser)
    if cache_dtype == "fp8":
        use_fp8_scales(monkeypatch)
    arguments = {"async_scheduling": mode != "sync"}
    if mode == "graphs":
        use_graph_stand_in(monkeypatch)
        arguments["max_num_seqs"] = 4
    capfd.readouterr()
    with start(family, cache_dtype, TREES, has_parser, **arguments) as e:
        assert e.said("has checked trees")
        found = answer(e)
        assert_all_same(found, expected, cache_dtype)
        assert [kind for kind in found if not count_branches(e, found[kind])] == []
        assert not e.said("verifies chains")
        if mode == "graphs":
            alone = answer(e, ["ordinary"], samplings=[{}])  # The last two may have ended together.
            assert_all_same(alone, {"ordinary": expected["ordinary"][:1]}, cache_dtype)
            assert all(graph.replays for graph in e.runner.cudagraph_manager.graphs.values())
    output = "".join(capfd.readouterr())
    assert "ERROR" not in output and "matcher" not in output.lower()


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.newer_only
def test_on_tritons_kernels(family, monkeypatch):
    kinds = (*PROCESSORS, "all at once")
    expected = plain_decoding(family, "fp8", family != "dense")
    use_fp8_scales(monkeypatch)
    for op in (*PATH_OPS, tree_attention):
        monkeypatch.setattr(op, "implementation", op.triton)
    with start(family, "fp8", TREES | {"tree_nodes": 5}, family != "dense") as e:
        assert e.said("has checked trees")
        found = answer(e, kinds, tokens=14, samplings=SAMPLINGS[1:2])
        assert count_branches(e, [output for (output,) in found.values()])
    assert_same_in_fp8([(output, expected[kind][1]) for kind, (output,) in found.items()])


def kinds_that_differ(kinds):
    expected = plain_decoding("dense", "auto", True)
    with start("dense", "auto", TREES) as e:
        found = answer(e, kinds)
    texts = {
        kind: [[x.outputs[0].token_ids for x in each[kind]] for each in (found, expected)]
        for kind in kinds
    }
    return {kind for kind, (ours, plain) in texts.items() if ours != plain}


def test_a_sibling_counted_as_history_changes_the_text(monkeypatch):
    plain_decoding("dense", "auto", True)
    trace = trace_paths.implementation

    def as_a_chain(parents, **arguments):
        chains = torch.arange(parents.shape[1]).repeat(len(parents), 1)
        trace(parents=chains, **arguments)

    monkeypatch.setattr(trace_paths, "implementation", as_a_chain)
    assert kinds_that_differ(("ordinary", *PROCESSORS)) == set(PROCESSORS)


def test_a_siblings_mask_changes_the_text(monkeypatch):
    plain_decoding("dense", "auto", True)
    target = "dflash_plugin.engine.verify.sampler.pack_nodes"
    monkeypatch.setattr(target, lambda tokens, parents: tokens)
    grammars = {"regex", "json", "choice", "tools", "reasoning"}
    assert kinds_that_differ(("ordinary", *sorted(grammars))) == grammars


@pytest.mark.parametrize("missing", ["query", "key", "value"])
def test_a_missing_scale_fails_the_check(missing, monkeypatch):
    plain_decoding("dense", "fp8", False)
    use_fp8_scales(monkeypatch)
    attend = tree_attention.implementation

    def without_it(scales, **arguments):
        attend(scales=scales._replace(**{missing: torch.ones(2)}), **arguments)

    monkeypatch.setattr(tree_attention, "implementation", without_it)
    with start("dense", "fp8", TREES) as e:
        assert e.said("failed their check") and e.said("verifies chains, not trees")
