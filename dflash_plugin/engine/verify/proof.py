"""Proves trees on the loaded target: its device, backend, dtype and compiler passes.

One request verifies a small tree, commits a path through it, and verifies another. A second reads
the same text as a prompt, on vLLM's own code. The rows of the paths must come out alike.
"""

import random
from typing import NamedTuple

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.kv_cache_interface import is_quantized_kv_cache
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_plugin.engine.compat.patch import set_fields
from dflash_plugin.engine.compat.runner import count_blocks
from dflash_plugin.engine.compat.versions import describe_untested_vllm
from dflash_plugin.engine.config import proof_mode
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.start_up import on_any_rank
from dflash_plugin.engine.verify.layers import TargetLayers

# Relative errors of the last hidden state. docs/deployments.md has what real faults give.
TOLERANCES = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.08}
QUANTIZED_TOLERANCE = 0.11  # There the least difference may round a key to the next of few values.
_PROMPT_LENGTH = 3  # Short, so that a wrong key weighs much.
_DEPTH = 4
_ROUNDS = 2  # The second reads what the first committed.
_NAME = "_tree_proof_"


class TooSmall(Exception):
    """The engine's limits leave no room for the proof."""


class _Tree(NamedTuple):
    parents: list[int]  # Of each node, as a row.
    path: list[int]  # The rows that are accepted, from the root.


