"""Resolves the options for a `--speculative-config` that names no draft."""

from typing_extensions import override
from vllm.config import SpeculativeConfig
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.config.fallback import reason_in_settings
from dflash_plugin.engine.config.hooks import SpecConfigHooks, adopt_options
from dflash_plugin.engine.config.resolved import deployment_of, tree_check_mode
from dflash_plugin.engine.config.speculative import PluginConfig
from dflash_plugin.engine.log import logger
from dflash_plugin.options.presets import resolve_without_draft
from dflash_plugin.options.schema import LOOKUP_DEPTH, MAX_NODES, check_options


class LookupConfig(SpecConfigHooks, SpeculatorConfig):
    base_method = "dflash"
    speculator_class = "dflash_plugin.engine.propose.speculator.TreeSpeculator"
    supported_options = PluginConfig.supported_options

    @classmethod
    @override
    def apply_options(cls, spec: SpeculativeConfig) -> None:
        given = check_options(spec.speculator_options)
        tree_check_mode()  # A bad value should not wait for the weights.
        if spec.num_speculative_tokens is None:
            set_fields(spec, num_speculative_tokens=LOOKUP_DEPTH)
        if reason := reason_in_settings(spec):
            return _fall_back(spec, reason)
        depth = given.get("depth", spec.num_speculative_tokens)
        _check(spec, depth)

        SpeculatorConfig.configure(spec)
        options = resolve_without_draft(given, depth, deployment_of(spec))
        adopt_options(spec, options, sets_schedule=False)


def _check(spec: SpeculativeConfig, depth: int) -> None:
    if not 0 < depth <= MAX_NODES:
        raise ValueError(f"num_speculative_tokens is {depth}; set it from 1 to {MAX_NODES}.")
    methods = {"draft_sample_method": "greedy", "rejection_sample_method": "standard"}
    for key, wanted in methods.items():
        if (given := getattr(spec, key)) != wanted:
            raise ValueError(f"{key} is {given!r}, which needs a draft. Leave it out, or add one.")


def _fall_back(spec: SpeculativeConfig, reason: str) -> None:
    logger.warning(
        "dflash-plugin falls back to vLLM's ngram, because %s. speculator_options is ignored.",
        reason,
    )
    set_fields(
        spec,
        method="ngram",
        model="ngram",
        speculator_options=None,
        prompt_lookup_min=None,
        prompt_lookup_max=None,
    )
    NgramSpeculatorConfig.configure(spec)
