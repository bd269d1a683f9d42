"""Blocks, chunks and batches, on an attention-only and a hybrid target, with chains and trees."""

import math
from contextlib import contextmanager

import pytest
import torch

from harness import checkpoints
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, MASK, MAX_LENGTH, prompts

KV_BLOCK_SIZE = 16
CASES = {
    "chain": ("dense", PLAIN),
    "rows": ("dense", PLAIN | {"block_layout": "rows"}),
    "tree": ("dense", TREES),
    "auto": ("window", {}),
    "hybrid": ("hybrid", PLAIN),
    "hybrid_auto": ("hybrid", {}),
}


class Case:
    def __init__(self, family, options):
        self.pair, self.options = tiny_pair(family), options
        self.oracle = AuthorsOracle(self.pair.text_model, self.pair.draft)

    @contextmanager
    def engine(self, **arguments):
        with engine(
            self.pair.target, dflash(self.pair.draft, self.options), **arguments
        ) as self.running:
            assert self.running.said("dflash-plugin active")
            yield self.running

    def assert_right(self, outputs, limit=math.inf):
        for output in outputs:
            assert_greedy(self.pair.text_model, output)
            if self.options.get("lookup") is False:
                assert_proposals(self.oracle, output, self.running.proposals(output), limit)


@pytest.fixture(params=CASES)
def case(request):
    return Case(*CASES[request.param])


def draft_caches(e):
    return [attention.attn.kv_cache for attention in e.runner.speculator.model.attentions]


def watch_draft_writes(e):
    """For each draft pass: the batch, and the positions that it wrote for each request."""
    speculator, passes = e.runner.speculator, []
    propose = speculator.propose

    def watched(batch, *args, **kwargs):
        before = draft_caches(e)[0].clone()
        tokens = propose(batch, *args, **kwargs)
        changed = (before.view(torch.int32) != draft_caches(e)[0].view(torch.int32)).any(3).any(1)
        (group,), tables, size = (
            speculator.source.layout.group_blocks,
            e.runner.block_tables,
            changed.shape[1],
        )
        written = []
        for row, state in enumerate(batch.idx_mapping.tolist()):
            kv_blocks = tables.input_block_tables[group][
                row, : tables.num_blocks.np[group, state]
            ].long()
            written.append(changed[kv_blocks].flatten().nonzero().flatten().tolist())
            changed[kv_blocks[kv_blocks > 0]] = False
        assert not changed.any(), "a block that no request in the batch owns was written"
        passes.append((batch.seq_lens.tolist(), batch.prefill_len_np.tolist(), written, size))
        return tokens

    speculator.propose = watched
    return passes


def test_chunked_prefill_stores_context_and_no_block(case):
    with case.engine(max_num_batched_tokens=24, max_num_seqs=2, enable_prefix_caching=False) as e:
        assert e.core.vllm_config.scheduler_config.enable_chunked_prefill
        passes = watch_draft_writes(e)
        outputs = e.generate(prompts(100, 2 * KV_BLOCK_SIZE, 70), greedy(20))
        case.assert_right(outputs)
        mid_prompt = [
            [end < prompt for end, prompt in zip(*step[:2], strict=True)] for step in passes
        ]
        assert any(map(all, mid_prompt)) and any(any(rows) and not all(rows) for rows in mid_prompt)
        for ends, prefill_len, written, _ in passes:
            for end, prompt_len, positions in zip(ends, prefill_len, written, strict=True):
                assert end >= prompt_len or max(positions) == end - 1


def test_the_whole_block_lies_in_reserved_blocks(case):
    """Prompts of every length put the block, and each accepted run, at every place in a block."""
    with case.engine() as e:
        watch_draft_writes(e)
        layout, fill = e.runner.speculator.source.layout, e.runner.speculator.source.layout.fill

        def checked_fill(members, requests, *args):
            fill(members, requests, *args)
            slot_mapping = next(iter(layout.slot_mappings(requests).values())).view(requests, -1)
            assert (
                slot_mapping[e.runner.speculator.source.block.draft_idx_mapping[:requests] >= 0]
                >= KV_BLOCK_SIZE
            ).all()

        layout.fill = checked_fill
        case.assert_right(e.generate(prompts(*range(1, KV_BLOCK_SIZE + 2 * DEPTH + 3)), greedy(12)))
        assert not draft_caches(e)[0][0].any()


