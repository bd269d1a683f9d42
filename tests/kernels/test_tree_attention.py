"""How tree attention shares out its work, watched on the interpreter."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import triton

from dflash_kernels import device
from dflash_kernels.attention import tree_attention as module
from dflash_kernels.attention.tree_attention import tree_attention
from dflash_kernels.checks import compare, example
from dflash_kernels.examples import Shape
from harness.compiling import CARDS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = Shape(kv_heads=1, dtype=torch.float16)  # Otherwise, Qwen3-8B's.
interpreted = pytest.mark.skipif(DEVICE == "cuda", reason="watches the interpreter")


def assert_right(arguments):
    expected = arguments | {"out": arguments["out"].clone()}
    tree_attention.reference(**expected)
    tree_attention.triton(**arguments)
    torch.testing.assert_close(arguments["out"], expected["out"], atol=5e-3, rtol=5e-3)


@interpreted
@pytest.mark.parametrize("has_prompt", [False, True])
def test_a_long_request_in_a_large_batch_is_split_evenly_and_read_once(has_prompt, monkeypatch):
    from triton.runtime.interpreter import interpreter_builder

    programs, contexts = 16, [10, 10, 4000, *[10] * 9]
    arguments = example(tree_attention, replace(SHAPE, requests=12, context=4000), 0, DEVICE)
    arguments["seq_lens"].copy_(torch.tensor(contexts) + 32)
    if has_prompt:  # The last two requests become one with twice a tree's rows.
        arguments["query_start_loc"][-2] = arguments["query_start_loc"][-1]
        arguments["seq_lens"][-2:] = torch.tensor([64, 0])
        contexts = contexts[:-2]
    reads, load_block = [], module.load_block

    def noted(cache, kv_block_stride, token_stride, kv_blocks, index, exists, **sizes):
        keys = index.handle.data[exists.handle.data].tolist()
        reads.extend(
            (interpreter_builder.grid_idx, int(kv_blocks.handle.data[0]), key) for key in keys
        )
        return load_block(cache, kv_block_stride, token_stride, kv_blocks, index, exists, **sizes)

    monkeypatch.setattr(module, "load_block", noted)
    monkeypatch.setattr(
        device, "limits", lambda _: CARDS["H100"]._replace(multiprocessors=programs)
    )
    assert_right(arguments)
    total = sum(contexts) + 32 * len(contexts)
    assert len(reads) == len({(request, key) for _, request, key in reads}) == total
    assert max(Counter(program for program, *_ in reads).values()) < 1.5 * total / programs


@interpreted
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_products_are_the_gpus_own(dtype, monkeypatch):
    """Only bfloat16, which the interpreter cannot multiply, is widened first."""
    operands, accumulate = set(), module.accumulate

    def noted(top, total, mixed, q, keys, values, seen, *others):
        operands.add(q[0].dtype)
        return accumulate(top, total, mixed, q, keys, values, seen, *others)

    monkeypatch.setattr(module, "accumulate", noted)
    compare(
        tree_attention, tree_attention.triton, replace(SHAPE, context=99, dtype=dtype), 0, DEVICE
    )
    assert operands == {getattr(triton.language, str(dtype).removeprefix("torch."))}


def test_stale_slots_and_other_requests_may_hold_nan():
    arguments = example(tree_attention, replace(SHAPE, requests=2, context=300), 0, DEVICE)
    arguments["seq_lens"][0] = 100
    cache, kv_blocks = arguments["cache"], arguments["block_table"].long()
    cache[0] = cache[kv_blocks[0, 7:]] = cache[kv_blocks[1]] = torch.nan
    cache[kv_blocks[0, 6], :, 100 % SHAPE.kv_block_size :] = torch.nan
    tree_attention.triton(**arguments)
    assert arguments["out"][:32].isfinite().all() and arguments["out"][32:].isnan().all()
