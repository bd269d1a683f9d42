"""Hybrid targets on one recurrent state give plain decoding's text and logprobs, in float32."""

import itertools
import shutil
from functools import cache

import pytest
import torch
import transformers

from dflash_kernels.attention.move_path import move_path
from dflash_kernels.attention.tree_attention import tree_attention
from dflash_kernels.checks import GDN_OPS
from dflash_kernels.gdn.commit_states import commit_states
from dflash_kernels.gdn.tree_conv import tree_conv
from dflash_kernels.gdn.tree_delta import tree_delta
from dflash_kernels.tree.lay_out_tree import lay_out_tree
from harness.engine import PLAIN, TREES, configure, dflash, engine, greedy, vllm_log
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair, weak_draft
from harness.tiny_models import DEPTH, FAMILIES, load_target, prompts
from tests.support.answers import assert_same, count_branches
from tests.support.backends import allow_an_e5m2_cache
from tests.support.graphs import use_graph_stand_in
from tests.support.marks import slow

KV_BLOCK_SIZE, HIT_BLOCK = 16, 64  # A state's block, and the draft's.
# With chunks of a block: a lone token, a tree's rows, and two last chunks of one token.
PROMPTS = prompts(1, TREES["tree_nodes"] + 1, 2 * KV_BLOCK_SIZE + 1, 3 * KV_BLOCK_SIZE + 1, 21, 22)
both_hybrids = pytest.mark.parametrize("family", ["hybrid", slow("hybrid_moe")])


def settings(tokens=70, **more):
    """Greedy, then seeded. Sampling often leaves a tree's first branch."""
    seeded = [greedy(tokens, temperature=1.0, seed=i, **more) for i in range(1, len(PROMPTS))]
    return [greedy(tokens, **more), *seeded]


@cache
def plain_decoding(target):
    with engine(target, enable_prefix_caching=False) as e:
        return e.generate(PROMPTS, settings())


def serve(family, options=TREES, draft=None, check=lambda e: None, params=None, **arguments):
    """The tokens per step, and how often a branch other than the first was accepted."""
    pair = tiny_pair(family)
    expected = plain_decoding(pair.target)
    with engine(pair.target, dflash(draft or pair.draft, options), **arguments) as e:
        outputs = e.generate(PROMPTS, params or settings())
        for output, wanted in zip(outputs, expected, strict=True):
            assert_same(output, wanted)
        check(e)
        return e.tokens_per_step(outputs), count_branches(e, outputs)


def speculative_blocks(e):
    params = (group.manager_config.params for group in e.runner.kv_cache_config.kv_cache_groups)
    (count,) = {x.num_speculative_blocks for x in params if hasattr(x, "num_speculative_blocks")}
    return count


def assert_one_state(e):
    assert speculative_blocks(e) == 0 and e.said("keeps one recurrent state")


@both_hybrids
@pytest.mark.parametrize("is_async", [True, False], ids=["async", "sync"])
def test_chunks_of_one_token_and_prompts_beside_trees(family, is_async):
    def check(e):
        assert_one_state(e)
        assert e.said("has checked trees") and not e.said("verifies chains")

    arguments = {"long_prefill_token_threshold": KV_BLOCK_SIZE, "async_scheduling": is_async}
    tokens_per_step, branches = serve(family, check=check, **arguments)
    assert tokens_per_step > 2 and branches >= 5


@both_hybrids
def test_preemption(family):
    def check(e):
        assert e.metric("num_preemptions") > 0

    assert serve(family, check=check, num_gpu_blocks_override=24, max_model_len=128)[1] >= 5


@pytest.mark.parametrize(
    ("options", "arguments"),
    [({}, {}), (TREES, {"enable_prefix_caching": False})],
    ids=["the defaults, whose tree is longer than the least block", "no prefix caching"],
)
def test_other_blocks(options, arguments):
    assert serve("hybrid", options, check=assert_one_state, **arguments)[0] > 1.5


def test_windows_with_their_channels_first(monkeypatch):
    from vllm.model_executor.layers.mamba import mamba_utils

    plain_decoding(tiny_pair("hybrid").target)
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS")

    def check(e):
        assert e.runner.get_model().model.layers[0].linear_attn.kv_cache[0].shape[2] == 3

    assert serve("hybrid", check=check, enable_prefix_caching=False)[1] >= 5


@both_hybrids
def test_aborts_slot_reuse_and_opted_out_requests(family):
    pair = tiny_pair(family)
    expected, params = plain_decoding(pair.target), settings()
    params[2].extra_args = {"dflash": 0}
    waiting, finished = list(range(2 * len(PROMPTS))), []
    with engine(pair.target, dflash(pair.draft, TREES), max_num_seqs=3) as e:
        llm = e.llm.llm_engine
        for step in itertools.count():
            if waiting and step % 3 == 0:
                index = (number := waiting.pop(0)) % len(PROMPTS)
                llm.add_request(str(number), {"prompt_token_ids": PROMPTS[index]}, params[index])
            if step in (5, 11):
                llm.abort_request(["1" if step == 5 else "3"])
            finished += [output for output in llm.step() if output.finished]
            if not (waiting or llm.has_unfinished_requests()):
                break
        assert len(finished) == 2 * len(PROMPTS) - 2 and count_branches(e, finished) >= 5
        for output in finished:
            index = int(output.request_id) % len(PROMPTS)
            assert_same(output, expected[index])
            assert (max(e.widths(output)) == 0) == (index == 2)


