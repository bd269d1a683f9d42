"""Our recurrent layer beside vLLM's, on one chain.

Ours is the convolution, the delta rule and a layer's share of the commit. vLLM's is its two Triton
kernels, or its fused CUDA kernel at the widths that it takes; that one also does the gated norm.
Both take turns over all the layers, so that neither finds a state in L2. It needs a GPU.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch

from dflash_kernels.checks import example
from dflash_kernels.examples import Shape
from dflash_kernels.gdn.commit_states import commit_states
from dflash_kernels.gdn.tree_conv import tree_conv
from dflash_kernels.gdn.tree_delta import tree_delta
from dflash_kernels.shapes import TARGETS
from dflash_kernels.timing import replayed

REQUESTS, ROWS = (1, 8, 32), (8, 16, 32)
_GPU = torch.device("cuda")


def time_ours(shape: Shape) -> float:
    conv, delta, commit = (
        example(op, shape, 0, "cuda") for op in (tree_conv, tree_delta, commit_states)
    )
    delta["trees"].tree_mask.fill_(1)  # A chain takes the most rounds to invert.
    caches, records = commit["caches"], commit["records"]

    def step() -> None:
        for layer in range(shape.layers):
            own = {"records": records.of_layer(layer), "queries": conv["queries"]}
            tree_conv.triton(**conv | own | {"windows": caches.windows[layer]})
            tree_delta.triton(**delta | own | {"states": caches.states[layer]})
        commit_states.triton(**commit)

    return replayed(step, _GPU) / shape.layers


def vllm_layer(shape: Shape, is_fused: bool) -> Callable[[], None]:
    """With caches of its own: a state for each row, and a window as wide as the chain."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

    conv, delta = (example(op, shape, 0, "cuda") for op in (tree_conv, tree_delta))
    rows, gating, out = shape.nodes + 1, delta["gating"], delta["out"]
    x, size = conv["x"], shape.head_size
    state_indices = torch.arange(1, shape.requests * rows + 1, dtype=torch.int32, device="cuda")
    state_indices = state_indices.view(-1, rows)
    states = torch.zeros(state_indices.numel() + 1, *delta["states"].shape[1:], device="cuda")
    windows = x.new_zeros(len(states), 3 + shape.nodes, x.shape[1]).mT
    accepted, gain = torch.full_like(state_indices[:, 0], 6), x.new_ones(size)
    shared = {"A_log": gating.a_log, "a": gating.a, "b": gating.b, "dt_bias": gating.dt_bias}
    shared |= {"cu_seqlens": delta["trees"].start_loc, "num_accepted_tokens": accepted}

    def run() -> None:
        mixed = gdn.causal_conv1d_update(
            x,
            windows,
            conv["weight"],
            activation="silu",
            conv_state_indices=state_indices[:, 0],
            num_accepted_tokens=accepted,
            query_start_loc=shared["cu_seqlens"],
            max_query_len=rows,
        )
        if is_fused:
            return gdn.fused_mtp_decode_impl()(
                mixed_qkv=mixed,
                state_indices=state_indices,
                state=states,
                output_gate=out,
                norm_weight=gain,
                out=out,
                scale=size**-0.5,
                norm_eps=1e-6,
                output_gate_activation="silu",
                **shared,
            )
        key_width = shape.kv_heads * size
        parts = mixed.split([key_width, key_width, out[0].numel()], 1)
        q, k, v = (part.reshape(1, len(x), -1, size) for part in parts)
        gdn.fused_sigmoid_gating_delta_rule_update(
            q=q,
            k=k,
            v=v,
            initial_state=states,
            inplace_final_state=True,
            ssm_state_indices=state_indices,
            use_qk_l2norm_in_kernel=True,
            **shared,
        )

    return run


def time_vllm(shape: Shape) -> float:
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as gdn

    is_fused = shape.nodes < gdn.MAX_FUSED_GDN_MTP_TOKENS and gdn.supports_fused_mtp_decode()
    count = max(shape.layers // shape.requests, 2)  # A large batch fills L2 by itself.
    turns = itertools.cycle([vllm_layer(shape, is_fused) for _ in range(count)])
    return replayed(lambda: next(turns)(), _GPU, per_graph=count)


def main() -> None:
    layer = TARGETS["qwen3.6-35b-a3b"].recurrent
    assert layer is not None
    print("Microseconds for one layer of Qwen3.6-35B-A3B, with six rows accepted.\n")
    print("| Requests | Rows | Ours | vLLM's | Speed-up |")
    print("|--:|--:|--:|--:|--:|")
    for requests, rows in itertools.product(REQUESTS, ROWS):
        shape = replace(layer, requests=requests, nodes=rows - 1)
        ours, original = time_ours(shape), time_vllm(shape)
        print(
            f"| {requests} | {rows} | {ours:.1f} | {original:.1f} | {original / ours:.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
