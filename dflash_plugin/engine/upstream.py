"""Everything that the engine takes from vLLM beyond its public names: patches, then private names.

Each says why we need it and when it can go. Every process imports this module, so it imports none
of vLLM's worker code at the top. The hook classes are mixins for that reason.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.v1.attention.backend import AttentionMetadataBuilder
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request
    from vllm.v1.worker.gpu.dp_utils import DPSyncState
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator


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


def our_options(config: VllmConfig) -> dict[str, Any]:
    """Empty for an engine that we do not serve, which a patch must leave as it is.

    Remove this when the patches that ask have gone.
    """
    spec = config.speculative_config
    is_ours = hasattr(getattr(spec, "speculator_config", None), "reserve_slots")
    return spec.speculator_options if is_ours else {}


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


def verifying_every_draft(runner: GPUModelRunner) -> AbstractContextManager[None]:
    """Adaptive verification would cut a synthetic step, and has no costs until graphs exist.

    Remove this when vLLM has a public way to run a synthetic request.
    """
    from vllm.v1.worker.gpu.warmup import _fixed_draft_counts

    return _fixed_draft_counts(runner)


def refuses_adaptive_verification(error: ValueError) -> bool:
    """Whether the backends can is known only midway through `initialize_kv_cache`, which raises.

    Remove this when the budget no longer rests on adaptive verification.
    """
    return str(error).startswith("Adaptive verification")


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
