"""Requests that run on the runner with no scheduler, sampler or draft. Their tokens are given."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from vllm import SamplingParams
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_plugin.engine.compat.patch import set_fields


class GivenRequest:
    def __init__(
        self, name: str, prompt: list[int], block_ids: tuple[list[int], ...], num_computed: int = 0
    ) -> None:
        self.name = name
        self.prompt = prompt
        self.block_ids = block_ids
        self.num_computed = num_computed
        self.is_new = True

    def advance(self, num_tokens: int) -> None:
        self.num_computed += num_tokens
        self.is_new = False

    def describe(self) -> NewRequestData:
        return NewRequestData(
            req_id=self.name,
            prompt_token_ids=self.prompt,
            prefill_token_ids=self.prompt,
            mm_features=[],
            sampling_params=SamplingParams(temperature=0, watermarking=False),
            pooling_params=None,
            block_ids=self.block_ids,
            num_computed_tokens=self.num_computed,
            lora_request=None,
        )


@contextmanager
def without_connector(runner: GPUModelRunner) -> Iterator[None]:
    """A KV connector must neither wait for these requests nor save them."""
    runner.kv_connector.set_disabled(True)
    try:
        yield
    finally:
        runner.kv_connector.set_disabled(False)


def forward(
    runner: GPUModelRunner, requests: Sequence[GivenRequest], rows: int, has_drafts: bool = False
) -> InputBatch:
    """Each request runs `rows`, in the order given."""
    step, names = SchedulerOutput.make_empty(), [request.name for request in requests]
    running = [request for request in requests if not request.is_new]
    set_fields(
        step,
        num_scheduled_tokens=dict.fromkeys(names, rows),
        total_num_scheduled_tokens=rows * len(names),
        scheduled_new_reqs=[request.describe() for request in requests if request.is_new],
    )
    set_fields(
        step.scheduled_cached_reqs,
        req_ids=[request.name for request in running],
        num_computed_tokens=[request.num_computed for request in running],
        new_block_ids=[None] * len(running),
    )
    if has_drafts:  # The runner takes only their number from here.
        set_fields(step, scheduled_spec_decode_tokens={name: [0] * (rows - 1) for name in names})
    runner.execute_model(step)
    batch = runner.execute_model_state.input_batch
    set_fields(runner, execute_model_state=None)
    assert batch.req_ids == names
    return batch


def emit(
    runner: GPUModelRunner,
    requests: Sequence[GivenRequest],
    batch: InputBatch,
    tokens: Sequence[list[int]],
    num_kept: int,
) -> None:
    """Ends a step, keeping `num_kept` of each request's rows."""
    for request in requests:
        request.advance(num_kept)
    num_rejected = batch.num_tokens // len(requests) - num_kept
    with runner.device:
        runner.postprocess_sampled(
            idx_mapping=batch.idx_mapping,
            sampled_tokens=torch.tensor([[*each, -1] for each in tokens]),
            num_sampled=torch.tensor([len(each) for each in tokens], dtype=torch.int32),
            num_rejected=torch.full((len(requests),), num_rejected, dtype=torch.int32),
            query_start_loc=batch.query_start_loc,
        )
    torch.accelerator.synchronize()  # The next step reuses this one's staging buffers.


def read_prompt(runner: GPUModelRunner, request: GivenRequest, first_token: int) -> None:
    while left := len(request.prompt) - request.num_computed:
        rows = min(left, runner.max_num_tokens)
        batch = forward(runner, [request], rows)
        emit(runner, [request], batch, [[first_token] if rows == left else []], rows)


def finish(runner: GPUModelRunner, requests: Sequence[GivenRequest]) -> None:
    step = SchedulerOutput.make_empty()
    set_fields(step, finished_req_ids={request.name for request in requests})
    runner.execute_model(step)


def mamba_states(runner: GPUModelRunner, request: GivenRequest) -> Iterator[torch.Tensor]:
    """Views of those that the request's next step starts from."""
    layers = runner.compilation_config.static_forward_context
    for group, kv_blocks in zip(
        runner.kv_cache_config.kv_cache_groups, request.block_ids, strict=True
    ):
        for layer in (layers[name] for name in group.layer_names):
            if isinstance(layer, MambaBase):
                kv_block = kv_blocks[(request.num_computed - 1) // group.block_size]
                yield from (cache[kv_block] for cache in layer.kv_cache)
