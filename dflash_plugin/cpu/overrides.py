"""Puts native code in place of the Triton kernels of a step, ours and vLLM's.

Triton's interpreter takes milliseconds for each. It still runs the rarer kernels, and the rarer
arguments of these.
"""

import inspect
import warnings
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.import_utils import resolve_obj_by_qualname

from dflash_plugin.cpu import interpreter
from dflash_plugin.cpu.activation import uses_native_kernels
from dflash_plugin.cpu.native import (
    baselines,
    batch,
    phrases,
    recurrent_states,
    request_options,
    sampling,
    truncation,
)
from dflash_plugin.cpu.native.launch import Kernel
from dflash_plugin.cpu.native.ops import use_native_ops
from dflash_plugin.cpu.native.shortlist import PackedShortlist
from dflash_plugin.engine.draft.head import DraftHead

_RUNNER, _STATES = "vllm.v1.worker.gpu.", "vllm.v1.worker.mamba_utils."
_THINKING = _RUNNER + "sample.thinking_budget."
_TOP_K_TOP_P = "vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton"
KERNELS = {
    _RUNNER + "input_batch._prepare_prefill_inputs_kernel": batch.prompt_inputs,
    _RUNNER + "input_batch._prepare_pos_seq_lens_kernel": batch.positions_and_lengths,
    _RUNNER + "input_batch._combine_sampled_and_draft_tokens_kernel": batch.decode_inputs,
    _RUNNER + "input_batch._get_num_sampled_and_rejected_kernel": batch.count_rejected,
    _RUNNER + "input_batch._post_update_kernel": batch.commit_tokens,
    _RUNNER + "input_batch._expand_idx_mapping_kernel": batch.expand_states,
    _RUNNER + "block_table._gather_block_tables_kernel": batch.gather_tables,
    _RUNNER + "block_table._compute_slot_mappings_kernel": batch.map_slots,
    _RUNNER + "buffer_utils._apply_write_kernel": batch.staged_writes,
    _RUNNER + "spec_decode.rejection_sampler._gather_draft_sampled_kernel": batch.gather_drafts,
    _RUNNER + "sample.gumbel._temperature_kernel": sampling.divide_by_temperature,
    _RUNNER + "sample.min_p._min_p_kernel": truncation.min_p,
    _RUNNER
    + "spec_decode.dflash.speculator._prepare_dflash_inputs_kernel": baselines.dflash_inputs,
    _RUNNER + "spec_decode.dflash2.speculator._selector_walk_kernel": baselines.dflash2_walk,
    _RUNNER + "spec_decode.ngram.speculator._ngram_scan_kernel": baselines.ngram_scan,
    _RUNNER + "spec_decode.ngram.speculator._ngram_finalize_kernel": baselines.ngram_copy,
    _RUNNER + "sample.logprob._topk_log_softmax_kernel": request_options.log_probs,
    _RUNNER + "sample.logprob._ranks_kernel": request_options.ranks,
    _RUNNER
    + "spec_decode.rejection_sampler._flatten_sampled_kernel": request_options.flatten_emitted,
    _RUNNER + "sample.penalties._penalties_kernel": request_options.penalise,
    _RUNNER + "sample.logprob._fill_logprob_token_ids_kernel": request_options.choose_logprob_ids,
    _RUNNER + "sample.logit_bias._bias_kernel": request_options.bias_logits,
    _RUNNER + "sample.bad_words._bad_words_kernel": phrases.forbid_bad_words,
    _THINKING + "_update_committed_marker_cache_kernel": phrases.note_thinking_markers,
    _THINKING + "_thinking_budget_kernel": phrases.end_chains_thinking,
    _RUNNER + "mm.rope._prepare_rope_positions_kernel": batch.rope_positions,
    _RUNNER + "model_states.prompt_embeds._apply_prompt_embeds_kernel": batch.overlay_prompt_embeds,
    _RUNNER + "structured_outputs._apply_grammar_bitmask_kernel": request_options.apply_grammar,
    _RUNNER
    + "model_states.mamba_hybrid._scatter_num_accepted_kernel": recurrent_states.note_accepted,
    _STATES + "preprocess_mamba_align_fused_kernel": recurrent_states.choose_pages,
    "vllm.v1.worker.utils._zero_kv_blocks_kernel": recurrent_states.zero_pages,
    _STATES + "precopy_mamba_align_fused_kernel": recurrent_states.carry_states,
    _STATES + "postprocess_mamba_fused_kernel": recurrent_states.keep_boundary_states,
}
# The native kernels assume these arguments, where a kernel has them.
_USUAL = {
    "cp_size": 1,
    "sample_probabilistic": False,
    "has_idx_mapping": True,
    "precomputed_new_computed": True,
    "conv_state_dim_first": False,
    "zero_temporal_token_bias": False,
    "skip_temporal_state_copy": False,
}
LAUNCHERS: dict[str, Callable[..., Any]] = {
    _RUNNER + "sample.gumbel.gumbel_sample": sampling.gumbel_sample,
    _RUNNER + "sample.greedy_argmax.greedy_argmax": sampling.greedy_argmax,
    _RUNNER + "spec_decode.rejection_sampler_utils.rejection_sample": sampling.rejection_sample,
    _TOP_K_TOP_P: truncation.top_k_top_p,
}


