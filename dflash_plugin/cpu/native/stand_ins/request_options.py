"""Log-probabilities, biases, penalties and grammars. Parameters take the Triton arguments."""

import numpy as np

from dflash_plugin.cpu.native.lang import Floats, Ints, heap_floats, heap_ints, helper, release
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.rows import NEG_INF, fill, largest, logsumexp, share


@Kernel
def log_probs(
    thread: int,
    threads: int,
    programs_0: int,
    output: Floats,
    logits: Floats,
    logits_stride: int,
    topk_ids: Ints,
    topk_ids_stride: int,
    topk: int,
    vocab_size: int,
) -> None:
    for row in share(programs_0, thread, threads):
        values = logits + row * logits_stride
        total = logsumexp(values, vocab_size, np.float32(1))
        for i in range(topk):
            output[row * topk + i] = values[topk_ids[row * topk_ids_stride + i]] - total


@Kernel
def ranks(
    thread: int,
    threads: int,
    programs_0: int,
    output: Ints,
    logits: Floats,
    logits_stride: int,
    token_ids: Ints,
    vocab_size: int,
) -> None:
    for row in share(programs_0, thread, threads):
        values, rank = logits + row * logits_stride, 0
        own = values[token_ids[row]]
        for i in range(vocab_size):
            if values[i] >= own:
                rank += 1
        output[row] = rank


@Kernel
def flatten_sampled(
    programs_0: int,
    flat_sampled: Ints,
    sampled: Ints,
    sampled_stride: int,
    num_sampled: Ints,
    cu_num_logits: Ints,
) -> None:
    for request in range(programs_0):
        for i in range(num_sampled[request]):
            flat_sampled[cu_num_logits[request] + i] = sampled[request * sampled_stride + i]


@Kernel
def penalise(
    thread: int,
    threads: int,
    programs_0: int,
    logits: Floats,
    logits_stride: int,
    expanded_idx_mapping: Ints,
    token_ids: Ints,
    expanded_local_pos: Ints,
    repetition_penalty: Floats,
    frequency_penalty: Floats,
    presence_penalty: Floats,
    prompt_bin_mask: Ints,
    prompt_bin_mask_stride: int,
    output_bin_counts: Ints,
    output_bin_counts_stride: int,
    vocab_size: int,
) -> None:
    counts = heap_ints(vocab_size)
    for row in share(programs_0, thread, threads):
        state, values = expanded_idx_mapping[row], logits + row * logits_stride
        repetition = repetition_penalty[state]
        frequency = frequency_penalty[state]
        presence = presence_penalty[state]
        if repetition == 1 and frequency == 0 and presence == 0:
            continue
        for token in range(vocab_size):
            counts[token] = output_bin_counts[state * output_bin_counts_stride + token]
        for earlier in range(row - expanded_local_pos[row] + 1, row + 1):
            if token_ids[earlier] >= 0:
                counts[token_ids[earlier]] += 1
        for token in range(vocab_size):
            word = prompt_bin_mask[state * prompt_bin_mask_stride + token // 32]
            if counts[token] or word >> token % 32 & 1:
                values[token] *= np.float32(1) / repetition if values[token] > 0 else repetition
                values[token] -= frequency * np.float32(counts[token])
                values[token] -= presence * np.float32(counts[token] > 0)
    release(counts)


@Kernel
def apply_grammar(
    thread: int,
    threads: int,
    programs_0: int,
    logits: Floats,
    logits_stride: int,
    logits_indices: Ints,
    cu_num_logits: Ints,
    bitmask: Ints,
    bitmask_stride: int,
    vocab_size: int,
    mask_stride: int,
) -> None:
    for mask in range(thread, programs_0, threads):
        request = logits_indices[mask] // mask_stride
        row = cu_num_logits[request] + logits_indices[mask] % mask_stride
        for token in range(vocab_size if row < cu_num_logits[request + 1] else 0):
            words = bitmask + mask * bitmask_stride
            if token // 32 >= bitmask_stride or not words[token // 32] >> token % 32 & 1:
                logits[row * logits_stride + token] = NEG_INF


@Kernel
def choose_logprob_ids(
    programs_0: int,
    out_token_ids: Ints,
    out_token_ids_stride: int,
    out_valid_mask: Ints,
    out_valid_mask_stride: int,
    sampled_token_ids: Ints,
    topk_indices: Ints,
    topk_indices_stride: int,
    expanded_idx_mapping: Ints,
    num_per_req_token_ids: Ints,
    per_req_token_ids: Ints,
    per_req_token_ids_stride: int,
    num_topk: int,
) -> None:
    for row in range(programs_0):
        req_idx = expanded_idx_mapping[row]
        count = num_per_req_token_ids[req_idx]
        wanted = per_req_token_ids + req_idx * per_req_token_ids_stride
        if count == 0:
            count = num_topk
            wanted = topk_indices + row * topk_indices_stride
        for column in range(count + 1):
            token = wanted[column - 1] if column else sampled_token_ids[row]
            out_token_ids[row * out_token_ids_stride + column] = token
            out_valid_mask[row * out_valid_mask_stride + column] = 1


@helper
def _keep_only(values: Floats, size: int, tokens: Ints, count: int, saved: Floats) -> None:
    for i in range(count):
        saved[i] = values[tokens[i]]
    fill(values, 0, size, NEG_INF)
    for i in range(count):
        values[tokens[i]] = saved[i]


@helper
def _forbid(values: Floats, tokens: Ints, count: int, saved: Floats) -> None:
    for i in range(count):
        saved[i] = values[tokens[i]]
    for i in range(count):
        values[tokens[i]] = NEG_INF


@Kernel
def bias_logits(
    thread: int,
    threads: int,
    programs_0: int,
    logits: Floats,
    logits_stride: int,
    vocab_size: int,
    expanded_idx_mapping: Ints,
    num_allowed_token_ids: Ints,
    allowed_token_ids: Ints,
    allowed_token_ids_stride: int,
    num_logit_bias: Ints,
    bias_token_ids: Ints,
    bias_token_ids_stride: int,
    bias: Floats,
    bias_stride: int,
    pos: Ints,
    min_lens: Ints,
    num_stop_token_ids: Ints,
    restore_when_all_masked: Ints,
    stop_token_ids: Ints,
    stop_token_ids_stride: int,
) -> None:
    """`allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    saved = heap_floats(max(allowed_token_ids_stride, stop_token_ids_stride))
    for row in share(programs_0, thread, threads):
        req_idx = expanded_idx_mapping[row]
        values = logits + row * logits_stride
        if num_allowed_token_ids[req_idx] > 0:
            allowed = allowed_token_ids + req_idx * allowed_token_ids_stride
            _keep_only(values, vocab_size, allowed, num_allowed_token_ids[req_idx], saved)

        for i in range(num_logit_bias[req_idx]):
            token = bias_token_ids[req_idx * bias_token_ids_stride + i]
            values[token] += bias[req_idx * bias_stride + i]

        if pos[row] + 1 < min_lens[req_idx]:
            stops = stop_token_ids + req_idx * stop_token_ids_stride
            _forbid(values, stops, num_stop_token_ids[req_idx], saved)
            # A grammar may allow nothing but a stop.
            if restore_when_all_masked[req_idx] and largest(values, vocab_size) == NEG_INF:
                for i in range(num_stop_token_ids[req_idx]):
                    if np.isfinite(saved[i]):
                        values[stops[i]] = saved[i]
    release(saved)
