"""The tree kernels. `dflash_kernels` has the specification of each, under the same name."""

import numpy as np
import torch

from dflash_kernels.paged import PagedCaches
from dflash_kernels.tree.lookup import MAX_MATCH
from dflash_plugin.cpu.native.lang import Floats, Ints, heap_floats, heap_ints, helper, release
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.ops.draft import cache_entry
from dflash_plugin.cpu.native.rows import argmax, copy, fill, share

Tensor = torch.Tensor


@helper
def _rank_branches(
    text: Ints, length: int, sizes: Ints, ends: Ints, num_branches: int, vocab_size: int
) -> None:
    """Fills in the best matches that differ in their next token, best first."""
    for branch in range(num_branches):
        sizes[branch] = 0
        ends[branch] = 0
    for end in range(length - 1, 0, -1):
        if text[end - 1] != text[length - 1] or not 0 <= text[end] < vocab_size:
            continue
        size = 1
        while size < min(MAX_MATCH, end) and text[end - 1 - size] == text[length - 1 - size]:
            size += 1
        place = num_branches - 1  # That of the way which this one would replace.
        for branch in range(num_branches):
            if sizes[branch] and text[ends[branch]] == text[end]:
                place = branch
        if size > sizes[place]:
            while place > 0 and size > sizes[place - 1]:
                sizes[place] = sizes[place - 1]
                ends[place] = ends[place - 1]
                place -= 1
            sizes[place] = size
            ends[place] = end
            if sizes[num_branches - 1] == MAX_MATCH:  # No earlier match can be better.
                return


@Kernel
def _lookup(
    thread: int,
    threads: int,
    ngram_token_ids: Ints,
    match_lens: Ints,
    draft_idx_mapping: Ints,
    all_token_ids: Ints,
    total_len: Ints,
    num_branches: int,
    requests: int,
    count: int,
    stride: int,
    vocab_size: int,
) -> None:
    sizes, ends = heap_ints(num_branches), heap_ints(num_branches)
    for request in share(requests, thread, threads):
        req_idx = draft_idx_mapping[request]
        text = all_token_ids + req_idx * stride
        length = min(total_len[req_idx], stride) if req_idx >= 0 else 0
        _rank_branches(text, length, sizes, ends, num_branches, vocab_size)
        for branch in range(num_branches):
            place, end = branch * requests + request, ends[branch]
            match_lens[place] = sizes[branch]
            period = 1
            while period < min(count, length - end) and 0 <= text[end + period] < vocab_size:
                period += 1
            for i in range(count):
                ngram_token_ids[place * count + i] = text[end + i % period] if end else -1
    release(sizes)
    release(ends)


def lookup(
    ngram_token_ids: Tensor,
    match_lens: Tensor,
    draft_idx_mapping: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    vocab_size: int,
) -> None:
    _lookup(
        ngram_token_ids=ngram_token_ids,
        match_lens=match_lens,
        draft_idx_mapping=draft_idx_mapping,
        all_token_ids=all_token_ids,
        total_len=total_len,
        num_branches=ngram_token_ids.shape[0],
        requests=ngram_token_ids.shape[1],
        count=ngram_token_ids.shape[2],
        stride=all_token_ids.stride(0),
        vocab_size=vocab_size,
    )


