"""Valid random arguments for the kernels that read each row's own text."""

import torch

from dflash_kernels.examples import Arguments, Examples
from dflash_kernels.logits.end_thinking import Thinking
from dflash_kernels.logits.forbid_words import BadWords
from dflash_kernels.logits.penalise_paths import Penalties
from dflash_kernels.logits.row_tokens import RowTokens
from dflash_kernels.logits.trace_paths import trace_paths

_LETTERS = 2  # So few that phrases often match.
_MOST_WORDS = 6


class PathExamples(Examples):
    def _each_request(self, *choices: float) -> torch.Tensor:
        values = [self._vary(*choices) for _ in range(self.max_num_reqs)]
        dtype = torch.int32 if isinstance(choices[0], int) else torch.float32
        return torch.tensor(values, dtype=dtype, device=self.device)

    def _tokens_and_logits(self, letters: int) -> Arguments:
        traced = self.trace_paths()
        traced["tokens"] %= letters
        trace_paths.reference(**traced)
        context, vocabulary = self.shape.context, self.shape.vocabulary
        row_tokens = RowTokens(
            expanded_idx_mapping=traced["expanded_idx_mapping"],
            all_token_ids=self._below(letters, self.max_num_reqs, context + 2).int(),
            total_len=self._each_request(context, 1, 2),
            paths=traced["paths"],
            depths=traced["depths"],
        )
        logits = self._floats(len(row_tokens.depths), vocabulary + 16)
        return dict(logits=logits[:, :vocabulary], row_tokens=row_tokens)

    def trace_paths(self) -> Arguments:
        nodes = self.shape.nodes
        counts = [min(count, nodes + 1) for count in self.counts]
        rows = sum(counts)
        return dict(
            paths=self._below(9, rows, nodes).int(),
            depths=self._below(9, rows).int(),
            expanded_idx_mapping=self.idx_mapping.repeat_interleave(self._ints(counts)),
            expanded_local_pos=self._ints([row for count in counts for row in range(count)]),
            tokens=self._below(self.shape.vocabulary + 1, self.max_num_reqs, nodes) - 1,
            parents=self.parents,
        )

    def penalise_paths(self) -> Arguments:
        vocabulary = self.shape.vocabulary
        counts = self._below(300, self.max_num_reqs, vocabulary) - self._vary(296, 150)
        bits = self._below(2**32, self.max_num_reqs, -(-vocabulary // 32)) - 2**31
        penalties = Penalties(
            repetition=self._each_request(1.3, 1.0, 1.0, 0.8),
            frequency=self._each_request(0.4, 0.0, 0.0, -1.0),
            presence=self._each_request(1.5, 0.0, 0.0),
            prompt_bits=bits.int() & bits.int().roll(1),
            counts=counts.clamp(min=0).int(),
        )
        return self._tokens_and_logits(self._vary(vocabulary, 5)) | dict(penalties=penalties)

    def forbid_words(self) -> Arguments:
        sizes = 1 + self._below(4, self.max_num_reqs, _MOST_WORDS)
        offsets = torch.nn.functional.pad(sizes.cumsum(1), (1, 0))
        tokens = self._below(_LETTERS, self.max_num_reqs, 4 * _MOST_WORDS)
        tokens.scatter_(1, offsets[:, 1:] - 1, self._below(self.shape.vocabulary, *sizes.shape))
        words = BadWords(
            tokens=tokens.int(),
            offsets=offsets.int(),
            num_words=self._each_request(_MOST_WORDS, 3, 0),
            prompt_len=self._each_request(0, 1),
        )
        return self._tokens_and_logits(_LETTERS) | dict(words=words)

    def end_thinking(self) -> Arguments:
        thinking = Thinking(
            budgets=self._each_request(1, 0, 3, -1),
            opened_at=self._each_request(0, -1),
            closed_at=self._each_request(-1, 1),
            opening=self._below(_LETTERS, self._vary(2, 1, 3)).int(),
            closing=self._below(_LETTERS, self._vary(3, 1, 2)).int(),
            ending=self._below(_LETTERS, self._vary(3, 1, 5)).int(),
        )
        return self._tokens_and_logits(_LETTERS) | dict(thinking=thinking)
