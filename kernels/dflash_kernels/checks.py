"""Holds each kernel to its reference."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from dflash_kernels.attention.merge_tree import merge_tree
from dflash_kernels.attention.move_path import move_path
from dflash_kernels.attention.tree_attention import tree_attention
from dflash_kernels.calibration.calibrate_probs import calibrate_probs
from dflash_kernels.calibration.count_first_token_hits import count_first_token_hits
from dflash_kernels.calibration.update_calibration import update_calibration
from dflash_kernels.dflash.block_conv import block_conv
from dflash_kernels.dflash.block_inputs import block_inputs
from dflash_kernels.dflash.context_inputs import context_inputs
from dflash_kernels.dflash.lattice import lattice
from dflash_kernels.dflash.rank_logits import rank_logits
from dflash_kernels.dflash.shortlist_logits import shortlist_logits
from dflash_kernels.dflash.store_context import store_context
from dflash_kernels.dflash.walk_lattice import walk_lattice
from dflash_kernels.examples import Arguments, Examples, Shape
from dflash_kernels.gdn.commit_states import commit_states
from dflash_kernels.gdn.examples import GDNExamples
from dflash_kernels.gdn.records import GDNCaches
from dflash_kernels.gdn.tree_conv import tree_conv
from dflash_kernels.gdn.tree_delta import tree_delta
from dflash_kernels.logits.end_thinking import end_thinking
from dflash_kernels.logits.examples import PathExamples
from dflash_kernels.logits.forbid_words import forbid_words
from dflash_kernels.logits.penalise_paths import penalise_paths
from dflash_kernels.logits.trace_paths import trace_paths
from dflash_kernels.matches.examples import MatchExamples
from dflash_kernels.matches.index_history import index_history
from dflash_kernels.matches.lookup import lookup
from dflash_kernels.matches.merge_matches import merge_matches
from dflash_kernels.matches.search_history import search_history
from dflash_kernels.matches.search_prediction import search_prediction
from dflash_kernels.noise.choose_token import choose_token
from dflash_kernels.noise.examples import NoiseExamples
from dflash_kernels.noise.share_noise import share_noise
from dflash_kernels.noise.update_noise_scale import update_noise_scale
from dflash_kernels.op import Implementation, Op
from dflash_kernels.paged import PagedCaches
from dflash_kernels.tree.build_tree import build_tree
from dflash_kernels.tree.lay_out_tree import lay_out_tree
from dflash_kernels.tree.move_rows import move_rows
from dflash_kernels.tree.walk_tree import walk_tree

DFLASH_OPS = (context_inputs, store_context, block_inputs, rank_logits, count_first_token_hits)
DFLASH2_OPS = (block_conv, lattice, walk_lattice)
NOISE_OPS = (update_noise_scale, share_noise)
WRAPPED_OPS = (move_rows, rank_logits, choose_token, count_first_token_hits)
TREE_OPS = (
    shortlist_logits,
    lookup,
    search_prediction,
    merge_matches,
    update_calibration,
    calibrate_probs,
    build_tree,
)
HISTORY_OPS = (index_history, search_history)
ATTENTION_OPS = (lay_out_tree, tree_attention, merge_tree, move_path)
GDN_OPS = (tree_conv, tree_delta, commit_states)
PATH_OPS = (trace_paths, penalise_paths, forbid_words, end_thinking)
_SOURCE_OPS = dict.fromkeys(DFLASH_OPS + DFLASH2_OPS + WRAPPED_OPS)
_PROPOSING_OPS = (*_SOURCE_OPS, *NOISE_OPS, *TREE_OPS, *HISTORY_OPS)
ALL_OPS = (walk_tree, *_PROPOSING_OPS, *ATTENTION_OPS, *GDN_OPS, *PATH_OPS)


def example(op: Op, shape: Shape, seed: int, device: str | torch.device) -> Arguments:
    examples: type[Examples] = MatchExamples
    if op in GDN_OPS:
        examples = GDNExamples
    elif op in PATH_OPS:
        examples = PathExamples
    elif op in (*NOISE_OPS, choose_token):
        examples = NoiseExamples
    return getattr(examples(shape, seed, device), op.name)()


def tensors_of(arguments: Arguments) -> Iterator[tuple[str, torch.Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, PagedCaches):
            yield from ((f"{name}[{i}]", cache) for i, cache in enumerate(value.tensors))
        elif isinstance(value, GDNCaches):
            caches = (*value.windows, *value.states)
            yield from ((f"{name}[{i}]", cache) for i, cache in enumerate(caches))
        elif hasattr(value, "_asdict"):
            yield from tensors_of(value._asdict())
        elif isinstance(value, torch.Tensor):
            yield name, value


def compare(
    op: Op, implementation: Implementation, shape: Shape, seed: int, device: str | torch.device
) -> None:
    """Raise AssertionError unless every argument ends as the reference leaves it."""
    actual, expected = (example(op, shape, seed, device) for _ in range(2))
    implementation(**actual)
    op.reference(**expected)
    for (name, got), (_, wanted) in zip(tensors_of(actual), tensors_of(expected), strict=True):
        tolerance = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}.get(
            got.dtype, 0
        )
        torch.testing.assert_close(
            got,
            wanted,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=f"{op}: {name}: {{}}".format,
        )


def start_up_shapes(op: Op, dtype: torch.dtype, fp8: bool) -> list[Shape]:
    """One with odd sizes and edge cases, and one with a real tree's nodes, candidates and heads."""
    odd = replace(Shape.small(1, dtype), candidates=3, fp8=fp8)
    usual = replace(
        odd, requests=2, context=300, nodes=31, candidates=16, group=4, head_size=128, odd=False
    )
    shapes = [odd, replace(usual, mla_heads=16, kv_lora_rank=512)]
    return [*shapes, replace(odd, mla_heads=0)] if op is merge_tree else shapes


def replace_faulty(
    ops: tuple[Op, ...], dtype: torch.dtype, device: torch.device, fp8: bool = False
) -> dict[Op, str]:
    """Switch each kernel that fails on this device to its reference, and say how it failed."""
    faults = {}
    for op in ops:
        try:
            for shape in start_up_shapes(op, dtype, fp8):
                compare(op, op.implementation, shape, 0, device)
        except Exception as error:  # A compiler's errors have no common base class.
            op.implementation = op.reference
            faults[op] = str(error).strip().partition("\n")[0] or type(error).__name__
    return faults
