"""The options that a deployment gets. The engine and `doctor` both ask here."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from dflash_plugin.options.schema import FULL, PLAIN, Options
from dflash_plugin.options.support import Deployment

# The keys of `--speculative-config` that we honour or fall back for, that vLLM applies or refuses
# for us, or that belong to other methods. To ignore a newer one might change the answers.
KNOWN_SETTINGS = frozenset({
    "attention_backend", "code_revision", "draft_decode_context_parallel_size",
    "draft_enable_eplb", "draft_lm_head_quantization", "draft_load_config", "draft_model_config",
    "draft_parallel_config", "draft_sample_method", "draft_temperature_scale",
    "draft_tensor_parallel_size", "dspark_draft_topk", "enable_adaptive_verification",
    "enforce_eager", "fly_entropy_threshold", "fly_entropy_top_k", "fly_window_size",
    "index_share_for_mtp_iteration", "kv_cache_dtype", "max_model_len", "method", "model",
    "moe_backend", "num_speculative_tokens", "num_speculative_tokens_per_batch_size",
    "parallel_drafting", "prefill_context_kv_only", "prefill_skip_draft_verification",
    "prompt_lookup_max", "prompt_lookup_min", "quantization", "rejection_sample_method",
    "revision", "speculator_options", "subfolder", "suffix_decoding_corpus_tokens",
    "suffix_decoding_max_cached_requests", "suffix_decoding_max_spec_factor",
    "suffix_decoding_max_tree_depth", "suffix_decoding_min_token_prob",
    "synthetic_acceptance_length", "synthetic_acceptance_rates", "target_model_config",
    "target_parallel_config", "tensor_parallel_size", "use_local_argmax_reduction", "xpress_topc",
})  # fmt: skip


def resolve_with_draft(given: Mapping[str, Any], depth: int, deployment: Deployment) -> Options:
    overrides = {"depth": depth, **given}
    name = overrides.pop("preset", "plain" if deployment.on_gpu else "full")
    if name == "plain":
        preset = PLAIN
    elif not deployment.on_gpu:
        preset = FULL
    elif deployment.has_our_worker:
        preset = _full_on_gpu(deployment, overrides["depth"], overrides.get("budget", FULL.budget))
    else:
        preset = replace(PLAIN, draft_head=FULL.draft_head)
    return _apply(preset, overrides, deployment)


def resolve_without_draft(given: Mapping[str, Any], depth: int, deployment: Deployment) -> Options:
    overrides = {"depth": depth, **given}
    if overrides.pop("preset", "full") == "plain":
        return _apply(PLAIN, overrides, deployment)
    return _apply(replace(FULL, tree_nodes=overrides["depth"]), overrides, deployment)


def _full_on_gpu(deployment: Deployment, depth: int, budget: str) -> Options:
    """Rows beyond a chain's are reserved only where they can be left out, or are nearly free.

    On a mixture of experts, each further row reads more of them. Data-parallel ones would reserve
    them in a batch of any size.
    """
    if budget == "auto":
        is_wide = not deployment.needs_dp_sync
    else:
        is_wide = not (deployment.has_experts or deployment.is_mla)
    return replace(FULL, tree_nodes=max(FULL.tree_nodes, depth) if is_wide else depth)


def _apply(preset: Options, overrides: Mapping[str, Any], deployment: Deployment) -> Options:
    if overrides.get("tree_nodes"):
        preset = replace(preset, one_state=True)  # A recurrent layer's trees need it.
    options = replace(preset, **overrides)
    if options.tree_attention == "fused" and deployment.is_mla:
        raise ValueError(
            'speculator_options: tree_attention is "fused", but the target has MLA, whose trees '
            'are always split. Set it to "auto".'
        )
    if options.depth >= deployment.max_one_state_rows:
        options = replace(options, one_state=False)
    if deployment.pp_size > 1:
        # Earlier ranks get only a proposal's tokens, and its acceptance some steps late.
        return replace(options, tree_nodes=0, one_state=False, budget="fixed", p_min=0.0, n_min=0)
    return options


def count_wanted_spec_tokens(options: Options, deployment: Deployment) -> int:
    """The draft tokens to reserve for a request, if the engine's limits leave room."""
    # Each draft token would hold a whole state, or an indexer's scores for the longest context.
    has_indexer = any(kind.has_indexer for kind in deployment.layer_kinds)
    if (deployment.is_recurrent and not options.one_state) or has_indexer:
        return min(options.tree_nodes or options.depth, options.depth)
    if not options.tree_nodes and options.lookup and options.budget == "auto":
        return max(options.depth, FULL.tree_nodes)  # Unused rows cost nothing.
    return options.tree_nodes or options.depth


class SampleMethods(NamedTuple):
    draft: str = "greedy"
    rejection: str = "standard"

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "SampleMethods":
        """From the keys of `--speculative-config`."""
        return cls(*(settings.get(f"{x}_sample_method", y) for x, y in cls()._asdict().items()))

    @property
    def is_lossless(self) -> bool:
        return self.rejection in ("standard", "block")

    def need_vllm_sampler(self, options: Options) -> bool:
        """Ours accepts by the target's own samples. Shared noise takes a sampled draft's place."""
        return self != SampleMethods() and not (options.shared_noise and self.is_lossless)


def fit_to_sample_methods(
    options: Options,
    given: Mapping[str, Any] | None,
    methods: SampleMethods,
    deployment: Deployment,
) -> Options:
    """`given` is None where the config has no `speculator_options`, and so keeps its methods."""
    if methods == SampleMethods():
        return options
    is_wanted = given is not None and given.get("shared_noise", True) and deployment.has_our_worker
    return (
        replace(options, shared_noise=True)
        if is_wanted and methods.is_lossless
        else options.plain()
    )


def only_prefills(settings: Mapping[str, Any]) -> bool:
    """Whether these keys of `--speculative-config` make a prefill side, which verifies nothing."""
    keys = ("prefill_context_kv_only", "prefill_skip_draft_verification")
    return any(settings.get(key) for key in keys)


def reason_for_builtin(settings: Mapping[str, Any]) -> str | None:
    """Of the keys that are set in `--speculative-config`, one that we cannot honour."""
    given = settings.get("speculator_options") or {}
    budget = given.get("budget") or (FULL if given.get("preset") == "full" else PLAIN).budget
    is_adaptive = settings.get("enable_adaptive_verification") and not only_prefills(settings)
    if is_adaptive and budget != "auto":
        return "enable_adaptive_verification is on"
    if unknown := sorted(settings.keys() - KNOWN_SETTINGS):
        return f"{unknown[0]} is set, and the plugin does not know that option"
    return None
