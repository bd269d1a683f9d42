"""The draft under training."""

from typing import Any

import torch
from torch import Tensor

from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.stored import StoredDraft
from dflash_plugin.distill.copying import can_copy
from dflash_plugin.distill.corpus import Corpus
from dflash_plugin.distill.initial import embedding_size, initial_tensors, writes_rows
from dflash_plugin.distill.model import TorchDraft
from dflash_plugin.distill.sample import AuxSample
from dflash_plugin.distill.teacher import Teacher

_FROZEN = ("embed_tokens.weight", "lm_head.weight", "d2t")
_NEW_RATE, _TUNING_RATE = 0.08, 0.02
_WIRED_SHARE, _VECTOR_SHARE = 0.05, 0.12  # Of that rate.
_WIRED_WAIT = 25  # Steps. Until the rest knows which tokens are common, it would unlearn copying.


class Student:
    def __init__(
        self,
        spec: DraftSpec,
        start: StoredDraft | None,
        teacher: Teacher,
        corpus: Corpus,
        seed: int,
    ) -> None:
        self.spec, self._is_new, self._teacher = spec, start is None, teacher
        sample = AuxSample(corpus, teacher.device)
        given = start.tensors if start else initial_tensors(spec, sample, teacher.embedding, seed)
        tensors = {name: tensor.to(teacher.device) for name, tensor in given.items()}
        self._frozen = {name: tensors.pop(name) for name in _FROZEN if name in tensors}
        self._aux_sizes = sample.sizes
        self._row_size = embedding_size(spec, sample, teacher.embedding)
        tensors["fc.weight"] = tensors["fc.weight"] * self._aux_sizes
        self.weights = {
            name: x.float().contiguous().clone().requires_grad_() for name, x in tensors.items()
        }
        self._mask = None
        if start and start.mask_embedding is not None:
            self._mask = start.mask_embedding.to(teacher.device)

    def groups(self, rate: float | None) -> list[dict[str, Any]]:
        """Each tensor moves by a share of its own size. Those that copy move slowly, and late."""
        rate, groups = rate or (_NEW_RATE if self._is_new else _TUNING_RATE), []
        for name, weight in self.weights.items():
            is_matrix = weight.dim() == 2 and not name.endswith("codebook")
            size = (weight.shape[1] ** -0.5 if is_matrix else 1) * (
                self._row_size if writes_rows(name) else 1
            )
            if not self._is_new:
                size = float(weight.detach().square().mean().sqrt()) or size
            is_wired = (
                can_copy(self.spec) and ".mlp." not in name and not name.endswith("o_proj.bias")
            )
            share = _VECTOR_SHARE if not is_matrix else _WIRED_SHARE if is_wired else 1
            waits = _WIRED_WAIT * (is_wired and self._is_new)
            groups.append({"params": [weight], "peak": rate * share * size, "waits": waits})
        return groups

    @torch.no_grad()
    def restore(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name])

    def _tensors(self) -> dict[str, Tensor]:
        return self.weights | {"fc.weight": self.weights["fc.weight"] / self._aux_sizes}

    def draft(self, finished: dict[str, Tensor] | None = None) -> TorchDraft:
        """As it is now, or as `finish` rounded it."""
        teacher, tensors = self._teacher, self._tensors()
        if finished:
            tensors = {name: finished[name].to(x) for name, x in tensors.items()}
        return TorchDraft(
            self.spec, tensors | self._frozen, teacher.embedding, teacher.head, self._mask
        )

    def finish(self) -> dict[str, Tensor]:
        """The tensors to store."""
        rounded = {name: x.detach().bfloat16() for name, x in self._tensors().items()}
        return {name: x.cpu() for name, x in (rounded | self._frozen).items()}
