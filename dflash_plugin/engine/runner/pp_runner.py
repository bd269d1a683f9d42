"""What every rank of a pipeline does alike. Only the last one samples and proposes."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from typing_extensions import override
from vllm.config import SpeculativeConfig
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.models.utils import spec_decode_needs_target_embed
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_plugin.checkpoint.target import reads_every_stream
from dflash_plugin.engine.compat.connectors import patch_connectors
from dflash_plugin.engine.compat.models import embedding_on_last_rank, patch_aux_layer_setting
from dflash_plugin.engine.config.resolved import connectors_of, draft_of, target_of
from dflash_plugin.engine.config.speculative import PluginConfig
from dflash_plugin.engine.propose.speculator import StepPlan
from dflash_plugin.engine.runner.aux_pp import forward_aux_hidden_states
from dflash_plugin.engine.runner.aux_streams import return_every_stream
from dflash_plugin.engine.runner.planner import Planner
from dflash_plugin.engine.scheduler.stats import WorkerStepStats
from dflash_plugin.engine.verify.layers import mla_padding

TablesAndSlots = tuple[tuple[torch.Tensor, ...], torch.Tensor]


def _adapt_target(model: nn.Module, spec: SpeculativeConfig) -> None:
    if not isinstance(spec.speculator_config, PluginConfig):
        return
    draft = draft_of(spec)
    if spec.target_parallel_config.pipeline_parallel_size > 1:
        forward_aux_hidden_states(
            model, spec.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids
        )
    if reads_every_stream(draft, target_of(spec)):
        return_every_stream(model, draft.aux_layer_ids or ())


class PPRunner(GPUModelRunner):
    """An earlier rank runs this as it is. All ranks must cut a step alike."""

    @override
    def execute_model(
        self,
        scheduler_output: SchedulerOutput,
        intermediate_tensors: IntermediateTensors | None = None,
        dummy_run: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> ModelRunnerOutput | AsyncModelRunnerOutput | IntermediateTensors | None:
        self._report = WorkerStepStats()
        if dummy_run:
            step, plan = self.planner.plan_dummy(scheduler_output)
        else:
            step, plan = self.planner.plan(scheduler_output, self._report)
        self.follow(plan)
        output = super().execute_model(step, intermediate_tensors, dummy_run, *args, **kwargs)
        self.after_forward()
        return output

    def follow(self, plan: StepPlan) -> None:
        """For the rank that proposes."""

    def after_forward(self) -> None:
        """For the rank that commits."""

    @override
    def prepare_attn(self, input_batch: InputBatch) -> TablesAndSlots:
        if input_batch.num_draft_tokens:
            input_batch.input_ids.clamp_(min=0)  # A proposal may be smaller than its rows.
        return super().prepare_attn(input_batch)

    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        patch_aux_layer_setting(_adapt_target)
        patch_connectors(connectors_of(self.vllm_config))
        needs_embedding = spec_decode_needs_target_embed(self.vllm_config)
        with embedding_on_last_rank() if needs_embedding else nullcontext():
            super().load_model(*args, **kwargs)
        for layer in filter(mla_padding.needs_uniform_batch, self.target_layers().values()):
            mla_padding.pad_rows(layer)
        self.planner = self.make_planner()

    def make_planner(self) -> Planner:
        return Planner(self.vllm_config, None, self.req_states, can_pad=False)

    def target_layers(self) -> dict[str, AttentionLayerBase]:
        return {
            name: layer
            for name, layer in self.compilation_config.static_forward_context.items()
            if isinstance(layer, AttentionLayerBase) and not getattr(layer, "is_draft_layer", False)
        }
