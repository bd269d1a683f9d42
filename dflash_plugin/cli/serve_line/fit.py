"""Whether the weights, the draft and one request of full length fit a card. It is an estimate."""

import math
import re
from typing import Any, NamedTuple

from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from dflash_plugin.checkpoint import memory
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.geometry import Geometry, read_geometry
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import TargetSpec
from dflash_plugin.cli.plan import cache_dtypes, format_size
from dflash_plugin.cli.serve_args import ServeArgs
from dflash_plugin.cli.serve_line.cards import Card
from dflash_plugin.engine.compat.config import our_options
from dflash_plugin.options.history import count_history_bytes

_WORKSPACE_BYTES = 1.5e9  # For graphs, sampling and the libraries' own buffers.
_LIVE_ROWS = 24  # A token's activations at their peak, in multiples of the hidden size.
_CACHED_STATES = 2  # With prefix caching, vLLM budgets them for a request beside its own.
_FLOATS = ("F32", "F16", "BF16")
_LAYER = re.compile(r"\blayers\.(\d+)\.")


class Weights(NamedTuple):
    """In bytes, over all ranks."""

    experts: float = 0
    others: float = 0
    mtp: float = 0


def _loaded_bytes(model: ModelConfig, name: str, tensor: dict[str, Any]) -> float:
    if tensor["dtype"] not in _FLOATS or "scale" in name:
        return tensor["data_offsets"][1] - tensor["data_offsets"][0]
    is_stored_quantized = any(
        hasattr(x, "quantization_config") for x in (model.hf_config, model.hf_text_config)
    )
    is_quantized_here = model.quantization and not is_stored_quantized and _LAYER.search(name)
    return math.prod(tensor["shape"]) * (1 if is_quantized_here else model.dtype.itemsize)


def read_weights(model: ModelConfig) -> Weights:
    """From the headers of its safetensors files. All are 0 if there are none."""
    sizes = dict.fromkeys(Weights._fields, 0.0)
    num_layers = model.get_total_num_hidden_layers()
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    for name in tensors.keys() - {"__metadata__"}:
        layer = _LAYER.search(name)
        kind = "experts" if ".experts." in name else "others"
        if "mtp" in name.split(".") or (layer and int(layer[1]) >= num_layers):
            kind = "mtp"
        sizes[kind] += _loaded_bytes(model, name, tensors[name])
    return Weights(**sizes)


def _count_draft(
    config: VllmConfig, draft: DraftSpec | None, weights: Weights, cache_dtype: str | None
) -> tuple[float, memory.CacheCost]:
    """Its weights and its cache, on one rank."""
    spec, ranks = config.speculative_config, config.parallel_config.tensor_parallel_size
    if draft:
        own: float = memory.count_weight_bytes(
            draft, ranks, str(spec.draft_model_config.dtype).removeprefix("torch.")
        )
        return own, memory.draft_cache_cost(draft, ranks, cache_dtype)
    model = spec.draft_model_config if spec else config.model_config
    if model is config.model_config:
        return 0, memory.CacheCost(0)
    keys = model.hf_text_config.to_dict()
    if model.model == config.model_config.model:  # Its layers are in the target's checkpoint.
        layers = keys.get("n_predict") or 1
        keys |= {"num_hidden_layers": layers, "layer_types": ["full_attention"] * layers}
        own = weights.mtp
    else:
        own = sum(read_weights(model))
    geometry = read_geometry(keys)
    cache = (
        memory.target_cache_cost(geometry, ranks, cache_dtype) if geometry else memory.CacheCost(0)
    )
    return own / ranks, cache


def _count_states(config: VllmConfig, target: TargetSpec, geometry: Geometry) -> int:
    if geometry.recurrence is None:
        return 0
    ranks = (
        config.parallel_config.tensor_parallel_size * config.parallel_config.pipeline_parallel_size
    )
    keeps_one = our_options(config).get("one_state") or config.cache_config.use_replayssm
    counts = [0 if keeps_one else config.num_speculative_tokens]
    counts += [0] * (_CACHED_STATES if config.cache_config.enable_prefix_caching else 0)
    return sum(
        memory.count_state_bytes(geometry.recurrence, ranks, target.dtype, n) for n in counts
    )


def describe_fit(
    config: VllmConfig,
    serve_args: ServeArgs,
    target: TargetSpec,
    draft: DraftSpec | None,
    card: Card,
) -> Finding:
    model, parallel, geometry = config.model_config, config.parallel_config, target.geometry
    weights = read_weights(model)
    if geometry is None or not any(weights):
        lack = "has no safetensors files" if geometry else "has other names for its sizes"
        return Finding("warning", "fit", f"We cannot tell whether it fits: the target {lack}.")
    ranks, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    own = (weights.others + weights.experts / parallel.data_parallel_size) / (ranks * stages)
    own = max(own - config.offload_config.uva.cpu_offload_gb * 2**30, 0)
    target_dtype, draft_dtype = cache_dtypes(serve_args, target, geometry)
    draft_weights, draft_cache = _count_draft(config, draft, weights, draft_dtype)
    target_cache = memory.target_cache_cost(geometry, ranks, target_dtype)
    chunk, in_flight = config.scheduler_config.max_num_batched_tokens, config.max_in_flight_tokens
    sharing = stages * parallel.decode_context_parallel_size
    states = _count_states(config, target, geometry)

    def count_request(tokens: int) -> float:
        cached = target_cache.of_request(tokens, in_flight) / sharing
        return cached + draft_cache.of_request(tokens, in_flight) + states

    running = _WORKSPACE_BYTES + _LIVE_ROWS * chunk * target.hidden_size * model.dtype.itemsize
    if history_tokens := our_options(config).get("history_tokens"):
        running += count_history_bytes(history_tokens)
    cache = config.cache_config
    usable = card.nbytes * (cache.gpu_memory_utilization or cache.DEFAULT_GPU_MEMORY_UTILIZATION)
    room = usable - own - draft_weights - running
    length = model.max_model_len
    of_draft = f", the draft's {format_size(draft_weights)}" if draft_weights else ""
    parts = (
        f"weights {format_size(own)}{of_draft}, one request of {length} "
        f"tokens {format_size(count_request(length))}, and about {format_size(running)} to run, "
        f"of {format_size(usable)} that vLLM may use"
    )
    if count_request(length) <= room:
        return Finding("ok", "fit", f"It fits each {card.name}: {parts}.")
    longest = next(
        (n for n in range(length // 1024 * 1024, 0, -1024) if count_request(n) <= room), 0
    )
    if longest and model.original_max_model_len == -1:
        return Finding(
            "ok", "fit", f"vLLM will shorten requests to about {longest} tokens: {parts}."
        )
    fix = "Use more or larger GPUs, or quantized weights."
    if longest:
        fix = f"Add --max-model-len {longest}, or use more GPUs."
    return Finding("error", "fit", f"It does not fit one {card.name} for each rank: {parts}.", fix)
