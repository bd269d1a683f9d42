"""The target's sampling noise, and how far a draft should trust it.

The target takes the token with the largest log-probability plus Gumbel noise. vLLM makes that noise
from the seed, position and token, so it is known before drafting. A draft that equalled the target
would add all of it to its own log-probabilities, and be certain. One that knows little should add
little. So a candidate's score is a weighted sum of the two, and its chance the scores' softmax. The
noise's scale is the ratio of the weights. Both are learnt, since a draft may also be too sure or
too unsure of itself.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from dflash_kernels.calibration.state import NEVER
from dflash_kernels.op import Array

_FIRST_WEIGHTS = (1.3, 0.85)
LEAST_PROB = 1e-30
_WORD = 0xFFFFFFFF
_FP64_DOMAIN = 0x9E3779B9  # With use_fp64_gumbel, the draw's upper half starts from this.
_SMALL_DRAW = 0.01  # Below this, 1 - draw loses too many bits.


class NoiseState(NamedTuple):
    hash_start: int
    hash_flip: int
    weights: Array  # [2]: of the log-probability, and of the noise
    curvature: Array  # [3]: of the recent text's log-likelihood, by the two weights and across
    # Each request's last candidates for its next token.
    token_ids: Array  # [max_num_reqs, candidates]
    log_probs: Array  # [max_num_reqs, candidates]: divided by the temperature
    noises: Array  # [max_num_reqs, candidates]
    predicted_at: Array  # [max_num_reqs]: the text's length at that time

    @classmethod
    def allocate(cls, max_num_reqs: int, candidates: int, uses_fp64: bool) -> "NoiseState":
        """On the default device."""
        state = cls(
            hash_start=_FP64_DOMAIN if uses_fp64 else 0,
            hash_flip=_WORD if uses_fp64 else 0,
            weights=torch.empty(2),
            curvature=torch.empty(3),
            token_ids=torch.zeros(max_num_reqs, candidates, dtype=torch.int64),
            log_probs=torch.zeros(max_num_reqs, candidates),
            noises=torch.zeros(max_num_reqs, candidates),
            predicted_at=torch.empty(max_num_reqs, dtype=torch.int32),
        )
        state.reset()
        return state

    def forget_request(self, req_idx: int) -> None:
        self.predicted_at[req_idx].fill_(NEVER)

    def reset(self) -> None:
        for weight, first in zip(self.weights, _FIRST_WEIGHTS, strict=True):
            weight.fill_(first)
        self.curvature.zero_()
        self.predicted_at.fill_(NEVER)


def target_noise(noise: NoiseState, seed: int, position: int, token: int) -> np.float32:
    """For the token after `position`. The draw is MurmurHash3 of the four words."""
    bits = noise.hash_start
    for word in (seed & _WORD, seed >> 32 & _WORD, position & _WORD, token & _WORD):
        key = word * 0xCC9E2D51 & _WORD
        bits ^= ((key << 15 | key >> 17) & _WORD) * 0x1B873593 & _WORD
        bits = ((bits << 13 | bits >> 19) & _WORD) * 5 + 0xE6546B64 & _WORD
    bits ^= 16
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & _WORD
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & _WORD
    draw = (np.float32(bits ^ bits >> 16 ^ noise.hash_flip) + np.float32(0.5)) * np.float32(2**-32)
    return -np.log(-np.log1p(-min(draw, np.float32(1 - 2**-24))))


_SMALL = tl.constexpr(_SMALL_DRAW)


@triton.jit
def _absorb(bits, word):
    key = word.to(tl.uint32) * 0xCC9E2D51
    bits ^= (key << 15 | key >> 17) * 0x1B873593
    return (bits << 13 | bits >> 19) * 5 + 0xE6546B64


@triton.jit
def draw_target_noise(seed, position, tokens, HASH_START: tl.constexpr, HASH_FLIP: tl.constexpr):
    bits = _absorb(_absorb(tl.full([], HASH_START, tl.uint32), seed), seed >> 32)
    bits = _absorb(_absorb(bits, position) + tl.zeros(tokens.shape, tl.uint32), tokens) ^ 16
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    bits = (bits ^ bits >> 13) * 0xC2B2AE35
    draw = ((bits ^ bits >> 16 ^ HASH_FLIP).to(tl.float32) + 0.5) * 2.0**-32
    series = draw * (1 + draw * (0.5 + draw / 3))
    return -tl.log(tl.where(draw < _SMALL, series, -tl.log(tl.maximum(1 - draw, 2.0**-24))))
