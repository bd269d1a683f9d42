"""vLLM's sampled drafts and its two rules for them, which would be unfair on the interpreter."""

from typing import Annotated, Any

import torch

from dflash_plugin.cpu.native.lang import Floats, Ints
from dflash_plugin.cpu.native.launch import Kernel, Size
from dflash_plugin.cpu.native.stand_ins import sampling
from dflash_plugin.cpu.native.stand_ins.noise import acceptance_uniform


def gumbel_sample(
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    pos: torch.Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: torch.Tensor | None = None,
    logits_cache_col: torch.Tensor | None = None,
) -> torch.Tensor:
    """A draft's logits are kept, and each of its steps has a seed of its own."""
    idx_mapping = expanded_idx_mapping.long()
    if logits_cache is None or logits_cache_col is None:
        return sampling.gumbel_sample(
            logits, expanded_idx_mapping, temperature, seed, pos, apply_temperature, is_drafting
        )
    steps, rows = logits_cache_col.long().expand(len(logits)), torch.arange(len(logits))
    _keep_logits(
        cache=logits_cache,
        logits=logits.contiguous(),
        states=idx_mapping.contiguous(),
        steps=steps.contiguous(),
    )
    own_rows, seeds = rows.masked_fill(idx_mapping < 0, -1), seed[idx_mapping] ^ steps << 32
    return sampling.gumbel_sample(
        logits, own_rows, temperature[idx_mapping], seeds, pos, apply_temperature, is_drafting
    )


@Kernel
def _keep_logits(
    cache: Floats,
    logits: Floats,
    states: Ints,
    steps: Ints,
    rows: Annotated[int, Size("logits", 0)],
    count: Annotated[int, Size("logits", 1)],
    depth: Annotated[int, Size("cache", 1)],
    width: Annotated[int, Size("cache", 2)],
) -> None:
    for row in range(rows):
        kept = cache + (states[row] * depth + steps[row]) * width
        for token in range(count if states[row] >= 0 else 0):
            kept[token] = logits[row * count + token]


@Kernel
def _draw_uniforms(
    out: Floats, positions: Ints, seed: int, by_step: int, count: Annotated[int, Size("out", 0)]
) -> None:
    for step in range(count):
        out[step] = acceptance_uniform(seed ^ (step * by_step << 32), positions[step])


def _count_accepted(
    target: torch.Tensor,
    draft: torch.Tensor,
    tokens: torch.Tensor,
    uniforms: torch.Tensor,
    as_block: bool,
) -> tuple[int, torch.Tensor]:
    """From both's probabilities at each step. Also returns the odds of the token after those."""
    steps = torch.arange(len(tokens))
    ratios = (target[steps, tokens] / draft[steps, tokens]).nan_to_num(0.0)
    weights = torch.ones(len(target))
    for step in range(len(tokens) if as_block else 0):
        weights[step + 1] = (weights[step] * ratios[step]).clamp(max=1)
    odds = (weights[:, None] * target - draft).clamp_(min=0)
    if not as_block:
        count = int((ratios > uniforms).cumprod(0).sum())
        return count, odds[count]
    masses = odds[1:].sum(1)
    chances = (masses / (masses + 1 - weights[1:])).nan_to_num(1.0)
    count = max((steps + 1)[uniforms <= chances].tolist(), default=0)
    return count, odds[count]


def rejection_sample(
    target_logits: torch.Tensor,
    draft_logits_cache: Any,
    draft_sampled: torch.Tensor,
    cu_num_logits: torch.Tensor,
    pos: torch.Tensor,
    idx_mapping: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    expanded_local_pos: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    num_speculative_steps: int,
    use_block_verification: bool = False,
    skip_masked_vocab_blocks: bool = False,
    draft_temperature: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A request that samples has its result redone, unless the drafts and the rule are plain."""
    sampled, num_sampled = sampling.verify_chains(
        target_logits,
        draft_sampled,
        cu_num_logits,
        pos,
        idx_mapping,
        temperature,
        seed,
        num_speculative_steps,
    )
    if draft_logits_cache is None and not use_block_verification:
        return sampled, num_sampled
    divisors = temperature if draft_temperature is None else draft_temperature
    starts = cu_num_logits.tolist()
    for request, state in enumerate(idx_mapping.tolist()):
        if temperature[state] == 0:
            continue
        start, tokens = starts[request], draft_sampled[starts[request] + 1 : starts[request + 1]]
        tokens = tokens[: int((tokens >= 0).cumprod(0).sum())].long()
        target = target_logits[start : start + len(tokens) + 1].float().softmax(1)
        draft = torch.zeros_like(target)
        if draft_logits_cache is None:
            draft[torch.arange(len(tokens)), tokens] = 1
        else:
            rows = draft_logits_cache.row_mapping
            kept = draft_logits_cache.values[state if rows is None else rows[state], : len(tokens)]
            kept = kept[:, : target.shape[1]].float() / divisors[state]
            draft[:-1, : kept.shape[1]] = kept.softmax(1)
        uniforms = torch.empty(len(tokens))
        _draw_uniforms(
            out=uniforms,
            positions=pos[start:],
            seed=int(seed[state]),
            by_step=use_block_verification,
        )
        count, odds = _count_accepted(target, draft, tokens, uniforms, use_block_verification)
        sampled[request, :count], num_sampled[request] = tokens[:count], count + 1
        sampled[request, count] = sampling.gumbel_sample(
            odds.log()[None],
            idx_mapping[request:][:1],
            temperature,
            seed,
            pos[start + count :][:1],
            False,
            False,
        )[0]
    return sampled, num_sampled
