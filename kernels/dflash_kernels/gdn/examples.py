"""Valid random arguments for the kernels of a Gated DeltaNet layer.

Of a `Shape`, `kv_heads` counts the key heads, and `group` the value heads for each.
"""

import itertools

import torch

from dflash_kernels.examples import Arguments, Examples, Shape
from dflash_kernels.gdn.commit_states import Accepted
from dflash_kernels.gdn.records import GDNCaches, Records, TreeRows
from dflash_kernels.gdn.tree_delta import Gating


class GDNExamples(Examples):
    def __init__(self, shape: Shape, seed: int, device: str | torch.device) -> None:
        super().__init__(shape, seed, device)
        self.tree_len = shape.nodes + 1
        self.heads = shape.kv_heads * shape.group
        self.value_size = shape.head_size + self._vary(0, 8, 56)
        self.channels = 2 * shape.kv_heads * shape.head_size + self.heads * self.value_size
        self.kernel_size = self._vary(4, 4, 2, 6)
        self.num_states = 2 * shape.requests + 1
        # A longer request is a prompt, which these kernels leave alone.
        self.counts[0] = min(self.counts[0], self.tree_len)
        self._random.shuffle(self.counts)
        self.firsts = [0, *itertools.accumulate(self.counts)]
        self.tokens = self.firsts[-1]
        self.requests = [i for i, count in enumerate(self.counts) if count <= self.tree_len]
        self.starts = [0, *itertools.accumulate(self.counts[i] for i in self.requests)]
        is_short = len(self.requests) > 1 and self._vary(False, False, True)
        self.capacity = self.starts[-1] - 1 if is_short else self.starts[-1] + 1

    def _trees(self) -> TreeRows:
        tree_mask = torch.eye(self.tree_len, dtype=torch.uint8).repeat(len(self.counts), 1, 1)
        for mask, parents in zip(tree_mask, self.parents.tolist(), strict=False):
            for node, parent in enumerate(self._vary(parents, parents, range(len(parents)))):
                mask[node + 1] |= mask[parent]
        masks = [
            mask[torch.arange(count) % self.tree_len]
            for mask, count in zip(tree_mask, self.counts, strict=True)
        ]
        rows = [row for i in self.requests for row in range(*self.firsts[i : i + 2])]
        state_indices = self._random.sample(range(1, self.num_states), len(self.requests))
        if len(state_indices) > 2:
            state_indices[1] = self._vary(state_indices[1], 0)
        padding = self._vary(0, 2)
        return TreeRows(
            start_loc=self._ints(self.starts + self.starts[-1:] * padding),
            batch_rows=self._ints(rows),
            state_indices=self._ints(
                [[state_idx, -1] for state_idx in state_indices + [0] * padding]
            )[:, 0],
            tree_mask=torch.cat(masks).to(self.device),
            max_rows=max(self.counts[i] for i in self.requests),
        )

    def _records(self, layers: int) -> Records:
        size = (layers, self.capacity)
        gates = self._floats(*size, 2, self.heads).sigmoid()
        gates[:, :, 0] = -gates[:, :, 0].square()
        return Records(
            inputs=self._normal(*size, self.channels),
            keys=self._normal(*size, self.shape.kv_heads, self.shape.head_size),
            values=4 * self._normal(*size, self.heads, self.value_size),
            gates=gates,
        )

    def _queries(self) -> torch.Tensor:
        return self._normal(self.capacity, self.shape.kv_heads, self.shape.head_size)

    def _windows(self, layers: int) -> list[torch.Tensor]:
        """In either of vLLM's layouts, and with room to spare."""
        windows = self._normal(layers, self.num_states, self.kernel_size + 1, self.channels)
        windows = self._vary(windows, windows.mT.contiguous().mT)
        return list(windows[:, :, : self.kernel_size - 1])

    def _states(self, layers: int) -> list[torch.Tensor]:
        size = (layers, self.num_states, self.heads + 1, self.value_size, self.shape.head_size)
        states = 4 * self._normal(*size, dtype=self._vary(torch.float32, self.shape.dtype))
        return list(states[:, :, : self.heads])

    def tree_conv(self) -> Arguments:
        return dict(
            queries=self._queries(),
            records=self._records(1).of_layer(0),
            x=self._normal(self.tokens, self.channels + 16)[:, : self.channels],
            weight=self._normal(self.channels, self.kernel_size),
            windows=self._windows(1)[0],
            trees=self._trees(),
        )

    def tree_delta(self) -> Arguments:
        a, b = self._normal(self.tokens, 2 * self.heads).chunk(2, 1)
        a_log = self._floats(self.heads) - 2
        return dict(
            out=self._normal(self.tokens, self.heads, self.value_size),
            records=self._records(1).of_layer(0),
            queries=self._queries(),
            gating=Gating(a, b, a_log, self._normal(self.heads), self._vary(1.0, 2.0)),
            states=self._states(1)[0],
            trees=self._trees(),
        )

    def _state_slots(self, kv_block_size: int) -> torch.Tensor:
        """Two groups, in which a request's rows run from one block into the next."""
        kv_blocks = [
            self._random.sample(range(1, self.num_states), self.num_states - 1) for _ in "ab"
        ]
        slot_mapping: list[list[int]] = [[], []]
        for request, count in enumerate(self.counts):
            root = self._vary(kv_block_size - 3, kv_block_size - 1, kv_block_size - 2, 0)
            for group, table in zip(slot_mapping, kv_blocks, strict=True):
                places = (divmod(root + row, kv_block_size) for row in range(count))
                group += [
                    table[2 * request + kv_block] * kv_block_size + place
                    for kv_block, place in places
                ]
        return self._ints(slot_mapping).long()

    def commit_states(self) -> Arguments:
        layers = self.shape.layers
        kv_block_size = max(self.shape.kv_block_size, self.tree_len + 2)
        num_sampled, paths = self._accepted()
        groups = [layer % 2 for layer in range(layers)]
        return dict(
            caches=GDNCaches(self._windows(layers), self._states(layers), groups),
            records=self._records(layers),
            accepted=Accepted(
                start_loc=self._ints(self.starts),
                requests=self._ints(self.requests),
                query_start_loc=self._ints(self.firsts),
                idx_mapping=self.idx_mapping,
                num_sampled=num_sampled,
                paths=paths,
            ),
            slot_mapping=self._state_slots(kv_block_size),
            kv_block_size=kv_block_size,
        )
