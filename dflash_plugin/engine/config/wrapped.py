"""Resolves the options, for a config whose draft runs on one of vLLM's own speculators."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

from typing_extensions import override
from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from dflash_plugin.checkpoint.wrapped_pair import check_wrapped_pair
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.config.fallback import reason_in_settings
from dflash_plugin.engine.config.findings import raise_or_warn
from dflash_plugin.engine.config.hooks import SpecConfigHooks, adopt_options
from dflash_plugin.engine.config.resolved import (
    deployment_of,
    is_recurrent,
    options_of,
    target_of,
    tree_check_mode,
    uses_monokernel,
)
from dflash_plugin.engine.log import logger
from dflash_plugin.options.schema import MAX_NODES, check_options, is_resolved
from dflash_plugin.options.wrapped import Offer, offer_of, reason_for_vllm_alone, resolve_wrapped


def without_plugin(spec: SpeculativeConfig) -> SpeculativeConfig:
    """The copy that vLLM's speculator gets, in which `num_speculative_tokens` is its depth."""
    own = copy.copy(spec)
    set_fields(own, speculator_options=None)
    if is_resolved(spec.speculator_options):
        set_fields(
            own,
            num_speculative_tokens=options_of(spec).depth,
            num_speculative_tokens_per_batch_size=None,
            enable_adaptive_verification=False,
            draft_sample_method="greedy",
        )
    return own


class WrappedConfig(SpecConfigHooks, SpeculatorConfig):
    """It is mixed into vLLM's own class for the method."""

    vllm_class: ClassVar[type[SpeculatorConfig]]
    speculator_class = "dflash_plugin.engine.propose.wrapped.speculator.WrappedSpeculator"

    @classmethod
    @override
    def apply_options(cls, spec: SpeculativeConfig) -> None:
        """The rest waits for the engine's config, which may leave everything to vLLM."""
        check_options(spec.speculator_options)
        tree_check_mode()  # A bad value should not wait for the weights.
        cls.vllm_class.apply_options(without_plugin(spec))

    def reserve_spec_tokens(self, config: VllmConfig) -> None:
        spec = self.spec_config
        if not is_resolved(spec.speculator_options):
            settings = vars(spec) | {"speculator_options": check_options(spec.speculator_options)}
            if reason := self._reason_for_vllm_alone(config, settings):
                logger.warning(
                    "dflash-plugin leaves %s as vLLM serves it, because %s. speculator_options is "
                    "ignored.",
                    spec.method,
                    reason,
                )
                return set_fields(spec, speculator_options=None)
            if (depth := spec.num_speculative_tokens) > MAX_NODES:
                raise ValueError(
                    f"num_speculative_tokens is {depth}; set it from 1 to {MAX_NODES}."
                )
            _check_pair(spec)
            options = resolve_wrapped(settings, deployment_of(spec))
            adopt_options(spec, options, sets_schedule="tree_nodes" not in spec.speculator_options)
        super().reserve_spec_tokens(config)

    def offer(self, config: VllmConfig) -> Offer:
        hides_logits = (
            self.spec_config.use_local_argmax_reduction
            or config.parallel_config.enable_batch_sharded_sampling
            or uses_monokernel(config)
        )
        return offer_of(self.vllm_class.speculator_class or "", hides_logits)

    def _reason_for_vllm_alone(self, config: VllmConfig, settings: dict[str, Any]) -> str | None:
        spec = self.spec_config
        if reason := reason_for_vllm_alone(settings, self.offer(config), deployment_of(spec)):
            return reason
        if config.watermark_config is not None:
            return "a watermark needs vLLM's sampler"
        if spec.method == "draft_model" and is_recurrent(spec.draft_model_config):
            return "the draft has recurrent layers of its own"
        return reason_in_settings(spec)

    # The draft's own sizes follow its depth, and not the nodes that the target verifies.

    @property
    def _own(self) -> Any:
        return self.vllm_class(without_plugin(self.spec_config))

    @property
    @override
    def num_lookahead_tokens(self) -> int:
        return self._own.num_lookahead_tokens

    @property
    @override
    def num_prefill_lookahead_tokens(self) -> int:
        return self._own.num_prefill_lookahead_tokens

    @property
    def num_query_tokens(self) -> int:
        return self._own.num_query_tokens


def _check_pair(spec: SpeculativeConfig) -> None:
    target, draft = spec.target_model_config, spec.draft_model_config.hf_config.to_dict()
    is_inside = spec.model in (target.model, target.model_weights)
    if is_inside and draft.get("n_predict"):  # vLLM has found the MTP layers.
        return
    stated = target.hf_config.to_dict() | target.hf_text_config.to_dict()
    sizes = replace(target_of(spec), config=stated)
    raise_or_warn(spec, check_wrapped_pair(spec.method, None if is_inside else draft, sizes))


def wrap_config_class(
    spec: SpeculativeConfig, find_class: Callable[[SpeculativeConfig], type]
) -> type[WrappedConfig]:
    return _wrap(find_class(without_plugin(spec)))


@cache
def _wrap(vllm_class: Any) -> type[WrappedConfig]:
    supported = vllm_class.supported_options | {"speculator_options"}
    members = {"vllm_class": vllm_class, "supported_options": supported}
    return type(vllm_class.__name__, (WrappedConfig, vllm_class), members)
