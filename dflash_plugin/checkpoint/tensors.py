"""The tensors that a draft must and may have."""

import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open
from typing_extensions import override

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.spec import DraftSpec, MLASizes

Shapes = Mapping[str, tuple[int, ...]]

_ALIASES = {
    "midlayer.": "layers.0.",
    "encoder.fc.": "fc.",
    "encoder.output_norm_enc.": "hidden_norm.",
}
_HEAD_GAINS = ("q_norm.weight", "k_norm.weight")
_UNUSED = re.compile(r"t2d|verifier_(lm_head|norm)\..*|.*rotary_emb\.\w+")


def canonical_name(name: str) -> str | None:
    """A tensor's name in the z-lab layout, or None if serving does not use it."""
    name = name.removeprefix("model.")
    for alias, canonical in _ALIASES.items():
        if name.startswith(alias):
            name = canonical + name.removeprefix(alias)
    return None if _UNUSED.fullmatch(name) else name.replace("_codebook.weight", "_codebook")


def _gqa_shapes(spec: DraftSpec) -> dict[str, tuple[int, ...]]:
    hidden = spec.hidden_size
    queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    projections = {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
    }
    shapes: dict[str, tuple[int, ...]] = {}
    for name, shape in projections.items():
        shapes[f"{name}_proj.weight"] = shape
        if spec.bias:
            shapes[f"{name}_proj.bias"] = shape[:1]
    if spec.sinks:
        shapes["attention_sink_bias"] = (spec.heads,)
    return shapes


def _mla_shapes(spec: DraftSpec, latent: MLASizes) -> dict[str, tuple[int, ...]]:
    hidden, rank = spec.hidden_size, latent.kv_lora_rank
    queries = spec.heads * (latent.qk_nope_head_dim + spec.head_size)
    shapes: dict[str, tuple[int, ...]] = {
        "kv_a_proj_with_mqa.weight": (rank + spec.head_size, hidden),
        "kv_a_layernorm.weight": (rank,),
        "kv_b_proj.weight": (spec.heads * (latent.qk_nope_head_dim + latent.v_head_dim), rank),
        "o_proj.weight": (hidden, spec.heads * latent.v_head_dim),
    }
    with_bias = ["kv_a_proj_with_mqa", "o_proj"]
    if latent.q_lora_rank is None:
        shapes["q_proj.weight"] = (queries, hidden)
    else:
        shapes["q_a_proj.weight"] = (latent.q_lora_rank, hidden)
        shapes["q_a_layernorm.weight"] = (latent.q_lora_rank,)
        shapes["q_b_proj.weight"] = (queries, latent.q_lora_rank)
        with_bias.append("q_a_proj")
    if spec.bias:
        shapes |= {f"{name}.bias": shapes[f"{name}.weight"][:1] for name in with_bias}
    return shapes


