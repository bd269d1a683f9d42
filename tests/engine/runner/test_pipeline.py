"""Pipeline parallelism, in real multi-process servers. Each stage has two of the four layers."""

from dataclasses import replace
from functools import partial

import pytest

from dflash_plugin.checkpoint.stored import StoredDraft, write_draft
from dflash_plugin.cli.client import StepCounter
from harness.checkpoints import random_tensors
from harness.engine import PLAIN, configure, dflash, engine, greedy, no_draft
from harness.oracles import AuthorsOracle, assert_greedy
from harness.pairs import tiny_pair, wrapped_pair
from harness.tiny_models import DEPTH, DRAFT, prompts
from tests.support.marks import slow
from tests.support.probes import PROBE, assert_oracles_proposals, steps_of
from tests.support.serving import complete, serve, together

pytestmark = [pytest.mark.timeout(420), pytest.mark.newer_only]
PROMPTS = prompts(5, 18, 70)
FLAGS = ("-pp", "2", "--max-num-batched-tokens", "48")


@pytest.mark.parametrize("family", [slow("dense"), slow("moe"), "hybrid_moe", slow("mla")])
def test_unsorted_aux_layers_with_one_on_the_boundary_give_one_ranks_proposals(family, tmp_path):
    """vLLM forwards the dense target's states, and we the others'. Random weights hide no slip."""
    target, draft = tiny_pair(family).target, tmp_path / "draft"
    spec = replace(DRAFT, aux_layer_ids=(2, 0, 1))
    write_draft(StoredDraft(spec, random_tensors(spec)), draft)
    longest = 20 + 2 * (DEPTH + 1)  # The server's last two steps may draft past its 20 tokens.
    with engine(target, dflash(draft)) as e:
        alone = {
            (*o.prompt_token_ids, *o.outputs[0].token_ids)[: anchor + 1]: tokens
            for o in e.generate(PROMPTS, greedy(longest))
            for anchor, tokens in e.proposals(o).items()
        }
    with serve(target, dflash(draft), *FLAGS, *PROBE, PROBE_FOLDER=str(tmp_path)) as server:
        assert "dflash-plugin active" in server.log
        for output in together(*(partial(complete, server, prompt, 20) for prompt in PROMPTS)):
            assert_greedy(target, output)
    steps = steps_of(tmp_path, "0-1")
    assert_oracles_proposals(AuthorsOracle(target, draft), steps)
    piped = {tuple(text): tokens for step in steps for text, tokens in step["proposals"]}
    assert len(piped) > 40 and piped.items() <= alone.items()


def ask_in_every_way(server):
    bodies = [
        {},
        {"vllm_xargs": {"dflash": 0}},
        {"temperature": 1.0, "seed": 3, "presence_penalty": 0.5},
    ]
    calls = [partial(complete, server, p, 60, **b) for p, b in zip(PROMPTS, bodies, strict=True)]
    return [output.outputs[0].token_ids for output in together(*calls)]


def plain_answers(target):
    params = [greedy(60), greedy(60), greedy(60, temperature=1.0, seed=3, presence_penalty=0.5)]
    with engine(target) as e:
        return [list(output.outputs[0].token_ids) for output in e.generate(PROMPTS, params)]


@pytest.mark.slow
def test_the_full_preset_on_the_gpus_path_with_tensor_ranks():
    pair = tiny_pair("hybrid_moe")
    speculative = dflash(pair.draft, {"preset": "full"})
    with serve(
        pair.target, speculative, *FLAGS, "-tp", "2", DFLASH_PLUGIN_CPU_PATH="gpu"
    ) as server:
        assert "chains on a fixed budget, because pipeline" in server.log
        assert "tree_nodes=0, lookup=true, budget=fixed" in server.log
        counter = StepCounter(server)
        assert ask_in_every_way(server) == plain_answers(pair.target)
        assert counter.tokens_per_step() > 2
        assert server.metrics("dflash:accepted_lookup_tokens_total")[0] > 0


def test_lookup_alone():
    target = tiny_pair("mla").target
    with serve(target, no_draft(), *FLAGS) as server:
        assert "dflash-plugin active: no draft" in server.log
        counter = StepCounter(server)
        assert ask_in_every_way(server) == plain_answers(target)
        assert counter.tokens_per_step() > 1.2


@pytest.mark.slow
def test_it_holds_on_the_interpreter():
    pair = tiny_pair("mla")
    gpu_path = {"DFLASH_PLUGIN_CPU_PATH": "gpu", "DFLASH_PLUGIN_CPU_KERNELS": "interpret"}
    speculative = dflash(pair.draft, PLAIN | {"lookup": True})
    with serve(pair.target, speculative, "-pp", "2", "--max-num-seqs", "1", **gpu_path) as server:
        counter = StepCounter(server)
        assert_greedy(pair.target, complete(server, PROMPTS[1], 16))
        assert counter.tokens_per_step() > 2


def test_what_a_pipeline_cannot_do_is_turned_off():
    pair, asked = tiny_pair("hybrid"), {"tree_nodes": 20, "budget": "auto", "p_min": 0.2}
    spec = configure(pair, dflash(pair.draft, asked), pipeline_parallel_size=2).speculative_config
    resolved = {"tree_nodes": 0, "budget": "fixed", "p_min": 0, "one_state": False, "lookup": True}
    assert resolved.items() <= spec.speculator_options.items()
    assert spec.num_speculative_tokens == DEPTH


@pytest.mark.slow
def test_mtp_gains_lookup_in_a_pipeline():
    pair = wrapped_pair("mtp", "hybrid")
    with serve(pair.target, pair.with_key({"preset": "full"}), *FLAGS) as server:
        counter = StepCounter(server)
        assert ask_in_every_way(server) == plain_answers(pair.target)
        assert "active: MTP" in server.log and counter.tokens_per_step() > 1.5
        assert server.metrics("dflash:accepted_lookup_tokens_total")[0]
