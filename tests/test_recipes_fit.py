"""Each GPU recipe fits the hardware in its header, with one request of its full length."""

import argparse
import json
import re
import shlex
from functools import cache

import pytest
import torch
import transformers

from dflash_plugin.checkpoint import memory
from dflash_plugin.checkpoint.geometry import read_geometry
from tests.support.pairs import SHARED
from tests.support.real_sizes import MODELS
from tests.support.recipes import RECIPES, dry_run, header_lines

GB = 1e9  # A GPU has at least as many of these as its name says.
WORKSPACE = 1.5 * GB  # For graphs, sampling, a vision tower and the libraries' own buffers.
ROWS_ALIVE = 16  # A token's activations at their peak, in multiples of the hidden size.


@cache
def count_parameters(name):
    """Of the routed experts, and of the rest."""
    config = MODELS[name].config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config, tie_word_embeddings=False)
        )
    sizes = {key: parameter.numel() for key, parameter in model.named_parameters()}
    experts = sum(size for key, size in sizes.items() if ".experts." in key)
    # Kimi-K3's experts are narrower than the model, which transformers does not know.
    narrowing = (
        config.get("routed_expert_hidden_size", config["hidden_size"]) / config["hidden_size"]
    )
    return experts * narrowing, sum(sizes.values()) - experts


def read_flags(words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for kind in ("tensor", "data", "pipeline"):
        parser.add_argument(f"--{kind}-parallel-size", type=int, default=1, dest=kind)
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--max-num-batched-tokens", type=int, default=8192)
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.9)
    parser.add_argument("--kv-cache-dtype")
    parser.add_argument("--speculative-config", type=json.loads)
    return parser.parse_known_args(words)[0]


def count_bytes(name, flags):
    """On the fullest GPU. All but the routed experts is taken to be in bfloat16."""
    model, geometry = MODELS[name], read_geometry(MODELS[name].config)
    draft, (experts, others) = model.draft, count_parameters(name)
    sharing = flags.tensor * flags.pipeline
    weights = experts * model.expert_bytes / (sharing * flags.data) + 2 * others / sharing
    weights += memory.count_weight_bytes(draft, flags.tensor, "bfloat16")
    if flags.pipeline > 1:  # The last stage also holds the embedding.
        weights += 2 * draft.vocab_size * draft.hidden_size / flags.tensor

    length = flags.max_model_len or model.config["max_position_embeddings"]
    own = memory.draft_cache_cost(draft, flags.tensor, "bfloat16")
    theirs = memory.target_cache_cost(geometry, flags.tensor, flags.kv_cache_dtype)
    cache = length * (theirs.per_token / flags.pipeline + own.per_token) + own.per_request
    if geometry.recurrence:
        slots = flags.speculative_config["num_speculative_tokens"]
        cache += memory.count_state_bytes(geometry.recurrence, sharing, "bfloat16", slots)

    taps = 2 * len(draft.taps) * draft.tap_width  # They are joined into a copy.
    activations = 2 * flags.max_num_batched_tokens * (ROWS_ALIVE * draft.hidden_size + taps)
    return weights + cache + activations + WORKSPACE


def fits(name, hardware):
    count, size, more = re.fullmatch(r"(\d+) x (\d+) GB(?:\.|, with (.*))", hardware).groups()
    _, _, target, *words = dry_run(name, *shlex.split(more or ""))[1]
    flags = read_flags(words)
    assert flags.tensor * flags.data * flags.pipeline == int(count)
    return count_bytes(target, flags) <= int(size) * GB * flags.gpu_memory_utilization


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"cpu"}))
def test_a_recipe_fits_its_hardware(name):
    lines = header_lines(name, "Hardware")
    assert lines and all(fits(name, hardware) for hardware in lines)


@pytest.mark.parametrize(
    ("name", "hardware"),
    [("qwen3-8b", "1 x 24 GB."), ("kimi-k2.5-tp", "8 x 80 GB."), ("kimi-k3", "8 x 192 GB.")],
)
def test_the_arithmetic_can_fail(name, hardware):
    assert not fits(name, hardware)


@pytest.mark.parametrize("name", MODELS)
def test_the_sizes_are_the_published_ones(name):
    model = MODELS[name]
    assert sum(count_parameters(name)) / 1e9 == pytest.approx(model.billions, rel=0.02)
    if model.config_file and SHARED.exists():
        path = SHARED / "configs" / "targets" / f"{model.config_file}.json"
        published = json.loads(path.read_text())
        published = published.get("text_config", published) | {
            "model_type": model.config["model_type"]
        }
        assert model.config.items() <= published.items()
