"""vLLM's own speculators, with trees: MTP, EAGLE, EAGLE-3, DSpark and a draft model."""

import shutil

import pytest
import torch
from PIL import Image

from dflash_plugin.cpu.activation import uses_native_kernels
from harness import checkpoints
from harness.engine import PLAIN, dflash, engine, greedy, keep_the_drafts_probabilities
from harness.oracles import assert_greedy
from harness.pairs import for_builtin, tiny_pair, weak_draft, wrapped_pair
from harness.tiny_models import prompts
from tests.support.answers import assert_same, count_branches
from tests.support.clocks import price_steps
from tests.support.draft_logits import largest_difference, note_draft_logits, texts_after_a_branch
from tests.support.gpu_emulation import HOST_TENSORS, HostWaits, emulate_gpu
from tests.support.graphs import count_steps_off_graphs, use_graph_stand_in
from tests.support.marks import slow
from tests.support.warm import assert_pass_on_the_interpreter

KINDS = ["mtp-hybrid", "mtp-mla", "dspark-dense", "eagle3-mla", "draft_model-dense"]
MORE_KINDS = [slow(kind) for kind in ("eagle-dense", "eagle3-dense", "dspark-hybrid")]
ONE_OF_EACH_SHAPE = ["mtp-hybrid", "dspark-dense", "draft_model-dense"]
FULL = {"preset": "full", "tree_nodes": 11, "budget": "fixed"}
NO_LOOKUP = FULL | {"lookup": False}
PROMPTS = prompts(5, 18, 40)


def pair_of(kind, **more):
    return wrapped_pair(*kind.split("-"), **more)


@pytest.mark.parametrize("kind", KINDS + MORE_KINDS)
def test_text_and_the_drafts_logits_hold_through_hits_chunks_and_preemption(kind, monkeypatch):
    pair, (shared,) = pair_of(kind), prompts(70, seed=5)
    texts = [shared + own for own in prompts(3, 9, 20, 31, 4, 11)]
    params = [greedy(70), greedy(70, temperature=1.0, seed=3, top_p=0.95)] * 3
    with engine(pair.target) as e:
        expected = e.generate(texts, params)
    emulate_gpu(monkeypatch)
    crowded = dict(
        max_num_batched_tokens=64,
        max_model_len=192,
        num_gpu_blocks_override=30 if "hybrid" in kind else 22,
    )
    with engine(pair.target, pair.with_key(FULL), **crowded) as e:
        assert e.said("has checked trees") and not e.said("verifies chains")
        assert kind != "mtp-hybrid" or e.said("keeps one recurrent state")
        noted = note_draft_logits(e)
        outputs = e.generate(texts, params)
        assert e.metric("num_preemptions") and e.metric("prefix_cache_hits")
        assert count_branches(e, outputs[1::2])
        after_a_branch = list(texts_after_a_branch(e, outputs[::2]))
    for output, wanted in zip(outputs, expected, strict=True):
        assert_same(output, wanted)
    assert len(after_a_branch) >= 3
    with engine(pair.target, pair.config, enable_prefix_caching=False) as builtin:
        assert largest_difference(noted, after_a_branch, builtin) < 1e-4


def test_only_the_logits_show_a_draft_that_has_read_the_wrong_rows(monkeypatch):
    pair = pair_of("eagle3-dense")
    monkeypatch.setattr("dflash_plugin.engine.propose.wrapped.source.move_rows", lambda **_: None)
    with engine(pair.target, pair.with_key(FULL)) as e:
        noted = note_draft_logits(e)
        outputs = e.generate(PROMPTS)
        after_a_branch = list(texts_after_a_branch(e, outputs))
    for output in outputs:
        assert_greedy(pair.text_model, output)
    with engine(pair.target, pair.config) as builtin:
        assert largest_difference(noted, after_a_branch, builtin) > 0.1


