"""Everything that the engine takes from vLLM beyond its public names: patches, then private names.

Each says why we need it and when it can go. Every process imports this module, so it imports none
of vLLM's worker code at the top. The hook classes are mixins for that reason.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor, nn
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.model_executor.models.interfaces import EagleModelMixin
    from vllm.v1.attention.backend import AttentionMetadataBuilder
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager
    from vllm.v1.worker.gpu.dp_utils import DPSyncState
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

    from dflash_kernels.fp8 import Scales


@cache
def patch_draft_configuration(
    configure_draft: Callable[[SpeculativeConfig, Callable[[], None]], None],
) -> None:
    """vLLM reads a draft's config before it calls any hook of the draft's class.

    By then a byte-order mark, a path to `config.json` or a GGUF file has failed with an error that
    names no cause, the window keys have been rewritten, and code in the checkpoint may have run.
    Remove this when a model's `speculator_config_class` gets its own `configure` called.
    """
    stock = DraftModelSpeculatorConfig.configure.__func__

    def configure(cls: type, spec: SpeculativeConfig) -> None:
        configure_draft(spec, partial(stock, cls, spec))

    DraftModelSpeculatorConfig.configure = classmethod(configure)


@cache
def patch_missing_draft(choose: Callable[[SpeculativeConfig], type]) -> None:
    """Lets us serve, or refuse, a DFlash config with no draft.

    Remove this when a registered method can take a built-in one's name for some of its configs.
    """
    stock = DFlashSpeculatorConfig.specialize.__func__

    def default_model(cls: type, spec: SpeculativeConfig) -> str | None:
        if cls is not DFlashSpeculatorConfig:
            return super(DFlashSpeculatorConfig, cls).default_model(spec)
        if spec.num_speculative_tokens is None:
            return None
        return spec.get_subfolder_checkpoint("dflash", required=False) or None

    def specialize(cls: type, spec: SpeculativeConfig) -> type:
        is_missing = cls is DFlashSpeculatorConfig and spec.model is None
        return choose(spec) if is_missing else stock(cls, spec)

    DFlashSpeculatorConfig.default_model = classmethod(default_model)
    DFlashSpeculatorConfig.specialize = classmethod(specialize)


@cache
def patch_engine_configuration() -> None:
    """Lets a speculator's config fit its slots, and then its graphs, to the engine's limits.

    The slots must be final before any size is derived from them. Only before vLLM resolves the
    graphs' sizes can its defaults be told from the user's choice. Remove this when
    `SpeculatorConfig` has a hook that sees the whole `VllmConfig`.
    """

    def call_before(method: str, hook: str) -> None:
        stock = getattr(VllmConfig, method)

        def patched(config: VllmConfig) -> None:
            speculator = getattr(config.speculative_config, "speculator_config", None)
            if hasattr(speculator, hook):
                getattr(speculator, hook)(config)
            stock(config)

        setattr(VllmConfig, method, patched)

    call_before("try_verify_and_update_config", "reserve_slots")
    call_before("_set_cudagraph_sizes", "extend_decode_graphs")
    stock_query_lens = VllmConfig.get_decode_cudagraph_query_lens

    def get_query_lens(config: VllmConfig, decode_query_len: int) -> dict[int, int]:
        query_lens = stock_query_lens(config, decode_query_len)
        if not our_options(config):
            return query_lens
        return config.speculative_config.speculator_config.add_graph_widths(config, query_lens)

    VllmConfig.get_decode_cudagraph_query_lens = get_query_lens


def our_options(config: VllmConfig) -> dict[str, Any]:
    """Empty for an engine that we do not serve, which a patch must leave as it is.

    Remove this when the patches that ask have gone.
    """
    spec = config.speculative_config
    is_ours = hasattr(getattr(spec, "speculator_config", None), "reserve_slots")
    return spec.speculator_options if is_ours else {}


@cache
def patch_statistics(tally: type, stats: type, make_logger: Callable[..., Any]) -> None:
    """Takes the worker's counts through the scheduler's statistics to a logger of ours.

    As a plugin, that logger would turn statistics on for every model, against the user's flag.
    Remove this when a speculator can add to the statistics, as a KV connector can.
    """
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.metrics.loggers import StatLoggerManager

    stock_update, stock_init = Scheduler.update_from_output, StatLoggerManager.__init__

    def update(scheduler: Scheduler, scheduler_output: Any, model_runner_output: Any) -> dict:
        if not (scheduler.collect_stats and hasattr(model_runner_output, "dflash")):
            return stock_update(scheduler, scheduler_output, model_runner_output)
        ours = tally(scheduler, scheduler_output, model_runner_output)
        by_client = stock_update(scheduler, scheduler_output, model_runner_output)
        for outputs in by_client.values():
            if outputs.scheduler_stats is not None:
                outputs.scheduler_stats = ours.add_to(outputs.scheduler_stats)
        return by_client

    def init(manager: Any, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        stock_init(manager, vllm_config, *args, **kwargs)
        if our_options(vllm_config):
            logs = kwargs.get("enable_default_loggers", True) and kwargs.get("client_count", 1) == 1
            manager.stat_loggers.append(make_logger(vllm_config, manager.engine_indexes, logs))

    Scheduler.update_from_output = update
    StatLoggerManager.__init__ = init
    EngineCoreOutputs.__annotations__["scheduler_stats"] = stats | None  # It is decoded by this.


@cache
def patch_prompt_chunks(choose_end: Callable[[Scheduler, Request, int, int], int]) -> None:
    """Lets us end a hybrid's chunk earlier.

    Remove this when the scheduler stops on its own `block_size`, which all groups' pages divide.
    """
    from vllm.v1.core.sched.scheduler import Scheduler

    stock = Scheduler._mamba_block_aligned_split

    def split(scheduler: Scheduler, request: Request, num_new_tokens: int, *num_hit: int) -> int:
        count = stock(scheduler, request, num_new_tokens, *num_hit)
        if not our_options(scheduler.vllm_config):
            return count
        start = request.num_computed_tokens + sum(num_hit)
        return choose_end(scheduler, request, start, start + count) - start

    Scheduler._mamba_block_aligned_split = split


@cache
def patch_cache_groups(regroup: Callable[[dict, list], list]) -> None:
    """Remove this when vLLM counts a sliding draft's layers as it chooses the size of a group."""
    from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder

    stock = DefaultKVCacheConfigBuilder.get_kv_cache_groups

    def get_groups(builder: object, vllm_config: VllmConfig, layer_configs: dict) -> list:
        groups = stock(builder, vllm_config, layer_configs)
        if not our_options(vllm_config).get("one_state"):
            return groups
        return regroup(layer_configs, groups)

    DefaultKVCacheConfigBuilder.get_kv_cache_groups = get_groups


