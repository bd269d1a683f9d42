"""The sizes of published targets and their drafts, as configs with no weights."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig

from dflash_plugin.checkpoint.spec import DFlash2, DraftSpec, Layer


@dataclass(frozen=True)
class Deployment:
    architecture: str
    model_type: str
    target: dict[str, Any]
    draft: dict[str, Any]  # What the draft does not share with its target.
    draft_layers: int
    engine: dict[str, Any]  # Arguments for vllm.LLM.
    requests: tuple[int, ...] = (1, 8, 32)
    contexts: tuple[int, ...] = (1024, 16384)
    depth: int = 15
    draft_window: int | None = None

    def save(self, folder: Path) -> None:
        """As `folder/target` and `folder/draft`."""
        target = AutoConfig.for_model(
            self.model_type,
            architectures=[self.architecture],
            dtype="bfloat16",
            tie_word_embeddings=False,
            **self.target,
        )
        target.save_pretrained(folder / "target")
        draft = DraftSpec(
            hidden_size=target.hidden_size,
            aux_hidden_size=target.hidden_size,
            target_layers=target.num_hidden_layers,
            vocab_size=target.vocab_size,
            draft_vocab_size=target.vocab_size,
            max_positions=target.max_position_embeddings,
            layers=(Layer(self.draft_window, causal=False),) * self.draft_layers,
            block_size=self.depth + 1,
            mask_id=target.vocab_size - 1,
            rope={"rope_type": "default", "rope_theta": 1e6},
            **self.draft,
        )
        (folder / "draft").mkdir()
        (folder / "draft" / "config.json").write_text(json.dumps(draft.to_config()))


_HYBRID = dict(
    vocab_size=248320,
    head_dim=256,
    linear_num_key_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    mamba_ssm_dtype="float32",
    max_position_embeddings=262144,
    rope_parameters=dict(
        rope_type="default",
        rope_theta=1e7,
        partial_rotary_factor=0.25,
        mrope_section=[11, 11, 10],
        mrope_interleaved=True,
    ),
)
_FOUR_LAYERS = ["linear_attention"] * 3 + ["full_attention"]

DEPLOYMENTS = {
    "qwen3-8b": Deployment(
        architecture="Qwen3ForCausalLM",
        model_type="qwen3",
        target=dict(
            vocab_size=151936,
            hidden_size=4096,
            intermediate_size=12288,
            num_hidden_layers=36,
            num_attention_heads=32,
            num_key_value_heads=8,
            head_dim=128,
            max_position_embeddings=40960,
        ),
        draft=dict(
            intermediate_size=12288,
            heads=32,
            kv_heads=8,
            head_size=128,
            aux_layer_ids=(1, 9, 17, 25, 33),
        ),
        draft_layers=5,
        # What `vllm serve` chooses on an 80 GB card.
        engine=dict(max_num_seqs=1024, max_num_batched_tokens=8192),
    ),
    "qwen3.6-35b-a3b": Deployment(
        architecture="Qwen3_5MoeForCausalLM",
        model_type="qwen3_5_moe_text",
        target=dict(
            _HYBRID,
            hidden_size=2048,
            num_hidden_layers=40,
            layer_types=_FOUR_LAYERS * 10,
            num_attention_heads=16,
            num_key_value_heads=2,
            linear_num_value_heads=32,
            num_experts=256,
            num_experts_per_tok=8,
            moe_intermediate_size=512,
            shared_expert_intermediate_size=512,
        ),
        draft=dict(
            intermediate_size=6144,
            heads=32,
            kv_heads=4,
            head_size=128,
            aux_layer_ids=(1, 10, 19, 28, 37),
        ),
        draft_layers=8,
        engine=dict(max_num_seqs=32, max_num_batched_tokens=8192, max_model_len=32768),
    ),
    # The target's sizes are Qwen3.5-27B's.
    "qwen3.8-27b": Deployment(
        architecture="Qwen3_5ForCausalLM",
        model_type="qwen3_5_text",
        target=dict(
            _HYBRID,
            hidden_size=5120,
            intermediate_size=17408,
            num_hidden_layers=64,
            layer_types=_FOUR_LAYERS * 16,
            num_attention_heads=24,
            num_key_value_heads=4,
            linear_num_value_heads=48,
        ),
        draft=dict(
            intermediate_size=17408,
            heads=32,
            kv_heads=8,
            head_size=128,
            aux_layer_ids=(5, 19, 33, 47, 61),
            dflash2=DFlash2(
                conv_kernel_size=2, conv_group_size=16, selector_rank=256, selector_top_k=16
            ),
        ),
        draft_layers=5,
        draft_window=2048,
        depth=7,
        engine=dict(max_num_seqs=32, max_num_batched_tokens=8192, max_model_len=32768),
    ),
    "tiny": Deployment(
        architecture="Qwen3ForCausalLM",
        model_type="qwen3",
        target=dict(
            vocab_size=512,
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=64,
            max_position_embeddings=512,
        ),
        draft=dict(intermediate_size=256, heads=4, kv_heads=2, head_size=64, aux_layer_ids=(0, 2)),
        draft_layers=1,
        engine=dict(
            max_num_seqs=4, max_num_batched_tokens=512, block_size=16, kv_cache_memory_bytes=2 << 20
        ),
        requests=(1, 4),
        contexts=(32, 256),
        depth=7,
    ),
}
DEPLOYMENTS["tiny-hybrid"] = replace(
    DEPLOYMENTS["tiny"],
    architecture="Qwen3_5ForCausalLM",
    model_type="qwen3_5_text",
    target=_HYBRID
    | DEPLOYMENTS["tiny"].target
    | dict(
        head_dim=256, layer_types=_FOUR_LAYERS, linear_num_key_heads=2, linear_num_value_heads=4
    ),
    engine=DEPLOYMENTS["tiny"].engine | dict(kv_cache_memory_bytes=64 << 20),
)
