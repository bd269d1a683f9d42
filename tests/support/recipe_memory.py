"""What a recipe takes on its fullest GPU. vLLM parses its flags and sizes each layer's cache."""

import json
import math
from functools import cache
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from dflash_kernels.calibration.state import LATTICE
from dflash_kernels.gdn.records import Records
from dflash_plugin.checkpoint import memory
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.engine.propose.tree_builder import TreeBuilder, Trees
from dflash_plugin.options.schema import Options
from tests.support.gpu_emulation import PeakMemory
from tests.support.real_sizes import MODELS
from tests.support.recipes import dry_run, vllms_parser

GB = 1e9  # A GPU has at least as many of these as its name says.
WORKSPACE = 1.5 * GB  # For graphs, sampling, a vision tower and the libraries' own buffers.
ROWS_ALIVE = 16  # A token's activations at their peak, in multiples of the hidden size.


class Budget(NamedTuple):
    kv_cache: float  # The bytes that are left for it.
    request: float  # Those that a request of full length needs.


@cache
def count_parameters(name):
    """Of the routed experts, and of the rest."""
    config = MODELS[name].config
    # vLLM puts config classes of its own into transformers' tables.
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config["model_type"]])
    sizes = {key: value for key, value in config.items() if key != "model_type"}
    with torch.device("meta"):
        model = model_class(model_class.config_class(**{"tie_word_embeddings": False} | sizes))
    sizes = {key: parameter.numel() for key, parameter in model.named_parameters()}
    experts = sum(size for key, size in sizes.items() if ".experts." in key)
    # Kimi-K3's experts are narrower than the model, which transformers does not know.
    narrowing = (
        config.get("routed_expert_hidden_size", config["hidden_size"]) / config["hidden_size"]
    )
    return experts * narrowing, sum(sizes.values()) - experts


def save_configs(model_name, folder):
    model = MODELS[model_name]
    configs = {
        "target": model.config | {"architectures": [model.architecture], "dtype": "bfloat16"}
    }
    configs["draft"] = model.draft.to_config()
    for kind, config in configs.items():
        (folder / kind).mkdir(exist_ok=True)
        (folder / kind / "config.json").write_text(json.dumps(config))


def configure_recipe(name, flags, gigabytes, folder):
    """The engine's config, from the recipe's own command and its models' sizes."""
    from vllm import EngineArgs

    words = dry_run(name, *flags)[1][1:]
    model_name, parsed = words[1], vllms_parser().parse_args(words)
    speculative = parsed.speculative_config
    save_configs(model_name, folder)
    if "model" in speculative:
        speculative["model"] = str(folder / "draft")
    is_large = gigabytes >= 80  # vLLM's defaults for a server depend on the card.
    arguments = EngineArgs(
        model=str(folder / "target"),
        skip_tokenizer_init=True,
        speculative_config=speculative,
        max_num_seqs=parsed.max_num_seqs or (1024 if is_large else 256),
        max_num_batched_tokens=parsed.max_num_batched_tokens or (8192 if is_large else 2048),
        distributed_executor_backend="mp",
        **{
            key: getattr(parsed, key)
            for key in (
                *("tensor_parallel_size", "data_parallel_size", "pipeline_parallel_size"),
                *("max_model_len", "kv_cache_dtype", "gpu_memory_utilization"),
                "kv_transfer_config",
            )
        },
    )
    return model_name, arguments.create_engine_config()


def _count_weights(name, config):
    """All but the routed experts is taken to be in bfloat16."""
    model, parallel = MODELS[name], config.parallel_config
    experts, others = count_parameters(name)
    sharing = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    weights = experts * model.expert_bytes / (sharing * parallel.data_parallel_size)
    weights += 2 * others / sharing
    weights += memory.count_weight_bytes(model.draft, parallel.tensor_parallel_size, "bfloat16")
    if parallel.pipeline_parallel_size > 1:  # The last stage also holds the embedding.
        weights += (
            2 * model.draft.vocab_size * model.draft.hidden_size / parallel.tensor_parallel_size
        )
    return weights


def _count_token_bytes(model, parallel, dtype):
    """In one attention layer."""
    from vllm.v1.kv_cache_interface import AttentionSpec, MLAAttentionSpec

    kind = MLAAttentionSpec if model.use_mla else AttentionSpec
    heads, size = model.get_num_kv_heads(parallel), model.get_head_size()
    return kind(block_size=1, num_kv_heads=heads, head_size=size, dtype=dtype).page_size_bytes


