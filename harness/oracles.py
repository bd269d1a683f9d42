"""What the engine should have produced, computed without it."""

import itertools
import math
from functools import cache

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file

from dflash_kernels.calibration.state import CEILING
from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.checkpoint.stored import read_mask_embedding
from dflash_plugin.distill.model import TorchDraft
from harness.tiny_models import DEPTH, load_target


@cache
def _run_target(folder, text):
    with torch.no_grad():
        return load_target(folder)(torch.tensor([text]), output_hidden_states=True, use_cache=False)


def logprobs_of(target_folder, output):
    """transformers' distribution for each token of the answer."""
    prompt = output.prompt_token_ids
    logits = _run_target(target_folder, (*prompt, *output.outputs[0].token_ids)).logits
    return logits[0, len(prompt) - 1 : -1].log_softmax(-1)


def assert_greedy(target_folder, output):
    """Every token is transformers' choice, with its log-probability if one was asked for."""
    (answer,) = output.outputs
    tokens, logprobs = list(answer.token_ids), logprobs_of(target_folder, output)
    assert tokens == logprobs.argmax(-1).tolist()
    if answer.logprobs:
        served = [step[token].logprob for step, token in zip(answer.logprobs, tokens, strict=True)]
        torch.testing.assert_close(torch.tensor(served), logprobs.amax(-1), atol=2e-4, rtol=0)


class AuthorsOracle:
    """The `dflash` package."""

    def __init__(self, target_folder, draft_folder):
        self.target_folder, self.target = target_folder, load_target(target_folder)
        kind = DFlash2DraftModel if read_draft(str(draft_folder)).dflash2 else DFlashDraftModel
        self.draft = kind.from_pretrained(draft_folder, dtype=torch.float32).eval()

    @torch.no_grad()
    def _read_block(self, text, anchor, depth):
        states = _run_target(self.target_folder, text).hidden_states
        block = torch.tensor([[text[anchor]] + [self.draft.mask_token_id] * depth])
        scale = self.draft.config.dflash_config.get("input_embedding_scale", 1)
        return self.draft(
            position_ids=torch.arange(anchor + depth + 1)[None],
            noise_embedding=self.target.get_input_embeddings()(block) * scale,
            target_hidden=extract_context_feature(states, self.draft.target_layer_ids)[:, :anchor],
        )[:, 1:]

    @torch.no_grad()
    def probabilities(self, text, anchor, depth):
        """Of a DFlash draft: [depth, vocabulary]."""
        hidden = self._read_block(text, anchor, depth)
        return self.draft.compute_logits(hidden, self.target.lm_head)[0].softmax(-1)

    @torch.no_grad()
    def propose(self, text, anchor, depth):
        hidden = self._read_block(text, anchor, depth)
        if isinstance(self.draft, DFlash2DraftModel):
            anchors = torch.tensor([text[anchor]])
            return self.draft.propose(hidden, anchors, self.target.lm_head, 0.0)[0][0].tolist()
        return self.draft.compute_logits(hidden, self.target.lm_head).argmax(-1)[0].tolist()


class TorchOracle:
    """The trainer's plain PyTorch draft, for what the authors' package lacks."""

    def __init__(self, target_folder, draft_folder, spec=None, tensors=None):
        spec, mask = spec or read_draft(str(draft_folder)), draft_folder / "mask_embedding.pt"
        tensors = tensors or load_file(draft_folder / "model.safetensors")
        tensors = {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}
        mask_embedding = read_mask_embedding(mask, spec) if mask.exists() else None
        self.target_folder, target = target_folder, load_target(target_folder)
        shared = target.get_input_embeddings().weight, target.get_output_embeddings().weight
        self.draft = TorchDraft(spec, tensors, *shared, mask_embedding)

    @torch.no_grad()
    def propose(self, text, anchor, depth):
        states = _run_target(self.target_folder, text).hidden_states
        context = self.draft.context(
            torch.stack([states[layer_id + 1] for layer_id in self.draft.spec.aux_layer_ids], 2)
        )
        path = [torch.tensor(text[anchor])]
        for row in self.draft.blocks(
            context, torch.tensor([text]), torch.tensor([[anchor]]), depth
        )[0, 0]:
            path.append(self.draft.choose(row, path[-1]))
        return [int(token) for token in path[1:]]


def assert_proposals(oracle, output, proposals, limit=math.inf, depth=DEPTH):
    """`proposals` maps an anchor's position to tokens. Blocks that reach `limit` are cut short."""
    text = (*output.prompt_token_ids, *output.outputs[0].token_ids)
    checked = {p: x for p, x in proposals.items() if p < len(text) and p + depth < limit}
    assert checked or len(output.prompt_token_ids) + depth >= limit
    assert checked == {anchor: oracle.propose(text, anchor, depth) for anchor in checked}


def assert_best_tree(oracle, text, anchor, tree, nodes):
    """`tree` holds the `nodes` likeliest paths under the draft's own probabilities, in order."""
    table = oracle.probabilities(text, anchor, DEPTH).clamp(max=CEILING)
    rows = table.tolist()

    def probability(path):
        return math.prod(rows[depth][token] for depth, token in enumerate(path))

    likely = table.topk(nodes).indices.tolist()
    every = [path for size in range(DEPTH) for path in itertools.product(*likely[: size + 1])]
    paths = [()]
    for token, parent in zip(tree.tokens, tree.parents, strict=False):
        paths.append((*paths[parent], token))
    assert len(set(paths)) == nodes + 1
    best = sorted(map(probability, every), reverse=True)[:nodes]
    assert list(map(probability, paths[1:])) == pytest.approx(best, rel=2e-3)


def assert_trees(oracle, outputs, engine, nodes):
    """Every proposal is the best tree, and some were drafted from a branch that had been moved."""
    after_a_branch = 0
    for output in outputs:
        text = (*output.prompt_token_ids, *output.outputs[0].token_ids)
        for anchor, tree in engine.trees(output).items():
            if anchor < len(text):
                assert_best_tree(oracle, text, anchor, tree, nodes)
                after_a_branch += tree.follows_a_branch
    assert after_a_branch >= 2


def step_lengths(oracle, text, prompt_length, depth):
    """The tokens that each verification of a plain chain yields, until the text runs out."""
    lengths, anchor = [], prompt_length
    while anchor < len(text) - 1:
        pairs = zip(oracle.propose(tuple(text), anchor, depth), text[anchor + 1 :], strict=False)
        agrees = [drafted == true for drafted, true in pairs]
        lengths.append([*agrees, False].index(False) + 1)
        anchor += lengths[-1]
    return lengths
