"""Tiny targets of each family, and drafts that predict them, trained in seconds.

Their language has one token to a character. Each token follows from the two before it, except
after a few, where the training text tosses a coin. There the target's choice rests on small
differences, which a draft misses and any fault in the cache disturbs.
"""

import json
import string
from functools import cache

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models

from dflash_plugin.checkpoint.spec import DraftSpec, Layer
from dflash_plugin.distill.run import distill
from dflash_plugin.distill.settings import Conversations, Settings

VOCAB, MASK, END, FIRST_WORD, WORDS = 128, 1, 2, 8, 40
DEPTH, MAX_LENGTH = 4, 256
CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " \n"
_SIZES = dict(
    vocab_size=VOCAB, hidden_size=64, intermediate_size=128, num_hidden_layers=4,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=MAX_LENGTH,
    eos_token_id=END, bos_token_id=None, pad_token_id=None, tie_word_embeddings=False,
)  # fmt: skip
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=64)
_HYBRID = dict(
    head_dim=32, layer_types=["linear_attention", "full_attention"] * 2, linear_key_head_dim=16,
    linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.5, mrope_section=[3, 3, 2],
        mrope_interleaved=True,
    ),
)  # fmt: skip
FAMILIES = {
    "dense": ("qwen3", dict(head_dim=16)),
    "window": ("mistral", dict(head_dim=16, sliding_window=6)),
    "moe": ("qwen3_moe", dict(head_dim=16, num_experts=4, norm_topk_prob=True, **_EXPERTS)),
    "hybrid": ("qwen3_5_text", _HYBRID),
    "hybrid_moe": (
        "qwen3_5_moe_text",
        dict(num_experts=4, shared_expert_intermediate_size=64, **_EXPERTS, **_HYBRID),
    ),
    "mla": (
        "deepseek_v3",
        dict(
            num_key_value_heads=4,
            q_lora_rank=32,
            kv_lora_rank=32,
            qk_nope_head_dim=16,
            qk_rope_head_dim=8,
            v_head_dim=16,
            n_routed_experts=4,
            n_group=2,
            topk_group=1,
            first_k_dense_replace=1,
            topk_method="noaux_tc",
            scoring_func="sigmoid",
            **_EXPERTS,
        ),
    ),
}
_REAL_HEADS = {  # For a GPU's kernels, which take no others.
    "dense": dict(head_dim=128, num_key_value_heads=1),
    "hybrid": dict(
        head_dim=256,
        num_attention_heads=2,
        num_key_value_heads=1,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        rope_parameters=_HYBRID["rope_parameters"]
        | dict(partial_rotary_factor=0.25, mrope_section=[11, 11, 10]),
    ),
    "mla": dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128),
}
FAMILIES |= {
    f"{name}_wide": (FAMILIES[name][0], FAMILIES[name][1] | heads)
    for name, heads in _REAL_HEADS.items()
}
DRAFT = DraftSpec(
    hidden_size=64, intermediate_size=128, heads=4, kv_heads=1, head_size=16,
    layers=(Layer(None, False),) * 2, vocab_size=VOCAB, draft_vocab_size=VOCAB,
    block_size=DEPTH + 1, mask_id=MASK, aux_layer_ids=(2, 0), aux_hidden_size=64, target_layers=4,
    rope={"rope_type": "default", "rope_theta": 1e4}, max_positions=MAX_LENGTH,
)  # fmt: skip
DRAFT_CONFIG = dict(  # The same shape, as `distill` takes it.
    intermediate_size=128, num_attention_heads=4, num_key_value_heads=1, num_hidden_layers=2,
    is_causal=False, block_size=DEPTH + 1, mask_token_id=MASK, target_layer_ids=[2, 0],
    rope_parameters=DRAFT.rope,
)  # fmt: skip


def texts(count, length, generator, language=0):
    successors = torch.randperm(WORDS, generator=torch.Generator().manual_seed(language))
    words = torch.randint(WORDS, (count, length + 2), generator=generator)
    for i in range(2, length + 2):
        coin = words[:, i] % 2 * (words[:, i - 1] % 8 == 0)
        words[:, i] = successors[(words[:, i - 1] + 7 * (words[:, i - 2] % 2) + 3 * coin) % WORDS]
    return words[:, 2:] + FIRST_WORD


