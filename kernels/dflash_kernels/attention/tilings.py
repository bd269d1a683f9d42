"""The tiles of tree attention. `benchmarks.compiled` shows what each needs of a GPU."""

from typing import NamedTuple

from dflash_kernels.device import Limits

_HOPPER = 90
_MOST_SHARED_MEMORY = 200 << 10  # Hopper and the Blackwell of data centres have more than this.


class Tiling(NamedTuple):
    rows: int  # Of a tree, times the query heads that share a key. Each tile reads the cache once.
    keys: int
    channels: int
    warps: int
    num_stages: int
    programs_per_multiprocessor: int = 1
    least_blocks: int = 2  # A shorter stretch would cost more to merge than it saves.
    merge_parts: int = 8
    merge_rows: int = 8


def _narrow_and_wide(key_bytes: int, limits: Limits) -> list[Tiling]:
    if limits.architecture == 0:  # The interpreter pays for each operation, whatever its size.
        return [Tiling(128, 64, 64, 8, 1, merge_parts=2, merge_rows=128)]
    if key_bytes > 512:
        return [Tiling(16, 16, 128, 4, 2)]
    if key_bytes > 256 and limits.shared_memory > _MOST_SHARED_MEMORY:
        return [Tiling(64, 32, 64, 4, 5), Tiling(128, 32, 64, 8, 5)]
    if key_bytes > 256:
        return [Tiling(64, 16, 32, 4, 5), Tiling(128, 16, 32, 8, 5)]
    if limits.architecture == _HOPPER:
        return [Tiling(64, 64, 128, 4, 3, 2), Tiling(128, 64, 128, 8, 5)]
    return [Tiling(64, 32, 64, 4, 5, 2), Tiling(128, 32, 64, 8, 5)]


def list_tilings(lines: int, key_bytes: int, limits: Limits) -> list[Tiling]:
    """Those worth timing, the usual one first. They differ in no more than two compiled kernels."""
    tilings = _narrow_and_wide(key_bytes, limits)
    tilings = tilings[::-1] if lines > tilings[0].rows else tilings[:1]
    programs = 2 * tilings[0].programs_per_multiprocessor
    return [*tilings, tilings[0]._replace(programs_per_multiprocessor=programs)]
