"""Gives a draft the noise with which the target is going to sample. The text does not change."""

import torch

from dflash_kernels.noise.choose_token import choose_token
from dflash_kernels.noise.share_noise import share_noise
from dflash_kernels.noise.state import NoiseState
from dflash_kernels.noise.update_noise_scale import update_noise_scale
from dflash_plugin.engine.propose.candidates import Candidates, Ranking
from dflash_plugin.engine.propose.request_tokens import RequestTokens


class SharedNoise:
    """Each `idx_mapping` holds a req_idx for each request, or -1."""

    def __init__(self, req_tokens: RequestTokens, top_k: int, uses_fp64: bool) -> None:
        self._req_tokens = req_tokens
        self._temperatures = req_tokens.temperatures
        self.is_on = True
        with req_tokens.total_len.device:
            self.state = NoiseState.allocate(len(req_tokens.total_len), top_k, uses_fp64)

    def turn_off(self) -> None:
        """vLLM's sampler needs this: its test is biased by a proposal that knows the noise."""
        self.is_on = False
        self._temperatures = torch.zeros_like(self._temperatures)

    def share(self, idx_mapping: torch.Tensor, drafted: Candidates) -> None:
        """Learns from the last step, and changes the probabilities of sampled requests in place."""
        if not self.is_on:
            return
        update_noise_scale(
            noise=self.state,
            draft_idx_mapping=idx_mapping,
            all_token_ids=self._req_tokens.all_token_ids,
            total_len=self._req_tokens.total_len,
        )
        share_noise(
            cond_probs=drafted.probs,
            noise=self.state,
            ids=drafted.token_ids,
            draft_idx_mapping=idx_mapping,
            temperatures=self._temperatures,
            seeds=self._req_tokens.seeds,
            total_len=self._req_tokens.total_len,
        )

    def choose(
        self, kept: Candidates, idx_mapping: torch.Tensor, ranking: Ranking, step: torch.Tensor
    ) -> torch.Tensor:
        """The tokens from which a draft goes on. `kept` gets its candidates at depth `step`."""
        num_reqs = len(idx_mapping)
        tokens = ranking.ids.new_empty(num_reqs)
        choose_token(
            tokens=tokens,
            kept_ids=kept.token_ids[:num_reqs],
            kept_probs=kept.probs[:num_reqs, :, 0],
            ids=ranking.ids,
            logits=ranking.values,
            totals=ranking.totals,
            step=step.view(1),
            noise=self.state,
            draft_idx_mapping=idx_mapping,
            temperatures=self._temperatures,
            seeds=self._req_tokens.seeds,
            total_len=self._req_tokens.total_len,
        )
        return tokens
