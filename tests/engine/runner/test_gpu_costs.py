"""What a GPU would pay for a step, counted: waits, launches, rows attended and memory."""

from types import SimpleNamespace

import pytest
import torch

from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.gpu_emulation import HostWaits, Launches, PeakMemory, emulate_gpu
from tests.support.graphs import use_graph_stand_in

CASES = {
    "plain": {"preset": "plain"},
    "rows": {"preset": "plain", "block_layout": "rows"},
    "full": {"preset": "full"},
}


@pytest.mark.parametrize("case", CASES)
def test_neither_an_arrival_nor_a_step_waits_for_the_device(case, monkeypatch):
    """On the CPU all tensors are the host's, so this lists those that are so on a GPU as well."""
    emulate_gpu(monkeypatch)
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, CASES[case]), enforce_eager=True) as e:
        del e.runner.speculator.propose  # The test's own record reads every proposal.
        with HostWaits() as waits:
            e.generate(prompts(7, 14, 60), [greedy(10), greedy(10, presence_penalty=1), greedy(4)])
    # The CPU's shortlist is not the GPU's, which the next test runs.
    late_copies = {"start_copy"} if case == "full" else set()
    assert waits.functions == {"BlockLayout._build", "AcceptanceMonitor.poll"} | late_copies


def test_the_gpus_shortlist_does_not_wait_for_the_device():
    from dflash_plugin.engine.propose.shortlist import Shortlist

    shortlist = Shortlist(torch.randn(3000, 8), 0, 3000, 3000)
    before = shortlist.vocab_idx.clone()
    with HostWaits() as waits:
        shortlist.admit(torch.tensor([7, 2999]))
        assert 2999 in shortlist.vocab_idx
        shortlist.reset()
    assert not waits.functions and torch.equal(shortlist.vocab_idx, before)


@pytest.mark.parametrize("case", ["plain", "rows"])
def test_plain_dflash_makes_few_launches_outside_its_graphs(case, monkeypatch):
    emulate_gpu(monkeypatch)
    use_graph_stand_in(monkeypatch)
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, CASES[case])) as e:
        del e.runner.speculator.propose
        for name, prompt in enumerate(prompts(7, 14, 30)):
            e.llm.llm_engine.add_request(
                str(name), {"prompt_token_ids": prompt}, greedy(99, logprobs=None)
            )
        for _ in range(3):
            e.llm.llm_engine.step()
        assert not e.runner.speculator.monitor.has_enough_samples  # It still watches.
        with (launches := Launches()).counting(monkeypatch):
            e.llm.llm_engine.step()
    # The clamp; the walk; the context's inputs; the aux layers; the block's inputs; the hit counts.
    assert launches.names == ["clamp_", "kernel", "kernel", "cat", "kernel", "copy_"]


def test_a_prompt_costs_no_tree_launch_and_a_tree_beside_it_is_attended_once(monkeypatch):
    from dflash_plugin.cpu.layers import attention
    from dflash_plugin.engine.verify.layers.attention import forward as adapter

    calls = []

    def noting(name, attend):
        def noted(**arguments):
            calls.append((name, arguments["seq_lens"].tolist()))
            attend(**arguments)

        return noted

    pair, width = tiny_pair("dense"), TREES["tree_nodes"] + 1
    with engine(pair.target, dflash(pair.draft, TREES), enforce_eager=True) as e:
        original = noting("backend", attention.paged_attention)
        tree = noting("tree", adapter.tree_attention)
        monkeypatch.setattr(attention, "paged_attention", original)
        monkeypatch.setattr(adapter, "tree_attention", tree)
        llm, (first, second) = e.llm.llm_engine, prompts(100, 60)
        llm.add_request("0", {"prompt_token_ids": first}, greedy(20))
        llm.step()
        assert {name for name, _ in calls} == {"backend"}
        calls.clear()
        llm.add_request("1", {"prompt_token_ids": second}, greedy(20))
        outputs = []
        while llm.has_unfinished_requests():
            outputs += [output for output in llm.step() if output.finished]
    (vllm_name, backend_lengths), (tree_name, tree_lengths) = calls[:2]
    assert (vllm_name, backend_lengths) == ("backend", [width, 60])
    assert tree_name == "tree" and tree_lengths[0] > 100
    assert len(outputs) == 2
    for output in outputs:
        assert_greedy(pair.target, output)


@pytest.mark.parametrize("kind", ["shortlist", "full"])
def test_the_heads_peak_memory_at_qwen3_8bs_shapes_and_1024_requests(kind, monkeypatch):
    """On the meta device, with the GPU's launchers. They allocate; their kernels do not."""
    from triton.runtime.interpreter import InterpretedFunction
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    from dflash_kernels.dflash.rank_logits import rank_logits
    from dflash_plugin.engine.propose.dflash.top_k import DraftHead
    from dflash_plugin.engine.propose.shortlist import Shortlist

    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    monkeypatch.setattr(rank_logits, "implementation", rank_logits.triton)
    monkeypatch.setattr(DraftHead, "shortlist_class", Shortlist)
    vocabulary, width, rows = 151936, 4096, 1024 * 15
    lm_head = SimpleNamespace(
        weight=torch.empty(vocabulary, width, dtype=torch.bfloat16, device="meta"),
        params_dtype=torch.bfloat16,
        quant_method=UnquantizedEmbeddingMethod(),
        cpu_linear=torch.nn.functional.linear,
        shard_indices=SimpleNamespace(org_vocab_start_index=0, num_org_elements=vocabulary),
        num_embeddings_per_partition=vocabulary,
        tp_size=1,
    )
    spec = SimpleNamespace(vocab_size=vocabulary, logit_scale=1, softcap=None)
    sizes = {"vocab_size": spec.vocab_size, "head_vocab_size": lambda: spec.vocab_size}
    head = DraftHead(
        SimpleNamespace(lm_head=lm_head, spec=spec, target_ids=None, **sizes), kind, 16
    )
    hidden = torch.empty(rows, width, dtype=torch.bfloat16, device="meta")
    with PeakMemory() as peak:
        ids, _ = head.candidates(hidden, as_log_probs=True)
    assert ids.shape == (rows, 16) and 0.1 < peak.bytes / 2**30 < 0.5


def test_ranking_in_chunks_changes_no_proposal(monkeypatch):
    pair, proposals = tiny_pair("dense"), []
    for chunk_bytes in (1 << 20, 3 * 128 * 4):  # Three rows of the tiny head.
        monkeypatch.setattr("dflash_plugin.engine.propose.dflash.top_k._CHUNK_BYTES", chunk_bytes)
        with engine(pair.target, dflash(pair.draft, PLAIN | {"tree_nodes": 7})) as e:
            proposals.append([e.trees(output) for output in e.generate(prompts(7, 14), greedy(20))])
    assert proposals[0] == proposals[1]


def test_logprobs_follow_the_paths_without_a_second_copy_of_the_logits():
    from dflash_plugin.engine.verify.sampler import gather_in_place

    torch.manual_seed(0)
    logits = torch.randn(1000, 50)
    rows = (torch.arange(1000) + torch.randint(32, (1000,))).clamp(max=999)
    expected = logits[rows]
    with PeakMemory() as peak:
        gather_in_place(logits, rows)
    assert torch.equal(logits, expected) and 0 < peak.bytes < logits.nbytes / 10