def prompts(*lengths, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [texts(1, length, generator)[0].tolist() for length in lengths]


def _fit(model, draw_texts, steps, rate):
    optimizer = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, steps, pct_start=0.1, cycle_momentum=False
    )
    for _ in range(steps):
        optimizer.zero_grad()
        model(batch := draw_texts(), labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()


def _save_tokenizer(folder):
    names = [
        "<unk>",
        "<mask>",
        "<end>",
        "<|image_pad|>",
        "<|video_pad|>",
        "<|vision_start|>",
        "<|vision_end|>",
        "<spare>",
        *CHARACTERS,
    ]
    names += [f"<{i}>" for i in range(len(names), VOCAB)]
    tokenizer = Tokenizer(
        models.BPE({name: i for i, name in enumerate(names)}, [], unk_token="<unk>")
    )
    tokenizer.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", extra_special_tokens=names[3:7],
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    ).save_pretrained(folder)  # fmt: skip


def train_target(family, folder):
    torch.manual_seed(0)
    model_type, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(
        model_type, **_SIZES | settings, initializer_range=0.06
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    size = (4, 64) if family.startswith("hybrid") else (8, 48)
    _fit(model, lambda: texts(*size, generator), 160, 6e-3)
    model.save_pretrained(folder)
    _save_tokenizer(folder)


def fine_tune_target(base, folder):
    """Teaches it a language in which other words follow."""
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    _fit(model, lambda: texts(8, 48, generator, language=1), 120, 4e-3)
    model.save_pretrained(folder)
    _save_tokenizer(folder)


@cache
def load_target(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def conversations(count, seed=0):
    lengths = [2 + 5 * i % 23 for i in range(count)]
    words = ["".join(CHARACTERS[t - FIRST_WORD] for t in p) for p in prompts(*lengths, seed=seed)]
    requests = ({"messages": [{"role": "user", "content": text}]} for text in words)
    return [(f"prompt {i}", request) for i, request in enumerate(requests)]


def train_draft(target_folder, folder, config=None, steps=300, **more):
    """`config` changes the shape of DRAFT."""
    settings = dict(
        kind="dflash", draft_config=DRAFT_CONFIG | (config or {}), steps=steps, output_len=32,
        max_num_seqs=128, batch_size=12, anchors=8,
    )  # fmt: skip
    asked = Conversations(conversations(160), skip=print)
    distill(Settings(str(target_folder), folder, **settings | more), asked)


def wrap_as_kimi(text_folder, folder):
    """The MLA target as Kimi-K2.5's language model, to be served without the vision tower."""
    folder.mkdir()
    text = json.loads((text_folder / "config.json").read_text())
    vision = dict(num_hidden_layers=1, hidden_size=32, num_attention_heads=2, intermediate_size=32)
    config = dict(
        architectures=["KimiK25ForConditionalGeneration"], model_type="kimi_k25", text_config=text,
        vision_config=vision, projection_hidden_size=32, dtype="float32", image_token_id=3,
        eos_token_id=END, tie_word_embeddings=False,
    )  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config))
    images = dict(
        merge_kernel_size=2, temporal_merge_kernel_size=4, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    (folder / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": images}))
    tensors = load_file(text_folder / "model.safetensors")
    save_file(
        {f"language_model.{name}": x for name, x in tensors.items()}, folder / "model.safetensors"
    )
    _save_tokenizer(folder)


def wrap_with_vision(text_folder, folder):
    """The hybrid target as the language model of Qwen3.5, with a random vision tower."""
    torch.manual_seed(0)
    text = load_target(text_folder)
    vision = dict(
        depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=64,
        patch_size=4, num_position_embeddings=16,
    )  # fmt: skip
    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(), vision_config=vision, image_token_id=3, video_token_id=4,
        vision_start_token_id=5, vision_end_token_id=6,
    )  # fmt: skip
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    model.save_pretrained(folder)
    _save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sizes = dict(patch_size=4, merge_size=2, size={"shortest_edge": 64, "longest_edge": 1024})
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**sizes),
    ).save_pretrained(folder)
