"""Checks the pair and resolves the options, for a config with a DFlash draft."""

from dataclasses import replace
from typing import Any

import torch
from typing_extensions import override
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

from dflash_kernels.tree.build_tree import MAX_CANDIDATES
from dflash_plugin.checkpoint.errors import BuiltinOnly
from dflash_plugin.checkpoint.inspection import Inspection
from dflash_plugin.checkpoint.pair import Serving, check_pair
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import fit_to_target
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.config.checkpoint import inspection_of, request_aux_layers
from dflash_plugin.engine.config.fallback import (
    builtin_name,
    reason_in_settings,
    restate_for_builtin,
)
from dflash_plugin.engine.config.findings import raise_or_warn
from dflash_plugin.engine.config.hooks import SpecConfigHooks, adopt_options
from dflash_plugin.engine.config.resolved import (
    deployment_of,
    draft_of,
    options_of,
    sample_methods_of,
    target_of,
    tree_check_mode,
)
from dflash_plugin.engine.log import logger
from dflash_plugin.options.presets import fit_to_sample_methods, resolve_with_draft
from dflash_plugin.options.schema import MAX_NODES, Options, check_options


class PluginConfig(SpecConfigHooks, DFlashSpeculatorConfig):
    speculator_class = "dflash_plugin.engine.propose.dflash.speculator.DFlashTreeSpeculator"
    supported_options = DFlashSpeculatorConfig.supported_options | {"speculator_options"}
    adaptive_verification_uses_draft_logits = False

    @classmethod
    @override
    def apply_options(cls, spec: SpeculativeConfig) -> None:
        given = check_options(spec.speculator_options)
        tree_check_mode()  # A bad value should not wait for the weights.
        if reason := reason_in_settings(spec):
            return _fall_back(spec, reason)
        try:
            draft = draft_of(spec)
            if draft.dflash2 and draft.dflash2.selector_top_k > MAX_CANDIDATES:
                raise BuiltinOnly(f"selector_top_k is above {MAX_CANDIDATES}")
        except BuiltinOnly as why:
            if spec.speculator_options is None:
                return _fall_back(spec, str(why))
            logger.info("dflash-plugin wraps vLLM's own DFlash, because %s.", why)
            _name_builtin(spec, str(why))
            return spec.speculator_config.apply_options(spec)
        options = resolve_with_draft(given, spec.num_speculative_tokens, deployment_of(spec))
        _check_and_fit(spec, draft, options.depth)
        options = _choose_layout(spec, draft, _restrict(spec, options, given))
        adopt_options(spec, options, sets_schedule="tree_nodes" not in given)

    @property
    @override
    def num_query_tokens(self) -> int:
        depth = options_of(self.spec_config).depth
        return depth if self.sample_from_anchor else depth + 1


def _fall_back(spec: SpeculativeConfig, reason: str) -> None:
    _name_builtin(spec, reason)
    ignored = " speculator_options is ignored." if spec.speculator_options else ""
    logger.warning("dflash-plugin falls back to vLLM's own DFlash, because %s.%s", reason, ignored)
    set_fields(spec, speculator_options=None)


def _name_builtin(spec: SpeculativeConfig, reason: str) -> None:
    inspection = inspection_of(spec)
    if inspection and inspection.spec:
        _check_pair(spec, inspection.spec, spec.num_speculative_tokens, inspection, reason)
        draft = fit_to_target(inspection.spec, target_of(spec))
        request_aux_layers(spec, draft)
        restate_for_builtin(spec, draft)
    config = spec.draft_model_config.hf_config
    config.update({"architectures": [builtin_name(config.architectures[0])]})
    spec.update_arch_()


def _check_pair(
    spec: SpeculativeConfig,
    draft: DraftSpec,
    depth: int,
    inspection: Inspection,
    fallback_reason: str | None = None,
) -> None:
    serving = Serving(
        depth=depth,
        ranks=spec.target_parallel_config.tensor_parallel_size,
        pp_size=spec.target_parallel_config.pipeline_parallel_size,
        tables=inspection.tables,
        fallback_reason=fallback_reason,
    )
    raise_or_warn(spec, check_pair(draft, target_of(spec), serving))


def _check_and_fit(spec: SpeculativeConfig, draft: DraftSpec, depth: int) -> None:
    if depth > MAX_NODES:
        raise ValueError(f"num_speculative_tokens is {depth}; set it to {draft.trained_depth}.")
    _check_pair(spec, draft, depth, inspection_of(spec) or Inspection(draft))

    target, config = target_of(spec), spec.draft_model_config
    draft = fit_to_target(draft, target)
    request_aux_layers(spec, draft)
    # vLLM keeps a sampled draft's logits at this size, and samples no id beyond it.
    set_fields(config.model_arch_config, vocab_size=target.vocab_size)
    config.hf_config.update({"dflash_config": draft.to_config()["dflash_config"]})
    if config.dtype == torch.float16 and not config.quantization:
        set_fields(config, dtype=torch.bfloat16)


def _restrict(spec: SpeculativeConfig, options: Options, given: dict[str, Any]) -> Options:
    """Turn off what would be wrong, or cannot work, with the other settings."""
    methods, has_key = sample_methods_of(spec), spec.speculator_options is not None
    fitted = fit_to_sample_methods(
        options, given if has_key else None, methods, deployment_of(spec)
    )
    if methods.need_vllm_sampler(fitted) and fitted != options:
        logger.info(
            "dflash-plugin drafts plain chains: vLLM's sampler verifies them, as the sample "
            "methods ask, and a cut or a looked-up token would bias it."
        )
    return fitted


def _choose_layout(spec: SpeculativeConfig, draft: DraftSpec, options: Options) -> Options:
    if draft.mla:  # Both layouts compute the same, so the layers' own backends decide.
        return options
    layers, layout = draft.with_window(options.draft_window).layers, options.block_layout
    if layout == "auto":  # Left to choose a backend, vLLM takes one that can do `block`.
        backend = spec.attention_backend
        is_causal = all(layer.causal for layer in layers)
        can_block = is_causal or backend is None or backend.get_class().supports_non_causal()
        layout = "block" if can_block else "rows"
    if layout == "rows" and any(layer.window and not layer.causal for layer in layers):
        raise ValueError(
            'block_layout "rows" cannot express this draft\'s two-sided window. Use "block", '
            "with an attention backend that has non-causal attention."
        )
    return replace(options, block_layout=layout)
