"""The code that a GPU runs: graph capture, compilation, and Triton's kernels on its interpreter."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from dflash_plugin.checkpoint.spec import DFlash2, Layer
from dflash_plugin.checkpoint.stored import StoredDraft, write_draft
from dflash_plugin.cli.client import StepCounter
from dflash_plugin.cli.prompts import DEFAULT_PROMPTS, read_prompts
from dflash_plugin.cpu.activation import uses_native_kernels
from harness.checkpoints import random_tensors
from harness.engine import PLAIN, TREES, dflash, engine, greedy, keep_the_drafts_probabilities
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals, assert_trees
from harness.pairs import BUNDLED, SMOL, for_builtin, tiny_pair
from harness.tiny_models import DRAFT, prompts
from tests.support.graphs import use_graph_stand_in
from tests.support.marks import slow
from tests.support.serving import complete, serve
from tests.support.warm import assert_pass_on_the_interpreter

PROMPTS = prompts(7, 14, 30)
CASES = {
    "block": PLAIN,
    "rows": PLAIN | {"block_layout": "rows"},
    "dflash2": PLAIN,
    "trees": TREES | {"tree_nodes": 7},
    "trees_alone": PLAIN | {"tree_nodes": 7},
}


def draft_for(case, folder):
    if case != "dflash2":
        return tiny_pair("dense").draft
    spec = replace(
        DRAFT, dflash2=DFlash2(2, 16, 16, 8), layers=(Layer(6, True), Layer(None, False))
    )
    write_draft(StoredDraft(spec, random_tensors(spec)), folder / "draft")
    return folder / "draft"


def assert_right(e, outputs, case, draft):
    target = tiny_pair("dense").target
    for output in outputs:
        assert_greedy(target, output)
        if "trees" not in case:
            assert_proposals(AuthorsOracle(target, draft), output, e.proposals(output))
    if case == "trees_alone":
        assert_trees(AuthorsOracle(target, draft), outputs, e, CASES[case]["tree_nodes"])
    assert case == "dflash2" or e.tokens_per_step(outputs) >= 2


@pytest.mark.parametrize("case", CASES)
def test_captured_graphs_replay_rightly_as_the_batch_shrinks(case, monkeypatch, tmp_path):
    use_graph_stand_in(monkeypatch)
    if case == "trees_alone":
        keep_the_drafts_probabilities(monkeypatch)
    draft = draft_for(case, tmp_path)
    scale = 3 if uses_native_kernels() or case == "trees_alone" else 1  # Branches are rare.
    with engine(tiny_pair("dense").target, dflash(draft, CASES[case])) as e:
        settings = [
            greedy(scale * n, logprobs=0 if uses_native_kernels() else None) for n in (3, 6, 18)
        ]
        assert_right(e, e.generate(PROMPTS, settings), case, draft)
        for manager in (e.runner.cudagraph_manager, e.runner.speculator.source.graphs):
            assert len(manager.graphs) == 2 and all(
                graph.replays for graph in manager.graphs.values()
            )


@pytest.mark.parametrize("case", ["dflash2", "trees"])
@pytest.mark.newer_only
def test_the_models_compile_as_one_graph(case, tmp_path):
    draft = draft_for(case, tmp_path)
    compilation = {"mode": "VLLM_COMPILE", "backend": "eager"}
    with engine(
        tiny_pair("dense").target, dflash(draft, CASES[case]), compilation_config=compilation
    ) as e:
        assert_right(e, e.generate(PROMPTS, greedy(16)), case, draft)
        assert e.runner.speculator.model.model.compiled


def seeded_answers():
    """Through every sampling kernel, plainly and with each way of drafting."""
    pair, hybrid = tiny_pair("dense"), tiny_pair("hybrid")
    cuts = [{}, {"top_k": 6, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.2}]
    settings = [
        greedy(9, temperature=1.3, seed=i, logprobs=None, **cut) for i, cut in enumerate(cuts)
    ]
    systems = {
        "plain": (pair.target, None),
        "trees": (pair.target, dflash(pair.draft, CASES["trees"])),
        "built-in": (pair.target, dflash(for_builtin(pair.draft), None)),
        "ngram": (
            pair.target,
            {
                "method": "ngram",
                "num_speculative_tokens": 3,
                "prompt_lookup_max": 2,
                "prompt_lookup_min": 1,
            },
        ),
        "hybrid": (hybrid.target, dflash(hybrid.draft)),
        "hybrid trees": (hybrid.target, dflash(hybrid.draft, CASES["trees"])),
    }
    answers = {}
    for name, system in systems.items():
        with engine(*system) as e:
            outputs = e.generate(prompts(14, 61), settings)
            answers[name] = [
                [list(o.outputs[0].token_ids), sorted(e.proposals(o).items())] for o in outputs
            ]
    return json.loads(json.dumps(answers))


@pytest.mark.skipif(uses_native_kernels(), reason="the next test runs it")
def test_interpreted_answers_equal_native_ones():
    assert seeded_answers() == json.loads(os.environ["NATIVE_ANSWERS"])


@pytest.mark.skipif(not uses_native_kernels(), reason="it would run itself")
@pytest.mark.newer_only
@pytest.mark.parametrize(
    ("chosen", "count"),
    [
        ("captured and not (rows or trees_alone)", 3),
        slow("(captured and (rows or trees_alone)) or interpreted_answers or nans", 4),
    ],
    ids=["first", "others"],
)
def test_all_this_holds_on_the_interpreter(chosen, count):
    files = (__file__, Path(__file__).with_name("test_isolation.py"))
    answers = json.dumps(seeded_answers())
    assert_pass_on_the_interpreter(files, chosen, count, NATIVE_ANSWERS=answers)


@pytest.mark.usefixtures("smol_files")
@pytest.mark.slow
def test_vllm_serve_with_the_full_preset_answers_real_prompts_through_the_gpus_path():
    """Its worker, memory profile, kernel checks, tree check, warm-up and Triton's kernels.

    The interpreter takes seconds for each row's sample, so the tree is smaller than the preset's,
    and the budget would rightly verify none of it.
    """
    questions = read_prompts(DEFAULT_PROMPTS)[1:3]
    base = {"dtype": "float32", "max_model_len": 256, "kv_cache_memory_bytes": 64 << 20}
    with engine(SMOL, base=base) as e:
        expected = e.llm.chat(questions, greedy(6, logprobs=None), use_tqdm=False)
    flags = (
        "--max-num-seqs",
        "1",
        "--no-async-scheduling",
        "--kv-cache-memory-bytes",
        str(64 << 20),
    )
    gpu_path = {"DFLASH_PLUGIN_CPU_PATH": "gpu", "DFLASH_PLUGIN_CPU_KERNELS": "interpret"}
    options = {"preset": "full", "tree_nodes": 5, "budget": "fixed"}
    with serve(SMOL, dflash(BUNDLED, options, 7), *flags, is_cold=True, **gpu_path) as server:
        counter = StepCounter(server)
        for wanted in expected:
            answer = complete(server, wanted.prompt_token_ids, 6)
            assert answer.outputs[0].token_ids == list(wanted.outputs[0].token_ids)
        assert counter.tokens_per_step() > 1.5
        assert "tree_nodes=5, lookup=true, budget=fixed" in server.log
        assert "has checked trees" in server.log and "failed its check" not in server.log


@pytest.mark.gpu
def test_a_published_pair_keeps_its_acceptance_length():
    """This draft is published at over 6 tokens per step on arithmetic; a broken one gives 1."""
    from vllm import SamplingParams

    speculative = dflash("z-lab/Qwen3-8B-DFlash-b16", depth=15)
    questions = [
        f"A crate holds {n} pears. How many are in {n + 5} crates? Reason step by step."
        for n in range(12, 28)
    ]
    with engine("Qwen/Qwen3-8B", speculative, base={"max_model_len": 2048}) as e:
        assert e.said("dflash-plugin active") and not e.said("failed its check")
        outputs = e.llm.chat(
            [[{"role": "user", "content": question}] for question in questions],
            SamplingParams(temperature=0, max_tokens=256),
            chat_template_kwargs={"enable_thinking": False},
        )
        assert e.tokens_per_step(outputs) >= 4
