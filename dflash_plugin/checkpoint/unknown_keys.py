"""Tells the keys that may change what a draft computes from those that only record its making."""

import re
from typing import Any

_HARMLESS = re.compile(
    r"""
    # Where it came from, and how it is stored.
      _.* | .*version | .*revision | .*name_or_path | base_model.* | auto_map | model_type
    | (target|source|verifier)_model(_type|_name|_path|_id)? | speculators_config | license
    | dtype | torch_dtype | tie_word_embeddings | .*_key | num_target_layers
    # Tokens that only a tokenizer or a sampler reads.
    | (bos|eos|pad|sep|unk|decoder_start|image|video|audio|vision|vision_start|vision_end)_token_id
    # Training.
    | (.*_)?(loss|dropout|train|training|lr)(_.*)? | learning_rate | initializer_range | seed
    | (num|max)_anchors | prefix_weight_base | gradient_checkpointing | pretraining_tp
    | attention_backend | attn_implementation | trust_remote_code
    # What transformers writes for any model.
    | use_cache | return_dict | output_(attentions|hidden_states) | is_encoder_decoder
    | chunk_size_feed_forward | id2label | label2id | problem_type
    # Rotary keys that repeat another, or that make no difference along one axis.
    | type | mrope_section | mrope_interleaved | initial_context_length
    """,
    re.VERBOSE,
)
_HARMLESS_VALUES = {"mlp_bias": False, "fc_norm": False, "use_qk_norm": True, "qk_norm": True}


def find_doubtful(keys: dict[str, Any]) -> dict[str, Any]:
    """`keys` are those that we do not read."""
    return {
        key: value
        for key, value in keys.items()
        if not _HARMLESS.fullmatch(key) and _HARMLESS_VALUES.get(key) != value
    }
