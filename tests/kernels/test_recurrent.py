"""The recurrent kernels against the step-by-step recurrence, where rounding is at its worst.

Heads have Qwen3.6-35B-A3B's sizes. They are independent, so one key head stands for its sixteen.
"""

from dataclasses import replace

import pytest
import torch

from dflash_kernels.checks import example
from dflash_kernels.gdn.commit_states import commit_states
from dflash_kernels.gdn.tree_conv import tree_conv
from dflash_kernels.gdn.tree_delta import tree_delta
from dflash_kernels.shapes import TARGETS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPE = replace(TARGETS["qwen3.6-35b-a3b"].recurrent, kv_heads=1, layers=1, dtype=torch.float32)
# A GPU multiplies in TF32 for a 16-bit model, whose output is rounded more coarsely still.
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 1e-2}


@pytest.fixture(params=["triton", "native"] if DEVICE == "cpu" else ["triton"])
def run(request):
    if request.param == "triton":
        return lambda op, arguments: op.triton(**arguments)
    from dflash_plugin.cpu.native.ops.registry import NATIVE_OPS

    return lambda op, arguments: NATIVE_OPS[op](**arguments)


def relative_error(found, wanted):
    return float((found.double() - wanted.double()).abs().max() / wanted.abs().max())


def make_keys_nearly_equal(keys):
    keys.copy_(keys[..., :1, :, :] + 0.01 * keys)


def hard_case(rows, gates, dtype):
    shape = replace(SHAPE, nodes=max(rows - 1, 1), dtype=dtype)
    arguments = example(tree_delta, shape, rows, DEVICE)
    trees, gating = arguments["trees"], arguments["gating"]
    trees.start_loc[1] = rows
    if rows % 3 == 1:
        trees.tree_mask.fill_(1)  # A chain is the deepest tree.
    make_keys_nearly_equal(arguments["records"].keys)
    gating.b.add_(8)  # Each row all but overwrites the last.
    if gates == "no decay":
        gating.a.fill_(-30)
    else:
        gating.a_log.fill_(5)
        gating.a.copy_(torch.where(gating.a > 1, 3000, gating.a - 12))
        gating.b[::5] = -80
    return arguments


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("gates", ["no decay", "steep beside flat"])
def test_trees_of_any_size_with_nearly_equal_keys_and_extreme_gates(run, gates, dtype):
    for rows in (1, 2, 3, 5, 9, 16, 17, 24, 31, 32, 33, 48, 63, 64):
        found, wanted = (hard_case(rows, gates, dtype) for _ in range(2))
        run(tree_delta, found)
        tree_delta.reference(**wanted)
        assert relative_error(found["out"][:rows], wanted["out"][:rows]) < TOLERANCES[dtype], rows


@pytest.mark.parametrize("nodes", [1, 15, 32, 63])
def test_the_convolution_on_large_trees(run, nodes):
    found, wanted = (example(tree_conv, replace(SHAPE, nodes=nodes), 0, DEVICE) for _ in range(2))
    run(tree_conv, found)
    tree_conv.reference(**wanted)
    for got, right in zip(found["records"], wanted["records"], strict=True):
        assert relative_error(got, right) < 1e-6


def test_the_state_has_not_drifted_after_5000_tokens(run):
    """The reference's state is kept in float64 throughout."""
    shape, length = replace(SHAPE, group=1, nodes=63), 50
    found, wanted = (example(commit_states, shape, 0, DEVICE) for _ in range(2))
    wanted["caches"].states[0] = wanted["caches"].states[0].double()
    generator = torch.Generator(DEVICE).manual_seed(0)
    accepted, records = found["accepted"], found["records"]
    wanted |= {"accepted": accepted, "records": records}
    for arguments in (found, wanted):
        arguments["slot_mapping"].copy_(shape.kv_block_size + torch.arange(64))
    accepted.num_sampled.fill_(length)
    for step in range(5000 // length):
        rows = torch.randperm(63, generator=generator, device=DEVICE)[: length - 1] + 1
        accepted.paths[:, 1:length] = rows.sort().values
        for tensor in records:
            tensor.normal_(generator=generator)
        if step % 2:
            make_keys_nearly_equal(records.keys)
        records.gates[:, :, 0] = -1e-4 * records.gates[:, :, 0].abs()  # It forgets little.
        records.gates[:, :, 1].sigmoid_()
        run(commit_states, found)
        commit_states.reference(**wanted)
    error = relative_error(found["caches"].states[0][1], wanted["caches"].states[0][1])
    print(f"The state is off by {error:.1e} of its largest value.")
    assert error < 1e-5
    assert torch.equal(found["caches"].windows[0], wanted["caches"].windows[0])
