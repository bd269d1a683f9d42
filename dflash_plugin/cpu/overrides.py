"""Puts native code in place of the Triton kernels of a step, ours and vLLM's.

Triton's interpreter takes milliseconds for each. It still runs the rarer kernels, and the rarer
arguments of these.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from vllm.triton_utils.dispatcher import register_kernels
from vllm.utils.import_utils import resolve_obj_by_qualname

from dflash_plugin.cpu import interpreter
from dflash_plugin.cpu.activation import uses_native_kernels
from dflash_plugin.cpu.native import truncation
from dflash_plugin.cpu.native.ops.registry import use_native_ops
from dflash_plugin.cpu.native.ops.shortlist import PackedShortlist
from dflash_plugin.cpu.native.stand_ins import (
    baselines,
    batch,
    mamba_states,
    phrases,
    request_options,
    sampled_drafts,
    sampling,
    suffix,
)
from dflash_plugin.cpu.native.stand_ins.binding import InPlaceOfKernel, in_place_of_launcher
from dflash_plugin.engine.compat.patch import Patch
from dflash_plugin.engine.propose.dflash.top_k import DraftHead

_RUNNER, _STATES = "vllm.v1.worker.gpu.", "vllm.v1.worker.mamba_utils."
_DRAFTS = _RUNNER + "spec_decode."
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
    _DRAFTS + "dflash.speculator._prepare_dflash_inputs_kernel": baselines.dflash_inputs,
    _DRAFTS + "dflash2.speculator._selector_walk_kernel": baselines.dflash2_walk,
    _DRAFTS
    + "standalone_ar.speculator._prepare_prefill_inputs_kernel": baselines.draft_model_inputs,
    _DRAFTS + "ngram.speculator._ngram_scan_kernel": baselines.ngram_scan,
    _DRAFTS + "ngram.speculator._ngram_finalize_kernel": baselines.ngram_copy,
    _DRAFTS + "suffix.speculator._suffix_local_scan_kernel": suffix.scan,
    _DRAFTS + "suffix.speculator._suffix_finalize_kernel": suffix.choose,
    _DRAFTS + "suffix.speculator._suffix_ingest_kernel": suffix.ingest,
    _RUNNER + "sample.logprob._topk_log_softmax_kernel": request_options.log_probs,
    _RUNNER + "sample.logprob._ranks_kernel": request_options.ranks,
    _RUNNER
    + "spec_decode.rejection_sampler._flatten_sampled_kernel": request_options.flatten_sampled,
    _RUNNER + "sample.penalties._penalties_kernel": request_options.penalise,
    _RUNNER + "sample.logprob._fill_logprob_token_ids_kernel": request_options.choose_logprob_ids,
    _RUNNER + "sample.logit_bias._bias_kernel": request_options.bias_logits,
    _RUNNER + "sample.bad_words._bad_words_kernel": phrases.forbid_bad_words,
    _THINKING + "_update_committed_marker_cache_kernel": phrases.note_thinking_markers,
    _THINKING + "_thinking_budget_kernel": phrases.end_chains_thinking,
    _RUNNER + "mm.rope._prepare_rope_positions_kernel": batch.rope_positions,
    _RUNNER + "model_states.prompt_embeds._apply_prompt_embeds_kernel": batch.overlay_prompt_embeds,
    _RUNNER + "structured_outputs._apply_grammar_bitmask_kernel": request_options.apply_grammar,
    _RUNNER + "model_states.mamba_hybrid._scatter_num_accepted_kernel": mamba_states.note_accepted,
    _STATES + "preprocess_mamba_align_fused_kernel": mamba_states.choose_state_blocks,
    "vllm.v1.worker.utils._zero_kv_blocks_kernel": mamba_states.zero_kv_blocks,
    _STATES + "precopy_mamba_align_fused_kernel": mamba_states.carry_states,
    _STATES + "postprocess_mamba_fused_kernel": mamba_states.keep_boundary_states,
}
# Arguments that a native kernel has no use for: tile sizes, and those of the rarer paths.
_IGNORED = {
    batch.prompt_inputs: "lookahead_block",
    batch.map_slots: "dcp_sharded cp_rank cp_interleave pad_id triton_block_size",
    batch.staged_writes: "multi_group",
    batch.overlay_prompt_embeds: "token_block",
    baselines.dflash_inputs: "cp_rank cp_interleave pad_slot_id num_pad_programs",
    baselines.dflash2_walk: "sample_pos temperature seeds block_k use_fp64",
    baselines.ngram_scan: "l max_n_po2 block_l",
    baselines.ngram_copy: "num_sampled l n_blocks k_po2 n_blocks_po2",
    suffix.scan: "block",
    suffix.choose: "num_blocks stats last_bucket last_valid conf depth_po2 k_po2 nb_po2",
    suffix.ingest: "block",
    request_options.log_probs: "topk_block_size",
    request_options.choose_logprob_ids: "padded_cols",
    request_options.bias_logits: "logits_block_size check_all_masked_rows",
    phrases.note_thinking_markers: "block",
    mamba_states.carry_states: "state_dim_row_count state_dim_row_stride copy_block_size "
    "temporal_tiles",
    mamba_states.keep_boundary_states: "state_dim_row_count state_dim_row_stride "
    "copy_block_size temporal_tiles num_scheduled_tokens num_draft_tokens",
}


class Launcher(NamedTuple):
    native: Callable[..., Any]
    ignored: str = ""
    rare: str = ""  # A call that sets one of these arguments is left to vLLM's code.


LAUNCHERS = {
    _RUNNER + "sample.gumbel.gumbel_sample": Launcher(
        sampled_drafts.gumbel_sample,
        rare="logits_cache_source logits_cache_row_mapping bias use_fp64",
    ),
    _RUNNER + "sample.greedy_argmax.greedy_argmax": Launcher(sampling.greedy_argmax),
    _RUNNER + "spec_decode.rejection_sampler_utils.rejection_sample": Launcher(
        sampled_drafts.rejection_sample,
        rare="synthetic_conditional_rates use_fp64 contexts watermarking watermarking_skip_mask "
        "watermark_key fly_window_size fly_entropy_threshold fly_entropy_top_k",
    ),
    _TOP_K_TOP_P: Launcher(truncation.top_k_top_p, ignored="has_topp_only_rows", rare="mask_value"),
}


@cache
def install() -> None:
    interpreter.speed_up()
    overrides = _native_overrides() if uses_native_kernels() else {_TOP_K_TOP_P: _sort_and_cut}
    with warnings.catch_warnings(action="ignore"):  # It touches every deprecated name there is.
        register_kernels(overrides)
    _claim_top_k_top_p()


def _claim_top_k_top_p() -> None:
    is_supported = Patch(
        "vllm.v1.sample.ops.topk_topp_triton.is_supported",
        cause="On a device that its kernel is not for, vLLM would call its CPU extension",
        until="an override of the kernel counts as support",
    )
    if is_supported.exists():
        is_supported.replace(lambda vocab_size: True)
        Patch(
            "vllm.v1.sample.ops.topk_topp_triton.reserve_workspace",
            cause="It sizes the buffers of the kernel that we replace by the GPU's processors",
            until=is_supported.until,
        ).replace(lambda *_: None)


def _sort_and_cut(logits: Any, k: Any, p: Any, has_topp_only_rows: bool = True) -> Any:
    """vLLM's kernel does not run on the interpreter."""
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    return apply_top_k_top_p_pytorch(logits, k, p)


def _native_overrides() -> dict[str, Any]:
    use_native_ops()
    DraftHead.shortlist_class = PackedShortlist
    overrides: dict[str, Any] = {}
    for name, kernel in KERNELS.items():
        original = resolve_obj_by_qualname(name)
        overrides[name] = InPlaceOfKernel(kernel, original, _IGNORED.get(kernel, "").split())
    for name, (native, ignored, rare) in LAUNCHERS.items():
        original = resolve_obj_by_qualname(name)
        overrides[name] = in_place_of_launcher(native, original, ignored.split(), rare.split())
    return overrides