@pytest.mark.parametrize("kind", KINDS + MORE_KINDS)
def test_plain_is_vllms_own_chain_and_trees_give_more(kind):
    pair, proposals, lengths = pair_of(kind), [], []
    for speculative in (pair.config, *map(pair.with_key, (PLAIN, NO_LOOKUP, FULL))):
        with engine(pair.target, speculative) as e:
            outputs = e.generate(PROMPTS, greedy(40, logprobs=None))
            proposals.append([e.proposals(output) for output in outputs])
            lengths.append(e.tokens_per_step(outputs))
            is_ours = type(e.runner).__module__.startswith("dflash_plugin")
            assert is_ours == bool(e.said("dflash-plugin active")) == (speculative != pair.config)
    builtin, _, leaves, with_lookup = lengths
    assert proposals[0] == proposals[1]
    assert with_lookup > leaves > builtin and with_lookup >= 1.15 * builtin
    assert max(len(proposal) for each in proposals[3] for proposal in each.values()) == 11


def paths_of(tree):
    paths = [()]
    for token, parent in zip(tree.tokens, tree.parents, strict=False):
        paths.append((*paths[parent], token))
    return paths[1:]


def test_a_draft_that_runs_token_by_token_gives_the_best_leaves_of_its_chain(monkeypatch):
    pair = pair_of("eagle3-dense")
    keep_the_drafts_probabilities(monkeypatch)
    with engine(pair.target, pair.with_key(NO_LOOKUP)) as e:
        noted = note_draft_logits(e)
        (output,) = e.generate(PROMPTS[:1])
        trees = e.trees(output)
    text = (*output.prompt_token_ids, *output.outputs[0].token_ids)
    for anchor in (anchor for anchor in trees if anchor < len(text)):
        ranked, chain, of_chain = [], (), 1.0
        for probs in noted[text[: anchor + 1]].softmax(1).clamp(max=0.985):
            ranked += [(of_chain * p, (*chain, token)) for token, p in enumerate(probs.tolist())]
            chain, of_chain = (*chain, int(probs.argmax())), of_chain * probs.max().item()
        assert paths_of(trees[anchor]) == [path for _, path in sorted(ranked, reverse=True)[:11]]


def test_dsparks_lattice_has_its_markov_heads_probabilities_after_every_candidate():
    pair = pair_of("dspark-dense")
    with engine(pair.target, pair.with_key(NO_LOOKUP)) as e:
        speculator, noted = e.runner.speculator, note_draft_logits(e)
        (output,) = e.generate(PROMPTS[1:2], greedy(30))
        assert any(  # Some node that is not on the chain has a child.
            len({path[:-1] for path in paths_of(tree) if len(path) == 2}) > 1
            for tree in e.trees(output).values()
        )
        text, logits = list(noted.items())[-1]
        token_ids, probs = (each[0] for each in speculator.candidates)

        def bias_after(tokens):
            return speculator.model.markov_bias(speculator.model.markov_embed(tokens))

        chain = torch.tensor([text[-1], *logits.argmax(1)[:-1]])
        unbiased = logits - bias_after(chain)
        for depth, ids in enumerate(token_ids):
            before = token_ids[depth - 1] if depth else chain[:1].expand(len(ids))
            is_first = torch.tensor([token not in ids[:i] for i, token in enumerate(ids)])
            wanted = (unbiased[depth] + bias_after(before))[:, ids[is_first]].softmax(1)
            torch.testing.assert_close(probs[depth][:, is_first], wanted, atol=1e-4, rtol=1e-3)
            assert set(unbiased[depth].topk(16).indices.tolist()) <= set(ids.tolist())