@pytest.mark.parametrize("last_chunk", [1, DEPTH + 1, TREES["tree_nodes"] + 1])
def test_a_last_chunk_is_not_taken_for_a_verify_batch(case, last_chunk):
    with case.engine(long_prefill_token_threshold=KV_BLOCK_SIZE) as e:
        case.assert_right(
            e.generate(
                prompts(5, 2 * KV_BLOCK_SIZE + last_chunk, 3 * KV_BLOCK_SIZE + last_chunk),
                greedy(16),
            )
        )


def test_a_cache_hit_changes_neither_shared_blocks_nor_proposals(case):
    with case.engine() as e:
        (shared,) = prompts(12 * KV_BLOCK_SIZE, seed=5)
        case.assert_right(e.generate([shared + shared[:3], shared], greedy(8)))
        passes = watch_draft_writes(e)
        outputs = e.generate(
            [shared + shared[:3], shared + shared[5:6], shared + shared[20:30]], greedy(20)
        )
        case.assert_right(outputs)
        hit = min(output.num_cached_tokens for output in outputs)
        assert hit >= 4 * KV_BLOCK_SIZE
        assert (
            min(position for step in passes for written in step[2] for position in written) >= hit
        )


def test_running_into_max_model_len_beside_another_request(case):
    with case.engine() as e:
        watch_draft_writes(e)
        outputs = e.generate(prompts(MAX_LENGTH - 23, 9, MAX_LENGTH - 2), greedy(60))
        assert [len(o.outputs[0].token_ids) for o in outputs] == [23, 60, 2]
        assert {o.outputs[0].finish_reason for o in outputs} == {"length"}
        case.assert_right(outputs, limit=MAX_LENGTH)


def test_preemption_and_resumption(case):
    kv_blocks = {"dense": 14, "window": 30, "hybrid": 44}[case.pair.target.name]
    if case.pair.target.name == "hybrid" and case.options != PLAIN:
        kv_blocks = 24  # It keeps one state for each request.
    with case.engine(num_gpu_blocks_override=kv_blocks, max_model_len=128) as e:
        case.assert_right(e.generate(prompts(20, 21, 22, 23), greedy(90)))
        assert e.metric("num_preemptions") > 0


@pytest.mark.parametrize("is_async", [True, False])
def test_aborts_slot_reuse_and_staggered_arrivals(case, is_async):
    with case.engine(max_num_seqs=3, async_scheduling=is_async) as e:
        assert (type(e.core.scheduler).__name__ == "AsyncScheduler") == is_async
        llm, waiting, finished, step = (
            e.llm.llm_engine,
            list(enumerate(prompts(*range(4, 40, 4)))),
            [],
            0,
        )
        while waiting or llm.has_unfinished_requests():
            if waiting and step % 3 == 0:
                number, prompt = waiting.pop(0)
                tokens = 200 if number in (1, 4) else 30  # These must last until their abort.
                llm.add_request(str(number), {"prompt_token_ids": prompt}, greedy(tokens))
            if step in (5, 14):
                llm.abort_request(["1" if step == 5 else "4"])
            finished += [output for output in llm.step() if output.finished]
            step += 1
        assert {output.request_id for output in finished} == set("0235678")
        case.assert_right(finished)


def test_the_mask_id_in_a_prompt(case):
    with case.engine() as e:
        case.assert_right(e.generate([[MASK, *prompts(9)[0], MASK, MASK]], greedy(12)))


def test_other_methods_are_untouched(tmp_path):
    pair = tiny_pair("dense")
    config, tensors = checkpoints.load(pair.draft)
    eagle = config | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "eagle_aux_hidden_state_layer_ids": [1, 2, 3],
    }
    del eagle["dflash_config"], eagle["layer_types"], eagle["is_causal"]
    methods = {
        "NgramGPUSpeculator": {"method": "ngram", "prompt_lookup_max": 3},
        "EagleSpeculator": {
            "method": "eagle3",
            "model": str(checkpoints.save(tmp_path / "eagle", eagle, tensors)),
            "draft_load_config": {"load_format": "dummy"},
        },
    }
    for name, settings in methods.items():
        with engine(pair.target, settings | {"num_speculative_tokens": 3}) as e:
            assert (type(e.runner).__name__, type(e.runner.speculator).__name__) == (
                "GPUModelRunner",
                name,
            )
            assert not e.said("dflash-plugin active")
            assert_greedy(pair.target, e.generate(prompts(10), greedy(6))[0])
