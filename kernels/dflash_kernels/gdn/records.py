"""What the three kernels of a Gated DeltaNet layer share.

Verifying a tree writes no state. `tree_conv` and `tree_delta` leave a record of each row, and
`commit_states` replays the accepted ones. A row's channels are its queries, keys, then values.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

NORM_EPS = 1e-6
MIN_TILE = 16
# The alignment of these varies from step to step, and must not make a serving engine compile.
PER_STEP = ("start_loc", "batch_rows", "state_indices", "state_indices_stride")


class TreeRows(NamedTuple):
    """The trees of a step. Their records lie end to end, whatever else is in the batch."""

    start_loc: torch.Tensor  # [trees + 1]: in the records. Padding has no rows.
    batch_rows: torch.Tensor  # [records]: each one's row in the batch
    state_indices: torch.Tensor  # [trees], with any stride: where the state is, or 0 in a dummy
    tree_mask: torch.Tensor  # [tokens, rows of a tree]: a row itself and its ancestors
    max_rows: int

    @property
    def tile(self) -> int:
        return max(triton.next_power_of_2(self.max_rows), MIN_TILE)

    def with_tile_for(self, rows: int) -> "TreeRows":
        """A larger tile gives the same results."""
        return self._replace(max_rows=max(rows, self.max_rows))

    def arguments(self) -> dict[str, torch.Tensor | int]:
        """For a Triton kernel that verifies."""
        tensors = {name: x for name, x in self._asdict().items() if name != "max_rows"}
        sizes = {"TREE_LEN": self.tree_mask.shape[1], "ROWS": self.tile}
        return tensors | sizes | {"state_indices_stride": self.state_indices.stride(0)}


class Records(NamedTuple):
    """Contiguous. For all layers, each tensor has one more dimension in front."""

    inputs: torch.Tensor  # [capacity, channels]: before the convolution
    keys: torch.Tensor  # [capacity, key heads, key size]: not yet of unit length
    values: torch.Tensor  # [capacity, heads, value size]
    gates: torch.Tensor  # [capacity, 2, heads], float32: the log of the decay, and the rate

    @classmethod
    def allocate(
        cls,
        layers: int,
        capacity: int,
        keys: tuple[int, int],
        values: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device | str,
    ) -> "Records":
        """`keys` and `values` are the heads and the size of each."""
        channels = 2 * math.prod(keys) + math.prod(values)
        return cls(
            inputs=torch.empty(layers, capacity, channels, dtype=dtype, device=device),
            keys=torch.empty(layers, capacity, *keys, dtype=dtype, device=device),
            values=torch.empty(layers, capacity, *values, dtype=dtype, device=device),
            gates=torch.empty(layers, capacity, 2, values[0], dtype=torch.float32, device=device),
        )

    def of_layer(self, layer: int) -> "Records":
        return Records(*(tensor[layer] for tensor in self))


class GDNCaches:
    """The caches of layers that are all alike, so that one launch can reach them all.

    A window is [states, past inputs, channels], oldest first, with any strides. A state is
    [states, heads, value size, key size], and each is contiguous. `groups[i]` is the row of the
    slot mappings that layer i uses. A row of `table` holds how many elements a layer's windows and
    states lie from the first layer's, and then its group.
    """

    def __init__(
        self, windows: Sequence[torch.Tensor], states: Sequence[torch.Tensor], groups: Sequence[int]
    ) -> None:
        self.windows = list(windows)
        self.states = list(states)
        self.groups = list(groups)
        state_offsets = _offsets(states)
        self.alignment = math.gcd(16, *state_offsets)
        rows = list(zip(_offsets(windows), state_offsets, groups, strict=True))
        self.table = torch.tensor(rows, dtype=torch.int64, device=states[0].device)


def _offsets(tensors: Sequence[torch.Tensor]) -> list[int]:
    first = tensors[0]
    assert all(x.stride() == first.stride() and x.dtype == first.dtype for x in tensors)
    return [(x.data_ptr() - first.data_ptr()) // first.itemsize for x in tensors]


class Tree(NamedTuple):
    """One tree, on the host, for the references."""

    start: int  # In the records.
    first: int  # In the batch.
    state_idx: int  # 0 if it has no state, or its records do not fit.
    paths: list[list[int]]  # For each row, the rows from the root to itself.


def each_tree(trees: TreeRows, capacity: int) -> Iterator[Tree]:
    for index, state_idx in enumerate(trees.state_indices.tolist()):
        start, end = trees.start_loc[index : index + 2].tolist()
        if start < end:
            first = int(trees.batch_rows[start])
            masks = trees.tree_mask[first : first + end - start]
            paths = [mask[: row + 1].nonzero().flatten().tolist() for row, mask in enumerate(masks)]
            yield Tree(start, first, state_idx if end <= capacity else 0, paths)


def unit_length(x: torch.Tensor) -> torch.Tensor:
    return x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt()


def next_state(state: torch.Tensor, records: Records, row: int) -> torch.Tensor:
    """One step of the gated delta rule, in the state's own precision."""
    key = unit_length(records.keys[row].to(state.dtype))
    key = key.repeat_interleave(len(state) // len(key), 0)[:, None, :]
    log_decay, rate = records.gates[row, :, :, None, None].to(state.dtype)
    state = state * log_decay.exp()
    surprise = records.values[row, :, :, None] - (state * key).sum(-1, keepdim=True)
    return state + rate * surprise * key


@triton.jit
def load_ancestry(tree_mask, first, count, TREE_LEN: tl.constexpr, ROWS: tl.constexpr):
    """[row, column]: whether the column is the row or its ancestor. Padding rows have none."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    inside = (row < count) & (column <= row)
    return tl.load(tree_mask + (first + row) * TREE_LEN + column, inside, 0) != 0