@pytest.mark.parametrize(
    ("kind", "settings", "offered"),
    [
        ("mtp-hybrid", {"use_local_argmax_reduction": True}, "only its chain"),
        ("dspark-dense", {"dspark_draft_topk": 8}, "its chain and runners-up"),
    ],
)
def test_a_draft_that_shows_less_is_still_joined_by_lookup(kind, settings, offered):
    pair, lengths = pair_of(kind), []
    for speculative in (pair.config | settings, pair.with_key(FULL, **settings)):
        with engine(pair.target, speculative) as e:
            outputs = e.generate(PROMPTS)
            lengths.append(e.tokens_per_step(outputs))
            gives, longest = e.said("the draft gives"), max(e.step_lengths(outputs[2]))
    for output in outputs:
        assert_greedy(pair.text_model, output)
    assert gives[0].endswith(offered) and lengths[1] > 1.15 * lengths[0] and longest > 4


@pytest.mark.parametrize("depth", [1, 2])
def test_mtp_with_a_module_for_each_depth(depth):
    """At depth 1 vLLM runs only the first module, however many nodes are verified."""
    pair = pair_of("mtp-mla", depth=depth, mtp_modules=2)
    with engine(pair.target, pair.with_key(NO_LOOKUP)) as e:
        assert ("MultiModule" in type(e.runner.speculator).__name__) == (depth == 2)
        noted = note_draft_logits(e)
        outputs = e.generate(PROMPTS)
        after_a_branch = list(texts_after_a_branch(e, outputs))
    for output in outputs:
        assert_greedy(pair.text_model, output)
    with engine(pair.target, pair.config, enable_prefix_caching=False) as builtin:
        assert largest_difference(noted, after_a_branch, builtin) < 1e-4


@pytest.mark.parametrize("kind", ONE_OF_EACH_SHAPE)
def test_a_draft_that_has_rested_or_served_an_opt_out_drafts_as_vllms_does(kind, monkeypatch):
    pair = pair_of(kind)
    emulate_gpu(monkeypatch)
    monkeypatch.setattr("dflash_plugin.engine.propose.acceptance_monitor._WINDOW", 4)
    price_steps(monkeypatch, free_rows=64, row=0.01, draft=50)
    monkeypatch.setattr("dflash_plugin.budget.draft_skipping._MAX_SKIPPED_STEPS", 4)
    params = [greedy(200), greedy(200, extra_args={"dflash": 0}), greedy(200)]
    with engine(pair.target, pair.with_key({"preset": "full", "tree_nodes": 3})) as e:
        noted = note_draft_logits(e)
        outputs = e.generate(PROMPTS, params)
        assert e.own_metric("rested_steps") > 10 and e.tokens_per_step(outputs[1:2]) == 1
        assert not any(e.proposals(outputs[1]).values())
    for output in outputs:
        assert_greedy(pair.text_model, output)
    late = [text for text in noted if 100 < len(text) < 200][:6]
    with engine(pair.target, pair.config, enable_prefix_caching=False) as builtin:
        assert len(late) == 6 and largest_difference(noted, late, builtin) < 1e-4


@pytest.mark.parametrize("kind", [*ONE_OF_EACH_SHAPE, slow("mtp-mla"), slow("eagle3-dense")])
def test_captured_graphs_propose_what_eager_steps_do(kind, monkeypatch):
    pair, scale = pair_of(kind), 5 if uses_native_kernels() else 1
    params = [greedy(scale * n, logprobs=None, temperature=n % 2, seed=n) for n in (2, 5, 10)]
    options = FULL | {"tree_nodes": 7}
    with engine(pair.target, pair.with_key(options), enforce_eager=True) as e:
        expected = [e.trees(output) for output in e.generate(PROMPTS, params)]
    use_graph_stand_in(monkeypatch)
    with engine(pair.target, pair.with_key(options)) as e:
        outputs = e.generate(PROMPTS, params)
        assert [e.trees(output) for output in outputs] == expected
        assert_greedy(pair.text_model, outputs[2])
        managers = [x for x in vars(e.runner.speculator).values() if hasattr(x, "run_fullgraph")]
        used = [x for x in managers if any(graph.replays for graph in x.graphs.values())]
        assert len(used) == len(managers) - 1 >= 2  # All but lookup's own.


