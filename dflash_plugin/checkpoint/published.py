"""The drafts that vLLM's recipes and the drafts' makers list. We have run none of them."""

from pathlib import Path
from typing import Any

_Z_LAB_QWENS = (
    "Qwen3-Coder-Next",
    "Qwen3.5-4B",
    "Qwen3.5-9B",
    "Qwen3.5-27B",
    "Qwen3.5-35B-A3B",
    "Qwen3.5-122B-A10B",
    "Qwen3.5-397B-A17B",
    "Qwen3.6-27B",
    "Qwen3.6-35B-A3B",
)
_PAIRS = (
    ("Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16"),
    ("Qwen3-8B", "z-lab/Qwen3-8B-DFlash-b16"),
    ("Qwen3-Coder-30B-A3B-Instruct", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
    *((name, f"z-lab/{name}-DFlash") for name in _Z_LAB_QWENS),
    ("Qwen3.5-397B-A17B", "RedHatAI/Qwen3.5-397B-A17B-speculator.dflash"),
    ("Qwen3.6-35B-A3B", "incoai/Qwen3.6-35B-A3B-DFlash2"),
    ("Qwen3.8-27B", "incoai/Qwen3.8-27B-DFlash2"),
    ("Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2"),
    ("Kimi-K2.5", "z-lab/Kimi-K2.5-DFlash"),
    ("Kimi-K2.6", "nvidia/Kimi-K2.6-DFlash"),
    ("Kimi-K2.6", "z-lab/Kimi-K2.6-DFlash"),
    ("Kimi-K3", "modal-labs/Kimi-K3-DFlash"),
    ("Kimi-K3", "lightseekorg/kimi-k3-dflash2"),
    ("Kimi-K3.1-Pro", "RadixArk/Kimi-K3.1-Dflash2-Preview"),
    ("DeepSeek-V4-Flash", "RedHatAI/DeepSeek-V4-Flash-speculator.dflash"),
    ("GLM-5.3", "incoai/GLM-5.3-DFlash2"),
    ("GLM-5.3-Flash", "incoai/GLM-5.3-Flash-DFlash2"),
    ("gemma-4-31B-it", "RedHatAI/gemma-4-31B-it-speculator.dflash"),
    ("gpt-oss-20b", "z-lab/gpt-oss-20b-DFlash"),
    ("gpt-oss-120b", "z-lab/gpt-oss-120b-DFlash"),
    ("Laguna-S-2.1", "poolside/Laguna-S-2.1-DFlash"),
    ("Laguna-XS-2.1", "poolside/Laguna-XS-2.1-DFlash"),
    ("Llama-3.1-8B-Instruct", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
    ("Muse-Glimmer-30B", "meta-models/Muse-Glimmer-30B-assistant"),
)
# Each with its method, and the num_speculative_tokens of its recipe.
_OTHER_PAIRS = (
    *(
        (name, f"RedHatAI/{name}-speculator.eagle3", "eagle3", 3)
        for name in (
            "Qwen3-32B",
            "Qwen3-235B-A22B-Instruct-2507",
            "Llama-3.1-8B-Instruct",
            "Llama-3.3-70B-Instruct",
            "gemma-4-26B-A4B-it",
            "gemma-4-31B-it",
            "gpt-oss-20b",
        )
    ),
    *(
        (name, f"RedHatAI/{name}-speculator.dspark", "dspark", depth)
        for name, depth in (
            ("Qwen3.6-35B-A3B", 7),
            ("Qwen3.8-27B", 8),
            ("Kimi-K3", 8),
            ("GLM-5.2", 7),
            ("GLM-5.3", 8),
            ("gemma-4-31B-it", 7),
        )
    ),
    *(
        (f"gemma-4-{size}-it", f"google/gemma-4-{size}-it-assistant", "mtp", 4)
        for size in ("E4B", "12B", "26B-A4B", "31B")
    ),
    ("Kimi-K2.5", "lightseekorg/kimi-k2.5-eagle3-mla", "eagle3", 3),
    ("Kimi-K2.6", "lightseekorg/kimi-k2.6-eagle3-mla", "eagle3", 3),
    ("Kimi-K2.7-Code", "lightseekorg/kimi-k2.7-coder-eagle3.1-mla", "eagle3", 3),
    ("Kimi-K3.1-Pro", "Inferact/Kimi-K3.1-Pro-DSpark", "dspark", 5),
    ("MiniMax-M3", "Inferact/MiniMax-M3-EAGLE3", "eagle3", 3),
    ("gpt-oss-120b", "nvidia/gpt-oss-120b-Eagle3-v3", "eagle3", 7),
)
# A quantized copy keeps its model's hidden states, near enough.
_QUANTIZED = ("-fp8", "-nvfp4", "-awq", "-gptq-int4", "-gptq-int8")


def _name_of(target: str) -> str:
    """Of a hub id, a folder, its config, or a snapshot in the hub's cache."""
    path = Path(target)
    if path.suffix == ".json":
        path = path.parent
    if path.parent.name == "snapshots":
        path = path.parent.parent
    name = path.absolute().name.rpartition("--")[2].lower()
    for suffix in _QUANTIZED:
        name = name.removesuffix(suffix)
    return name


def published_drafts(target: str) -> list[dict[str, Any]]:
    """Each as a `--speculative-config`. A config does not tell a model from its fine-tunes."""
    wanted = _name_of(target)
    found: list[dict[str, Any]] = [
        {"method": "dflash", "model": draft} for name, draft in _PAIRS if name.lower() == wanted
    ]
    return found + [
        {"method": method, "model": draft, "num_speculative_tokens": depth}
        for name, draft, method, depth in _OTHER_PAIRS
        if name.lower() == wanted
    ]