@cache
def patch_grammar_masks(is_tree: Callable[[list[int]], bool], mask_nodes: Callable) -> None:
    """vLLM takes a request's draft tokens to be a chain, as it cuts them and as it masks them.

    Only our worker sends a tree. Remove this when a speculator can send each token's parent.
    """
    from vllm.v1.structured_output import StructuredOutputManager as Manager

    stock_trim, stock_bitmask = Manager.trim_spec_tokens, Manager.grammar_bitmask

    def trim(manager: Manager, request: Request, spec_tokens: list[int]) -> list[int]:
        return spec_tokens if is_tree(spec_tokens) else stock_trim(manager, request, spec_tokens)

    def bitmask(
        manager: Manager,
        requests: dict[str, Request],
        structured_output_request_ids: list[str],
        scheduled_spec_decode_tokens: dict[str, list[int]],
    ) -> np.ndarray | None:
        req_ids, drafts = structured_output_request_ids, scheduled_spec_decode_tokens
        chains = {r: drafts[r] for r in req_ids if r in drafts and not is_tree(drafts[r])}
        masks = stock_bitmask(manager, requests, req_ids, chains)
        for index, req_id in enumerate(req_ids):
            if req_id in drafts and req_id not in chains:
                root = index * len(masks) // len(req_ids)
                mask_nodes(manager, requests[req_id], drafts[req_id], masks, root)
        return masks

    Manager.trim_spec_tokens = trim
    Manager.grammar_bitmask = bitmask