def required_shapes(spec: DraftSpec) -> dict[str, tuple[int, ...]]:
    """A work folder of `distill` holds its optimizer's state in this order."""
    hidden, inner = spec.hidden_size, spec.intermediate_size
    gains = () if spec.mla else _HEAD_GAINS
    shapes: dict[str, tuple[int, ...]] = {
        "fc.weight": (hidden, len(spec.aux_layer_ids or spec.layers) * spec.aux_hidden_size),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    layer: dict[str, tuple[int, ...]] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        **{f"self_attn.{name}": (spec.head_size,) for name in gains},
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    attention = _mla_shapes(spec, spec.mla) if spec.mla else _gqa_shapes(spec)
    layer |= {f"self_attn.{name}": shape for name, shape in attention.items()}
    if second := spec.dflash2:
        aux_layer_ids, groups = second.conv_kernel_size, hidden // second.conv_group_size
        for name in ("attention_conv", "mlp_conv"):
            layer[f"{name}.base_kernel"] = (2, aux_layer_ids, hidden)
            layer[f"{name}.kernel_projection.weight"] = (2 * aux_layer_ids * groups, hidden)
        for name in ("predecessor", "successor"):
            shapes[f"candidate_selector.{name}_codebook"] = (spec.vocab_size, second.selector_rank)
        shapes["candidate_selector.hidden_projection.weight"] = (second.selector_rank, hidden)
    if spec.draft_vocab_size < spec.vocab_size:
        shapes["d2t"] = (spec.draft_vocab_size,)
    if spec.draft_vocab_size < spec.vocab_size or spec.keeps_own_head:
        shapes["lm_head.weight"] = (spec.draft_vocab_size, hidden)
    for index in range(len(spec.layers)):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


class TensorCheck:
    """Holds a checkpoint's tensors to its config, one at a time."""

    def __init__(self, spec: DraftSpec, origin: str) -> None:
        self._origin, self._missing = origin, required_shapes(spec)
        self._allowed = {
            "embed_tokens.weight": (spec.vocab_size, spec.hidden_size),
            "lm_head.weight": (spec.draft_vocab_size, spec.hidden_size),
            "d2t": (spec.draft_vocab_size,),
            **self._missing,
        }

    def add(self, name: str, shape: tuple[int, ...]) -> None:
        if name not in self._allowed:
            self._refuse(f"it has a tensor {name}, which its config does not call for")
        if shape != self._allowed[name]:
            hint = ", one hidden size for each of target_layer_ids" * (name == "fc.weight")
            wanted = list(self._allowed[name])
            self._refuse(f"{name} has shape {list(shape)} where its config gives {wanted}{hint}")
        self._missing.pop(name, None)

    def finish(self) -> None:
        if names := list(self._missing):
            self._refuse(f"it lacks {names[0]}" + f" and {len(names) - 1} more" * (len(names) > 1))

    def _refuse(self, fault: str) -> None:
        raise DraftError(f"{self._origin}: {fault}. Use the config and weights of one checkpoint.")


class ServingCheck(TensorCheck):
    """Lets through what vLLM's own DFlash also loads, and keeps a list of it."""

    def __init__(self, spec: DraftSpec, origin: str) -> None:
        super().__init__(spec, origin)
        self.unused_biases: list[str] = []
        self.absent_gains: list[str] = []  # They are ones.
        # Without a map, a head's rows are the first ids. Without a head, the target's serves.
        self._missing.pop("d2t", None)
        if not spec.keeps_own_head:
            self._missing.pop("lm_head.weight", None)

    @override
    def add(self, name: str, shape: tuple[int, ...]) -> None:
        if name.endswith(".bias") and name not in self._allowed:
            self.unused_biases.append(name)
        else:
            super().add(name, shape)

    @override
    def finish(self) -> None:
        self.absent_gains = [name for name in self._missing if name.endswith(_HEAD_GAINS)]
        for name in self.absent_gains:
            del self._missing[name]
        super().finish()


def stored_shapes(files: list[Path]) -> Shapes:
    """From the files' headers alone."""
    shapes = {}
    for path in files:
        try:
            with safe_open(path, "numpy") as file:
                for stored in file.keys():  # noqa: SIM118 (not a dict)
                    if name := canonical_name(stored):
                        shapes[name] = tuple(file.get_slice(stored).get_shape())
        except (OSError, SafetensorError) as error:
            fault = "truncated or damaged" if path.exists() else "missing"
            raise DraftError(f"{path} is {fault} ({error}). Fetch the draft again.") from None
    return shapes


def is_quantized(spec: DraftSpec, folder: Path) -> bool:
    """Then its tensors' names and shapes vary with the method."""
    return bool(spec.quantization) or (folder / "hf_quant_config.json").exists()


def with_stored_head_size(raw: object, folder: Path) -> object:
    """Config classes fill in a missing `head_dim` in different ways, so the weights decide."""
    if not isinstance(raw, dict) or "head_dim" in raw or "hidden_size" not in raw:
        return raw
    files = [path for path in source.weight_files(folder) if path.exists()]
    shape = stored_shapes(files).get("layers.0.self_attn.q_norm.weight")
    return raw | {"head_dim": shape[0]} if shape else raw


def check_folder(spec: DraftSpec, folder: Path) -> None:
    """Check any safetensors files in `folder`."""
    files = source.weight_files(folder)
    shapes = stored_shapes(files)
    if files and not is_quantized(spec, folder):
        check = TensorCheck(spec, str(files[0] if len(files) == 1 else folder))
        for name, shape in shapes.items():
            check.add(name, shape)
        check.finish()
