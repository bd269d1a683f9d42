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
def _rank_ways(
    text: Ints, length: int, sizes: Ints, ends: Ints, ways: int, vocab_size: int
) -> None:
    """Fills in the best matches that differ in their next token, best first."""
    for way in range(ways):
        sizes[way] = 0
        ends[way] = 0
    for end in range(length - 1, 0, -1):
        if text[end - 1] != text[length - 1] or not 0 <= text[end] < vocab_size:
            continue
        size = 1
        while size < min(MAX_MATCH, end) and text[end - 1 - size] == text[length - 1 - size]:
            size += 1
        place = ways - 1  # That of the way which this one would replace.
        for way in range(ways):
            if sizes[way] and text[ends[way]] == text[end]:
                place = way
        if size > sizes[place]:
            while place > 0 and size > sizes[place - 1]:
                sizes[place] = sizes[place - 1]
                ends[place] = ends[place - 1]
                place -= 1
            sizes[place] = size
            ends[place] = end
            if sizes[ways - 1] == MAX_MATCH:  # No earlier match can be better.
                return


@Kernel
def _lookup(
    thread: int,
    threads: int,
    copies: Ints,
    matches: Ints,
    drafting: Ints,
    history: Ints,
    lengths: Ints,
    ways: int,
    requests: int,
    count: int,
    stride: int,
    vocab_size: int,
) -> None:
    sizes, ends = heap_ints(ways), heap_ints(ways)
    for request in share(requests, thread, threads):
        req_idx = drafting[request]
        text = history + req_idx * stride
        length = min(lengths[req_idx], stride) if req_idx >= 0 else 0
        _rank_ways(text, length, sizes, ends, ways, vocab_size)
        for way in range(ways):
            place, end = way * requests + request, ends[way]
            matches[place] = sizes[way]
            period = 1
            while period < min(count, length - end) and 0 <= text[end + period] < vocab_size:
                period += 1
            for i in range(count):
                copies[place * count + i] = text[end + i % period] if end else -1
    release(sizes)
    release(ends)


def lookup(
    copies: Tensor,
    matches: Tensor,
    drafting: Tensor,
    history: Tensor,
    lengths: Tensor,
    vocab_size: int,
) -> None:
    _lookup(
        copies=copies,
        matches=matches,
        drafting=drafting,
        history=history,
        lengths=lengths,
        ways=copies.shape[0],
        requests=copies.shape[1],
        count=copies.shape[2],
        stride=history.stride(0),
        vocab_size=vocab_size,
    )