@Kernel
def _build_tree(
    thread: int,
    threads: int,
    tokens: Ints,
    parents: Ints,
    probs: Floats,
    is_ngram: Ints,
    draft_idx_mapping: Ints,
    branching: Ints,
    ids: Ints,
    cond_probs: Floats,
    ngram_token_ids: Ints,
    ngram_probs: Floats,
    p_min: float,
    n_min: int,
    ids_are_ngrams: int,
    requests: int,
    nodes: int,
    max_depth: int,
    count: int,
    request_stride: int,
    depth_stride: int,
    column_stride: int,
) -> None:
    one, zero, columns = np.float32(1), np.float32(0), count + 1
    children, offers = heap_floats(nodes * columns), heap_floats(nodes)  # Path probabilities.
    depths, ngram_columns = heap_ints(nodes), heap_ints(nodes)
    for request in share(requests, thread, threads):
        req_idx, size = draft_idx_mapping[request], 0
        prob, depth, column, on_ngram, deepest = one, 0, 0, True, 0
        for row in range(nodes if req_idx >= 0 else 0):
            weights, own, rest = children + row * columns, -1, one
            ngram_prob = ngram_probs[request * nodes + depth] if on_ngram else zero
            fill(weights, 0, columns, 0.0)
            if depth < max_depth:
                place = (
                    request * request_stride + depth * depth_stride + column % count * column_stride
                )
                copy(weights, cond_probs + place, count)
            if ngram_prob > 0:
                own = count
                for c in range(count - 1, -1, -1) if depth < max_depth else range(0):
                    if (
                        ids[(request * max_depth + depth) * count + c]
                        == ngram_token_ids[request * nodes + depth]
                    ):
                        own = c
                rest = max(one - weights[own], np.float32(1e-3))
            for c in range(columns):
                weight = weights[c]
                if own >= 0:
                    weight = (
                        ngram_prob if c == own else min(weight / rest, one) * (one - ngram_prob)
                    )
                weights[c] = prob * weight if weight >= p_min else zero
            if not branching[req_idx]:
                fill(offers, 0, row, 0.0)
            offers[row], depths[row], ngram_columns[row] = (
                weights[argmax(weights, columns)],
                depth,
                own,
            )

            parent = argmax(offers, row + 1)
            prob, weights = offers[parent], children + parent * columns
            if not prob > 0:
                break
            column, step = argmax(weights, columns), depths[parent]
            weights[column] = 0.0
            offers[parent] = weights[argmax(weights, columns)]
            depth, on_ngram, size = step + 1, column == ngram_columns[parent], row + 1
            deepest = max(deepest, depth)
            drafted = (request * max_depth + step) * count + column
            tokens[request * nodes + row] = (
                ngram_token_ids[request * nodes + step] if on_ngram else ids[drafted]
            )
            parents[req_idx * nodes + row], probs[req_idx * nodes + row] = parent, prob
            is_ngram[req_idx * nodes + row] = 1 if on_ngram or ids_are_ngrams else 0
        for row in range(size if deepest >= n_min else 0, nodes):
            tokens[request * nodes + row] = -1
            if req_idx >= 0:
                parents[req_idx * nodes + row], probs[req_idx * nodes + row] = 0, 0.0
                is_ngram[req_idx * nodes + row] = 0
    release(children)
    release(offers)
    release(depths)
    release(ngram_columns)


def build_tree(
    tokens: Tensor,
    parents: Tensor,
    probs: Tensor,
    is_ngram: Tensor,
    draft_idx_mapping: Tensor,
    branching: Tensor,
    ids: Tensor,
    cond_probs: Tensor,
    ngram_token_ids: Tensor,
    ngram_probs: Tensor,
    p_min: float,
    n_min: int,
    ids_are_ngrams: bool,
) -> None:
    _build_tree(
        tokens=tokens,
        parents=parents,
        probs=probs,
        is_ngram=is_ngram,
        draft_idx_mapping=draft_idx_mapping,
        branching=branching,
        ids=ids,
        cond_probs=cond_probs,
        ngram_token_ids=ngram_token_ids,
        ngram_probs=ngram_probs,
        p_min=p_min,
        n_min=n_min,
        ids_are_ngrams=ids_are_ngrams,
        requests=tokens.shape[0],
        nodes=tokens.shape[1],
        max_depth=ids.shape[1],
        count=ids.shape[2],
        request_stride=cond_probs.stride(0),
        depth_stride=cond_probs.stride(1),
        column_stride=cond_probs.stride(2),
    )


@Kernel
def _lay_out_tree(
    tree_mask: Ints,
    positions: Ints,
    backend_seq_lens: Ints,
    query_start_loc: Ints,
    seq_lens: Ints,
    idx_mapping: Ints,
    prefill_len: Ints,
    parents: Ints,
    requests: int,
    padded: int,
    tree_len: int,
) -> None:
    for request in range(padded):
        count = query_start_loc[request + 1] - query_start_loc[request]
        backend_seq_lens[request] = count if 1 < count <= tree_len else seq_lens[request]
    for request in range(requests):
        req_idx, start, count = (
            idx_mapping[request],
            query_start_loc[request],
            query_start_loc[request + 1] - query_start_loc[request],
        )
        root = seq_lens[request] - count
        for row in range(count if count <= tree_len else 0):
            parent = row - 1
            if row and root >= prefill_len[req_idx]:
                parent = parents[req_idx * (tree_len - 1) + row - 1]
            for column in range(tree_len):
                inherited = tree_mask[(start + parent) * tree_len + column] if row else 0
                tree_mask[(start + row) * tree_len + column] = 1 if column == row else inherited
            positions[start + row] = positions[start + parent] + 1 if row else root