@cache
def _plain(name: str) -> str:
    """BLOCK_SIZE is a tile's size, and must not pass for block_size, which is a page's."""
    return name if name == "BLOCK_SIZE" else name.lower().removesuffix("_ptr")


class _InPlaceOfKernel:
    """A native parameter takes the Triton argument of its name, or the grid's `programs_N`."""

    def __init__(self, native: Kernel, original: Any) -> None:
        self._native, self._original = native, original
        self._names = [_plain(name) for name in original.arg_names]
        self._assumed = _USUAL.keys() & self._names

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            given = dict(zip(self._names, args, strict=False))
            given.update((_plain(name), value) for name, value in kwargs.items())
            programs = grid({"BLOCK_SIZE": 1}) if callable(grid) else grid  # Only rows matter then.
            given["programs_0"], given["programs_1"] = (*programs, 1)[:2]
            contents = given.get("write_contents")
            is_rare = any(given.get(name, _USUAL[name]) != _USUAL[name] for name in self._assumed)
            if is_rare or (contents is not None and contents.is_floating_point()):
                return self._original[grid](*args, **kwargs)
            if "output_stride" in given:  # A number for one tensor, and a table for several.
                given["output_strides"] = given["output_stride"] if given["multi_group"] else None
                given["output_stride"] = 0 if given["multi_group"] else given["output_stride"]
            self._native(*(given[name] for name in self._native.names))

        return launch


def _in_place_of_launcher(
    native: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """`native` serves a call unless it sets something that `native` has no parameter for."""
    parameters, served = (
        inspect.signature(original).parameters,
        set(inspect.signature(native).parameters),
    )
    unset = {name: None if p.default is p.empty else p.default for name, p in parameters.items()}

    @wraps(original)
    def launch(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        for name, value in given.items():
            if name not in served and (
                type(value) is not type(unset[name]) or value != unset[name]
            ):
                return original(*args, **kwargs)
        return native(**{name: value for name, value in given.items() if name in served})

    return launch


@cache
def install() -> None:
    interpreter.speed_up()
    overrides = _native_overrides() if uses_native_kernels() else {_TOP_K_TOP_P: _sort_and_cut}
    with warnings.catch_warnings(action="ignore"):  # It touches every deprecated name there is.
        register_kernels(overrides)


def _sort_and_cut(logits: Any, k: Any, p: Any, has_topp_only_rows: bool = True) -> Any:
    """vLLM's kernel casts a loop's variable, which on the interpreter is a plain integer."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits, k, p)


def _native_overrides() -> dict[str, Any]:
    use_native_ops()
    DraftHead.shortlist_class = PackedShortlist
    overrides: dict[str, Any] = {}
    for name, kernel in KERNELS.items():
        overrides[name] = _InPlaceOfKernel(kernel, resolve_obj_by_qualname(name))
    for name, function in LAUNCHERS.items():
        overrides[name] = _in_place_of_launcher(function, resolve_obj_by_qualname(name))
    return overrides