@Kernel
def _build_tree(
    thread: int,
    threads: int,
    tokens: Ints,
    parents: Ints,
    probs: Floats,
    copied: Ints,
    drafting: Ints,
    branching: Ints,
    ids: Ints,
    edges: Floats,
    copies: Ints,
    copy_probs: Floats,
    p_min: float,
    n_min: int,
    ids_are_copies: int,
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
    depths, copied_columns = heap_ints(nodes), heap_ints(nodes)
    for request in share(requests, thread, threads):
        req_idx, size = drafting[request], 0
        prob, depth, column, copying, deepest = one, 0, 0, True, 0
        for row in range(nodes if req_idx >= 0 else 0):
            weights, own, rest = children + row * columns, -1, one
            chance = copy_probs[request * nodes + depth] if copying else zero
            fill(weights, 0, columns, 0.0)
            if depth < max_depth:
                place = (
                    request * request_stride + depth * depth_stride + column % count * column_stride
                )
                copy(weights, edges + place, count)
            if chance > 0:
                own = count
                for c in range(count - 1, -1, -1) if depth < max_depth else range(0):
                    if (
                        ids[(request * max_depth + depth) * count + c]
                        == copies[request * nodes + depth]
                    ):
                        own = c
                rest = max(one - weights[own], np.float32(1e-3))
            for c in range(columns):
                weight = weights[c]
                if own >= 0:
                    weight = chance if c == own else min(weight / rest, one) * (one - chance)
                weights[c] = prob * weight if weight >= p_min else zero
            if not branching[req_idx]:
                fill(offers, 0, row, 0.0)
            offers[row], depths[row], copied_columns[row] = (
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
            depth, copying, size = step + 1, column == copied_columns[parent], row + 1
            deepest = max(deepest, depth)
            drafted = (request * max_depth + step) * count + column
            tokens[request * nodes + row] = (
                copies[request * nodes + step] if copying else ids[drafted]
            )
            parents[req_idx * nodes + row], probs[req_idx * nodes + row] = parent, prob
            copied[req_idx * nodes + row] = 1 if copying or ids_are_copies else 0
        for row in range(size if deepest >= n_min else 0, nodes):
            tokens[request * nodes + row] = -1
            if req_idx >= 0:
                parents[req_idx * nodes + row], probs[req_idx * nodes + row] = 0, 0.0
                copied[req_idx * nodes + row] = 0
    release(children)
    release(offers)
    release(depths)
    release(copied_columns)


def build_tree(
    tokens: Tensor,
    parents: Tensor,
    probs: Tensor,
    copied: Tensor,
    drafting: Tensor,
    branching: Tensor,
    ids: Tensor,
    edges: Tensor,
    copies: Tensor,
    copy_probs: Tensor,
    p_min: float,
    n_min: int,
    ids_are_copies: bool,
) -> None:
    _build_tree(
        tokens=tokens,
        parents=parents,
        probs=probs,
        copied=copied,
        drafting=drafting,
        branching=branching,
        ids=ids,
        edges=edges,
        copies=copies,
        copy_probs=copy_probs,
        p_min=p_min,
        n_min=n_min,
        ids_are_copies=ids_are_copies,
        requests=tokens.shape[0],
        nodes=tokens.shape[1],
        max_depth=ids.shape[1],
        count=ids.shape[2],
        request_stride=edges.stride(0),
        depth_stride=edges.stride(1),
        column_stride=edges.stride(2),
    )


@Kernel
def _lay_out_tree(
    visible: Ints,
    positions: Ints,
    stock_seq_lens: Ints,
    query_start_loc: Ints,
    seq_lens: Ints,
    idx_mapping: Ints,
    prompt_lens: Ints,
    parents: Ints,
    requests: int,
    padded: int,
    width: int,
) -> None:
    for request in range(padded):
        count = query_start_loc[request + 1] - query_start_loc[request]
        stock_seq_lens[request] = count if 1 < count <= width else seq_lens[request]
    for request in range(requests):
        req_idx, start, count = (
            idx_mapping[request],
            query_start_loc[request],
            query_start_loc[request + 1] - query_start_loc[request],
        )
        root = seq_lens[request] - count
        for row in range(count if count <= width else 0):
            parent = row - 1
            if row and root >= prompt_lens[req_idx]:
                parent = parents[req_idx * (width - 1) + row - 1]
            for column in range(width):
                inherited = visible[(start + parent) * width + column] if row else 0
                visible[(start + row) * width + column] = 1 if column == row else inherited
            positions[start + row] = positions[start + parent] + 1 if row else root


def lay_out_tree(
    visible: Tensor,
    positions: Tensor,
    stock_seq_lens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    idx_mapping: Tensor,
    prompt_lens: Tensor,
    parents: Tensor,
) -> None:
    _lay_out_tree(
        visible=visible,
        positions=positions,
        stock_seq_lens=stock_seq_lens,
        query_start_loc=query_start_loc,
        seq_lens=seq_lens,
        idx_mapping=idx_mapping,
        prompt_lens=prompt_lens,
        parents=parents,
        requests=idx_mapping.shape[0],
        padded=seq_lens.shape[0],
        width=visible.shape[1],
    )


@Kernel
def _walk_tree(
    emitted: Ints,
    num_emitted: Ints,
    paths: Ints,
    samples: Ints,
    positions: Ints,
    cu_num_logits: Ints,
    idx_mapping: Ints,
    prompt_lens: Ints,
    tokens: Ints,
    parents: Ints,
    copied: Ints,
    num_copied: Ints,
    requests: int,
    width: int,
) -> None:
    for request in range(requests):
        req_idx, start = idx_mapping[request], cu_num_logits[request]
        rows = cu_num_logits[request + 1] - start if positions[start] >= prompt_lens[req_idx] else 1
        path, length = paths + req_idx * width, 1
        num_copied[req_idx] = 0
        for i in range(width):
            path[i] = i
        for row in range(1, rows):
            node, last = req_idx * (width - 1) + row - 1, path[length - 1]
            if parents[node] == last and tokens[node] == samples[start + last]:
                path[length], length = row, length + 1
                num_copied[req_idx] += copied[node]
        for i in range(width):
            emitted[request * width + i] = samples[start + path[i]] if i < length else -1
        num_emitted[request] = length


def walk_tree(
    emitted: Tensor,
    num_emitted: Tensor,
    paths: Tensor,
    samples: Tensor,
    positions: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prompt_lens: Tensor,
    tokens: Tensor,
    parents: Tensor,
    copied: Tensor,
    num_copied: Tensor,
) -> None:
    _walk_tree(
        emitted=emitted,
        num_emitted=num_emitted,
        paths=paths,
        samples=samples,
        positions=positions,
        cu_num_logits=cu_num_logits,
        idx_mapping=idx_mapping,
        prompt_lens=prompt_lens,
        tokens=tokens,
        parents=parents,
        copied=copied,
        num_copied=num_copied,
        requests=emitted.shape[0],
        width=emitted.shape[1],
    )


@Kernel
def _move_path(
    thread: int,
    threads: int,
    table: Ints,
    like: Floats,
    slots: Ints,
    query_start_loc: Ints,
    idx_mapping: Ints,
    num_emitted: Ints,
    paths: Ints,
    layers: int,
    requests: int,
    slots_stride: int,
    width: int,
) -> None:
    for index in share(layers, thread, threads):
        layer = table + index * 8
        for request in range(requests):
            own = slots + (layer[1] * slots_stride + query_start_loc[request])
            for depth in range(1, num_emitted[request]):
                row = paths[idx_mapping[request] * width + depth]
                to, source = (
                    cache_entry(layer, own[depth], like),
                    cache_entry(layer, own[row], like),
                )
                for head in range(layer[3] if row != depth else 0):
                    copy(to + head * layer[6], source + head * layer[6], layer[4])


def move_path(
    caches: PagedCaches,
    slots: Tensor,
    query_start_loc: Tensor,
    idx_mapping: Tensor,
    num_emitted: Tensor,
    paths: Tensor,
) -> None:
    _move_path(
        table=caches.table,
        like=caches.tensors[0],
        slots=slots,
        query_start_loc=query_start_loc,
        idx_mapping=idx_mapping,
        num_emitted=num_emitted,
        paths=paths,
        layers=len(caches.tensors),
        requests=idx_mapping.shape[0],
        slots_stride=slots.stride(0),
        width=paths.stride(0),
    )
