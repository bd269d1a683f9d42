"""What a draft is trained to do."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_plugin.distill.batches import Batch
from dflash_plugin.distill.model import TorchDraft

_HARD_SHARE = 0.4  # Of a label, for the target's own choice. Its distribution shares the rest.
_LEAST_REACH = 0.2  # A row counts at least this much of the row before it.
_ONWARD = 2  # It counts so much more for each later token that hangs on it.
_FAINT = 0.004  # A label less likely than this is worth no column of the head.
_RANDOM_COLUMNS = 768


def _columns(
    draft: TorchDraft, needed: Tensor, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The head's rows for `needed` tokens, and a sample of the rest with the log of its weight.

    The whole head would cost a small draft more than its layers do.
    """
    is_needed = torch.isin(draft.head_ids, needed)
    own, rest = is_needed.nonzero()[:, 0], (~is_needed).nonzero()[:, 0]
    sample = torch.randperm(len(rest), generator=generator)[:_RANDOM_COLUMNS].to(rest.device)
    columns = torch.cat([own, rest[sample]])
    return columns, ~is_needed[columns] * math.log(max(len(rest) / _RANDOM_COLUMNS, 1))


def _selector_losses(
    draft: TorchDraft,
    hidden: Tensor,
    before: Tensor,
    scores: Tensor,
    offered: Tensor,
    ids: Tensor,
    probs: Tensor,
) -> Tensor:
    """Cross-entropy among the candidates that DFlash2's selector is offered."""
    wanted = ((offered[..., None] == ids[..., None, :]) * probs[..., None, :]).sum(-1)
    scores = scores + draft.selector(hidden, before, offered)
    return -(wanted * scores.log_softmax(-1)).sum(-1)


def block_loss(
    draft: TorchDraft,
    batch: Batch,
    anchors: Tensor,
    is_real: Tensor,
    depth: int,
    generator: torch.Generator,
) -> Tensor:
    """Cross-entropy against the target. A row counts as often as verification would reach it."""
    hidden = draft.blocks(draft.context(batch.states), batch.tokens, anchors, depth)
    positions = anchors[..., None] + torch.arange(depth + 1, device=anchors.device)
    tokens = batch.at(batch.tokens, positions)
    ids, probs = (batch.at(x, positions[..., :-1]) for x in (batch.label_ids, batch.label_probs))
    has_label = is_real[..., None] & (probs[..., 0] > 0)
    probs = F.normalize(probs, 1, -1) * (1 - _HARD_SHARE)
    probs[..., 0] += _HARD_SHARE

    columns, log_weights = _columns(
        draft, torch.cat([ids[probs > _FAINT], batch.tokens.flatten()]), generator
    )
    column_ids = draft.head_ids[columns]
    places = column_ids.new_full((draft.spec.vocab_size,), -1)
    places[column_ids] = torch.arange(len(columns), device=places.device)
    probs = probs * (places[ids] >= 0)
    logits = draft.logits(hidden, columns)
    log_probs = (logits + log_weights).log_softmax(-1).gather(-1, places[ids].clamp(min=0))
    losses = -(probs * log_probs).sum(-1)
    if sizes := draft.spec.dflash2:
        scores, offered = logits.detach().topk(sizes.selector_top_k)
        losses = losses + _selector_losses(
            draft, hidden, tokens[..., :-1], scores, column_ids[offered], ids, probs
        )

    # A sampled prompt may leave the target's own path, and then later rows would never count.
    is_on_path = has_label & (tokens[..., 1:] == ids[..., 0])
    passes = is_on_path * (_LEAST_REACH + (1 - _LEAST_REACH) * log_probs[..., 0].detach().exp())
    reach = F.pad(passes.cumprod(-1), (1, -1), value=1) * has_label
    onward = F.pad(passes.cumprod(-1).flip(-1).cumsum(-1).flip(-1), (-1, 1))
    weights = reach + _ONWARD * onward
    return (losses * weights).sum() / weights.sum().clamp(min=1)
