"""Loads the draft beside its target."""

import copy
from typing import Any

import torch
from torch import nn
from vllm.compilation.backends import set_model_tag
from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.model_executor.models.utils import PPMissingLayer, get_draft_quant_config

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.config.resolved import draft_of, options_of
from dflash_plugin.engine.propose.dflash.model import DFlashDraft


def changed(config: Any, **values: Any) -> Any:
    """A copy that, unlike one from `replace`, is not validated and adjusted a second time."""
    config = copy.copy(config)
    set_fields(config, **values)
    return config


def _inherited_cache_dtype(config: VllmConfig) -> str:
    """Formats such as fp8_ds_mla are for sparse MLA's kernels alone."""
    dtype = config.cache_config.cache_dtype
    return "auto" if dtype.endswith("_mla") else dtype


def draft_config(config: VllmConfig) -> VllmConfig:
    """The engine's config as the draft's layers and attention backends should see it."""
    spec = config.speculative_config
    is_two_sided = not all(layer.causal for layer in draft_of(spec).layers)
    rows = spec.speculator_config.num_query_tokens
    return changed(
        config,
        speculative_config=changed(spec, num_speculative_tokens=max(rows - 1, 1)),
        model_config=changed(config.model_config, dtype=spec.draft_model_config.dtype),
        attention_config=changed(
            config.attention_config,
            backend=spec.attention_backend,
            use_non_causal=is_two_sided and options_of(spec).block_layout == "block",
        ),
        cache_config=changed(
            config.cache_config,
            cache_dtype=spec.kv_cache_dtype or _inherited_cache_dtype(config),
            sliding_window=None,
        ),
        load_config=get_draft_load_config(config),
    )


def require_weights(config: VllmConfig) -> None:
    """Fail before the target loads. Only a worker knows whether weights are wanted at all."""
    model = config.speculative_config.model
    if "://" in model or get_draft_load_config(config).load_format == "dummy":
        return
    folder = source.local_path(model)
    if folder and not source.has_weights(folder):
        raise DraftError(f"{folder} has no model.safetensors. Fetch the draft again.")


def load_draft(config: VllmConfig, target: Any) -> DFlashDraft:
    config = changed(draft_config(config), quant_config=get_draft_quant_config(config))
    with set_model_tag("dflash_plugin"):
        draft = get_model(
            vllm_config=config, model_config=config.speculative_config.draft_model_config
        )
    language = target.get_language_model() if hasattr(target, "get_language_model") else target
    owners = (getattr(language, "model", language), language, target)
    own = {"embed_tokens": draft.embed_tokens, "lm_head": draft.lm_head}
    draft.embed_tokens = _shared(draft.embed_tokens, owners, ("embed_tokens", "embedding"))
    if draft.lm_head is None or not draft.spec.keeps_own_head:
        draft.lm_head = _shared(draft.lm_head, owners, ("lm_head",))
    draft.shared_names = [name for name in own if getattr(draft, name) is not own[name]]
    return draft


def _shared(
    own: nn.Module | None, owners: tuple[nn.Module, ...], names: tuple[str, ...]
) -> nn.Module:
    """The target's module, unless the draft has one that differs."""
    found = [getattr(owner, name) for owner in owners for name in names if hasattr(owner, name)]
    found = [module for module in found if not isinstance(module, PPMissingLayer)]
    theirs: Any = getattr(found[0], "base_layer", found[0]) if found else None  # Without LoRA.
    if own is None and theirs is None:
        raise DraftError(f"Neither the draft nor {type(owners[-1]).__name__} has a {names[0]}.")
    if own is None:
        return theirs
    ours, weight = getattr(own, "weight", None), getattr(theirs, "weight", None)
    if ours is None or weight is None or ours.dtype != weight.dtype:
        return own
    return theirs if torch.equal(ours, weight) else own