@cache
def patch_tap_setting(prepare: Callable[[nn.Module, SpeculativeConfig], None]) -> None:
    """Lets us adapt the loaded target, before vLLM asks it for taps and sizes their buffers.

    Remove this when DeepSeek-V4 can hand out every stream, and each decoder relays its own taps.
    """
    from vllm.v1.worker.gpu import model_runner

    stock = model_runner.set_eagle3_aux_hidden_state_layers

    def set_layers(model: nn.Module, spec: SpeculativeConfig, use_pp: bool = False) -> None:
        prepare(model, spec)
        stock(model, spec, use_pp)

    model_runner.set_eagle3_aux_hidden_state_layers = set_layers


def number_taps(decoder: EagleModelMixin, layers: Sequence[int]) -> None:
    """Some models set their taps without this. Remove this when they relay them themselves."""
    decoder._set_aux_hidden_state_layers(tuple(layers))


def pose_as_last_stage(module: ModuleType) -> None:
    """To the model code in `module`, which has been built. Remove this when `number_taps` goes."""
    stage = SimpleNamespace(is_first_rank=module.get_pp_group().is_first_rank, is_last_rank=True)
    module.get_pp_group = lambda: stage  # type: ignore[attr-defined]


@contextmanager
def embedding_on_last_stage() -> Iterator[None]:
    """While DeepSeek-V3 is built, it takes the last stage for the first too, so that the draft
    has its embedding. Remove this when it asks `spec_decode_needs_target_embed`, as others do.
    """
    from vllm.model_executor.models import deepseek_v2

    stock = deepseek_v2.get_pp_group
    deepseek_v2.get_pp_group = lambda: SimpleNamespace(is_first_rank=True, is_last_rank=True)
    try:
        yield
    finally:
        deepseek_v2.get_pp_group = stock


def after_reasoning(
    manager: StructuredOutputManager, request: Request, drafts: list[int]
) -> list[int] | None:
    """The drafts that the grammar must accept, or None if the model is reasoning after them all.

    Remove this when `patch_grammar_masks` goes.
    """
    bounds = manager._get_constraint_bounds(request, drafts)
    return drafts[bounds.grammar_start :] if bounds.constraint_start <= len(drafts) else None


def fill_mask(
    manager: StructuredOutputManager, request: Request, row: int, is_reasoning: bool
) -> None:
    """For the grammar as it stands. Remove this when `patch_grammar_masks` goes."""
    forbidden = manager._masked_reasoning_ends(request) if is_reasoning else ()
    grammar = request.structured_output_request.grammar
    manager._fill_bitmasks([(grammar, row, not is_reasoning, forbidden)])


def scales_of(layer: Attention | MLAAttention) -> Scales:
    """Of an fp8 cache. Remove this when they are public."""
    from dflash_kernels.fp8 import Scales

    scales = (layer._q_scale, layer._k_scale, layer._v_scale)
    return Scales(*(scale.view(-1).expand(layer.num_kv_heads) for scale in scales))


def replace_latent_attention(layer: MLAAttention, backend: type, decode: Callable) -> None:
    """Remove this when MLA backends take a mask, and any width, for each request."""
    layer.attn_backend = backend
    layer.impl.forward_mqa = decode


def make_flashinfer_return_lse(layer: MLAAttention) -> None:
    """For a batch of one width, which is all that the layer may then be given.

    vLLM sends several causal rows down FlashInfer's ragged path, which returns no log-sum-exp. A
    batch that seems to have one row for each request takes the uniform path, at its true width.
    There the logarithm's base depends on the kernel that was tuned, unless we name it. Remove this
    when vLLM's own call returns it.
    """
    from vllm.v1.attention.backends.mla import flashinfer_mla

    kernel = flashinfer_mla.trtllm_batch_decode_with_kv_cache_mla
    flashinfer_mla.trtllm_batch_decode_with_kv_cache_mla = partial(kernel, return_lse_base="basee")
    stock = layer.impl.forward_mqa

    def decode(query: Any, kv_cache: Tensor, metadata: Any, own_layer: MLAAttention) -> Any:
        uniform = copy.copy(metadata)
        uniform.num_decode_tokens = metadata.num_decodes
        uniform.decode = copy.copy(metadata.decode)
        uniform.decode.max_query_len = 1
        return stock(query, kv_cache, uniform, own_layer)

    layer.impl.forward_mqa = decode


