"""What the ranks of one engine do together as it starts."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from vllm.distributed import get_dp_group, get_tp_group

_T = TypeVar("_T")


def gather_from_ranks(value: _T) -> list[_T]:
    """Each tensor-parallel rank's, in their order."""
    group = get_tp_group()
    values: list[Any] = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group=group.cpu_group)
    return values


def on_any_rank(holds: bool, with_data_ranks: bool = False) -> bool:
    """Tensor-parallel ranks must all make the same choice."""
    count = torch.tensor([int(holds)], device="cpu")
    torch.distributed.all_reduce(count, group=get_tp_group().cpu_group)
    if with_data_ranks:
        torch.distributed.all_reduce(count, group=get_dp_group().cpu_group)
    return bool(count)


def log_once_per_engine(log_once: Callable[..., None], message: str) -> None:
    """By default only a node's first rank logs, and in a pipeline that one has no speculator."""
    if get_tp_group().rank_in_group == 0:
        log_once(message, scope="process")
