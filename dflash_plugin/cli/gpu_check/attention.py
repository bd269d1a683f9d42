"""Both routes of tree attention beside FlashAttention, on one paged cache. It needs a GPU.

FlashAttention gets the same rows as a causal chain, and is set up as vLLM sets it up for a graph.
Each takes turns over several layers' caches, so that none finds its keys in L2.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from vllm.config import AttentionConfig
from vllm.v1.attention.backends import fa_utils

from dflash_kernels import checks, device
from dflash_kernels.attention.tilings import Tiling, list_tilings
from dflash_kernels.examples import Arguments, Shape
from dflash_kernels.shapes import TARGETS
from dflash_kernels.timing import replayed

_LOADS = {
    "1 x 1k": [1024],
    "1 x 32k": [32768],
    "8 x 1k": [1024] * 8,
    "8 x 32k": [32768] * 8,
    "32k beside 15 x 256": [32768] + [256] * 15,
}
_TURN_BYTES = 200 << 20  # Four times an H100's L2.
_GPU = torch.device("cuda")
Work = Callable[[], Any]


def _make_layers(shape: Shape, contexts: list[int]) -> list[Arguments]:
    shape = replace(shape, requests=len(contexts), context=max(contexts))
    arguments = checks.example(checks.tree_attention, shape, 0, _GPU)
    arguments["seq_lens"].copy_(torch.tensor(contexts) + shape.nodes + 1)
    read = sum(contexts) * shape.kv_heads * 2 * shape.head_size * arguments["cache"].itemsize
    count = min(_TURN_BYTES // read + 1, shape.layers)
    return [arguments | {"cache": arguments["cache"].clone()} for _ in range(count)]


def _flash_attention(layer: Arguments, seq_lens: torch.Tensor | None = None, **more: Any) -> Work:
    query = layer["query"]
    seq_lens = layer["seq_lens"] if seq_lens is None else seq_lens
    keys, values = layer["cache"].transpose(1, 2).chunk(2, -1)
    version = fa_utils.get_flash_attn_version(head_size=query.shape[2])
    batch = {
        "max_seqlen_q": layer["max_rows"],
        "max_seqlen_k": layer["block_table"].shape[1] * keys.shape[1],
        "cu_seqlens_q": layer["query_start_loc"],
        "causal": True,
    }
    if version == 3:
        batch["num_splits"] = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph
        more["scheduler_metadata"] = fa_utils.get_scheduler_metadata(
            batch_size=len(seq_lens),
            num_heads_q=query.shape[1],
            num_heads_kv=keys.shape[2],
            headdim=query.shape[2],
            cache_seqlens=seq_lens,
            qkv_dtype=query.dtype,
            page_size=keys.shape[1],
            **batch,
        )
    for name, scale in zip("qkv", layer["scales"] or (), strict=False):
        more[f"{name}_descale"] = scale.expand(len(seq_lens), -1)
    more |= {"out": layer["out"], "block_table": layer["block_table"], "fa_version": version}
    attend = fa_utils.flash_attn_varlen_func
    return partial(attend, query, keys, values, seqused_k=seq_lens, **batch, **more)


def _split(layer: Arguments) -> Work:
    lengths = layer["seq_lens"] - layer["max_rows"] + 1
    attend = _flash_attention(layer, lengths, return_softmax_lse=True)
    shared = {name: x for name, x in layer.items() if name not in ("positions", "window")}
    shared |= {"query_rotary": None, "value_offset": layer["out"].shape[2], "lse_base": math.e}
    return lambda: checks.merge_tree.triton(lse=attend()[1].T, **shared)


def _fused(tiling: Tiling, layer: Arguments) -> Work:
    return partial(checks.tree_attention.triton, **layer, tiling=tiling)


def _time(prepare: Callable[[Arguments], Work], layers: list[Arguments]) -> float:
    turns = itertools.cycle([prepare(layer) for layer in layers])
    return replayed(lambda: next(turns)(), _GPU, per_graph=len(layers) * (36 // len(layers)))


def main() -> None:
    print("Microseconds for one layer. The ratio is the faster route's time to FlashAttention's.\n")
    print("| Target | Cache | Rows | Requests x context | FlashAttention | Fused | Split | Ratio |")
    print("|---|---|--:|---|--:|--:|--:|--:|")
    for fp8, target, rows in itertools.product((False, True), ("qwen3.8-27b", "qwen3-8b"), (32, 8)):
        shape = replace(TARGETS[target].attention, nodes=rows - 1, fp8=fp8)
        if fp8 and fa_utils.get_flash_attn_version(head_size=shape.head_size) != 3:
            continue
        tilings = list_tilings(rows * shape.group, 2 * shape.head_size, device.limits(_GPU))
        for load, contexts in _LOADS.items():
            layers = _make_layers(shape, contexts)
            flash, split = _time(_flash_attention, layers), _time(_split, layers)
            fused = min(_time(partial(_fused, tiling), layers) for tiling in tilings)
            cells = [target, "fp8" if fp8 else "bfloat16", str(rows), load]
            cells += [f"{each:.1f}" for each in (flash, fused, split)]
            print(f"| {' | '.join(cells)} | {min(fused, split) / flash:.2f} |")


if __name__ == "__main__":
    main()