def replace_attention(layer: Attention, backend: type, forward: Callable[..., Tensor]) -> None:
    """Changes a loaded layer, whichever backend its model chose or hard-wired.

    Remove this when attention backends take a mask for each request.
    """
    layer.attn_backend = backend
    layer.impl.forward = forward


def replace_recurrent_core(layer: MambaBase, core: Callable[..., None] | None) -> None:
    """Changes a loaded Gated DeltaNet layer's convolution and recurrence. None restores them.

    The fused CUDA kernel would bypass `core`. It is turned off inside the layer's opaque operator,
    so that a compiled graph in vLLM's cache is right with `core` and without it. Remove this when
    such a layer takes a mask for each request.
    """
    if core is None:
        vars(layer).pop("_forward_core", None)
        return
    layer._forward_core = core
    if layer.gdn_decode_kernel == "cuda":
        layer.gdn_decode_kernel = "triton"


def run_recurrent_core(
    layer: MambaBase, mixed_qkv: Tensor, b: Tensor, a: Tensor, out: Tensor
) -> None:
    """The layer's own. Remove this when `replace_recurrent_core` goes."""
    type(layer)._forward_core(layer, mixed_qkv, b, a, out)


def narrow_windows(runner: GPUModelRunner, layers: Sequence[MambaBase]) -> None:
    """vLLM widens the convolution's window by the draft tokens, and every page grows with it.

    It sizes pages from the model's class, which other engines in the process may share. Remove
    this when it sizes them from the loaded layers.
    """
    model_class = type(runner.get_model())
    for layer in layers:
        layer.num_spec = 0
    stock = model_class.get_mamba_state_shape_from_config
    if getattr(stock, "knows_one_state", False):
        return

    def state_shape(config: VllmConfig) -> tuple[tuple[int, ...], ...]:
        if our_options(config).get("one_state"):
            config = copy.copy(config)
            config.speculative_config = None
        return stock(config)

    state_shape.knows_one_state = True  # type: ignore[attr-defined]
    model_class.get_mamba_state_shape_from_config = staticmethod(state_shape)


def stop_shifting_states(runner: GPUModelRunner) -> None:
    """After a step, vLLM notes which speculative state was accepted, and copies from it.

    Our commit leaves nothing to note or copy. Remove this when vLLM does neither for a cache group
    with no speculative blocks.
    """
    runner.model_state.postprocess_state = lambda *_: None


def gather_one_state(builder: AttentionMetadataBuilder) -> None:
    """Remove this when the builder takes the count from its cache group."""
    builder.num_speculative_blocks = 0


def stop_planning_ahead(builder: AttentionMetadataBuilder) -> None:
    """FlashAttention 3 plans with one window for all the engine's layers, the target's included.

    Remove this when its builder plans with the window of its own layers.
    """
    builder.aot_schedule = False


def is_warm_up(req_id: str) -> bool:
    """vLLM names its synthetic requests `_like_this_`, and gives real ones a random suffix.

    Its `reset_state` comes too late for a log line, and before the last of them. Remove this when
    a scheduled step says that it is synthetic.
    """
    return req_id.startswith("_") and req_id.endswith("_")


def count_blocks(runner: GPUModelRunner, num_tokens: int) -> list[int]:
    """What the scheduler would give a request in each cache group.

    Remove this when vLLM has a public way to run a synthetic request.
    """
    from vllm.v1.worker.gpu.warmup import _warmup_block_counter

    count = _warmup_block_counter(runner)
    return [count(num_tokens, group) for group in runner.kv_cache_config.kv_cache_groups]


