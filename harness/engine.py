"""The real vLLM engine in this process, with a record of what its speculator did."""

import inspect
import logging
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from prometheus_client import REGISTRY

from harness.caches import inspect_models_in_process
from harness.tiny_models import DEPTH, MAX_LENGTH

PLAIN = {"preset": "plain", "tree_nodes": 0, "lookup": False, "budget": "fixed"}
TREES = {"tree_nodes": 11, "lookup": True, "budget": "fixed"}
TINY = dict(
    dtype="float32", max_model_len=MAX_LENGTH, max_num_seqs=4, block_size=16,
    max_num_batched_tokens=512, kv_cache_memory_bytes=16 << 20,
)  # fmt: skip


def dflash(draft, options=PLAIN, depth=DEPTH, **more):
    config = {"method": "dflash", "model": str(draft), "num_speculative_tokens": depth}
    return config | ({} if options is None else {"speculator_options": options}) | more


def no_draft(depth=7, **options):
    options = {"lookup": True, **options}
    return {"method": "dflash", "num_speculative_tokens": depth, "speculator_options": options}


def greedy(tokens=40, **more):
    from vllm import SamplingParams

    return SamplingParams(
        **{"temperature": 0, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0, **more}
    )


def configure(pair, speculative, **arguments):
    """All that happens before a weight loads."""
    from vllm import EngineArgs

    inspect_models_in_process()
    arguments = EngineArgs(str(pair.target), speculative_config=speculative, **TINY | arguments)
    return arguments.create_engine_config()


@contextmanager
def vllm_log():
    """The messages that vLLM's loggers emit, those that it says only once included."""
    from vllm import logger

    for said_once in vars(logger).values():
        getattr(said_once, "cache_clear", lambda: None)()
    lines, handle = [], logging.Logger.handle

    def keep(self, record):
        lines.append(record.getMessage())
        handle(self, record)

    # A handler or a record factory would not do: vLLM sets its own of both as an engine starts.
    with mock.patch.object(logging.Logger, "handle", keep):
        yield lines


class Tree(NamedTuple):
    tokens: list[int]
    parents: list[int]
    follows_a_branch: bool  # The step before it accepted a path other than the first rows.


def keep_the_drafts_probabilities(monkeypatch):
    """With no prediction ever counted, calibration does nothing, and an oracle can build a tree."""
    monkeypatch.setattr(
        "dflash_plugin.engine.propose.tree_builder.update_calibration", lambda **_: None
    )


def _read_counters():
    samples = (sample for family in REGISTRY.collect() for sample in family.samples)
    return {(each.name, tuple(each.labels.items())): each.value for each in samples}


