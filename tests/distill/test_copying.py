"""A new DFlash2 draft copies before it has been trained."""

import math

import torch

from dflash_plugin.checkpoint.spec import DFlash2, DraftSpec, Layer
from dflash_plugin.distill.batches import Batch
from dflash_plugin.distill.corpus import LABELS, Text
from dflash_plugin.distill.initial import initial_tensors
from dflash_plugin.distill.model import TorchDraft
from dflash_plugin.distill.sample import AuxSample

WIDTH, VOCAB, HALF = 256, 300, 30
SPEC = DraftSpec(
    hidden_size=WIDTH, intermediate_size=64, heads=4, kv_heads=2, head_size=64,
    layers=(Layer(None, True),) * 4, vocab_size=VOCAB, draft_vocab_size=VOCAB, block_size=5,
    mask_id=0, aux_layer_ids=(0, 1), aux_hidden_size=WIDTH, target_layers=3, bias=True,
    rope={"rope_type": "default", "rope_theta": 1e12}, dflash2=DFlash2(2, 64, 4, 4),
)  # fmt: skip


def test_each_layer_after_the_first_copies_one_more_token():
    generator = torch.Generator().manual_seed(0)
    embedding = torch.randn(VOCAB, WIDTH, generator=generator) / math.sqrt(WIDTH)

    def said_twice():
        """Random words, whose aux_layer_ids hold each one and the one before it."""
        tokens = (1 + torch.randperm(VOCAB - 1, generator=generator)[:HALF]).repeat(2)
        states = torch.stack([embedding[tokens], embedding[tokens.roll(1)]], 1)
        labels = torch.ones(len(tokens), LABELS)
        return Text(tokens, HALF, labels, labels, states)

    sample = AuxSample([said_twice() for _ in range(200)], torch.device("cpu"))
    draft = TorchDraft(SPEC, initial_tensors(SPEC, sample, embedding, 0), embedding, embedding)
    batch = Batch.of([said_twice() for _ in range(8)], torch.device("cpu"))
    anchors = torch.arange(HALF + 1, 2 * HALF - 5).expand(8, -1)
    truth = batch.at(batch.tokens, anchors[..., None] + torch.arange(5))
    hidden = draft.blocks(draft.context(batch.states), batch.tokens, anchors, 4)
    is_right = draft.choose(hidden, truth[..., :-1]) == truth[..., 1:]
    *copied, beyond = is_right.float().mean((0, 1)).tolist()
    assert min(copied) > 0.8 and beyond < 0.1