def lay_out_tree(
    tree_mask: Tensor,
    positions: Tensor,
    backend_seq_lens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    parents: Tensor,
) -> None:
    _lay_out_tree(
        tree_mask=tree_mask,
        positions=positions,
        backend_seq_lens=backend_seq_lens,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        prefill_len=prefill_len,
        parents=parents,
        requests=idx_mapping.shape[0],
        padded=seq_lens.shape[0],
        tree_len=tree_mask.shape[1],
    )


@Kernel
def _walk_tree(
    sampled: Ints,
    num_sampled: Ints,
    paths: Ints,
    samples: Ints,
    positions: Ints,
    cu_num_logits: Ints,
    idx_mapping: Ints,
    prefill_len: Ints,
    tokens: Ints,
    parents: Ints,
    is_ngram: Ints,
    num_ngram_accepted: Ints,
    requests: int,
    tree_len: int,
) -> None:
    for request in range(requests):
        req_idx, start = idx_mapping[request], cu_num_logits[request]
        rows = cu_num_logits[request + 1] - start if positions[start] >= prefill_len[req_idx] else 1
        path, length = paths + req_idx * tree_len, 1
        num_ngram_accepted[req_idx] = 0
        for i in range(tree_len):
            path[i] = i
        for row in range(1, rows):
            node, last = req_idx * (tree_len - 1) + row - 1, path[length - 1]
            if parents[node] == last and tokens[node] == samples[start + last]:
                path[length], length = row, length + 1
                num_ngram_accepted[req_idx] += is_ngram[node]
        for i in range(tree_len):
            sampled[request * tree_len + i] = samples[start + path[i]] if i < length else -1
        num_sampled[request] = length


def walk_tree(
    sampled: Tensor,
    num_sampled: Tensor,
    paths: Tensor,
    samples: Tensor,
    positions: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    tokens: Tensor,
    parents: Tensor,
    is_ngram: Tensor,
    num_ngram_accepted: Tensor,
) -> None:
    _walk_tree(
        sampled=sampled,
        num_sampled=num_sampled,
        paths=paths,
        samples=samples,
        positions=positions,
        cu_num_logits=cu_num_logits,
        idx_mapping=idx_mapping,
        prefill_len=prefill_len,
        tokens=tokens,
        parents=parents,
        is_ngram=is_ngram,
        num_ngram_accepted=num_ngram_accepted,
        requests=sampled.shape[0],
        tree_len=sampled.shape[1],
    )


@Kernel
def _move_path(
    thread: int,
    threads: int,
    table: Ints,
    like: Floats,
    slot_mapping: Ints,
    query_start_loc: Ints,
    idx_mapping: Ints,
    num_sampled: Ints,
    paths: Ints,
    layers: int,
    requests: int,
    slot_mapping_stride: int,
    tree_len: int,
) -> None:
    for index in share(layers, thread, threads):
        layer = table + index * 8
        for request in range(requests):
            own = slot_mapping + (layer[1] * slot_mapping_stride + query_start_loc[request])
            for depth in range(1, num_sampled[request]):
                row = paths[idx_mapping[request] * tree_len + depth]
                to, source = (
                    cache_entry(layer, own[depth], like),
                    cache_entry(layer, own[row], like),
                )
                for head in range(layer[3] if row != depth else 0):
                    copy(to + head * layer[6], source + head * layer[6], layer[4])


def move_path(
    caches: PagedCaches,
    slot_mapping: Tensor,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_sampled: Tensor,
    paths: Tensor,
) -> None:
    _move_path(
        table=caches.table,
        like=caches.tensors[0],
        slot_mapping=slot_mapping,
        query_start_loc=query_start_loc,
        idx_mapping=idx_mapping,
        num_sampled=num_sampled,
        paths=paths,
        layers=len(caches.tensors),
        requests=idx_mapping.shape[0],
        slot_mapping_stride=slot_mapping.stride(0),
        tree_len=paths.stride(0),
    )
