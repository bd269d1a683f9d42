"""A kind of draft needs only a `DraftSource`, and a speculator that a config names."""

import torch

from dflash_kernels.calibration.state import INDEPENDENT
from dflash_plugin.engine.propose.candidates import Candidates
from dflash_plugin.engine.propose.speculator import TreeSpeculator
from harness.engine import engine, greedy, no_draft
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, prompts


class KnownTextSource:
    """Its second candidate is right at every depth, and its first never."""

    top_k, form, skips_requests = 2, INDEPENDENT, True
    text = ()

    def __init__(self, req_tokens, nodes):
        self._total_len, self._nodes = req_tokens.total_len, nodes

    def draft(self, step, reqs, timer):
        idx_mapping = reqs.idx_mapping.long()
        text = torch.tensor([*self.text, *[0] * 2 * DEPTH])
        right = text[self._total_len[idx_mapping, None] + torch.arange(DEPTH)]
        token_ids = torch.stack([torch.ones_like(right), right], 2)
        probs = torch.tensor([0.5, 0.45]).repeat(len(right), DEPTH, 1, 1)
        tokens = torch.empty(len(right), self._nodes, dtype=torch.int64)
        self.outputs.build_trees(tokens, idx_mapping, Candidates(token_ids, probs))
        self.outputs.record_first_tokens(idx_mapping, token_ids[:, 0, 0])
        return tokens

    def _nothing(self, *_, **__):
        """It has no cache, graphs or state."""

    update_requests = repeat_plain_step = update = dummy_draft = _nothing
    init_cudagraph_manager = warm_up = capture = reset_state = _nothing


class KnownTextSpeculator(TreeSpeculator):
    def __init__(self, vllm_config, device, req_states):
        super().__init__(vllm_config, device, req_states)
        self.use_source(KnownTextSource(self.req_tokens, self.trees.nodes))


def test_a_new_source_gets_trees(monkeypatch):
    from dflash_plugin.engine.config.lookup import LookupConfig

    target, prompt = tiny_pair("dense").target, prompts(9)
    with engine(target) as e:
        (plain,) = e.generate(prompt, greedy(41))
    monkeypatch.setattr(KnownTextSource, "text", [*prompt[0], *plain.outputs[0].token_ids])
    monkeypatch.setattr(LookupConfig, "speculator_class", f"{__name__}.KnownTextSpeculator")
    with engine(target, no_draft(DEPTH, tree_nodes=47, budget="fixed")) as e:
        (output,) = e.generate(prompt, greedy(41))
        assert_greedy(target, output)
        assert e.tokens_per_step([output]) > DEPTH
        assert any(tree.follows_a_branch for tree in e.trees(output).values())
