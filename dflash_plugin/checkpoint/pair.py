"""The pair check: whether a draft fits a target. Only what cannot work is an error."""

from collections.abc import Iterator
from dataclasses import dataclass

from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.source import MASK_EMBEDDING
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import TargetSpec, fit_to_target, reads_every_stream

_OTHER_DRAFT = "Use a draft that was trained for this target."


@dataclass(frozen=True)
class Serving:
    depth: int | None  # `num_speculative_tokens`
    ranks: int  # The tensor-parallel size.
    tables: frozenset[str] | None  # As in `Inspection`.
    pp_size: int = 1  # The pipeline-parallel size.
    fallback_reason: str | None = None  # Why we give it to vLLM's own DFlash.
    is_relative: bool = False  # It names a class of vLLM's itself.

    @property
    def by_builtin(self) -> bool:
        return self.is_relative or self.fallback_reason is not None


def check_pair(
    draft: DraftSpec, target: TargetSpec, serving: Serving | None = None
) -> list[Finding]:
    """Everything that is wrong or doubtful. Without `serving`, the pair is to be trained."""
    tables = frozenset() if serving is None else serving.tables
    findings = [
        *_widths(draft, target, tables),
        *_vocabulary(draft, target, serving),
        *_mask(draft, target, tables),
        *_aux_layer_ids(draft, target, is_relative=serving is not None and serving.is_relative),
    ]
    if serving is not None:
        findings += _settings(draft, target, serving)
        findings += _streams(draft, target, serving)
        findings += _mla_block_sizes(draft, target, serving.ranks)
        findings += _fall_back(fit_to_target(draft, target), target, serving.fallback_reason)
    return findings


def _widths(
    draft: DraftSpec, target: TargetSpec, tables: frozenset[str] | None
) -> Iterator[Finding]:
    if draft.aux_hidden_size != target.hidden_size and not reads_every_stream(draft, target):
        message = (
            f"The draft's hidden size is {draft.aux_hidden_size} and the target's is "
            f"{target.hidden_size}."
        )
        yield Finding("error", "hidden_size", message, _OTHER_DRAFT)
    elif draft.hidden_size != target.hidden_size:
        message = (
            f"The draft is {draft.hidden_size} wide and the target {target.hidden_size}, so it "
            "needs an embed_tokens and an lm_head of its own."
        )
        if tables is None:
            yield Finding("warning", "hidden_size", message, "Check that it has them.")
        elif not tables >= {"embed_tokens", "lm_head"}:
            yield Finding("error", "hidden_size", message, _OTHER_DRAFT)


def _vocabulary(draft: DraftSpec, target: TargetSpec, serving: Serving | None) -> Iterator[Finding]:
    if draft.vocab_size == target.vocab_size:
        return
    message = (
        f"The draft's vocabulary size is {draft.vocab_size} and the target's is "
        f"{target.vocab_size}."
    )
    if serving is None:
        yield Finding("error", "vocabulary", message, _OTHER_DRAFT)
    elif _overflows_builtin(draft, target, serving):
        fix = f"vLLM's own DFlash needs them equal. If they can be, set it to {target.vocab_size}."
        yield Finding("error", "vocabulary", message, fix)
    else:
        fix = "That does no harm if they share a tokenizer, and differ only in padding."
        yield Finding("warning", "vocabulary", message, fix)


def _overflows_builtin(draft: DraftSpec, target: TargetSpec, serving: Serving) -> bool:
    """It fails to spread the logits of the target's head over a larger vocabulary."""
    shares_head = serving.tables is not None and "lm_head" not in serving.tables
    is_larger = draft.draft_vocab_size > target.vocab_size
    return serving.by_builtin and not draft.dflash2 and shares_head and is_larger


def _mask(draft: DraftSpec, target: TargetSpec, tables: frozenset[str] | None) -> Iterator[Finding]:
    if draft.mask_id < target.vocab_size:
        return
    message = f"mask_token_id {draft.mask_id} is outside the target's {target.vocab_size} ids."
    is_in_own_range = draft.mask_id < draft.vocab_size
    if tables is None:
        fix = f"The draft must bring its embedding, in embed_tokens or {MASK_EMBEDDING}."
        yield Finding("warning" if is_in_own_range else "error", "mask_token_id", message, fix)
    elif MASK_EMBEDDING not in tables and not (is_in_own_range and "embed_tokens" in tables):
        yield Finding("error", "mask_token_id", message, _OTHER_DRAFT)


