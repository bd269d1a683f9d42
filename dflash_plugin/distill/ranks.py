"""The processes of one run, as torchrun or accelerate starts them. There may be just one."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from dflash_plugin.distill.errors import DistillError


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def largest(self, value: float) -> float:
        """Also waits for all."""
        values = torch.tensor(value, dtype=torch.float64, device=self.device)
        if self.count > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return float(values)

    def average(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            dist.all_reduce(tensor.div_(self.count))

    def follow_leader(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors if self.count > 1 else ():
            dist.broadcast(tensor.detach(), 0)


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    rank, count = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if device_name == "cuda" or (device_name == "auto" and torch.cuda.is_available()):
        index = int(os.environ.get("LOCAL_RANK", 0))
        if index >= (found := torch.cuda.device_count()):
            raise DistillError(f"GPU {index} is needed and {found} were found. Pass --device cpu.")
        torch.cuda.set_device(device := torch.device("cuda", index))
        torch.set_float32_matmul_precision("high")
    if count > 1:  # One rank may go on answering long after another has finished.
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=12))
    try:
        yield Ranks(rank, count, device)
    finally:
        if count > 1:
            dist.destroy_process_group()