class Engine:
    def __init__(self, llm, log):
        self.llm, self.log = llm, log
        self.core = llm.llm_engine.engine_core.engine_core
        self.runner = self.core.model_executor.driver_worker.worker.model_runner
        self._proposals, self._steps = defaultdict(dict), defaultdict(list)
        self._trees = defaultdict(dict)
        self._counted_before = _read_counters()
        if self.runner.speculator is not None:
            self._propose, self.runner.speculator.propose = (
                self.runner.speculator.propose,
                self._record,
            )
        if hasattr(speculator := self.runner.speculator, "repeat_plain_step"):
            self._repeat, speculator.repeat_plain_step = speculator.repeat_plain_step, self._count

    def _count(self, batch, aux_hidden_states):
        is_done = self._repeat(batch, aux_hidden_states)
        for name in batch.req_ids if is_done else ():
            self._steps[name.partition("-")[0]].append((1, 0))
        return is_done

    def _record(self, *args, **kwargs):
        tokens = self._propose(*args, **kwargs)
        if args:  # Dummy runs pass keywords.
            batch, sampled, rejected = args[0], args[5].tolist(), args[6].tolist()
            lengths = self.runner.req_states.total_len.gpu[batch.idx_mapping].tolist()
            for row, request in enumerate(name.partition("-")[0] for name in batch.req_ids):
                if sampled[row] and kwargs["num_speculative_tokens"]:
                    proposal = [token for token in tokens[row].tolist() if token >= 0]
                    self._proposals[request][lengths[row] - 1] = proposal
                    if trees := getattr(self.runner.speculator, "trees", None):
                        req_idx = batch.idx_mapping_np[row]
                        path = trees.paths[req_idx, : sampled[row]].tolist()
                        self._trees[request][lengths[row] - 1] = Tree(
                            proposal,
                            trees.parents[req_idx].tolist(),
                            path != list(range(len(path))),
                        )
                if not batch.is_prefilling_np[row]:
                    self._steps[request].append((sampled[row], sampled[row] + rejected[row] - 1))
        return tokens

    def generate(self, prompts, params=None, **kwargs):
        inputs = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
        return self.llm.generate(inputs, params or greedy(), use_tqdm=False, **kwargs)

    def before_each_step(self, action):
        execute = self.runner.execute_model
        self.runner.execute_model = lambda *args, **kwargs: (action(), execute(*args, **kwargs))[1]

    def proposals(self, output):
        return self._proposals[output.request_id]

    def trees(self, output):
        return self._trees[output.request_id]

    def step_lengths(self, output):
        """Without the step that asynchronous scheduling may run after the last."""
        lengths, left = [], len(output.outputs[0].token_ids) - 1
        for length, _ in self._steps[output.request_id]:
            lengths += [length] * (sum(lengths) < left)
        return lengths

    def widths(self, output):
        return [width for _, width in self._steps[output.request_id]]

    def tokens_per_step(self, outputs):
        lengths = [length for output in outputs for length in self.step_lengths(output)]
        return sum(lengths) / len(lengths)

    def metric(self, name):
        return sum(m.value for m in self.llm.get_metrics() if m.name == f"vllm:{name}")

    def own_metric(self, name, **labels):
        """A `dflash:` counter, since this engine started. They last as long as the process."""
        return sum(
            value - self._counted_before.get(key, 0)
            for key, value in _read_counters().items()
            if key[0] == f"dflash:{name}_total" and labels.items() <= dict(key[1]).items()
        )

    def said(self, text):
        return [line for line in self.log if text in line]


def _shut_down(running):
    """The runner and its models outlive the engine, and would keep its memory."""
    runner = running.runner
    models = filter(None, [runner.get_model(), runner.get_draft_model()])
    modules = list(torch.nn.ModuleList(models).modules())
    replays = [vars(module)["forward"] for module in modules if "forward" in vars(module)]
    holders = [*replays, runner.speculator, runner, running]
    running.llm.llm_engine.engine_core.shutdown()
    for holder in holders:
        if not inspect.ismethod(holder):
            getattr(holder, "__dict__", {}).clear()
    for module in modules:
        for weight in module.parameters(recurse=False):
            weight.data = weight.new_empty(0)
        for name in ("cpu_linear", "kv_cache"):
            vars(module).pop(name, None)


@contextmanager
def engine(target, speculative=None, base=TINY, **arguments):
    from vllm import LLM
    from vllm.distributed import destroy_distributed_environment, destroy_model_parallel
    from vllm.model_executor.layers.activation import _ACTIVATION_AND_MUL_REGISTRY
    from vllm.model_executor.layers.rotary_embedding import _ROPE_DICT

    inspect_models_in_process()
    # vLLM collects garbage a dozen times, which takes longer than the rest of a tiny engine's life.
    with vllm_log() as log, mock.patch("gc.collect"):
        running = None
        try:
            llm = LLM(
                str(target),
                speculative_config=speculative,
                disable_log_stats=False,
                **base | arguments,
            )
            yield (running := Engine(llm, log))
            assert not running.said("its native code differs")  # A stand-in gave way to vLLM's.
        finally:
            if running:
                _shut_down(running)
            llm = None
            # These layers would carry one engine's native code into the next.
            _ROPE_DICT.clear()
            _ACTIVATION_AND_MUL_REGISTRY._dict.clear()
            destroy_model_parallel()
            destroy_distributed_environment()
            torch.set_grad_enabled(True)
