"""Has the target hand out what the draft reads."""

import os

from vllm.config import SpeculativeConfig

from dflash_plugin.checkpoint.spec import DraftSpec


def request_aux_layers(spec: SpeculativeConfig, draft: DraftSpec) -> None:
    """vLLM counts the embedding's output as number 0. Workers inherit the variable."""
    layers = sorted({layer_id + 1 for layer_id in draft.aux_layer_ids or ()})
    spec.draft_model_config.hf_config.update({"eagle_aux_hidden_state_layer_ids": layers})
    if draft.aux_stream is not None:
        reads_mixture = draft.aux_stream == "attn_res"
        os.environ["VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"] = "1" if reads_mixture else "0"
