"""Mixes our proposing into vLLM's own speculator, which loads, caches and runs the draft."""

from functools import cache
from typing import Any

import torch
from torch import nn
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.gpu.states import RequestState

from dflash_kernels import checks
from dflash_kernels.calibration.state import CHAIN, LATTICE
from dflash_plugin.engine.compat.speculators import keeping_graph_sizes
from dflash_plugin.engine.config.resolved import options_of
from dflash_plugin.engine.config.wrapped import without_plugin
from dflash_plugin.engine.propose.speculator import TreeSpeculator
from dflash_plugin.engine.propose.wrapped.readers import READERS, Reader
from dflash_plugin.engine.propose.wrapped.shapes import shape_of, with_spec
from dflash_plugin.engine.propose.wrapped.source import WrappedSource
from dflash_plugin.options.wrapped import METHOD_NAMES, Offer


@cache
def _mix(vllm_class: type, offer: Offer) -> type:
    bases = (WrappedSpeculator, READERS[offer], shape_of(vllm_class), vllm_class)
    return type(f"Wrapped{vllm_class.__name__}", bases, {})


class WrappedSpeculator(TreeSpeculator, Reader):
    """vLLM names only one class, so this one makes an instance of the mixed class."""

    def __new__(
        cls, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> Any:
        spec = vllm_config.speculative_config
        config = spec.speculator_config
        offer = config.offer(vllm_config) if options_of(spec).builds_trees else Offer.NOTHING
        vllm_class = resolve_obj_by_qualname(config.vllm_class.speculator_class)
        return object.__new__(_mix(vllm_class, offer))

    def __init__(
        self, vllm_config: VllmConfig, device: torch.device, req_states: RequestState
    ) -> None:
        self.engine_config = vllm_config
        own_config = with_spec(vllm_config, without_plugin(vllm_config.speculative_config))
        super(TreeSpeculator, self).__init__(own_config, device)
        super().__init__(vllm_config, device, req_states, checks.WRAPPED_OPS)

    @override
    def load_model(self, target_model: nn.Module) -> None:
        with keeping_graph_sizes():
            super().load_model(target_model)
        self.allocate_candidates()
        self.use_source(source := WrappedSource(self))
        offered = (
            "a lattice of candidates" if source.form == LATTICE else "candidates at each depth"
        )
        if source.form == CHAIN:
            offered = "its chain and runners-up" if source.top_k > 1 else "only its chain"
        name = METHOD_NAMES[self.method]
        self.announce(f"{name}, {self.options.depth} draft tokens", f"; the draft gives {offered}")

    @override
    def add_request(self, req_index: int, new_req_data: NewRequestData) -> None:
        super().add_request(req_index, new_req_data)
        super(TreeSpeculator, self).add_request(req_index, new_req_data)
