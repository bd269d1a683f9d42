"""The native version of each of our kernels equals its reference."""

import pytest
import torch

from dflash_plugin.cpu.native.ahead import compile_all
from dflash_plugin.cpu.native.ops.registry import COMPILED_LOOPS, NATIVE_OPS
from dflash_plugin.cpu.native.ops.shortlist import PackedShortlist
from dflash_plugin.engine.propose.shortlist import Shortlist
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.pairs import tiny_pair, weak_draft
from harness.tiny_models import prompts
from tests.support.kernels import assert_equals_reference


@pytest.mark.parametrize("op", NATIVE_OPS, ids=repr)
def test_native_equals_reference_on_odd_shapes(op):
    assert_equals_reference(op, NATIVE_OPS[op], "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_packed_shortlist_follows_the_gathered_one(dtype):
    torch.manual_seed(0)
    head, hidden = torch.randn(3001, 36).to(dtype), torch.randn(7, 36).to(dtype)
    packed, gathered = (kind(head, 3000, 3001, 9000) for kind in (PackedShortlist, Shortlist))
    for tokens in torch.randint(9500, (10, 300), dtype=torch.int32):
        packed.admit(tokens)
        for token in tokens:  # Of two that share a place, the later stays.
            gathered.admit(token[None])
    assert torch.equal(packed.vocab_idx, gathered.vocab_idx) and packed.vocab_idx.max() > 2000
    expected = hidden.float() @ head[packed.vocab_idx].float().T
    error = 4e-3 if dtype == torch.bfloat16 else 1e-4  # Fixed point's; the logits reach 25.
    torch.testing.assert_close(packed.logits(hidden), expected, atol=error, rtol=1e-4)


@pytest.mark.parametrize("options", [TREES, PLAIN], ids=["trees", "chains"])
def test_serving_compiles_no_reference(options):
    """Start-up compiles them for the examples' dtypes, which must be the engine's."""
    compile_all.cache_clear()
    for compiled in COMPILED_LOOPS.values():
        compiled.entries.clear()
    compile_all()
    ahead = {op: len(compiled.entries) for op, compiled in COMPILED_LOOPS.items()}
    settings = [greedy(9), greedy(9, presence_penalty=1, bad_words=["ab"], temperature=1)]
    with engine(tiny_pair("dense").target, dflash(weak_draft("dense"), options)) as e:
        e.generate(prompts(5, 9), settings)
    assert len(ahead) == 22
    assert {op: len(compiled.entries) for op, compiled in COMPILED_LOOPS.items()} == ahead
