"""The collectives of uneven size that data-parallel MoE needs, on gloo."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class GlooCommunicator(CpuCommunicator):
    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self._gather_uneven(tensor, dim, sizes) for tensor in input_]
        return self._gather_uneven(input_, dim, sizes)

    def _gather_uneven(
        self, tensor: torch.Tensor, dim: int, sizes: list[int] | None
    ) -> torch.Tensor:
        rows = tensor.movedim(dim, 0)
        sizes = sizes or [len(rows)] * self.world_size
        padded = rows.new_zeros(max(sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = self.all_gather(padded, 0).unflatten(0, (self.world_size, -1))
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]).movedim(
            0, dim
        )

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        parts = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return parts[self.rank_in_group].contiguous()
