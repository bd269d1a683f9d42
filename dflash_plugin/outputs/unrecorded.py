"""Knows the drafts that we wrote before a draft's folder had a record of checksums.

What is matched here describes those folders, so it must not follow changes to the writers.
"""

import json
import re
from pathlib import Path

from dflash_plugin.outputs.ownership import is_plain_file, read_object

_CONFIG, _CARD = "config.json", "README.md"
_NAMES = {_CONFIG, _CARD, "model.safetensors", "mask_embedding.pt", "hf_quant_config.json"}
_WRITTEN_WITHIN_SECONDS = 2
_COPIED_BYTES_PER_SECOND = 50e6  # A copy's files are further apart.
_CONSTANT_KEYS = {
    "architectures",
    "attention_bias",
    "dflash_config",
    "draft_vocab_size",
    "dtype",
    "has_own_lm_head",
    "head_dim",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "is_neox_style",
    "layer_types",
    "max_position_embeddings",
    "model_type",
    "num_attention_heads",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "target_hidden_size",
    "tie_word_embeddings",
    "use_sliding_window",
    "vocab_size",
}
_OPTIONAL_KEYS = {"is_causal", "num_target_layers", "quantization_config", "sliding_window"}
_CARD_TEXT = re.compile(
    r"""---
(base_model: .*\n)?tags: \[dflash, speculative-decoding, draft-model\]
---

# A DFlash2? draft

It proposes \d+ tokens at a time for one target, and writes no text by itself\.
With DRAFT as this folder:

`{3,}bash
vllm serve .*
`{3,}

It gives \*\*[\d.]+ tokens per step\*\* as a plain chain, on the target's greedy answers
to held-out prompts\. Traffic unlike those prompts may give less\.

## Training

`dflash-plugin distill` \S+ trained it on the target's own answers\.
It has \d+ layers, and reads the target's layers [-\d, ]*\.

`{3,}json
\{
(  ".*\n)+\}
`{3,}
"""
)


def first_foreign(folder: Path) -> Path | None:
    """The first thing in `folder` that is not as `convert` or `distill` left it."""
    if not _is_our_config(folder / _CONFIG):
        return folder
    paths = sorted(folder.iterdir())
    for path in paths:
        if path.name not in _NAMES or not is_plain_file(path):
            return path
        if path.name == _CARD and not _CARD_TEXT.fullmatch(path.read_text("utf-8", "replace")):
            return path
    # Only its time gives away a changed value or other weights.
    times = {path: path.stat().st_mtime for path in paths}
    copying = sum(path.stat().st_size for path in paths) / _COPIED_BYTES_PER_SECOND
    if max(times.values()) - min(times.values()) > _WRITTEN_WITHIN_SECONDS + copying:
        return max(paths, key=times.__getitem__)
    return None


def _is_our_config(path: Path) -> bool:
    config = read_object(path)
    if set(config) - _OPTIONAL_KEYS != _CONSTANT_KEYS:
        return False
    return path.read_bytes() == (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()
