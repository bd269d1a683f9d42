"""Native layers, sampling and calibration, against PyTorch and against vLLM's Triton kernels."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_kernels.calibration.calibrate_probs import calibrate_probs
from dflash_kernels.calibration.state import CHAIN, INDEPENDENT, LATTICE, CalibrationState
from dflash_kernels.calibration.update_calibration import update_calibration
from dflash_kernels.matches.branches import Branches
from dflash_kernels.matches.merge_matches import merge_matches
from dflash_plugin.cpu.native import fixed_point, layers, truncation
from dflash_plugin.cpu.native.attention import paged_attention
from dflash_plugin.cpu.native.matmul import PackedLinear
from dflash_plugin.cpu.native.ops.registry import NATIVE_OPS
from dflash_plugin.cpu.native.stand_ins import sampled_drafts, sampling

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


def close(got, wanted):
    tolerance = 1e-4 if got.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(got.float(), wanted.float(), atol=tolerance, rtol=tolerance)


@given(st.integers(1, 30), st.integers(1, 130), st.integers(1, 70), DTYPES)
def test_a_products_rows_are_right_and_independent_of_the_batch(rows, width, depth, dtype):
    torch.manual_seed(rows)
    x, weight, bias = (
        torch.randn(size).to(dtype) for size in ((rows, depth), (width, depth), (width,))
    )
    linear = PackedLinear(weight)
    close(linear(x, None, bias), F.linear(x.float(), weight.float(), bias.float()))
    assert torch.equal(linear(x)[-1:], linear(x[-1:]))


needs_fixed_point = pytest.mark.skipif(not fixed_point.IS_FASTER, reason="floats are as fast here")


@needs_fixed_point
@given(st.integers(1, 30), st.integers(20, 130), st.integers(1, 1600), st.floats(0, 3))
def test_fixed_point_loses_less_than_the_inputs_rounding(rows, width, depth, spread):
    """Channels differ in size by orders of magnitude, as a language model's do."""
    torch.manual_seed(rows)
    sizes = (torch.randn(2, depth) * spread).exp()
    x = torch.randn(rows, depth) * sizes[0]
    weight, bias = (torch.randn(width, depth) * sizes[1] / sizes[0]).bfloat16(), torch.randn(width)
    linear, rounded = fixed_point.pack(weight), x.bfloat16().float()
    assert isinstance(linear, fixed_point.FixedPointLinear)
    error = linear(rounded, None, bias) - bias - rounded.double() @ weight.double().T
    rounding = 2**-9 * (x.square() @ weight.float().square().T).sum(1).sqrt()
    assert (error.norm(dim=1) < 0.3 * rounding + 1e-5).all()
    assert torch.equal(linear(rounded)[-1:], linear(rounded[-1:]))


@needs_fixed_point
@pytest.mark.parametrize("depth", [1, 64, 255, 511, 512, 513, 20_000])
def test_fixed_point_does_not_overflow_and_keeps_a_bad_row_to_itself(depth):
    """Parallel vectors give the largest sums. Padding rows may hold anything."""
    values = torch.tensor([1.0, -1.0, 1.992, -1.992, 1.41, 0, 1e-12, 1e12]).bfloat16()
    x = torch.cat([values, torch.tensor([torch.nan, torch.inf])])[:, None].expand(-1, depth)
    got = fixed_point.pack(values[:6, None].expand(-1, depth))(x)
    wanted = values.float().outer(values[:6].float()) * depth
    torch.testing.assert_close(got[:-2], wanted, atol=0, rtol=1e-5)
    assert not got[-2:].isfinite().any()


