"""Texts padded into batches. A step's batch depends only on its number, so a run can resume."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dflash_plugin.distill.corpus import Corpus, Text

_PROMPT_LOT = 0.85  # A prompt that the target wrote has labels too, and gets a few of the anchors.


class Batch(NamedTuple):
    """The fields of `Text`, with a first dimension of texts."""

    tokens: Tensor
    answer_starts: Tensor
    lengths: Tensor
    label_ids: Tensor
    label_probs: Tensor
    states: Tensor

    @classmethod
    def of(cls, texts: list[Text], device: torch.device) -> "Batch":
        def padded(name: str) -> Tensor:
            return pad_sequence([getattr(text, name).to(device) for text in texts], True)

        return cls(
            padded("tokens"),
            torch.tensor([text.answer_start for text in texts], device=device),
            torch.tensor([len(text.tokens) for text in texts], device=device),
            padded("label_ids").long(),
            padded("label_probs").float(),
            padded("states"),
        )

    def at(self, values: Tensor, positions: Tensor) -> Tensor:
        """`values[text, positions[text]]`. A position beyond the batch reads its last."""
        texts = torch.arange(len(values), device=values.device)
        texts = texts.view(-1, *[1] * (positions.dim() - 1))
        return values[texts, positions.clamp(max=values.shape[1] - 1)]


@lru_cache(2)
def _order(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def draw_texts(corpus: Corpus, number: int, size: int, seed: int) -> list[Text]:
    """Batch `number` of an endless run of shuffled epochs."""
    places = (divmod(number * size + i, len(corpus)) for i in range(size))
    return [corpus[int(_order(len(corpus), seed + epoch)[i])] for epoch, i in places]


def draw_anchors(batch: Batch, count: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Up to `count` distinct anchors in each text, and which of them are real."""
    has_label = batch.label_probs[:, :, 0] > 0
    lots = torch.rand(has_label.shape, generator=generator).to(has_label.device)
    position = torch.arange(lots.shape[1], device=lots.device)
    lots = lots * torch.where(position >= batch.answer_starts[:, None], 1, _PROMPT_LOT)
    lots, anchors = (lots * has_label).topk(min(count, lots.shape[1]))
    return anchors, lots > 0
