"""Patches to the model runner, and the private methods of the worker's classes that we override."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from dflash_plugin.engine.compat.patch import Patch

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    import numpy as np
    from torch import Tensor
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu.dp_utils import DPSyncState
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

REJECTION_SAMPLER = Patch(
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner.rejection_sampler",
    cause="vLLM's sampler verifies chains, and changes a seed's text",
    until="a speculator can name its rejection sampler",
)
DRAFT_TOKENS_HANDLER = Patch(
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner.draft_tokens_handler",
    cause="A grammar needs each node's parent beside its token",
    until="a speculator can send each draft token's parent",
)
_PROPOSES_ALWAYS = {
    "cause": "vLLM calls the speculator and moves draft tokens in a step that reserves none",
    "until": "the runner skips both when no draft token is reserved",
}
_SPECULATOR = Patch("vllm.v1.worker.gpu.model_runner.GPUModelRunner.speculator", **_PROPOSES_ALWAYS)
_NUM_SPECULATIVE_STEPS = Patch(
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner.num_speculative_steps", **_PROPOSES_ALWAYS
)


@contextmanager
def without_speculator(runner: GPUModelRunner) -> Iterator[None]:
    """Its requests keep the draft tokens that they have, so the step before must leave none."""
    speculator = _SPECULATOR.replace(None, on=runner)
    num_steps = _NUM_SPECULATIVE_STEPS.replace(0, on=runner)
    try:
        yield
    finally:
        _SPECULATOR.replace(speculator, on=runner)
        _NUM_SPECULATIVE_STEPS.replace(num_steps, on=runner)


def find_async_output(output: object) -> AsyncOutput | None:
    """In what `sample_tokens` returns. With `enable_kv_checksum`, that may be a wrapper round it.

    Remove this when a speculator can add to the statistics, as a KV connector can.
    """
    from vllm.v1.worker.gpu import async_utils

    if isinstance(output, getattr(async_utils, "AsyncKVChecksumOutput", ())):
        output = output.output  # type: ignore[attr-defined]
    return output if isinstance(output, async_utils.AsyncOutput) else None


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


class WorkerHooks(ABC):
    """No registry holds runners. Remove this when a speculator can name its runner."""

    @abstractmethod
    def make_runner(self) -> GPUModelRunner | None:
        """None leaves the choice to vLLM."""

    def _make_model_runner(self) -> GPUModelRunner:
        return self.make_runner() or super()._make_model_runner()  # type: ignore[misc]

    def runtime_pool(self) -> AbstractContextManager[Any]:
        """For buffers that a sleep moves to the host. Remove this when the method is public."""
        return self._maybe_get_memory_pool_context("runtime")  # type: ignore[attr-defined]


class RunnerHooks(ABC):
    """vLLM's acceptance rate counts every token proposed, in any branch, and even if it was cut.

    Remove this when a speculator can say how many tokens it drafted.
    """

    @abstractmethod
    def count_drafted_tokens(self, batch: InputBatch) -> Tensor | None:
        """For each request, the most that the step could have accepted. None with no proposal."""

    def count_verified_tokens(self, batch: InputBatch) -> Tensor:
        return super()._get_num_drafted_and_verified(batch)[1]  # type: ignore[misc]

    def _get_num_drafted_and_verified(
        self, input_batch: InputBatch
    ) -> tuple[Tensor | None, Tensor | None]:
        counts = self.count_drafted_tokens(input_batch)
        return counts, counts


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
    def verify(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The processed logits, each request's sampled tokens, and their number."""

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
