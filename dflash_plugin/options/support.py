"""What the plugin can do on each kind of layer. The engine and `doctor` both ask here.

It is all read from the target's config. The engine's adapters also look at the loaded layers, whose
attention backend only vLLM knows.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dflash_kernels.limits import MAX_GDN_ROWS

_ADAPTERS = "dflash_plugin.engine.verify.layers"
_TREE_CACHES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3")
_GDN_FAMILIES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


@dataclass(frozen=True)
class Deployment:
    on_gpu: bool
    config: Mapping[str, Any]  # Of the target's language model.
    has_experts: bool
    is_mla: bool
    is_recurrent: bool
    is_two_sided: bool
    dp_size: int = 1
    pp_size: int = 1
    has_our_worker: bool = True

    @property
    def needs_dp_sync(self) -> bool:
        """Such ranks share their experts, and vLLM gives them no schedule by batch size."""
        return self.dp_size > 1 and self.has_experts

    @property
    def layer_kinds(self) -> list["LayerKind"]:
        return [kind for kind in LAYER_KINDS if kind.is_in(self)]

    @property
    def max_one_state_rows(self) -> int:
        """The most rows that a request verifies on one recurrent state. 0 if it cannot keep one."""
        kinds = self.layer_kinds
        limits = [kind.max_one_state_rows for kind in kinds if kind.max_one_state_rows]
        return min(limits, default=0) if all(kind.adapter for kind in kinds) else 0


@dataclass(frozen=True)
class LayerKind:
    name: str
    is_in: Callable[[Deployment], object]
    adapter: str | None = None  # A class with the methods of `TreeLayers`. None verifies chains.
    kernels: tuple[str, ...] = ()  # The adapter's, to check at start-up.
    max_one_state_rows: int = 0
    has_indexer: bool = False  # vLLM sizes its buffers by the draft tokens that we reserve.


def _is_gdn(target: Deployment) -> bool:
    return target.config.get("model_type") in _GDN_FAMILIES


def _has_other_value_heads(target: Deployment) -> bool:
    keys, values = target.config.get("head_dim"), target.config.get("v_head_dim")
    return bool(keys and values) and keys != values and not target.is_mla


LAYER_KINDS = (
    LayerKind(
        "attention",
        lambda target: not target.is_mla,
        adapter=f"{_ADAPTERS}.attention.adapter.AttentionLayers",
        kernels=("tree_attention", "merge_tree", "move_path"),
    ),
    LayerKind(
        "MLA",
        lambda target: target.is_mla,
        adapter=f"{_ADAPTERS}.mla.MLALayers",
        kernels=("merge_tree", "move_path"),
    ),
    LayerKind(
        "Gated DeltaNet",
        _is_gdn,
        adapter=f"{_ADAPTERS}.gdn.GDNLayers",
        kernels=("tree_conv", "tree_delta", "commit_states"),
        max_one_state_rows=MAX_GDN_ROWS,
    ),
    LayerKind(
        "recurrent layers other than Gated DeltaNet",
        lambda target: target.is_recurrent and not _is_gdn(target),
    ),
    LayerKind(
        "sparse MLA",
        lambda target: target.config.get("index_topk") or "dsa_config" in target.config,
        has_indexer=True,
    ),
    LayerKind("two-sided attention", lambda target: target.is_two_sided),
    LayerKind("ALiBi", lambda target: target.config.get("alibi")),
    LayerKind(
        "chunked-local attention",
        lambda target: (
            target.config.get("model_type") == "llama4_text"
            and target.config.get("attention_chunk_size")
        ),
    ),
    LayerKind("value heads of another size than its key heads", _has_other_value_heads),
)


def reason_for_chains(deployment: Deployment, cache_dtype: str) -> str | None:
    for kind in deployment.layer_kinds:
        if kind.adapter is None:
            return f"the target has {kind.name}"
    if cache_dtype not in _TREE_CACHES:
        return f"the tree kernel cannot read a KV cache in {cache_dtype}"
    return None