def _count_sliding_request(config, dtype):
    """A sliding layer holds its window and the chunks that are in flight."""
    text, ranks = config.model_config.hf_text_config, config.parallel_config.tensor_parallel_size
    chunk, size = config.max_in_flight_tokens, 0
    for index, kind in enumerate(text.layer_types):
        layer = text.per_layer_config[index]
        tokens = (
            text.sliding_window + chunk
            if kind == "sliding_attention"
            else config.model_config.max_model_len
        )
        size += tokens * 2 * max(layer.num_key_value_heads // ranks, 1) * layer.head_dim
    return size * dtype.itemsize


def _count_request(name, config, options):
    from vllm.model_executor.models import ModelRegistry

    target, parallel, draft = config.model_config, config.parallel_config, MODELS[name].draft
    dtype = torch.uint8 if config.cache_config.cache_dtype == "fp8" else torch.bfloat16
    layers = target.get_num_layers(parallel)
    if kimi := getattr(target.hf_text_config, "linear_attn_config", None):
        attentions = len(kimi["full_attn_layers"])
    else:
        attentions = target.get_num_layers_by_block_type(parallel, "attention")
    size = target.max_model_len * attentions * _count_token_bytes(target, parallel, dtype)
    if "sliding_attention" in (MODELS[name].config.get("layer_types") or ()):
        size = _count_sliding_request(config, dtype)
    if target.is_hybrid:
        model_class, _ = ModelRegistry.resolve_model_cls(target.architecture, model_config=target)
        shapes = model_class.get_mamba_state_shape_from_config(config)
        dtypes = model_class.get_mamba_state_dtype_from_config(config)
        state = sum(math.prod(shape) * x.itemsize for shape, x in zip(shapes, dtypes, strict=True))
        size += (
            (layers - attentions)
            * state
            * (3 + (0 if options.one_state else config.num_speculative_tokens))
        )
    own = memory.draft_cache_cost(draft, parallel.tensor_parallel_size, "bfloat16")
    return size + target.max_model_len * own.per_token + own.per_request


def count_reservations(config, options):
    """By name, the buffers whose size depends on our options."""
    from vllm.config import set_current_vllm_config

    from dflash_plugin.engine.config.token_limits import count_recorded_rows

    target, text = config.model_config, config.model_config.hf_text_config
    requests, nodes = config.scheduler_config.max_num_seqs, config.num_speculative_tokens
    with set_current_vllm_config(config):
        is_on_device = config.speculative_config.speculator_config.prefer_dense_token_history
    sizes = {"history": 4 * requests * target.max_model_len * is_on_device}
    if hasattr(text, "index_topk"):  # vLLM's profile holds six bytes for each row and 4th token.
        sizes["indexer"] = 6 * requests * (1 + nodes) * target.max_model_len // 4

    meta = torch.device("meta")
    with PeakMemory() as trees, meta:
        kept = Trees(requests, nodes, meta)
        if options.builds_trees:
            texts = RequestTokens(
                torch.empty(1).expand(requests, target.max_model_len),
                *[torch.empty(requests)] * 3,
                1,
            )
            kept = TreeBuilder(kept, texts, options, top_k=16, form=LATTICE)
    sizes["trees"] = trees.bytes + config.scheduler_config.max_num_batched_tokens * (1 + nodes)
    if options.one_state:
        ranks, parallel = config.parallel_config.tensor_parallel_size, config.parallel_config
        records = Records.allocate(
            layers=target.get_num_layers_by_block_type(parallel, "linear_attention"),
            capacity=count_recorded_rows(config),
            keys=(text.linear_num_key_heads // ranks, text.linear_key_head_dim),
            values=(text.linear_num_value_heads // ranks, text.linear_value_head_dim),
            dtype=torch.bfloat16,
            device=meta,
        )
        sizes["records"] = sum(tensor.nbytes for tensor in records)
    return sizes


def budget_of(name, config, gigabytes):
    options, draft = Options(**config.speculative_config.speculator_options), MODELS[name].draft
    aux_layer_ids = (
        2 * len(draft.aux_layer_ids) * draft.aux_hidden_size
    )  # They are joined into a copy.
    activations = (
        2
        * config.scheduler_config.max_num_batched_tokens
        * (ROWS_ALIVE * draft.hidden_size + aux_layer_ids)
    )
    taken = _count_weights(name, config) + activations + WORKSPACE
    taken += sum(count_reservations(config, options).values())
    usable = gigabytes * GB * (config.cache_config.gpu_memory_utilization or 0.9)
    return Budget(usable - taken, _count_request(name, config, options))