def _aux_layer_ids(draft: DraftSpec, target: TargetSpec, is_relative: bool) -> Iterator[Finding]:
    if draft.target_layers not in (None, target.layers):
        message = f"The draft is for {draft.target_layers} layers; the target has {target.layers}."
        yield Finding("warning", "depth", message, f"{_OTHER_DRAFT} Or correct num_target_layers.")
    aux_layer_ids = list(fit_to_target(draft, target).aux_layer_ids or ())
    if draft.aux_layer_ids is None:
        default = (
            "vLLM's default is used"
            if is_relative
            else f"the authors' default is used: {aux_layer_ids}"
        )
        fix = "Set dflash_config.target_layer_ids if it differs."
        yield Finding("warning", "taps", f"The draft lists no target layers, so {default}.", fix)
    if beyond := [layer_id for layer_id in aux_layer_ids if not -1 <= layer_id < target.layers]:
        message = f"The draft reads layer {beyond[0]}, but the target has {target.layers} layers."
        yield Finding("error", "taps", message, _OTHER_DRAFT)


def _settings(draft: DraftSpec, target: TargetSpec, serving: Serving) -> Iterator[Finding]:
    depth, ranks = serving.depth, serving.ranks
    if depth is not None and depth > draft.trained_depth:
        message = (
            f"num_speculative_tokens is {depth}, but the draft was trained for "
            f"{draft.trained_depth}; a larger block lowers acceptance."
        )
        yield Finding("warning", "block", message, f"Set it to {draft.trained_depth} or less.")
    if target.dtype == "float16":
        stays_float16 = draft.quantization or serving.by_builtin
        outcome = "can overflow in" if stays_float16 else "is computed in bfloat16, not"
        message = f"The draft {outcome} float16, whose range is too small for it."
        if serving.by_builtin and not draft.quantization:
            message += " From vLLM 0.36, a draft that is stored in bfloat16 stays so."
        yield Finding(
            "warning", "dtype", message, "Pass --dtype bfloat16 to use one type for both."
        )
    if target.heads and target.heads % ranks:
        message = f"The target's {target.heads} heads cannot be shared among {ranks} ranks."
        yield Finding("error", "tensor_parallel", message, "Change --tensor-parallel-size.")
    shares_kv_heads = max(draft.kv_heads, ranks) % min(draft.kv_heads, ranks) == 0
    if draft.heads % ranks or draft.intermediate_size % ranks or not shares_kv_heads:
        message = (
            f"The draft's {draft.heads} heads, {draft.kv_heads} KV heads and MLP of "
            f"{draft.intermediate_size} cannot be shared among {ranks} ranks."
        )
        yield Finding("error", "tensor_parallel", message, "Change --tensor-parallel-size.")


def _streams(draft: DraftSpec, target: TargetSpec, serving: Serving) -> Iterator[Finding]:
    geometry = target.geometry
    if draft.aux_stream == "attn_res" and geometry and not geometry.has_attention_residuals:
        message = "aux_hidden_stream is 'attn_res', but the target has no attention residuals."
        yield Finding("warning", "taps", message, _OTHER_DRAFT)
    if not reads_every_stream(draft, target):
        return
    message = f"The draft reads all {target.streams} residual streams of each layer"
    if target.family != "deepseek_v4" or serving.is_relative:
        message += ", but vLLM returns only their mean."
        yield Finding("error", "hidden_size", message, "Use a draft that was trained on the mean.")
    elif serving.pp_size > 1:
        message += ", but only their mean is passed between pipeline ranks."
        yield Finding("error", "hidden_size", message, "Drop --pipeline-parallel-size.")


def _mla_block_sizes(draft: DraftSpec, target: TargetSpec, ranks: int) -> Iterator[Finding]:
    """A hybrid's layers all have blocks of one size, and vLLM cannot pad an MLA layer's."""
    if not (
        draft.mla and target.geometry and target.geometry.recurrence and target.geometry.caches
    ):
        return
    own, theirs = draft.count_cached_values(ranks), target.geometry.caches[0].count_values(ranks)
    if theirs > own and theirs % own:
        message = (
            f"The draft caches a latent of {own} values for a token, which does not divide the "
            f"{theirs} of the hybrid target's layers, so vLLM cannot lay out their blocks."
        )
        yield Finding("error", "pages", message, "Use a draft with ordinary attention.")


def _fall_back(draft: DraftSpec, target: TargetSpec, reason: str | None) -> Iterator[Finding]:
    """vLLM's DFlash would serve most of these without a word, at a lower acceptance."""
    aux_layer_ids = list(draft.aux_layer_ids or ())
    if reason is None:
        return
    if draft.mla:
        fault = "has no MLA"
    elif reads_every_stream(draft, target):
        fault = "reads only the mean of the target's residual streams"
    elif aux_layer_ids != sorted(set(aux_layer_ids)):
        fault = f"would read target_layer_ids {aux_layer_ids} as {sorted(set(aux_layer_ids))}"
    elif draft.embedding_scale != 1 and not draft.dflash2:
        fault = f"would leave out the embedding's scale of {draft.embedding_scale:g}"
    elif draft.activation != "silu":
        fault = f"has only silu, and hidden_act is {draft.activation!r}"
    else:
        return
    message = f"vLLM's own DFlash would have to serve it, because {reason}. But that {fault}."
    yield Finding("error", "hand_over", message, "Remove that cause, or use another draft.")
