"""Chooses each size's route at start-up: it checks the candidates, and times those that pass."""

import itertools
import time
from collections import defaultdict
from collections.abc import Sequence

import torch
from vllm.config import CUDAGraphMode
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_kernels import device
from dflash_kernels.attention.tilings import list_tilings
from dflash_kernels.limits import MIN_TREE_ROWS
from dflash_plugin.engine.compat.versions import list_versions
from dflash_plugin.engine.config.cudagraph_sizes import MOST_ROWS
from dflash_plugin.engine.config.resolved import is_gpu_path, options_of, tree_check_mode
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.ranks import gather_from_ranks, log_once_per_engine
from dflash_plugin.engine.verify.layers.attention import timing_cache
from dflash_plugin.engine.verify.layers.attention.forward import MaskedForward
from dflash_plugin.engine.verify.layers.attention.routes import (
    SPLIT,
    Candidates,
    Choice,
    Routes,
    Size,
    Timings,
    name_of,
)
from dflash_plugin.engine.verify.layers.attention.trials import Trials

SECONDS = 15.0  # No size is timed after this. The next start takes up what is left.
_REQUESTS = (1, 4, 16, 64, 256)
_CONTEXTS = (1 << 10, 1 << 13, 1 << 16)
_MOST_TOKENS = 1 << 18  # In a timed batch's contexts.


def _describe(layer: Attention) -> tuple[object, ...]:
    """Layers that agree in all this share their routes."""
    impl = layer.impl
    return (
        layer.attn_backend.get_name(),
        getattr(impl, "vllm_flash_attn_version", None),
        (layer.num_heads, layer.num_kv_heads, layer.head_size),
        (layer.dtype, layer.kv_cache_dtype, layer.query_quant is None),
        (layer.sliding_window, impl.logits_soft_cap, getattr(impl, "sinks", None) is None),
        (layer.kv_cache.shape[2], layer.kv_cache.stride()[1:]),
    )


