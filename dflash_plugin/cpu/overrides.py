"""Puts native code in place of the Triton kernels of a step, ours and vLLM's.

Triton's interpreter takes milliseconds for each. It still runs the rarer kernels, and the rarer
arguments of these.
"""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.import_utils import resolve_obj_by_qualname

from dflash_kernels.checks import ALL_OPS
from dflash_plugin.cpu.activation import uses_native_kernels
from dflash_plugin.cpu.native import attention, baselines, batch, draft, sampling, trees, truncation
from dflash_plugin.cpu.native.launch import Kernel

_RUNNER = "vllm.v1.worker.gpu."
KERNELS = {
    "input_batch._prepare_prefill_inputs_kernel": batch.prompt_inputs,
    "input_batch._prepare_pos_seq_lens_kernel": batch.positions_and_lengths,
    "input_batch._combine_sampled_and_draft_tokens_kernel": batch.decode_inputs,
    "input_batch._get_num_sampled_and_rejected_kernel": batch.count_rejected,
    "input_batch._post_update_kernel": batch.commit_tokens,
    "input_batch._expand_idx_mapping_kernel": batch.expand_states,
    "block_table._gather_block_tables_kernel": batch.gather_tables,
    "block_table._compute_slot_mappings_kernel": batch.map_slots,
    "buffer_utils._apply_write_kernel": batch.staged_writes,
    "spec_decode.rejection_sampler._gather_draft_sampled_kernel": batch.gather_drafts,
    "sample.gumbel._temperature_kernel": sampling.divide_by_temperature,
    "sample.min_p._min_p_kernel": truncation.min_p,
    "spec_decode.dflash.speculator._prepare_dflash_inputs_kernel": baselines.dflash_inputs,
    "spec_decode.ngram.speculator._ngram_scan_kernel": baselines.ngram_scan,
    "spec_decode.ngram.speculator._ngram_finalize_kernel": baselines.ngram_copy,
}
LAUNCHERS = {
    _RUNNER + "sample.gumbel.gumbel_sample": sampling.gumbel_sample,
    _RUNNER + "sample.greedy_argmax.greedy_argmax": sampling.greedy_argmax,
    _RUNNER + "spec_decode.rejection_sampler_utils.rejection_sample": sampling.rejection_sample,
    "vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton": truncation.top_k_top_p,
}


def native_of(op: Any) -> Callable[..., None]:
    return next(getattr(m, op.name) for m in (attention, draft, trees) if hasattr(m, op.name))


class _InPlaceOfKernel:
    """A native parameter takes the Triton argument of its name, or the grid's `programs_N`."""

    def __init__(self, native: Kernel, original: Any) -> None:
        self._native, self._original = native, original
        self._names = [name.lower().removesuffix("_ptr") for name in original.arg_names]

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            given = dict(zip(self._names, args, strict=False))
            given.update((name.lower().removesuffix("_ptr"), value) for name, value in kwargs.items())
            given["programs_0"], given["programs_1"] = grid[0], grid[-1]
            contents = given.get("write_contents")
            if given.get("cp_size", 1) > 1 or (contents is not None and contents.is_floating_point()):
                return self._original[grid](*args, **kwargs)
            if "output_stride" in given:  # A number for one tensor, and a table for several.
                given["output_strides"] = given["output_stride"] if given["multi_group"] else None
                given["output_stride"] = 0 if given["multi_group"] else given["output_stride"]
            self._native(*(given[name] for name in self._native.names))

        return launch


def _in_place_of_launcher(native: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """`native` serves a call unless it sets something that `native` has no parameter for."""
    parameters, served = inspect.signature(original).parameters, set(inspect.signature(native).parameters)
    unset = {name: None if p.default is p.empty else p.default for name, p in parameters.items()}

    @wraps(original)
    def launch(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        for name, value in given.items():
            if name not in served and (type(value) is not type(unset[name]) or value != unset[name]):
                return original(*args, **kwargs)
        return native(**{name: value for name, value in given.items() if name in served})

    return launch


@cache
def install() -> None:
    if not uses_native_kernels():
        return
    for op in ALL_OPS:
        op.implementation = native_of(op)
    overrides: dict[str, Any] = {}
    for name, kernel in KERNELS.items():
        overrides[_RUNNER + name] = _InPlaceOfKernel(kernel, resolve_obj_by_qualname(_RUNNER + name))
    for name, function in LAUNCHERS.items():
        overrides[name] = _in_place_of_launcher(function, resolve_obj_by_qualname(name))
    register_kernels(overrides)