@settings(max_examples=30)
@given(st.integers(1, 200), st.integers(1, 70), DTYPES)
def test_norm_and_activation(rows, size, dtype):
    torch.manual_seed(rows)
    x, residual = torch.randn(2, rows, 2 * size).to(dtype)
    weight = torch.randn(2 * size).to(dtype)
    normed, summed = layers.rms_norm(x, weight, 1e-5, residual)
    close(summed, x.float() + residual)
    close(normed, F.rms_norm(x.float() + residual, weight.shape, weight.float(), 1e-5))
    close(layers.silu_and_mul(x), F.silu(x[:, :size].float()) * x[:, size:])


@settings(max_examples=40)
@given(
    st.integers(1, 80),
    st.integers(0, 90),
    st.sampled_from([0, 5, 45]),
    st.booleans(),
    st.sampled_from([1, 3, 10]),
)
def test_attention_without_a_tree(rows, context, window, causal, group):
    torch.manual_seed(rows)
    length, table = rows + context, torch.randperm(22)[None].int()
    cache, query, out = (
        torch.randn(22, 2, 8, 40),
        torch.randn(rows, 2 * group, 20),
        torch.empty(rows, 2 * group, 20),
    )
    paged_attention(
        out=out,
        query=query,
        cache=cache,
        block_table=table,
        starts=torch.tensor([0, rows]),
        seq_lens=torch.tensor([length]),
        scale=0.2,
        window=window,
        causal=causal,
    )
    keys, values = cache[table[0]].transpose(0, 1).flatten(1, 2)[:, :length].chunk(2, -1)
    distance = torch.arange(context, length)[:, None] - torch.arange(length)
    seen = (distance.abs() < (window or length)) & ((distance >= 0) | (not causal))
    wanted = F.scaled_dot_product_attention(
        query.transpose(0, 1), keys, values, seen, scale=0.2, enable_gqa=True
    )
    close(out, wanted.transpose(0, 1))


