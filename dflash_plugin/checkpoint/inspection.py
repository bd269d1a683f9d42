"""What the server and `doctor` both learn of a draft alone: who serves it, and what is doubtful."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.architectures import BUILTIN_ALIASES, DFLASH, DFLASH2, architecture_of
from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.parse import ParsedConfig, parse_config, read_config
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.tensors import (
    ServingCheck,
    Shapes,
    is_quantized,
    required_shapes,
    stored_shapes,
)

MAX_SELECTOR_TOP_K = 62  # The tree builder's limit.
_HEADS = {  # By `projector_type`: the head's name, and a way to serve it.
    "domino": ("Domino", "Use a draft without one."),
    "dspark": ("DSpark", 'Set architectures to Qwen3DSparkModel, and use "method": "dspark".'),
    "lilicorr": ("LiLiCorr", "Set architectures to LiLiCorrDraftModel."),
}
_TABLES = ("embed_tokens", "lm_head", "d2t")


@dataclass(frozen=True)
class Inspection:
    spec: DraftSpec | None  # None for a relative whose config we cannot follow.
    builtin_reason: str | None = None  # Why vLLM's own classes serve it.
    is_relative: bool = False  # It never reaches our classes.
    warnings: list[Finding] = field(default_factory=list)
    # Which of `_TABLES` and the mask's file it holds. None if its weights are not at hand.
    tables: frozenset[str] | None = None


def inspect_draft(model: str, revision: str | None = None, is_whole: bool = True) -> Inspection:
    """Raises `DraftError` if no class can serve it. Without `is_whole`, weights are not read."""
    path = source.find_config(model, revision)
    raw = read_config(path)
    reads_weights = is_whole and bool(source.local_path(model)) and path.name == source.CONFIG
    architecture = architecture_of(raw, str(path))
    files = source.weight_files(path.parent) if reads_weights else []
    shapes = stored_shapes(files)
    is_relative = architecture not in (DFLASH, DFLASH2)
    by_name = f"its architecture is {architecture}"
    if is_relative and architecture not in BUILTIN_ALIASES:
        return Inspection(_spec_if_any(raw, path, architecture), by_name, is_relative)

    parsed = parse_config(raw, str(path), architecture)
    reason = by_name if is_relative else _reason_to_fall_back(parsed)
    if reason:
        _check_for_builtin(parsed, path, reason)
    _refuse_mlx_weights(parsed.spec, shapes, path)
    warnings = list(_ignored_keys(parsed, shapes, path))
    if files and parsed.uses_aux_layers and not is_quantized(parsed.spec, path.parent):
        origin = files[0] if len(files) == 1 else path.parent
        warnings += _check_tensors(parsed.spec, shapes, origin)
    elif reads_weights and not source.has_weights(path.parent):
        message = f"{path.parent} has no weights, so it serves only with --load-format dummy."
        warnings.append(Finding("warning", "weights", message, "Fetch the draft again."))
    tables = _tables(shapes, path.parent) if files else None
    return Inspection(parsed.spec, reason, is_relative, warnings, tables)


def _spec_if_any(raw: object, path: Path, architecture: str) -> DraftSpec | None:
    """A relative's class has rules of its own, so a breach of ours proves nothing."""
    try:
        return parse_config(raw, str(path), architecture).spec
    except DraftError:
        return None


def _reason_to_fall_back(parsed: ParsedConfig) -> str | None:
    if parsed.spec.dflash2 and parsed.spec.dflash2.selector_top_k > MAX_SELECTOR_TOP_K:
        return f"selector_top_k is above {MAX_SELECTOR_TOP_K}"
    return parsed.builtin_reason


def _check_for_builtin(parsed: ParsedConfig, path: Path, reason: str) -> None:
    """It lacks some of what we have."""
    if parsed.spec.activation != "silu":
        fault = f"hidden_act is {parsed.spec.activation!r}, and it has only silu. Use another draft"
    elif parsed.model_type in (None, "dflash"):
        fault = (
            f"it cannot read a config whose model_type is {parsed.model_type!r}. Set it to qwen3"
        )
    elif not parsed.uses_aux_layers and len(parsed.spec.aux_layer_ids or ()) != 1:
        fault = "with no fc it can read only one layer. List one in target_layer_ids"
    else:
        return
    raise DraftError(f"{path} needs vLLM's own DFlash, because {reason}. But {fault}.")


def _refuse_mlx_weights(spec: DraftSpec, shapes: Shapes, path: Path) -> None:
    keys = spec.quantization or {}
    is_plain = bool(shapes) and not any(name.endswith(".scales") for name in shapes)
    if "bits" in keys and "quant_method" not in keys and not is_plain:
        raise DraftError(
            f"{path}: quantization_config has bits and no quant_method, as MLX writes it. vLLM "
            "cannot read such weights. Use the draft that they were made from."
        )


def _ignored_keys(parsed: ParsedConfig, shapes: Shapes, path: Path) -> Iterator[Finding]:
    ignored, kind = list(parsed.ignored), parsed.projector_type
    if kind in _HEADS and not _is_backbone_alone(parsed.spec, shapes):
        name, fix = _HEADS[kind]
        raise DraftError(
            f"{path}: projector_type is {kind!r}, so the draft has a {name} head. Neither this "
            f"plugin nor vLLM's own DFlash has that head. {fix}"
        )
    if kind not in (None, "dflash"):
        ignored.insert(0, f"projector_type ({kind!r})")
    if ignored:
        yield Finding(
            "warning",
            "unknown_keys",
            f"These keys of the draft's config are ignored: {', '.join(ignored)}.",
            "If they change what it computes, the text stays right but acceptance falls.",
        )


def _is_backbone_alone(spec: DraftSpec, shapes: Shapes) -> bool:
    """Whether the weights are at hand, and show that a head has been taken off."""
    modules = {name.partition(".")[0] for name in (*required_shapes(spec), *_TABLES)}
    return bool(shapes) and all(name.partition(".")[0] in modules for name in shapes)


def _check_tensors(spec: DraftSpec, shapes: Shapes, origin: Path) -> Iterator[Finding]:
    check = ServingCheck(spec, str(origin))
    for name, shape in shapes.items():
        check.add(name, shape)
    check.finish()
    if names := check.unused_biases:
        message = f"Biases that the config does not call for are left out, such as {names[0]}."
        yield Finding("warning", "weights", message, "Check attention_bias.")
    if names := check.absent_gains:
        message = f"Missing gains are taken as ones, such as {names[0]}."
        fix = "If the draft was trained without these norms, acceptance falls."
        yield Finding("warning", "weights", message, fix)
    is_reduced = spec.draft_vocab_size < spec.vocab_size
    if is_reduced and "lm_head.weight" in shapes and "d2t" not in shapes:
        message = f"There is no d2t, so the head's {spec.draft_vocab_size} rows are the first ids."
        yield Finding("warning", "weights", message, "If they are not, fetch the draft again.")


def _tables(shapes: Shapes, folder: Path) -> frozenset[str]:
    held = {name.partition(".")[0] for name in shapes}.intersection(_TABLES)
    if (folder / source.MASK_EMBEDDING).exists():
        held.add(source.MASK_EMBEDDING)
    return frozenset(held)
