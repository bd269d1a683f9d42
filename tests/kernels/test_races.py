"""No kernel has a race, or touches memory outside its tensors, on its examples."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import dflash_kernels
from dflash_kernels import checks
from dflash_kernels.examples import Shape
from tests.support.races import find_races

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="watches the interpreter")
SOURCES = {
    path.stem: path.read_text() for path in Path(dflash_kernels.__file__).parent.rglob("*.py")
}


def races_of(op, honours_barriers=True):
    """It must also give its reference's results."""

    def watched(**arguments):
        tensors = [tensor for _, tensor in checks.tensors_of(arguments)]
        with find_races(tensors, honours_barriers) as races:
            op.triton(**arguments)
        found.extend(races)

    odd, *others = checks.start_up_shapes(op, torch.float32, fp8=False)
    others = [replace(shape, layers=1, kv_heads=1) for shape in others]  # Each is like the next.
    lattice = replace(odd, nodes=31, depth=7, candidates=16)  # Several programs share a request.
    for seed, shape in enumerate([*map(Shape.small, range(8)), odd, *others, lattice, lattice]):
        found = []
        checks.compare(op, watched, shape, seed, "cpu")
        yield from found


@pytest.mark.parametrize("op", checks.ALL_OPS, ids=repr)
def test_no_kernel_has_a_race(op):
    assert set(races_of(op)) == set()


@pytest.mark.parametrize(
    "op", [op for op in checks.ALL_OPS if "debug_barrier" in SOURCES[op.name]], ids=repr
)
def test_each_barrier_is_missed_when_it_is_taken_away(op):
    assert any(races_of(op, honours_barriers=False))


def test_a_new_kernel_cannot_stay_out_of_the_checks():
    def makes_an_op(node):
        return isinstance(node, ast.Call) and ast.unparse(node.func) in ("Op", "HostOp")

    defined = {
        name for name, text in SOURCES.items() if any(map(makes_an_op, ast.walk(ast.parse(text))))
    }
    assert defined == {op.name for op in checks.ALL_OPS}


@triton.jit
def _planted(x, CASE: tl.constexpr):
    lane, own = tl.arange(0, 128), x + 256 * tl.program_id(0)
    if CASE == "reverses in place":
        tl.store(own + lane, tl.load(own + 127 - lane))
    if CASE == "reads back another lane's store":
        tl.store(own + lane, -lane - 1)
        tl.store(own + 128 + lane, tl.load(own + (lane + 1) % 128))
    if CASE == "reads what the last program wrote":
        tl.store(own + 128 + lane, tl.load(x + 128 + lane) + 1)
    if CASE == "two programs write one place":
        tl.store(x + lane, -tl.program_id(0) - 1)
    if CASE == "two lanes write one place":
        tl.store(own + lane % 64, -lane - 1)
    if CASE == "every warp adds to a scalar":
        tl.store(own, tl.load(own) + 1)
    if CASE == "reads a sum that is not finished":
        tl.atomic_add(x, 1)
        tl.store(own + 1, tl.load(x))
    if CASE == "sound: reverses after a barrier":
        reverse = tl.load(own + 127 - lane)
        tl.debug_barrier()
        tl.store(own + lane, reverse)
    if CASE == "sound: one warp adds in place":
        tl.store(own + lane, tl.load(own + lane) + 1)
    if CASE == "sound: atomic sums":
        tl.atomic_add(x + lane % 2, 1)
    if CASE == "sound: two programs write one value":
        tl.store(x + lane, -1)
    if CASE == "reads past the end":
        tl.store(own + lane, tl.load(own + 129 + lane))


@pytest.mark.parametrize(
    "case",
    [
        "reverses in place",
        "reads back another lane's store",
        "reads what the last program wrote",
        "two programs write one place",
        "two lanes write one place",
        "every warp adds to a scalar",
        "reads a sum that is not finished",
        "sound: reverses after a barrier",
        "sound: one warp adds in place",
        "sound: atomic sums",
        "sound: two programs write one value",
    ],
)
def test_the_checker_tells_planted_races_from_sound_kernels(case):
    with find_races() as races:
        _planted[(2,)](
            torch.arange(512, dtype=torch.int32), case, num_warps=1 if "one warp" in case else 4
        )
    assert bool(races) != case.startswith("sound")


def test_the_checker_sees_an_access_outside_the_tensors():
    with pytest.raises(Exception, match="a load outside every tensor"), find_races():
        _planted[(2,)](torch.arange(512, dtype=torch.int32), "reads past the end")
