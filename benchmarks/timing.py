"""Times GPU work under graph replay. Without a GPU it runs once, as a check that it works."""

import statistics
import time
from collections.abc import Callable

import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"


def replayed(work: Callable[[], object], per_graph: int = 10) -> float:
    """Median microseconds. Inputs that fit in L2 stay there between calls."""
    if not HAS_GPU:
        return eager(work, 1)
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(per_graph):
            work()
    return eager(graph.replay, 20) / per_graph


def eager(work: Callable[[], object], runs: int = 3) -> float:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        if HAS_GPU:
            torch.cuda.synchronize()
        times.append(1e6 * (time.perf_counter() - started))
    return statistics.median(times)