@both_hybrids
def test_a_hit_on_a_state_from_the_middle_of_an_accepted_path(family):
    pair = tiny_pair(family)
    expected, inside_a_path = plain_decoding(pair.target), 0
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        for prompt, params, wanted in list(zip(PROMPTS, settings(), expected, strict=True))[2:]:
            params.max_tokens = HIT_BLOCK + 3 - len(prompt)
            (first,) = e.generate([prompt], params)
            computed = itertools.accumulate(e.step_lengths(first), initial=len(prompt))
            inside_a_path += HIT_BLOCK not in computed

            skipped, params.max_tokens = params.max_tokens, 15
            (second,) = e.generate([prompt + list(first.outputs[0].token_ids)], params)
            assert second.num_cached_tokens == HIT_BLOCK
            assert_same(second, wanted, skipped)
    assert inside_a_path >= 2


@pytest.mark.parametrize("options", [PLAIN, TREES], ids=["plain", "trees"])
def test_a_prompt_sent_twice_hits_the_drafts_last_whole_block(options):
    pair = tiny_pair("hybrid")
    with engine(pair.target, dflash(pair.draft, options)) as e:
        outputs = [e.generate(prompts(230), greedy(12))[0] for _ in range(2)]
    assert [output.num_cached_tokens for output in outputs] == [0, 230 // HIT_BLOCK * HIT_BLOCK]
    assert_greedy(pair.target, outputs[1])


@both_hybrids
def test_captured_graphs_replay_rightly_as_the_batch_shrinks(family, monkeypatch):
    plain_decoding(tiny_pair(family).target)
    use_graph_stand_in(monkeypatch)

    def check(e):
        assert all(graph.replays for graph in e.runner.cudagraph_manager.graphs.values())

    params = [*settings(30)[:-1], settings()[-1]]
    assert serve(family, check=check, params=params)[1] >= 3


@pytest.mark.newer_only
def test_the_gpus_kernels_serve_under_graphs_beside_a_prompt_and_leave_a_state_to_hit(monkeypatch):
    pair = tiny_pair("hybrid")
    expected = plain_decoding(pair.target)
    use_graph_stand_in(monkeypatch)
    for op in (*GDN_OPS, lay_out_tree, tree_attention, move_path):
        monkeypatch.setattr(op, "implementation", op.triton)
    count = HIT_BLOCK + 3 - len(PROMPTS[3])
    speculative = dflash(weak_draft("hybrid"), TREES)
    with engine(pair.target, speculative, long_prefill_token_threshold=KV_BLOCK_SIZE) as e:
        assert e.said("has checked trees")
        short, long = e.generate([PROMPTS[1], PROMPTS[3]], settings(count)[1:4:2])
        (hit,) = e.generate([PROMPTS[3] + list(long.outputs[0].token_ids)], settings(8)[3])
        assert count_branches(e, [short, long, hit]) and hit.num_cached_tokens == HIT_BLOCK
        assert all(graph.replays for graph in e.runner.cudagraph_manager.graphs.values())
    assert_same(short, expected[1])
    assert_same(long, expected[3])
    assert_same(hit, expected[3], skipped=count)


def test_with_a_weak_dflash2_draft_a_tree_beats_the_chain():
    draft, chain = weak_draft("hybrid"), PLAIN | {"one_state": True}

    def check(e):
        assert_one_state(e)
        assert e.said("active: DFlash2") and e.said("has checked chains on one state")

    with_chain, _ = serve("hybrid", chain, draft, check)
    with_tree, branches = serve("hybrid", PLAIN | {"tree_nodes": 31}, draft)
    print(f"{with_chain:.2f} tokens per step with a chain, {with_tree:.2f} with a tree")
    assert with_tree >= 1.2 * with_chain and branches >= 20


@pytest.mark.parametrize("options", [TREES, {"tree_nodes": 0}], ids=["tree", "chain"])
def test_lookup_copies_more_than_the_drafts_block(options):
    pair = tiny_pair("hybrid")
    wanted = plain_decoding(pair.target)[0]
    text = PROMPTS[0] + list(wanted.outputs[0].token_ids)
    with engine(pair.target, dflash(pair.draft, options)) as e:
        (output,) = e.generate([text], greedy(150))
        assert max(e.step_lengths(output)) > DEPTH + 1
    assert_greedy(pair.target, output)


def test_a_large_batch_shares_the_rows_that_can_be_recorded(monkeypatch):
    monkeypatch.setattr("dflash_plugin.engine.config.token_limits.MOST_ROWS", 26)
    pair = tiny_pair("hybrid")
    expected = plain_decoding(pair.target)
    with engine(pair.target, dflash(pair.draft, TREES)) as e:
        assert e.said("A step verifies up to 26 rows")
        outputs = e.generate(PROMPTS, settings())
        assert {5, 11} <= {width for output in outputs for width in e.widths(output)}
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same(output, wanted)


def test_plain_keeps_vllms_states():
    def check(e):
        assert speculative_blocks(e) == DEPTH and e.runner.tree_layers is None

    assert serve("hybrid", PLAIN, check=check)[0] > 2


def test_vllms_sampler_verifies_sampled_drafts_on_one_state():
    pair = tiny_pair("hybrid")
    speculative = dflash(pair.draft, {}, draft_sample_method="probabilistic")
    with engine(pair.target, speculative) as e:
        assert_one_state(e)
        e.generate(PROMPTS[:2], greedy(30))  # The budget starts with plain decoding.
        outputs = e.generate(PROMPTS[:2], greedy(30))
        assert e.tokens_per_step(outputs) > 2
    for output in outputs:
        assert_greedy(pair.target, output)


def test_where_attention_needs_chains_the_state_stays_one(monkeypatch):
    allow_an_e5m2_cache(monkeypatch)
    pair = tiny_pair("hybrid")
    with engine(pair.target, kv_cache_dtype="fp8_e5m2") as e:
        expected = e.generate(PROMPTS, settings(30))
    with engine(pair.target, dflash(pair.draft, TREES), kv_cache_dtype="fp8_e5m2") as e:
        assert_one_state(e)
        assert e.said("verifies chains, not trees") and e.said("has checked chains on one state")
        outputs = e.generate(PROMPTS, settings(30))
        assert e.tokens_per_step(outputs) > 2 and not count_branches(e, outputs)
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.outputs[0].token_ids == wanted.outputs[0].token_ids


def test_qwen3_next(tmp_path):
    """Its projections are interleaved. Its weights are random, so only lookup is accepted."""
    pair = tiny_pair("hybrid_moe")
    sizes = load_target(pair.target).config.to_dict() | FAMILIES["hybrid_moe"][1]
    sizes |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
    del sizes["model_type"], sizes["architectures"]
    torch.manual_seed(0)
    shutil.copytree(pair.target, target := tmp_path / "target")
    transformers.Qwen3NextForCausalLM(transformers.Qwen3NextConfig(**sizes)).save_pretrained(target)
    params = settings(60, allowed_token_ids=[8, 9])
    with engine(target) as e:
        expected = e.generate(PROMPTS, params)
    with engine(target, dflash(pair.draft, TREES)) as e:
        assert e.said("has checked trees")
        outputs = e.generate(PROMPTS, params)
        assert count_branches(e, outputs) >= 5
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same(output, wanted)


@pytest.mark.parametrize("op", [tree_conv, tree_delta], ids=repr)
def test_a_layer_that_sees_siblings_fails_the_check_and_serves_chains(op, monkeypatch):
    plain_decoding(tiny_pair("hybrid").target)
    right = op.implementation

    def sees_siblings(trees, **arguments):
        right(trees=trees._replace(tree_mask=torch.ones_like(trees.tree_mask)), **arguments)

    def check(e):
        assert e.said("failed their check") and e.said("has checked chains on one state")

    monkeypatch.setattr(op, "implementation", sees_siblings)
    assert serve("hybrid", check=check)[1] == 0


def test_a_commit_that_is_wrong_for_chains_too_stops_the_start(monkeypatch):
    pair = tiny_pair("hybrid")
    plain_decoding(pair.target)
    monkeypatch.setattr(commit_states, "implementation", lambda **_: None)
    refusal = pytest.raises(RuntimeError, match=r'failed its check .* Set "one_state": false')
    with refusal, engine(pair.target, dflash(pair.draft, TREES)):
        pass


@pytest.mark.parametrize(
    ("options", "arguments", "reserved", "one_state", "message"),
    [
        ({"tree_nodes": 100}, {}, 63, True, "a recurrent layer verifies up to 64 rows"),
        ({"one_state": False}, {}, DEPTH, False, None),
    ],
)
def test_reserved_tokens(options, arguments, reserved, one_state, message):
    pair = tiny_pair("hybrid")
    with vllm_log() as log:
        spec = configure(pair, dflash(pair.draft, options), **arguments).speculative_config
    assert (spec.num_speculative_tokens, spec.speculator_options["one_state"]) == (
        reserved,
        one_state,
    )
    said = [line for line in log if line.startswith("dflash-plugin") and "serves on" not in line]
    assert [message in line for line in said] == [True] if message else not said


def test_another_kind_of_recurrent_layer_keeps_vllms_states_and_chains(monkeypatch):
    monkeypatch.setattr("dflash_plugin.options.support._GDN_FAMILIES", ())
    monkeypatch.setattr(
        "dflash_plugin.engine.verify.layers.gdn.GDNLayers.serves", lambda layer: False
    )

    def check(e):
        assert speculative_blocks(e) == DEPTH
        assert e.said("because the target has recurrent layers other than Gated DeltaNet")

    assert serve("hybrid", check=check)[1] == 0
