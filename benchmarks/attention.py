"""Tree attention beside FlashAttention, on one paged cache: `python -m benchmarks.attention`.

FlashAttention gets the same rows as a causal chain, and is set up as vLLM sets it up for a graph.
Both take turns over several layers' caches, so that neither finds its keys in L2. It needs a GPU.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks.timing import HAS_GPU, replayed
from dflash_kernels import checks
from dflash_kernels.attention.tree_attention import tree_attention
from dflash_kernels.examples import Arguments, Shape

LOADS = {
    "1 x 1k": [1024],
    "1 x 8k": [8192],
    "1 x 32k": [32768],
    "8 x 1k": [1024] * 8,
    "8 x 8k": [8192] * 8,
    "32 x 1k": [1024] * 32,
    "32k beside 15 x 256": [32768] + [256] * 15,
}
_TURN_BYTES = 200 << 20  # Four times an H100's L2.


def layers_of(shape: Shape, contexts: list[int]) -> list[Arguments]:
    shape = replace(shape, requests=len(contexts), context=max(contexts))
    arguments = checks.example(tree_attention, shape, 0, "cuda")
    arguments["seq_lens"].copy_(torch.tensor(contexts) + shape.nodes + 1)
    read = sum(contexts) * shape.kv_heads * 2 * shape.head_size * shape.dtype.itemsize
    count = min(_TURN_BYTES // read + 1, shape.layers)
    return [arguments | {"cache": arguments["cache"].clone()} for _ in range(count)]


def flash_attention(arguments: Arguments) -> Callable[[], object]:
    from vllm.config import AttentionConfig
    from vllm.v1.attention.backends.fa_utils import get_flash_attn_version
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    query, seq_lens = arguments["query"], arguments["seq_lens"]
    keys, values = arguments["cache"].transpose(1, 2).chunk(2, -1)
    version = get_flash_attn_version()
    batch = {
        "max_seqlen_q": arguments["max_query_len"],
        "max_seqlen_k": int(seq_lens.max()),
        "cu_seqlens_q": arguments["query_start_loc"],
        "causal": True,
    }
    schedule = None
    if version == 3:
        batch["num_splits"] = AttentionConfig().flash_attn_max_num_splits_for_cuda_graph
        schedule = get_scheduler_metadata(
            batch_size=len(seq_lens),
            num_heads_q=query.shape[1],
            num_heads_kv=keys.shape[2],
            headdim=query.shape[2],
            cache_seqlens=seq_lens,
            page_size=keys.shape[1],
            **batch,
        )
    return lambda: flash_attn_varlen_func(
        query,
        keys,
        values,
        out=arguments["out"],
        seqused_k=seq_lens,
        block_table=arguments["block_table"],
        scheduler_metadata=schedule,
        fa_version=version,
        **batch,
    )


def ours(arguments: Arguments) -> Callable[[], object]:
    return lambda: tree_attention.triton(**arguments)


def microseconds(prepare: Callable[[Arguments], Callable], layers: list[Arguments]) -> float:
    turns = itertools.cycle([prepare(arguments) for arguments in layers])
    return replayed(lambda: next(turns)(), per_graph=len(layers) * (36 // len(layers)))


def main() -> None:
    if not HAS_GPU:
        raise SystemExit("This benchmark needs a GPU, and torch finds none.")
    print("Microseconds for one layer of Qwen3-8B.\n")
    print("| Requests x context | Nodes | Tree attention | FlashAttention | Ratio |")
    print("|---|--:|--:|--:|--:|")
    for nodes, (name, contexts) in itertools.product((31, 15), LOADS.items()):
        layers = layers_of(Shape(nodes=nodes), contexts)
        tree, flash = microseconds(ours, layers), microseconds(flash_attention, layers)
        print(f"| {name} | {nodes} | {tree:.1f} | {flash:.1f} | {tree / flash:.2f} |", flush=True)


if __name__ == "__main__":
    main()