class _Tuner:
    """For layers that are alike."""

    def __init__(self, runner: GPUModelRunner, forwards: Sequence[MaskedForward]) -> None:
        self._runner = runner
        self._layer = forwards[0].layer
        self._tree_len = forwards[0].tree.tree_len
        self._trials = Trials(runner, forwards)
        self._forced = options_of(runner.speculative_config).tree_attention
        # Ranks on unlike cards must still compare the same tilings.
        by_rank = gather_from_ranks(device.limits(runner.device))
        self._limits = min(by_rank, key=lambda each: (each.shared_memory, each.architecture))
        self.num_timed = 0

    def choose_routes(self, deadline: float) -> Routes:
        most = min(self._runner.max_model_len, self._trials.cache_tokens) - 1
        if self._tree_len > min(most, self._runner.max_num_tokens):
            is_split = self._forced == SPLIT and not self._layer.sliding_window
            return Routes.untimed(self._tree_len, is_split)  # The engine is too small for a trial.
        powers = (1 << power for power in range(2, (self._tree_len - 1).bit_length()))
        candidates = {rows: self._check_candidates(rows) for rows in (*powers, self._tree_len)}
        if self._forced == SPLIT or self._layer.sliding_window:
            return Routes(candidates, {})

        path = timing_cache.path_for(self._facts(candidates))
        timings = timing_cache.read_timings(path, candidates)
        for size in self._sizes(candidates):
            if size not in timings and time.monotonic() < deadline:
                timings[size] = self._time(candidates[size.rows], size)
                self.num_timed += 1
        if self.num_timed:
            timing_cache.write_timings(path, timings)
        return Routes(candidates, _slowest(gather_from_ranks(timings)))

    def _check_candidates(self, rows: int) -> Candidates:
        """This also compiles them, so that no step has to."""
        layer = self._layer
        lines = rows * layer.num_heads // layer.num_kv_heads
        tilings = list_tilings(lines, layer.head_size * layer.dtype.itemsize, self._limits)
        if self._forced == SPLIT or layer.sliding_window:
            tilings = tilings[:1]
        tilings = [x for x in tilings if not self._find_fault(Choice(False, x), rows)]
        if self._forced == "fused" or layer.sliding_window:
            return Candidates(False, tilings)

        fault = self._reason_not_to_split(rows)
        if fault and self._forced == SPLIT:
            raise ValueError(
                f'speculator_options: tree_attention is "split", but {fault}. Set it to "auto".'
            )
        return Candidates(not fault, tilings)

    def _reason_not_to_split(self, rows: int) -> str | None:
        if self._runner.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
            return "with cudagraph_mode FULL, one graph serves steps of every size"
        fault = self._find_fault(Choice(True), rows)
        if not fault and not self._trials.has_given_lse:
            return f"the kernel of {self._layer.attn_backend.get_name()} gives no log-sum-exp"
        return fault

    def _find_fault(self, choice: Choice, rows: int) -> str | None:
        """The first that any rank finds."""
        name, fault = name_of(choice.tiling) if choice.tiling else SPLIT, None
        try:
            error = self._trials.measure_error(choice, rows)
            if not error <= 1 and tree_check_mode() == "enforce":
                fault = f"it differs from its reference by {error:.1f} times what is allowed"
        except Exception as error:  # Compilers' and backends' errors have no common base class.
            fault = "it raised " + repr(error).partition("\\n")[0]
        if fault := next(filter(None, gather_from_ranks(fault)), None):
            logger.warning(
                "dflash-plugin leaves out %s attention at %d rows: %s.", name, rows, fault
            )
        return fault

    def _sizes(self, candidates: dict[int, Candidates]) -> list[Size]:
        """Few requests first, where a step's time matters most."""
        most_rows = min(self._runner.max_num_tokens, max(MOST_ROWS, self._tree_len))
        return [
            Size(rows, num_reqs)
            for num_reqs, rows in itertools.product(_REQUESTS, candidates)
            if num_reqs <= self._runner.max_num_reqs
            and num_reqs * rows <= most_rows
            and len(candidates[rows].by_name) > 1
        ]

    def _time(self, candidates: Candidates, size: Size) -> Timings:
        """One graph serves every length of context, so the sum over them decides."""
        longest = min(self._runner.max_model_len - size.rows, _MOST_TOKENS // size.num_reqs)
        contexts = sorted({min(context, longest) for context in _CONTEXTS})
        return {
            name: sum(self._trials.time(choice, size, context) for context in contexts)
            for name, choice in candidates.by_name.items()
        }

    def _facts(self, candidates: dict[int, Candidates]) -> dict[str, object]:
        is_cuda = self._runner.device.type == "cuda"
        return {
            "card": current_platform.get_device_name() if is_cuda else None,
            "limits": device.limits(self._runner.device),
            "versions": list_versions(),
            "layer": _describe(self._layer),
            "max_model_len": self._runner.max_model_len,
            "in_graphs": self._trials.in_graphs,
            "candidates": candidates,
        }


def _slowest(by_rank: list[dict[Size, Timings]]) -> dict[Size, Timings]:
    """A step waits for its slowest rank. Sizes count only if every rank has timed them."""
    return {
        size: {name: max(own[size][name] for own in by_rank) for name in timings}
        for size, timings in by_rank[0].items()
        if all(size in own for own in by_rank)
    }


@torch.inference_mode()
def set_routes(runner: GPUModelRunner, forwards: Sequence[MaskedForward]) -> None:
    tree_len = forwards[0].tree.tree_len
    if not is_gpu_path() or tree_len < MIN_TREE_ROWS:  # The CPU's two routes are one kernel.
        is_split = options_of(runner.speculative_config).tree_attention == SPLIT
        routes = Routes.untimed(tree_len, is_split)
        for forward in (each for each in forwards if not each.layer.sliding_window):
            forward.routes = routes
        return

    alike = defaultdict(list)
    for forward in sorted(forwards, key=lambda each: bool(each.layer.sliding_window)):
        alike[_describe(forward.layer)].append(forward)
    started, num_timed, parts = time.monotonic(), 0, []
    for own in alike.values():
        tuner, layer = _Tuner(runner, own), own[0].layer
        routes = tuner.choose_routes(started + SECONDS)
        for forward in own:
            forward.routes = routes
        num_timed += tuner.num_timed
        if not layer.sliding_window:
            parts.append(f"at head size {layer.head_size}, {routes}")
    torch.accelerator.empty_cache()
    log_once_per_engine(
        logger.info_once,
        f"dflash-plugin chose tree attention in {time.monotonic() - started:.1f} s, timing "
        f"{num_timed} sizes: {'. '.join(parts) or 'fused, as every layer has a window'}.",
    )
