"""Valid random arguments for the kernels of shared noise."""

import torch

from dflash_kernels.examples import Arguments, Examples
from dflash_kernels.noise.state import NoiseState


class NoiseExamples(Examples):
    def _noise(self) -> NoiseState:
        size = (self.max_num_reqs, self.shape.candidates)
        with torch.device(self.device):
            noise = NoiseState.allocate(*size, uses_fp64=self._vary(False, True))
        noise.curvature[:2] = self._below(20, 2)
        noise.token_ids.copy_(self._below(3, *size))
        noise.log_probs.copy_((2 * self._floats(*size)).log_softmax(1))
        noise.noises.copy_(self._floats(*size))
        noise.predicted_at.copy_(self._predicted_positions())
        return noise

    def _sampling(self) -> Arguments:
        temperatures = [self._vary(1.0, 0.6, 1.3, 0.0) for _ in range(self.max_num_reqs)]
        return dict(
            noise=self._noise(),
            draft_idx_mapping=self.draft_idx_mapping,
            temperatures=torch.tensor(temperatures, device=self.device),
            seeds=self._below(2**62, self.max_num_reqs) - 2**61,
            total_len=1 + self._below(999, self.max_num_reqs).int(),
        )

    def share_noise(self) -> Arguments:
        s = self.shape
        logits = self._floats(s.requests, s.depth, self._vary(1, s.candidates), s.candidates + 1)
        cond_probs = logits.softmax(-1)[..., :-1].contiguous()
        cond_probs[:, -1:, :, -1] *= self._vary(1.0, 0.0, torch.nan)
        return dict(cond_probs=cond_probs, ids=self._candidates(s.depth), **self._sampling())

    def update_noise_scale(self) -> Arguments:
        return dict(
            noise=self._noise(), draft_idx_mapping=self.draft_idx_mapping, **self._all_token_ids()
        )

    def choose_token(self) -> Arguments:
        s = self.shape
        logits = self._floats(s.requests, s.candidates).sort(1, descending=True).values
        return dict(
            tokens=self._below(9, s.requests),
            kept_ids=self._below(9, s.requests, s.depth, s.candidates),
            kept_probs=self._floats(s.requests, s.depth, s.candidates),
            ids=self._candidates(1)[:, 0].contiguous(),
            logits=logits,
            totals=logits.logsumexp(1, keepdim=True) + 0.1,
            step=self._below(s.depth, 1),
            **self._sampling(),
        )
