"""Tokens per step on greedy answers, as a server would count them for chains of one depth."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from dflash_kernels.matches.lookup import lookup
from dflash_plugin.distill.batches import Batch
from dflash_plugin.distill.corpus import Corpus, Text
from dflash_plugin.distill.model import TorchDraft

_TOKENS_AT_ONCE = 16384
_LEAST_GAIN = 1.1  # A draft pass costs about a tenth of a step.


class Figures(NamedTuple):
    draft: float  # Plain DFlash.
    lookup: float
    together: float  # Each step takes the longer of their two chains.

    @property
    def is_worth_serving(self) -> bool:
        return self.together >= _LEAST_GAIN * self.lookup


def _count_copied(text: Text, depth: int) -> torch.Tensor:
    """For each token of the answer as the anchor, how many of lookup's tokens would be accepted."""
    tokens = text.tokens
    anchors = torch.arange(text.answer_start, len(tokens))
    ngram_token_ids = tokens.new_empty(1, len(anchors), depth)
    lookup.reference(
        ngram_token_ids=ngram_token_ids,
        match_lens=tokens.new_empty(1, len(anchors)),
        draft_idx_mapping=torch.arange(len(anchors)),
        all_token_ids=tokens.expand(len(anchors), -1),
        total_len=anchors + 1,
        vocab_size=int(tokens.max()) + 1,
    )
    following = torch.cat([tokens, tokens.new_full((depth,), -2)]).unfold(0, depth, 1)[anchors + 1]
    accepted = (ngram_token_ids[0] == following).cumprod(1).sum(1)
    return torch.cat([accepted.new_zeros(text.answer_start), accepted])


def _count_lookups_steps(text: Text, ngram_lens: torch.Tensor) -> int:
    anchor, steps = text.answer_start, 0
    while anchor < len(text.tokens) - 1:
        anchor += 1 + int(ngram_lens[anchor])
        steps += 1
    return steps


def _count_steps(draft: TorchDraft, batch: Batch, ngram_lens: torch.Tensor) -> int:
    """`ngram_lens` [texts, tokens] is what lookup gets accepted at each anchor."""
    context, steps = draft.context(batch.states), 0
    anchors, last = batch.answer_starts.clone(), batch.lengths - 1
    while len(texts := (anchors < last).nonzero()[:, 0]):
        steps += len(texts)
        if len(texts) < 0.8 * len(anchors):
            context = [(keys[texts], values[texts]) for keys, values in context]
            batch = batch._replace(tokens=batch.tokens[texts])
            anchors, last, ngram_lens = anchors[texts], last[texts], ngram_lens[texts]
            texts = torch.arange(len(texts)).to(texts)
        by_lookup = torch.minimum(anchors + 1 + batch.at(ngram_lens, anchors), last)
        hidden = draft.blocks(context, batch.tokens, anchors[:, None], draft.spec.trained_depth)
        for row in hidden[:, 0].unbind(1):  # Only while the chain holds, as the head is slow.
            chosen = draft.choose(row[texts], batch.tokens[texts, anchors[texts]])
            anchors[texts] += 1
            texts = texts[(chosen == batch.tokens[texts, anchors[texts]]) & (anchors < last)[texts]]
            if not len(texts):
                break
        anchors[texts] += 1  # The target's own token, after a chain that held throughout.
        anchors = torch.maximum(anchors, by_lookup)
    return steps


def _in_batches(corpus: Corpus) -> Iterator[list[Text]]:
    texts = []
    for index in range(len(corpus)):
        texts.append(corpus[index])
        size = len(texts) * max(len(text.tokens) for text in texts)
        if size >= _TOKENS_AT_ONCE or index == len(corpus) - 1:
            yield texts
            texts = []


@torch.no_grad()
def measure(draft: TorchDraft, corpus: Corpus) -> Figures:
    """An answer's first token comes from its prompt's pass, and takes no step."""
    by_draft = by_lookup = by_both = 0
    for texts in _in_batches(corpus):
        batch = Batch.of(texts, draft.head.device)
        counts = [_count_copied(text, draft.spec.trained_depth) for text in texts]
        ngram_lens = pad_sequence(counts, batch_first=True).to(draft.head.device)
        by_draft += _count_steps(draft, batch, torch.zeros_like(ngram_lens))
        by_lookup += sum(map(_count_lookups_steps, texts, counts))
        by_both += _count_steps(draft, batch, ngram_lens)
    tokens = corpus.answer_tokens - len(corpus)
    return Figures(tokens / by_draft, tokens / by_lookup, tokens / by_both)