def _make_tree(max_nodes: int) -> _Tree:
    """Each node of the path comes after a sibling, which it must neither see nor leave behind."""
    if max_nodes == 1:
        return _Tree(parents=[0], path=[0, 1])
    nodes = 2 * min(max_nodes // 2, _DEPTH)
    return _Tree([node // 2 * 2 for node in range(nodes)], list(range(0, nodes + 1, 2)))


def _make_chain(max_nodes: int) -> _Tree:
    """Its second half is rejected, and must leave no trace."""
    nodes = min(max_nodes, 2 * _DEPTH)
    return _Tree(list(range(nodes)), list(range(max(nodes // 2, 1) + 1)))


class _Request:
    """Runs on the runner with no scheduler, sampler or draft. Its tokens are given."""

    def __init__(self, runner: GPUModelRunner, prompt: list[int], max_length: int) -> None:
        counts = count_blocks(runner, max_length)
        if sum(counts) >= num_committable_kv_blocks(runner):
            raise TooSmall(f"it needs {sum(counts) + 1} pages of KV cache")
        ensure_kv_cache_blocks(runner, 1 + sum(counts))
        pages = iter(range(1, 1 + sum(counts)))  # Page 0 is the null page.
        self._runner = runner
        self._num_computed = 0
        self._data = NewRequestData(
            req_id=_NAME,
            prompt_token_ids=prompt,
            prefill_token_ids=prompt,
            mm_features=[],
            sampling_params=SamplingParams(temperature=0, watermarking=False),
            pooling_params=None,
            block_ids=tuple([next(pages) for _ in range(count)] for count in counts),
            num_computed_tokens=0,
            lora_request=None,
        )

    @property
    def req_idx(self) -> int:
        return self._runner.req_states.req_id_to_index[_NAME]

    def forward(self, rows: int, has_drafts: bool = False) -> tuple[InputBatch, torch.Tensor]:
        step = SchedulerOutput.make_empty()
        set_fields(step, num_scheduled_tokens={_NAME: rows}, total_num_scheduled_tokens=rows)
        if has_drafts:  # The runner takes only their number from here.
            set_fields(step, scheduled_spec_decode_tokens={_NAME: [0] * (rows - 1)})
        if self._num_computed == 0:
            set_fields(step, scheduled_new_reqs=[self._data])
        else:
            set_fields(
                step.scheduled_cached_reqs,
                req_ids=[_NAME],
                num_computed_tokens=[self._num_computed],
                new_block_ids=[None],
            )
        self._runner.execute_model(step)
        result = self._runner.execute_model_state
        set_fields(self._runner, execute_model_state=None)
        return result.input_batch, result.hidden_states[:rows].to(torch.float32, copy=True)

    def emit(self, batch: InputBatch, tokens: list[int], num_kept: int) -> None:
        """Ends a step, keeping `num_kept` of its rows."""
        self._num_computed += num_kept
        with self._runner.device:
            self._runner.postprocess_sampled(
                idx_mapping=batch.idx_mapping,
                sampled_tokens=torch.tensor([[*tokens, -1]]),
                num_sampled=torch.tensor([len(tokens)], dtype=torch.int32),
                num_rejected=torch.tensor([batch.num_tokens - num_kept], dtype=torch.int32),
                query_start_loc=batch.query_start_loc,
            )
        torch.accelerator.synchronize()  # The next step reuses this one's staging buffers.

    def finish(self) -> None:
        step = SchedulerOutput.make_empty()
        set_fields(step, finished_req_ids={_NAME})
        self._runner.execute_model(step)


class TreeProof:
    def __init__(self, runner: GPUModelRunner, layers: TargetLayers) -> None:
        self._runner = runner
        self._layers = layers
        make = _make_tree if layers.verifies_trees else _make_chain
        self._tree = make(layers.tree.width - 1)
        self._rows = len(self._tree.parents) + 1
        self._length = _PROMPT_LENGTH + _ROUNDS * self._rows
        if self._length > runner.max_model_len:
            raise TooSmall(f"it needs a max_model_len of {self._length}")
        if max(self._rows, _PROMPT_LENGTH) > runner.max_num_tokens:
            raise TooSmall(f"it needs {self._rows} tokens in a batch")
        rng, vocabulary = random.Random(0), range(runner.vocab_size)
        self._prompt = rng.sample(vocabulary, _PROMPT_LENGTH)
        self._rounds = [rng.sample(vocabulary, self._rows) for _ in range(_ROUNDS)]

    def _path_tokens(self, tokens: list[int]) -> list[int]:
        return [tokens[row] for row in self._tree.path]

    def _run_as_trees(self) -> list[torch.Tensor]:
        runner, tree, path = self._runner, self._layers.tree, self._tree.path
        request = _Request(runner, self._prompt, self._length)
        batch, _ = request.forward(len(self._prompt))
        request.emit(batch, self._rounds[0][:1], num_kept=len(self._prompt))
        tree.parents[request.req_idx, : self._rows - 1] = torch.tensor(self._tree.parents)
        tree.paths[request.req_idx, : len(path)] = torch.tensor(path)
        num_emitted = torch.tensor([len(path)], dtype=torch.int32, device=runner.device)

        outputs = []
        for tokens, following in zip(self._rounds, [*self._rounds[1:], [0]], strict=True):
            drafts = runner.req_states.draft_tokens[request.req_idx]
            drafts[: self._rows - 1] = torch.tensor(tokens[1:])
            batch, hidden = request.forward(self._rows, has_drafts=True)
            self._layers.commit(batch, runner.block_tables.slot_mappings, num_emitted)
            request.emit(batch, [*self._path_tokens(tokens)[1:], following[0]], num_kept=len(path))
            outputs.append(hidden[path])

        chain = torch.arange(tree.width)
        tree.parents[request.req_idx] = chain[:-1]
        tree.paths[request.req_idx] = chain
        request.finish()
        return outputs

    def _run_as_prompt(self) -> list[torch.Tensor]:
        chunks = [self._prompt, *map(self._path_tokens, self._rounds)]
        request = _Request(self._runner, [token for x in chunks for token in x], self._length)
        outputs = []
        for chunk in chunks:
            batch, hidden = request.forward(len(chunk))
            request.emit(batch, [], num_kept=len(chunk))
            outputs.append(hidden)
        request.finish()
        return outputs[1:]

    @torch.inference_mode()
    def measure_error(self) -> float:
        """The worse round's median, since rounding may send a lone row to another expert."""
        as_trees = self._run_as_trees()
        self._layers.detach()
        as_prompt = self._run_as_prompt()
        self._layers.attach()
        medians = []
        for found, wanted in zip(as_trees, as_prompt, strict=True):
            errors = (found - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)
            medians.append(errors[1:].quantile(0.5))  # The root has no sibling.
        return float(torch.stack(medians).max())


def tolerance_of(runner: GPUModelRunner) -> float:
    if is_quantized_kv_cache(runner.cache_config.cache_dtype):
        return QUANTIZED_TOLERANCE
    return TOLERANCES[runner.dtype]


def _measure_error(runner: GPUModelRunner, layers: TargetLayers) -> float:
    with runner.eplb.suppress():
        return TreeProof(runner, layers).measure_error()


def find_fault(runner: GPUModelRunner, layers: TargetLayers) -> str | None:
    """Why this engine must not verify trees. Tensor-parallel ranks all find one, or none does."""
    try:
        error = _measure_error(runner, layers)
    except TooSmall as need:
        return f"their proof at start-up has no room: {need}"
    if reason := layers.unsupported(runner.vllm_config):  # Some reasons show only in a run.
        return reason

    tolerance = tolerance_of(runner)
    difference = f"a tree differs from its chain by {error:.2%}, where {tolerance:.1%} is allowed"
    if not on_any_rank(not error <= tolerance):  # NaN fails too.
        logger.info("dflash-plugin has proved trees on this device: %s.", difference)
    elif proof_mode() == "warn":
        logger.warning("dflash-plugin keeps trees as asked, though %s.", difference)
    else:
        logger.warning(
            "dflash-plugin: trees failed their proof on this device. Please report this."
        )
        return difference
    layers.tree.is_proved = True
    return None


def prove_chains(runner: GPUModelRunner, layers: TargetLayers) -> None:
    """With one recurrent state, the cache has no room for vLLM's own kernels to fall back on."""
    try:
        error = _measure_error(runner, layers)
    except TooSmall as need:
        if describe_untested_vllm():
            raise RuntimeError(
                f"dflash-plugin must prove one recurrent state on an untested vLLM, and {need}. "
                'Give it that, or set "one_state": false in speculator_options.'
            ) from None
        logger.info("dflash-plugin has no room to prove chains on one state: %s.", need)
        return
    tolerance = tolerance_of(runner)
    difference = f"a chain differs from its prompt by {error:.2%}, where {tolerance:.1%} is allowed"
    if not on_any_rank(not error <= tolerance):
        logger.info("dflash-plugin has proved chains on one state: %s.", difference)
    elif proof_mode() == "warn":
        logger.warning("dflash-plugin keeps one state as asked, though %s.", difference)
    else:
        raise RuntimeError(
            f"dflash-plugin: one recurrent state failed its proof on this device: {difference}. "
            'Set "one_state": false in speculator_options, and please report this.'
        )
