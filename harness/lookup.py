"""Lookup's trees and vLLM's `suffix`, on texts that are given and with no model."""

from types import SimpleNamespace

import torch

from dflash_kernels.calibration.state import INDEPENDENT
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.engine.propose.tree_builder import TreeBuilder, Trees
from dflash_plugin.engine.scheduler.history import PUBLIC_SCOPE, Answer
from dflash_plugin.options.schema import Options

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def use_this_devices_kernels():
    if DEVICE.type == "cpu":
        from dflash_plugin.cpu import overrides

        overrides.install()


class Proposer:
    """Serves one request at a time. A proposal is its nodes' tokens, and their parents' rows."""

    def __init__(self, max_length):
        with DEVICE:
            self.text = torch.zeros(1, max_length, dtype=torch.int32)
            self.total_len = torch.zeros(1, dtype=torch.int32)
            self.idx_mapping = torch.zeros(1, dtype=torch.int64)

    def serve(self, prompt, answer):
        """The steps that the answer takes after its first token, which the prompt's step gives."""
        text, length, steps = prompt + answer, len(prompt) + 1, 0
        self.text[0, : len(text)] = torch.tensor(text)
        while length < len(text):
            self.total_len.fill_(length)
            row = 0
            for node, (token, parent) in enumerate(zip(*self.propose(), strict=True), 1):
                if parent == row and [token] == text[length : length + 1]:
                    row, length = node, length + 1
            length, steps = length + 1, steps + 1
        self.total_len.fill_(len(text))
        self.finish(prompt, answer)
        return steps


class LookupTrees(Proposer):
    def __init__(self, max_length, nodes, history_tokens):
        super().__init__(max_length)
        zeros = torch.zeros(1, device=DEVICE)
        texts = RequestTokens(self.text, self.total_len, zeros, zeros.long(), 1 << 24)
        options = Options(lookup=True, depth=nodes, history_tokens=history_tokens)
        self.trees = Trees(1, nodes, DEVICE)
        self.trees.branching.fill_(True)
        self.builder = TreeBuilder(self.trees, texts, options, 1, INDEPENDENT)
        self.history = self.builder.lookup.history
        if self.history:
            self.history.allocate(history_tokens)
            self.use_scope(PUBLIC_SCOPE)

    def use_scope(self, scope):
        self.scope = scope
        self.history.state.req_scopes.fill_(scope)

    def propose(self):
        return self.builder.look_up(self.idx_mapping)[0].tolist(), self.trees.parents[0].tolist()

    def finish(self, prompt, answer):
        self.builder.forget_request(0)
        if self.history:
            self.history.write([(self.scope, Answer.of(prompt + answer, len(prompt)))])


class Suffix(Proposer):
    """vLLM's own speculator, given the little that it reads of an engine."""

    def __init__(self, max_length, nodes, history_tokens, longest_match=24):
        from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

        super().__init__(max_length)
        config = SimpleNamespace(
            speculative_config=SimpleNamespace(
                num_speculative_tokens=nodes,
                suffix_decoding_max_tree_depth=longest_match,
                suffix_decoding_corpus_tokens=history_tokens,
                suffix_decoding_max_cached_requests=1,  # Any but 0.
                enable_adaptive_verification=False,
            ),
            scheduler_config=SimpleNamespace(max_num_seqs=1),
            model_config=SimpleNamespace(max_model_len=max_length),
        )
        self._states = SimpleNamespace(
            all_token_ids=SimpleNamespace(gpu=self.text),
            total_len=SimpleNamespace(gpu=self.total_len),
            prompt_len=SimpleNamespace(np=[0]),
            req_id_to_index={"only": 0},
        )
        self.speculator = SuffixSpeculator(config, DEVICE, self._states)
        self._batch = SimpleNamespace(num_reqs=1, idx_mapping=self.idx_mapping)

    def propose(self):
        ones, last = torch.ones_like(self.total_len), self.text[:, self.total_len - 1].long()
        drafts = self.speculator.propose(self._batch, *[None] * 4, ones, None, last, *[None] * 3)
        return drafts[0].tolist(), range(drafts.shape[1])

    def finish(self, prompt, answer):
        self._states.prompt_len.np[0] = len(prompt)
        self.speculator.on_requests_finished({"only"})
