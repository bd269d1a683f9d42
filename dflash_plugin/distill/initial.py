"""The tensors that a new draft starts from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.tensors import required_shapes
from dflash_plugin.distill.copying import can_copy, wire_copying
from dflash_plugin.distill.sample import AuxSample


def embedding_size(spec: DraftSpec, sample: AuxSample, embedding: Tensor) -> float:
    """Of one value in a row, before the first layer."""
    size = embedding[sample.tokens].float().square().mean().sqrt()
    return float(size) * (spec.embedding_scale or 1)


def writes_rows(name: str) -> bool:
    """Whether a tensor's output is added to the embeddings, and so should have their size."""
    return "o_proj" in name or "down_proj" in name


def initial_tensors(
    spec: DraftSpec, sample: AuxSample, embedding: Tensor, seed: int
) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(embedding.device)

    size, tensors = embedding_size(spec, sample, embedding), {}
    for name, shape in required_shapes(spec).items():
        if name.endswith("norm.weight"):
            tensor = torch.ones(shape, device=embedding.device)
        elif name.endswith(("bias", "kernel_projection.weight", "hidden_projection.weight")):
            tensor = torch.zeros(shape, device=embedding.device)
        elif name.endswith("base_kernel"):  # Before a sublayer, a row takes in some of the last.
            tensor = noise(*shape).sign()
            tensor[1], tensor[:, 0] = 0, 1
        elif name.endswith("codebook"):  # Similar tokens start with similar codes.
            tensor = (embedding @ noise(spec.hidden_size, shape[1]).to(embedding)).float()
            tensor = F.normalize(tensor - tensor.mean(0), dim=0) * len(tensor) ** 0.5
        else:
            tensor = noise(*shape) / shape[1] ** 0.5 * (size if writes_rows(name) else 1)
        tensors[name] = tensor
    tensors["fc.weight"] /= sample.sizes
    if can_copy(spec):
        wire_copying(spec, tensors, sample, embedding)
    return tensors
