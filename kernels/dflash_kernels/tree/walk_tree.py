"""Follows the target's own samples down the tree, for as long as a child carries them."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op


def reference(
    sampled: torch.Tensor,  # out [requests, rows of a tree]: -1 past the last
    num_sampled: torch.Tensor,  # out [requests]
    paths: torch.Tensor,  # out [max_num_reqs, rows of a tree]: the accepted rows; past them, i is i
    num_ngram_accepted: torch.Tensor,  # out [max_num_reqs]: the accepted nodes that lookup offered
    samples: torch.Tensor,  # [rows]: the target's token after each row
    positions: torch.Tensor,  # [rows]
    cu_num_logits: torch.Tensor,  # [requests + 1]
    idx_mapping: torch.Tensor,  # [requests]
    prefill_len: torch.Tensor,  # [max_num_reqs]: drafts after a root inside the prompt are padding
    tokens: torch.Tensor,  # [max_num_reqs, nodes]
    parents: torch.Tensor,  # [max_num_reqs, nodes]
    is_ngram: torch.Tensor,  # [max_num_reqs, nodes]
) -> None:
    sampled.fill_(-1)
    for request, req_idx in enumerate(idx_mapping.tolist()):
        start, end = cu_num_logits[request : request + 2].tolist()
        nodes = end - start - 1 if positions[start] >= prefill_len[req_idx] else 0
        path = [0]
        for node in range(nodes):
            if (
                parents[req_idx, node] == path[-1]
                and tokens[req_idx, node] == samples[start + path[-1]]
            ):
                path.append(node + 1)
        num_sampled[request] = len(path)
        num_ngram_accepted[req_idx] = sum(int(is_ngram[req_idx, row - 1]) for row in path[1:])
        sampled[request, : len(path)] = samples[start:end][path]
        paths[req_idx] = torch.tensor([*path, *range(len(path), paths.shape[1])])


@triton.jit
def _kernel(
    sampled,
    num_sampled,
    paths,
    num_ngram_accepted,
    samples,
    positions,
    cu_num_logits,
    idx_mapping,
    prefill_len,
    tokens,
    parents,
    is_ngram,
    TREE_LEN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0)
    req_idx, start = tl.load(idx_mapping + request), tl.load(cu_num_logits + request)
    count = tl.load(cu_num_logits + request + 1) - start
    rows = tl.arange(0, BLOCK)
    is_node = (rows > 0) & (rows < count)
    is_node &= tl.load(positions + start) >= tl.load(prefill_len + req_idx)
    parent = tl.load(parents + req_idx * (TREE_LEN - 1) + rows - 1, is_node, 0)
    token = tl.load(tokens + req_idx * (TREE_LEN - 1) + rows - 1, is_node, -1)
    chosen = is_node & (token == tl.load(samples + start + parent, is_node, 0))
    path, row, length = rows, tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    while row < BLOCK:
        path = tl.where(rows == length, row, path)
        length += 1
        row = tl.min(tl.where(chosen & (parent == row), rows, BLOCK), 0)
    sample = tl.load(samples + start + path, rows < length, -1)
    tl.store(sampled + request * TREE_LEN + rows, sample, rows < TREE_LEN)
    tl.store(paths + req_idx * TREE_LEN + rows, path, rows < TREE_LEN)
    tl.store(num_sampled + request, length)
    on_ngram = tl.load(
        is_ngram + req_idx * (TREE_LEN - 1) + path - 1, (rows > 0) & (rows < length), 0
    )
    tl.store(num_ngram_accepted + req_idx, tl.sum(on_ngram.to(tl.int32), 0))


def launch(
    sampled: torch.Tensor,
    num_sampled: torch.Tensor,
    paths: torch.Tensor,
    num_ngram_accepted: torch.Tensor,
    samples: torch.Tensor,
    positions: torch.Tensor,
    cu_num_logits: torch.Tensor,
    idx_mapping: torch.Tensor,
    prefill_len: torch.Tensor,
    tokens: torch.Tensor,
    parents: torch.Tensor,
    is_ngram: torch.Tensor,
) -> None:
    requests, tree_len = sampled.shape
    _kernel[(requests,)](
        sampled=sampled,
        num_sampled=num_sampled,
        paths=paths,
        num_ngram_accepted=num_ngram_accepted,
        samples=samples,
        positions=positions,
        cu_num_logits=cu_num_logits,
        idx_mapping=idx_mapping,
        prefill_len=prefill_len,
        tokens=tokens,
        parents=parents,
        is_ngram=is_ngram,
        TREE_LEN=tree_len,
        BLOCK=triton.next_power_of_2(tree_len),
        num_warps=1,
    )


walk_tree = Op(launch, reference)
