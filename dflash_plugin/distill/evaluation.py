"""Tokens per step of plain DFlash on greedy answers, as a server would count them."""

import torch

from dflash_plugin.distill.batches import Batch
from dflash_plugin.distill.corpus import Corpus
from dflash_plugin.distill.model import TorchDraft

_TOKENS_AT_ONCE = 16384


def _count_steps(draft: TorchDraft, batch: Batch) -> int:
    context, steps = draft.context(batch.states), 0
    anchors, last = batch.answer_starts.clone(), batch.lengths - 1
    while len(texts := (anchors < last).nonzero()[:, 0]):
        steps += len(texts)
        if len(texts) < 0.8 * len(anchors):
            context = [(keys[texts], values[texts]) for keys, values in context]
            batch = batch._replace(tokens=batch.tokens[texts])
            anchors, last, texts = anchors[texts], last[texts], torch.arange(len(texts)).to(texts)
        hidden = draft.blocks(context, batch.tokens, anchors[:, None], draft.spec.trained_depth)
        for row in hidden[:, 0].unbind(1):  # Only while the chain holds, as the head is dear.
            chosen = draft.choose(row[texts], batch.tokens[texts, anchors[texts]])
            anchors[texts] += 1
            texts = texts[(chosen == batch.tokens[texts, anchors[texts]]) & (anchors < last)[texts]]
            if not len(texts):
                break
        anchors[texts] += 1  # The target's own token, after a chain that held throughout.
    return steps


@torch.no_grad()
def tokens_per_step(draft: TorchDraft, corpus: Corpus) -> float:
    """An answer's first token comes from its prompt's pass, and takes no step."""
    steps, texts = 0, []
    for index in range(len(corpus)):
        texts.append(corpus[index])
        size = len(texts) * max(len(text.tokens) for text in texts)
        if size >= _TOKENS_AT_ONCE or index == len(corpus) - 1:
            steps, texts = steps + _count_steps(draft, Batch.of(texts, draft.head.device)), []
    return (corpus.answer_tokens - len(corpus)) / steps
