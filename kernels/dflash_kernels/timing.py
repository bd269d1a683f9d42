"""Times work on a device. Each result is in microseconds."""

import time
from collections.abc import Callable

import torch

_ROUNDS = 3
_RUNS = 4  # In each round, with no wait between them.


def eager(work: Callable[[], object], device: torch.device) -> float:
    """The least of a few rounds, since other work can only add to a time."""
    if device.type != "cuda":  # The interpreter is slow, and its times mean nothing.
        return _time_runs(work, 1)
    work()
    torch.cuda.synchronize(device)
    return min(_time_runs(work, _RUNS, torch.cuda.synchronize) for _ in range(_ROUNDS))


def replayed(work: Callable[[], object], device: torch.device, per_graph: int = 1) -> float:
    """In a CUDA graph. Inputs that fit in L2 stay there between runs."""
    if device.type != "cuda":
        return eager(work, device)
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        for _ in range(per_graph):
            work()
    return eager(graph.replay, device) / per_graph


def _time_runs(
    work: Callable[[], object], runs: int, wait: Callable[[], None] = lambda: None
) -> float:
    started = time.perf_counter()
    for _ in range(runs):
        work()
    wait()
    return 1e6 * (time.perf_counter() - started) / runs