def share_dp_agreement(
    speculator: DraftModelSpeculator, target_sync: DPSyncState, num_reqs: int
) -> tuple[DPSyncState, int]:
    """The draft's batch and its rows, from the target's, with no further collective.

    Remove this when the method is public.
    """
    rows = speculator.num_query_per_req
    return speculator._build_uniform_batch_dp_sync(target_sync, num_reqs, rows)


def fused_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Outside a compiled model, vLLM's `RMSNorm` is eight of PyTorch's kernels.

    Remove this when that layer uses its fused kernel wherever Inductor does not run.
    """
    from vllm import _custom_ops

    out = x.new_empty(x.shape)
    _custom_ops.rms_norm(out, x, weight, eps)
    return out


def fused_rotary(rotary: RotaryEmbedding, positions: Tensor, heads: Tensor) -> None:
    """In place, in one kernel. Remove this when `fused_rms_norm` goes."""
    from vllm import _custom_ops

    _custom_ops.rotary_embedding(
        positions, heads, None, rotary.head_size, rotary.cos_sin_cache, rotary.is_neox_style
    )


def write_latents(layer: MLAAttention, latents: Tensor, keys: Tensor, slots: Tensor) -> None:
    """In whatever format its cache has. Remove this when the layer's scale is public."""
    layer.update_kv_cache(
        kv_c_normed=latents,
        k_pe=keys,
        kv_cache=layer.kv_cache,
        slot_mapping=slots,
        attn_metadata=None,
        kv_cache_dtype=layer.kv_cache_dtype,
        k_scale=layer._k_scale,
    )


class WorkerHooks(ABC):
    """No registry holds runners. Remove this when a speculator can name its runner."""

    @abstractmethod
    def make_runner(self) -> GPUModelRunner | None:
        """None leaves the choice to vLLM."""

    def _make_model_runner(self) -> GPUModelRunner:
        return self.make_runner() or super()._make_model_runner()  # type: ignore[misc]


class RunnerHooks(ABC):
    """With no counts for a step, the scheduler reports every row that it reserved as verified.

    Remove this when it counts only the rows that the runner kept.
    """

    @abstractmethod
    def count_unverified_drafts(self, batch: InputBatch) -> tuple[Tensor, Tensor]:
        """Each request's drafted and verified tokens, in a step that verifies none."""

    def _get_num_drafted_and_verified(
        self, input_batch: InputBatch
    ) -> tuple[Tensor | None, Tensor | None]:
        if input_batch.num_draft_tokens_per_req is None:
            return self.count_unverified_drafts(input_batch)
        return super()._get_num_drafted_and_verified(input_batch)  # type: ignore[misc]


class SpeculatorHooks(ABC):
    """vLLM's check asks the model for `get_top_tokens`, which our head has no need of.

    Remove this when the check is public, or asks the speculator.
    """

    @abstractmethod
    def check_local_argmax(self) -> None: ...

    def _validate_local_argmax_reduction(self) -> None:
        self.check_local_argmax()


class SamplerHooks(ABC):
    """This is the one step between vLLM's chunking of the logits and its logprobs.

    Remove this when `RejectionSampler` has a public method for the rule of acceptance.
    """

    @abstractmethod
    def verify(
        self,
        logits: Tensor,
        input_ids: Tensor,
        positions: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The processed logits, each request's emitted tokens, and their number."""

    def _verify(
        self,
        logits: Tensor,
        draft_logits: None,
        draft_sampled: Tensor,
        pos: Tensor,
        cu_num_logits: Tensor,
        idx_mapping: Tensor,
        idx_mapping_np: np.ndarray,
        expanded_idx_mapping: Tensor,
        expanded_local_pos: Tensor,
        seq_lens_upper_bound_np: np.ndarray,
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.verify(
            logits=logits,
            input_ids=draft_sampled,
            positions=pos,
            cu_num_logits=cu_num_logits,
            idx_mapping=idx_mapping,
            idx_mapping_np=idx_mapping_np,
            expanded_idx_mapping=expanded_idx_mapping,
            expanded_local_pos=expanded_local_pos,
            seq_lens_upper_bound_np=seq_lens_upper_bound_np,
        )
