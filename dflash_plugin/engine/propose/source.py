"""What the speculator needs of a kind of draft."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import AttentionMetadata
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager
from vllm.v1.worker.gpu.dp_utils import DPSyncState
from vllm.v1.worker.gpu.input_batch import InputBatch

from dflash_plugin.engine.propose.candidates import Candidates


class VerifiedStep(NamedTuple):
    """What vLLM gives `propose`."""

    batch: InputBatch
    attn_metadata: dict[str, AttentionMetadata]
    slot_mappings: dict[str, torch.Tensor]
    last_hidden_states: torch.Tensor
    aux_hidden_states: list[torch.Tensor]
    num_sampled: torch.Tensor
    num_rejected: torch.Tensor
    last_sampled: torch.Tensor  # [max_num_reqs]
    next_prefill_tokens: torch.Tensor
    mm_inputs: tuple[list[torch.Tensor], torch.Tensor] | None
    dp_sync_state: DPSyncState | None
    is_profile: bool
    ranks_draft: bool  # Whether the step has a draft pass. Ranks that share experts agree on it.
    # By req_idx: whether its text must not affect any other request's proposals.
    is_private: np.ndarray
    # Of the public requests that have just arrived: the tokens that came from a cache or from a
    # prefill side, and so are in no batch.
    cached_prefixes: list[torch.Tensor]


class DraftBatch(NamedTuple):
    """The requests of a draft pass, as the target's step has left them."""

    idx_mapping: torch.Tensor
    seq_lens: torch.Tensor
    num_sampled: torch.Tensor
    num_rejected: torch.Tensor
    seq_lens_cpu_upper_bound: torch.Tensor
    batch_idx: torch.Tensor | None = None  # None for the batch's first requests, in order.

    @classmethod
    def first(cls, count: int, step: VerifiedStep, is_idle: bool = False) -> "DraftBatch":
        batch = step.batch
        num_sampled = torch.zeros_like(step.num_sampled) if is_idle else step.num_sampled
        idx_mapping, bounds = batch.idx_mapping[:count], batch.seq_lens_cpu_upper_bound[:count]
        return cls(idx_mapping, batch.seq_lens, num_sampled, step.num_rejected, bounds)

    def select(self, batch_idx: list[int], index: torch.Tensor) -> "DraftBatch":
        """`index` holds `batch_idx` on the device."""
        *on_device, on_host = self[:-1]
        fields = [*(each[index] for each in on_device), on_host[batch_idx], index]
        return DraftBatch(*fields)


class DraftOutputs(NamedTuple):
    """A source calls these from its draft pass, so that one CUDA graph holds them too."""

    # Takes the tokens to write, the req_idx of each request, and its candidates. With None, the
    # source writes a plain chain itself.
    build_trees: Callable[[torch.Tensor, torch.Tensor, Candidates], None] | None
    record_first_tokens: Callable[[torch.Tensor, torch.Tensor], None]


class DraftSource(Protocol):
    top_k: int  # Candidates at each depth.
    form: int  # Of the candidates: INDEPENDENT, LATTICE or CHAIN.
    skips_requests: bool  # Whether a pass costs less for each request that it leaves out.
    outputs: DraftOutputs  # The speculator sets this.

    def update_requests(self, step: SchedulerOutput) -> None:
        """Before vLLM removes the requests that have left, and adds those that arrive."""

    def repeat_plain_step(self, batch: InputBatch, aux_hidden_states: list[torch.Tensor]) -> bool:
        """Whether it has done the work of `update`, for a plain step of the last one's requests."""

    def update(
        self, step: VerifiedStep, will_draft: bool, timer: AbstractContextManager[None]
    ) -> None:
        """In each other step: sees to the draft's cache, or leaves that to `draft`.

        `timer` goes round any work that it had put off in earlier steps.
        """

    def draft(
        self, step: VerifiedStep, reqs: DraftBatch, timer: AbstractContextManager[None]
    ) -> torch.Tensor:
        """The proposals of `reqs`. `timer` goes round the work that skipping the draft saves."""

    def dummy_draft(self, step: VerifiedStep, has_cache: bool) -> None:
        """A step's work and collectives with no writes, for an idle rank or the memory profile."""

    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> CudaGraphManager | None:
        """The speculator keeps it as `draft_graphs`, and nothing else may."""

    def warm_up(self) -> None:
        """Compiles whatever vLLM's own warm-up does not reach."""

    def capture(self) -> None: ...

    def reset_state(self) -> None: ...
