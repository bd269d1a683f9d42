"""Statistics of the target's aux hidden states, from a sample of the corpus."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from dflash_plugin.distill.corpus import Corpus

_TOKENS = 50_000
_RIDGE = 0.05


def solve_ridge(gram: Tensor, cross: Tensor, ridge: float) -> Tensor:
    """Least squares, as the rows of a linear layer."""
    damping = ridge * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)
    return torch.linalg.solve(gram + damping, cross).T


class AuxSample:
    """It leaves out given prompts: their start repeats in every text, and has outlying states."""

    def __init__(self, corpus: Corpus, device: torch.device) -> None:
        self._texts: list[tuple[Tensor, Tensor]] = []
        self.count = 0
        while len(self._texts) < len(corpus) and self.count < _TOKENS:
            text = corpus[len(self._texts)]
            span = slice(int((text.label_probs[:, 0] > 0).nonzero()[0]), -1)
            self._texts.append(
                (text.states[span].flatten(1).to(device), text.tokens[span].to(device))
            )
            self.count += len(self._texts[-1][1])
        self.tokens = torch.cat([tokens for _, tokens in self._texts])
        squares = torch.stack(
            [aux_hidden_states.float().square().sum(0) for aux_hidden_states, _ in self._texts]
        ).sum(0)
        # A few channels are a thousand times the rest, so all the work here divides these out.
        self.sizes = (squares / self.count).sqrt().clamp(min=1e-6)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """In parts: the scaled hidden states before a token, those at it, and the token."""
        for start in range(0, len(self._texts), 16):
            texts = self._texts[start : start + 16]
            yield (
                torch.cat([aux_hidden_states[:-1] for aux_hidden_states, _ in texts]) / self.sizes,
                torch.cat([aux_hidden_states[1:] for aux_hidden_states, _ in texts]) / self.sizes,
                torch.cat([tokens[1:] for _, tokens in texts]),
            )

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        gram = self.sizes.new_zeros(len(self.sizes), len(self.sizes))
        cross, total, count = gram.clone(), torch.zeros_like(self.sizes), 0
        for before, at, _ in self.pairs():
            gram.addmm_(at.T, at)
            cross.addmm_(before.T, at)
            total, count = total + at.sum(0), count + len(at)
        return gram / count, cross / count - torch.outer(total, total) / count**2

    def decoder(self, embedding: Tensor, axes: Tensor) -> Tensor:
        """Rows that read a token's centred embedding from its states, along `axes`' columns."""
        mean = embedding[self.tokens].float().mean(0)
        parts = [at.T @ ((embedding[tokens] - mean) @ axes) for _, at, tokens in self.pairs()]
        return solve_ridge(self._moments[0], torch.stack(parts).sum(0) / self.count, _RIDGE / 10)

    def links(self, count: int) -> tuple[Tensor, Tensor]:
        """Canonical correlation of each position with the next, strongest first.

        What the first rows read at one position is most like what the second read at the next.
        """
        gram, cross = self._moments
        identity = torch.eye(len(gram), device=gram.device)
        root = torch.linalg.cholesky(gram + _RIDGE * identity)
        whiten = torch.linalg.solve_triangular(root, identity, upper=False)
        with torch.random.fork_rng([gram.device] if gram.is_cuda else []):
            torch.manual_seed(0)
            left, _, right = torch.svd_lowrank(whiten @ cross @ whiten.T, count, niter=6)
        return left.T @ whiten, right.T @ whiten