@pytest.mark.skipif(not uses_native_kernels(), reason="it would run itself")
@pytest.mark.newer_only
@pytest.mark.parametrize("kind", ["dspark-dense", slow("mtp-hybrid"), slow("draft_model-dense")])
def test_that_holds_on_the_interpreter(kind):
    assert_pass_on_the_interpreter([__file__], f"captured and {kind}", 1)


@pytest.mark.parametrize("kind", ONE_OF_EACH_SHAPE)
@pytest.mark.newer_only
def test_with_the_budget_no_step_leaves_its_graphs_or_waits_for_the_device(kind, monkeypatch):
    pair = pair_of(kind)
    emulate_gpu(monkeypatch)
    use_graph_stand_in(monkeypatch)
    price_steps(monkeypatch, free_rows=8, row=0.3, draft=0.1)
    with engine(pair.target, pair.with_key({"preset": "full", "tree_nodes": 7})) as e:
        missed, model, eager = count_steps_off_graphs(e), e.runner.speculator.model, []
        model.register_forward_pre_hook(lambda *_: eager.append(None))
        outputs = e.generate(PROMPTS, [greedy(n, logprobs=None) for n in (30, 60, 120)])
        assert len({width for output in outputs for width in e.widths(output)}) >= 3
        assert not missed and len(eager) <= 2  # The prompts' passes.
        assert_greedy(pair.text_model, outputs[2])

        del e.runner.speculator.propose  # The test's own record reads every proposal.
        with HostWaits() as waits:
            e.generate(PROMPTS, greedy(9, logprobs=None, temperature=1.0))
        assert waits.functions <= HOST_TENSORS | {"decode_plainly_without_drafts.<locals>.build"}


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_dflash_draft_on_vllms_own_class_gets_the_trees_that_ours_gives(kind, monkeypatch):
    pair, trees = tiny_pair("dense"), []
    own = pair.draft if kind == "dflash" else weak_draft("dense")
    keep_the_drafts_probabilities(monkeypatch)
    for draft in (own, for_builtin(own)):
        with engine(pair.target, dflash(draft, NO_LOOKUP | {"draft_head": "full"})) as e:
            outputs = e.generate(PROMPTS)
            trees.append([e.trees(output) for output in outputs])
            assert bool(e.said("active: vLLM's DFlash")) == (draft != own)
            assert count_branches(e, outputs)
    assert trees[0] == trees[1]


def test_mtp_reads_an_image_beside_its_trees(tmp_path):
    pair = pair_of("mtp-hybrid")
    shutil.copytree(tiny_pair("vision").target, target := tmp_path / "target")
    (config, tensors), (_, with_mtp) = map(checkpoints.load, (target, pair.target))
    config["text_config"]["mtp_num_hidden_layers"] = 1
    mtp = {name: x for name, x in with_mtp.items() if name.startswith("mtp.")}
    checkpoints.save(target, config, tensors | mtp)
    picture = {"image": Image.radial_gradient("L").resize((16, 16)).convert("RGB")}
    text = "ab<|vision_start|><|image_pad|><|vision_end|>cdef"
    request, noted, answers = {"prompt": text, "multi_modal_data": picture}, [], []
    # Where all is accepted, steps of 4 and of 11 tokens keep meeting. Those of 4 and 12 may never.
    for speculative in (pair.config, pair.with_key(FULL | {"tree_nodes": 10})):
        with engine(target, speculative, limit_mm_per_prompt={"image": 1, "video": 0}) as e:
            noted.append(note_draft_logits(e))
            answers += e.generate([request], greedy(80))
            assert e.runner.speculator.supports_mm_inputs
            branches = count_branches(e, answers[-1:])
    assert_same(*answers)
    both = sorted(noted[0].keys() & noted[1].keys(), key=len)
    assert branches and len(both[-1]) > 30
    assert max((noted[0][text] - noted[1][text]).abs().max() for text in both) < 1e-4
