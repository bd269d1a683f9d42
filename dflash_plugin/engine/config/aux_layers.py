"""Has the target hand out what the draft reads."""

import os

from vllm.config import SpeculativeConfig

from dflash_plugin.checkpoint.spec import DraftSpec


def ask_for_taps(spec: SpeculativeConfig, draft: DraftSpec) -> None:
    """vLLM counts the embedding's output as number 0. Workers inherit the variable."""
    layers = sorted({tap + 1 for tap in draft.taps or ()})
    spec.draft_model_config.hf_config.update({"eagle_aux_hidden_state_layer_ids": layers})
    if draft.tap_stream is not None:
        reads_mixture = draft.tap_stream == "attn_res"
        os.environ["VLLM_KIMI_K3_AUX_ATTN_RES_STREAM"] = "1" if reads_mixture else "0"
