"""A step's lookup with no history and with full ones: `python -m benchmarks.history_size`.

The answers are random tokens with the frequencies of Zipf's law. Each text that is looked up is
part of a stored answer, from anywhere in the history. The sizes take turns.
"""

import argparse
import statistics
import time

import numpy as np
import torch

from dflash_plugin.engine.scheduler.history import PUBLIC_SCOPE, Answer
from harness.lookup import LookupTrees, use_this_devices_kernels

_ANSWER, _TEXT, _VOCABULARY = 500, 200, 50_000


def filled(size: int, random: np.random.Generator) -> tuple[LookupTrees, np.ndarray, float]:
    """With the answers that it still holds, and the seconds that each took to store."""
    lookup = LookupTrees(_TEXT, 15, size)
    answers = (_VOCABULARY ** random.random((size // _ANSWER or 1, _ANSWER))).astype(np.int32)
    started = time.perf_counter()
    for answer in answers if size else ():
        lookup.history.write([(PUBLIC_SCOPE, Answer([], answer.tolist()))])
    return lookup, answers[len(answers) // 20 :], (time.perf_counter() - started) / len(answers)


def time_step(lookup: LookupTrees, text: np.ndarray) -> float:
    lookup.text[0] = torch.from_numpy(text)
    lookup.total_len.fill_(len(text))
    started = time.perf_counter()
    lookup.propose()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", type=int, nargs="*", default=[0, 1_000_000, 10_000_000])
    parser.add_argument("--steps", type=int, default=5000)
    arguments, random = parser.parse_args(), np.random.default_rng(0)
    use_this_devices_kernels()
    stores = {size: filled(size, random) for size in arguments.sizes}
    seconds = {size: [] for size in stores}
    for _ in range(arguments.steps):
        for size, (lookup, answers, _) in stores.items():
            seconds[size].append(time_step(lookup, random.choice(answers)[:_TEXT]))
    print(f"| Tokens stored | A step's lookup and tree, µs | Storing {_ANSWER} tokens, µs |")
    print("|--:|--:|--:|")
    for size, (*_, storing) in stores.items():
        print(f"| {size:,} | {1e6 * statistics.median(seconds[size]):.0f} | {1e6 * storing:.0f} |")


if __name__ == "__main__":
    main()
