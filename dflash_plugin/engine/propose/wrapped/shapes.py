"""Mixins for the ways in which a speculator's passes follow the target's batch.

The speculator's own config has the draft's depth as its `num_speculative_tokens`. What is sized by
the target's batch needs the number of nodes.
"""

import copy
from contextlib import AbstractContextManager, ExitStack, nullcontext

from typing_extensions import override
from vllm.config import CUDAGraphMode, SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.compat.speculators import ContextHooks
from dflash_plugin.engine.config.token_limits import count_recorded_rows


def with_spec(config: VllmConfig, spec: SpeculativeConfig) -> VllmConfig:
    config = copy.copy(config)
    set_fields(config, speculative_config=spec)
    return config


class OnTargetRows(DraftModelSpeculator):
    """Its first pass has a row for each of the target's. It runs even if nothing is drafted."""

    engine_config: VllmConfig

    def timing(self, timer: AbstractContextManager[None]) -> AbstractContextManager[None]:
        """Round `propose`. It puts `timer` round the work that drafting nothing would save."""
        return nullcontext()

    @property
    @override
    def attn_vllm_config(self) -> VllmConfig:
        return with_spec(super().attn_vllm_config, self.engine_config.speculative_config)

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        own, depth = self.vllm_config, self.num_speculative_steps
        wide = with_spec(own, self.engine_config.speculative_config)
        set_fields(self, vllm_config=wide, num_speculative_steps=wide.num_speculative_tokens)
        super().init_cudagraph_manager(cudagraph_mode)
        set_fields(self, vllm_config=own, num_speculative_steps=depth)


class TokenByToken(OnTargetRows, AutoRegressiveSpeculator):
    """Passes of one row follow the first."""

    _timer: AbstractContextManager[None] = nullcontext()

    def timing(self, timer: AbstractContextManager[None]) -> AbstractContextManager[None]:
        self._timer = timer
        return nullcontext()

    @override
    def on_multi_step_decode_begin(self, num_reqs: int) -> None:
        self._timed = ExitStack()
        self._timed.enter_context(self._timer)
        super().on_multi_step_decode_begin(num_reqs)

    @override
    def on_multi_step_decode_end(self, num_reqs: int) -> None:
        super().on_multi_step_decode_end(num_reqs)
        self._timed.close()
        self._timer = nullcontext()

    @override
    def init_cudagraph_manager(self, cudagraph_mode: CUDAGraphMode) -> None:
        super().init_cudagraph_manager(cudagraph_mode)
        set_fields(self.decode_cudagraph_manager, vllm_config=self.vllm_config)


class WholeBlock(ContextHooks, DFlashSpeculator):
    """One pass drafts every depth. The target's rows only become its context."""

    engine_config: VllmConfig

    def timing(self, timer: AbstractContextManager[None]) -> AbstractContextManager[None]:
        return timer

    def count_context_rows(self, num_reqs: int) -> int:
        config = self.engine_config
        return min(num_reqs * (config.num_speculative_tokens + 1), count_recorded_rows(config))


def shape_of(vllm_class: type[DraftModelSpeculator]) -> type[DraftModelSpeculator]:
    if issubclass(vllm_class, DFlashSpeculator):
        return WholeBlock
    return TokenByToken if issubclass(vllm_class, AutoRegressiveSpeculator) else OnTargetRows
