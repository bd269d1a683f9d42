"""Counts how often the draft's first token was the text's next one, and notes its new guesses."""

import torch
import triton
import triton.language as tl

from dflash_kernels.op import Op


def reference(
    counts: torch.Tensor,  # in and out [2]: hits, and guesses judged
    last_guesses: torch.Tensor,  # in and out [max_num_reqs]
    guessed_at: torch.Tensor,  # in and out [max_num_reqs]: the position that each is for
    guesses: torch.Tensor,  # [requests], with any stride
    drafting: torch.Tensor,  # [requests]: the req_idx, or -1
    history: torch.Tensor,  # [max_num_reqs, max length]
    lengths: torch.Tensor,  # [max_num_reqs]
) -> None:
    for request, req_idx in enumerate(drafting.tolist()):
        if req_idx < 0:
            continue
        position = int(guessed_at[req_idx])
        if position < min(int(lengths[req_idx]), history.shape[1]):
            counts[1] += 1
            if history[req_idx, position] == last_guesses[req_idx]:
                counts[0] += 1
        last_guesses[req_idx] = guesses[request]
        guessed_at[req_idx] = lengths[req_idx]


@triton.jit(do_not_specialize=["requests"])
def _kernel(
    counts,
    last_guesses,
    guessed_at,
    guesses,
    guess_stride,
    drafting,
    history,
    max_length,
    lengths,
    requests,
    BLOCK: tl.constexpr,
):
    request = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    req_idx = tl.load(drafting + request, request < requests, -1)
    drafts = req_idx >= 0
    length, position = (
        tl.load(lengths + req_idx, drafts, 0),
        tl.load(guessed_at + req_idx, drafts, 0),
    )
    is_known = position < tl.minimum(length, max_length)
    truth = tl.load(history + req_idx * max_length + position, is_known, 0)
    is_hit = is_known & (truth == tl.load(last_guesses + req_idx, is_known, 0))
    tl.atomic_add(counts, tl.sum(is_hit.to(tl.int64), 0), sem="relaxed")
    tl.atomic_add(counts + 1, tl.sum(is_known.to(tl.int64), 0), sem="relaxed")
    tl.store(last_guesses + req_idx, tl.load(guesses + request * guess_stride, drafts, 0), drafts)
    tl.store(guessed_at + req_idx, length, drafts)


def launch(
    counts: torch.Tensor,
    last_guesses: torch.Tensor,
    guessed_at: torch.Tensor,
    guesses: torch.Tensor,
    drafting: torch.Tensor,
    history: torch.Tensor,
    lengths: torch.Tensor,
) -> None:
    _kernel[(triton.cdiv(len(drafting), 32),)](
        counts,
        last_guesses,
        guessed_at,
        guesses,
        guesses.stride(0),
        drafting,
        history,
        history.stride(0),
        lengths,
        len(drafting),
        BLOCK=32,
        num_warps=1,
    )


judge_guesses = Op(launch, reference)
