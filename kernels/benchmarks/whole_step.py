"""One decoding step of a Qwen3-like target and its draft, on random weights, at batch 1.

Plain and chain steps use PyTorch's flash attention over a contiguous cache. Norms and activations
are PyTorch's own, unfused, in every variant.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from timing import DEVICE
from torch.nn.attention.bias import causal_lower_right

from dflash_kernels import checks
from dflash_kernels.examples import Shape


def flash_attention(shape: Shape, rows: int) -> Callable[[], torch.Tensor]:
    """Causal attention for `rows` new rows after the context."""
    length, options = shape.context + rows, {"device": DEVICE, "dtype": shape.dtype}
    query = torch.randn(1, shape.kv_heads * shape.group, rows, shape.head_size, **options)
    keys, values = torch.randn(2, 1, shape.kv_heads, length, shape.head_size, **options)
    mask = causal_lower_right(rows, length)
    return partial(F.scaled_dot_product_attention, query, keys, values, mask, enable_gqa=True)


class Steps:
    def __init__(self, shape: Shape) -> None:
        self.shape, hidden, keys = shape, shape.hidden, 2 * shape.kv_heads * shape.head_size
        self.queries = shape.kv_heads * shape.group * shape.head_size
        sizes = [
            (self.queries + keys, hidden),
            (hidden, self.queries),
            (6 * hidden, hidden),
            (hidden, 3 * hidden),
        ]
        self.layers = [
            [self.weight(*size) for size in sizes] for _ in range(shape.layers + shape.draft_layers)
        ]
        self.head = self.weight(shape.vocabulary, hidden)
        self.context = [
            self.weight(hidden, shape.draft_layers * hidden),
            self.weight(shape.draft_layers * keys, hidden),
        ]

    def weight(self, *size: int) -> torch.Tensor:
        return torch.randn(size, device=DEVICE, dtype=self.shape.dtype) * size[1] ** -0.5

    def _forward(self, layers: list, x: torch.Tensor, attend: Callable[[], object]) -> torch.Tensor:
        for qkv, out, gate_up, down in layers:
            projected = F.linear(F.rms_norm(x, x.shape[1:]), qkv)
            attend()
            x = x + F.linear(projected[:, : self.queries], out)
            gate, up = F.linear(F.rms_norm(x, x.shape[1:]), gate_up).chunk(2, 1)
            x = x + F.linear(F.silu(gate) * up, down)
        return F.linear(x, self.head)

    def _kernels(self, nodes: int) -> dict[str, Callable[[], None]]:
        shape = replace(self.shape, nodes=nodes)
        return {
            op.name: partial(op, **checks.example(op, shape, 0, DEVICE)) for op in checks.ALL_OPS
        }

    def plain(self) -> Callable[[], object]:
        x, attend = self.weight(1, self.shape.hidden), flash_attention(self.shape, 1)
        return lambda: self._forward(self.layers[: self.shape.layers], x, attend).argmax(1)

    def draft_pass(self, is_dflash2: bool) -> Callable[[], object]:
        """With the top-k, which DFlash's trees need as well."""
        s, kernels = self.shape, self._kernels(self.shape.depth)
        x, attend = self.weight(s.depth + 1, s.hidden), flash_attention(s, s.depth + 1)
        deltas = [self.weight(s.hidden // 4, s.hidden) for _ in range(2 * s.draft_layers)]
        gates = self.weight(s.rank, s.hidden)

        def run() -> None:
            self._forward(self.layers[s.layers :], x, attend).topk(s.candidates)
            for projection in deltas if is_dflash2 else ():
                F.linear(x, projection)
                kernels["block_conv"]()
                kernels["block_conv"]()
            if is_dflash2:
                F.linear(x, gates)
                kernels["lattice"]()
                kernels["walk_lattice"]()

        return run

    def speculative(self, is_tree: bool) -> Callable[[], object]:
        s = self.shape
        nodes = s.nodes if is_tree else s.depth
        kernels, x, draft = (
            self._kernels(nodes),
            self.weight(nodes + 1, s.hidden),
            self.draft_pass(False),
        )
        attend = kernels["tree_attention"] if is_tree else flash_attention(s, nodes + 1)
        names = ["walk_tree", "context_inputs", "store_context", "block_inputs"]
        names += ["lay_out_tree", "move_path", "lookup", "build_tree"] * is_tree

        def run() -> None:
            self._forward(self.layers[: s.layers], x, attend).argmax(1)
            F.linear(F.linear(x.repeat(1, s.draft_layers), self.context[0]), self.context[1])
            draft()
            for name in names:
                kernels[name]()

        return run
