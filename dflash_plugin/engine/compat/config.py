"""Patches to vLLM's configuration."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

from dflash_plugin.engine.compat.patch import Patch

_SEES_THE_ENGINE = "SpeculatorConfig has a hook that sees the whole VllmConfig"
_TAKES_A_NAME = "a registered method can take a built-in one's name for some of its configs"


def is_ours(config: VllmConfig) -> bool:
    """Remove this when the patches that ask have gone."""
    speculator_config = getattr(config.speculative_config, "speculator_config", None)
    return hasattr(speculator_config, "reserve_spec_tokens")


def our_options(config: VllmConfig) -> dict[str, Any]:
    """Empty for an engine that we do not serve, which a patch must leave as it is.

    Remove this when the patches that ask have gone.
    """
    return config.speculative_config.speculator_options if is_ours(config) else {}


def changed_settings(spec: SpeculativeConfig) -> dict[str, Any]:
    """The keys of `--speculative-config` that are not at their defaults, in any version.

    Remove this when a speculator declares all the options that it honours.
    """
    settings = {}
    for field in (field for field in fields(spec) if field.init):
        declared = type(spec).__pydantic_fields__[field.name]
        value = getattr(spec, field.name)
        if value != declared.get_default(call_default_factory=True):
            settings[field.name] = value
    return settings


def patch_draft_configuration(
    configure_draft: Callable[[SpeculativeConfig, Callable[[], None]], None],
) -> None:
    @Patch(
        "vllm.v1.worker.gpu.spec_decode.speculator_config.DraftModelSpeculatorConfig.configure",
        cause="vLLM reads a draft's config before it calls any hook of the draft's class. By then "
        "a byte-order mark, a path to config.json or a GGUF file has failed with an error that "
        "names no cause, the window keys have been rewritten, and the checkpoint's code has run",
        until="a model's speculator_config_class gets its own configure called",
    ).wrap
    def configure(original: Callable, cls: type, spec: SpeculativeConfig) -> None:
        configure_draft(spec, partial(original, cls, spec))


def patch_missing_draft(
    find_draft: Callable[[SpeculativeConfig], str | None],
    choose: Callable[[SpeculativeConfig], type],
) -> None:
    @Patch(
        "vllm.v1.worker.gpu.spec_decode.dflash.config.DFlashSpeculatorConfig.default_model",
        cause="vLLM refuses a DFlash config with no draft",
        until=_TAKES_A_NAME,
    ).wrap
    def default_model(original: Callable, cls: type, spec: SpeculativeConfig) -> str | None:
        return find_draft(spec) if cls is DFlashSpeculatorConfig else original(cls, spec)

    @Patch(
        "vllm.v1.worker.gpu.spec_decode.dflash.config.DFlashSpeculatorConfig.specialize",
        cause="With no draft, no model class can name our config",
        until=_TAKES_A_NAME,
    ).wrap
    def specialize(original: Callable, cls: type, spec: SpeculativeConfig) -> type:
        is_missing = cls is DFlashSpeculatorConfig and spec.model is None
        return choose(spec) if is_missing else original(cls, spec)


def patch_config_class(
    choose: Callable[[SpeculativeConfig, Callable[[SpeculativeConfig], type]], type],
) -> None:
    @Patch(
        "vllm.config.speculative.get_speculator_config_class",
        cause="vLLM's own methods refuse speculator_options, and name their own speculators",
        until=_TAKES_A_NAME,
    ).wrap
    def get_class(original: Callable, spec_config: SpeculativeConfig) -> type:
        if spec_config.speculator_options is None or spec_config.custom_method:
            return original(spec_config)
        return choose(spec_config, original)


def patch_engine_configuration() -> None:
    @Patch(
        "vllm.config.VllmConfig.try_verify_and_update_config",
        cause="The draft tokens depend on the engine's limits, and must be final before any size "
        "is derived from them",
        until=_SEES_THE_ENGINE,
    ).wrap
    def verify(original: Callable, config: VllmConfig) -> None:
        if is_ours(config):
            config.speculative_config.speculator_config.reserve_spec_tokens(config)
        original(config)

    @Patch(
        "vllm.config.VllmConfig._set_cudagraph_sizes",
        cause="Only before vLLM resolves the graphs' sizes can its defaults be told from the "
        "user's choice",
        until=_SEES_THE_ENGINE,
    ).wrap
    def set_sizes(original: Callable, config: VllmConfig) -> None:
        if our_options(config):
            config.speculative_config.speculator_config.extend_decode_graphs(config)
        original(config)

    @Patch(
        "vllm.config.VllmConfig.get_decode_cudagraph_query_lens",
        cause="The budget needs a graph for each query length that it may choose",
        until=_SEES_THE_ENGINE,
    ).wrap
    def get_query_lens(
        original: Callable, config: VllmConfig, decode_query_len: int
    ) -> dict[int, int]:
        query_lens = original(config, decode_query_len)
        if not our_options(config):
            return query_lens
        return config.speculative_config.speculator_config.add_graph_query_lens(
            config, query_lens, decode_query_len
        )