def vllms(path):
    """vLLM's own function, also once an engine in this process has replaced it."""
    from vllm.triton_utils.dispatcher import _registry
    from vllm.utils.import_utils import resolve_obj_by_qualname

    return _registry[path][0] if path in _registry else resolve_obj_by_qualname(path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with the interpreter")
@pytest.mark.parametrize("vocabulary", [7, 1500])
def test_sampling_and_rejection_equal_the_triton_kernels(vocabulary):
    import vllm.v1.worker.cpu.shm  # noqa: F401

    torch.manual_seed(0)
    logits, states, positions = (
        3 * torch.randn(24, vocabulary),
        torch.arange(24) // 4,
        torch.randint(9999, (24,)),
    )
    logits[::3, ::2] = -torch.inf
    temperatures, seeds = (
        torch.tensor([0, 0.5, 1, 1, 2, 1.0]),
        torch.randint(-(2**63), 2**63 - 1, (6,)),
    )
    for flags in ((False, False), (True, True)):
        arguments = (logits, states, temperatures, seeds, positions, *flags)
        assert torch.equal(
            sampling.gumbel_sample(*arguments),
            vllms("vllm.v1.worker.gpu.sample.gumbel.gumbel_sample")(*arguments),
        )

    drafts = logits.argmax(1).roll(1).int().index_fill(0, torch.tensor([10]), -1)
    rest = (
        drafts,
        torch.arange(0, 25, 4).int(),
        positions,
        torch.arange(6),
        states,
        torch.arange(24).int() % 4,
        temperatures,
        seeds,
        3,
    )
    original = vllms("vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils.rejection_sample")
    cache = SimpleNamespace(
        values=logits.view(6, 4, -1)[:, :3] + torch.randn(6, 3, vocabulary), row_mapping=None
    )
    for kept, as_block in itertools.product((None, cache), (False, True)):
        results = [
            sample(logits, kept, *rest, use_block_verification=as_block)
            for sample in (sampled_drafts.rejection_sample, original)
        ]
        ours, theirs = (
            [row[:n].tolist() for row, n in zip(*result, strict=True)] for result in results
        )
        assert ours == theirs and len(set(map(len, ours))) > 1

    arguments = (logits[:6], torch.tensor([3, -1, 0, 5, 1, 2]), temperatures, seeds, positions[:6])
    caches = torch.zeros(2, 6, 3, vocabulary)
    ours, theirs = (
        sample(*arguments, True, True, kept, torch.tensor(2))
        for sample, kept in zip(
            (sampled_drafts.gumbel_sample, vllms("vllm.v1.worker.gpu.sample.gumbel.gumbel_sample")),
            caches,
            strict=True,
        )
    )
    assert torch.equal(ours, theirs) and torch.equal(*caches) and caches.any()


@settings(max_examples=30)
@given(st.integers(0, 99), st.sampled_from([9, 3000]), st.sampled_from([0.05, 1, 6]))
def test_top_k_and_top_p_equal_a_sort(seed, vocabulary, spread):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    torch.manual_seed(seed)
    logits = spread * torch.randn(5, vocabulary)
    k, p = torch.tensor([1, 5, vocabulary, vocabulary, 8]), torch.tensor([1, 0.7, 0.9, 1, 1])
    assert torch.equal(
        truncation.top_k_top_p(logits.clone(), k, p),
        apply_top_k_top_p_pytorch(logits.clone(), k, p),
    )
    values, columns, totals = torch.empty(5, 4), torch.empty(5, 4).long(), torch.empty(5, 1)
    truncation.rank_logits(values=values, columns=columns, totals=totals, logits=logits)
    assert torch.equal(columns, logits.topk(4).indices) and torch.equal(
        values, logits.gather(1, columns)
    )
    close(totals[:, 0], logits.logsumexp(1))


@pytest.mark.parametrize(
    ("nodes", "depth", "form"),
    [(9, 3, INDEPENDENT), (2, 4, INDEPENDENT), (5, 3, LATTICE), (4, 3, CHAIN)],
)
def test_compiled_calibration_equals_tritons_over_many_steps(nodes, depth, form):
    torch.manual_seed(0)
    text, total_len = torch.randint(3, (5, 300)).int(), torch.ones(5, dtype=torch.int32)
    states = [CalibrationState.allocate(5, nodes, 3, depth, 2, form) for _ in range(2)]
    versions = (lambda op: op.triton, NATIVE_OPS.get)
    for step in range(60):
        idx_mapping = torch.randperm(5)[:4].index_fill(0, torch.tensor([2]), -1)
        drafted = depth * (step % 5 > 0)
        branches, match_lens = (
            Branches.like(text, 4, 3, nodes),
            torch.randint(33, (4, 4)) * (step % 7 > 0),
        )
        matches = torch.randint(3, (4, 4, nodes)).masked_fill(match_lens[..., None] == 0, -1)
        merge_matches.reference(
            branches=branches, ngram_token_ids=matches, match_lens=match_lens, num_own=1
        )
        given = dict(
            ids=torch.rand(4, drafted, 3).argsort(2)[..., :2].contiguous(),
            cond_probs=torch.randn(4, drafted, 1 + (form == LATTICE), 3)
            .softmax(3)[..., :2]
            .contiguous(),
            branches=branches,
            temperatures=torch.tensor([0, 0, 1, 0, 0.5]),
        )
        results = []
        for state, version_of in zip(states, versions, strict=True):
            common = dict(calibration=state, draft_idx_mapping=idx_mapping, total_len=total_len)
            probs = dict(
                calibrated_probs=torch.zeros_like(given["cond_probs"]),
                ngram_probs=torch.zeros(4, 3, nodes),
            )
            version_of(update_calibration)(**common, all_token_ids=text)
            version_of(calibrate_probs)(**probs, **common, **given)
            results.append(probs.values())
        for wanted, got in zip(*results, strict=True):
            close(got[idx_mapping >= 0], wanted[idx_mapping >= 0])
        total_len.add_(torch.randint(1, 4, (5,)).int())
    wanted, got = (state.hit_counts for state in states)
    assert torch.equal(got, wanted) and wanted.any()
