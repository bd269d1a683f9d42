"""Checks trees on the loaded target: its device, backend, dtype and compiler passes.

Two requests verify a small tree each, commit a path through it, and verify another. They then read
those paths as prompts, on vLLM's own code. Each layer must give the paths' rows alike.
"""

import math
import operator
import random
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

import torch
from vllm.utils.math_utils import round_up
from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from dflash_plugin.engine.compat.runner import count_blocks
from dflash_plugin.engine.compat.versions import describe_untested_vllm
from dflash_plugin.engine.config.resolved import tree_check_mode
from dflash_plugin.engine.config.token_limits import count_recorded_rows
from dflash_plugin.engine.log import logger
from dflash_plugin.engine.ranks import on_any_rank
from dflash_plugin.engine.runner import check_requests as steps
from dflash_plugin.engine.runner.check_requests import GivenRequest
from dflash_plugin.engine.verify.layer_probe import LayerProbe, input_limit, output_limit
from dflash_plugin.engine.verify.layers.base import TargetLayers

_SHORT_PROMPT = 3  # So that a wrong key weighs much.
_LONGEST_WINDOW = 8192  # A longer one would take too long to fill.
_DEPTH = 4
_ROUNDS = 2  # The second reads what the first committed.


class TooSmall(Exception):
    """The engine's limits leave no room for the check."""


class _Tree(NamedTuple):
    parents: list[int]  # Of each node, as a row.
    path: list[int]  # The rows that are accepted, from the root.


_Rounds = list[list[list[int]]]  # For each round and request, its tree's tokens.


class _Step(NamedTuple):
    probe: LayerProbe
    positions: list[int]  # Of the accepted rows.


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


class Difference(NamedTuple):
    error: float
    limit: float
    place: str

    @property
    def share_of_limit(self) -> float:
        return math.inf if math.isnan(self.error) else self.error / self.limit

    def __str__(self) -> str:
        return f"by {self.error:.2%} in {self.place}, where {self.limit:.1%} is allowed"


def _long_prompts(runner: GPUModelRunner) -> list[int]:
    """Lengths after which a tree crosses into a new block. The first also fills any window."""
    cache = runner.cache_config
    kv_block = max(cache.block_size, (cache.enable_prefix_caching and cache.mamba_block_size) or 0)
    windows = [getattr(layer, "sliding_window", None) for layer in runner.target_layers().values()]
    window = max((each for each in windows if each and each <= _LONGEST_WINDOW), default=0)
    return [round_up(max(least, _SHORT_PROMPT) + 2, kv_block) - 2 for least in (window, 0)]


class TreeCheck:
    def __init__(self, runner: GPUModelRunner, layers: TargetLayers) -> None:
        self._runner = runner
        self._layers = layers
        make = _make_tree if layers.verifies_trees else _make_chain
        self._tree = make(layers.tree.tree_len - 1)
        self._rows = len(self._tree.parents) + 1
        self._random = random.Random(0)
        self.batches = self._choose_batches()  # Each one's prompt lengths.

    def _count_kv_blocks(self, prompt_length: int) -> list[int]:
        return count_blocks(self._runner, prompt_length + _ROUNDS * self._rows)

    def _find_need(self, prompt_lengths: list[int]) -> str | None:
        """What the engine lacks for such a batch. Ranks that share experts must run the same."""
        runner, rows = self._runner, self._rows * len(prompt_lengths)
        length = max(prompt_lengths) + _ROUNDS * self._rows
        kv_blocks = 1 + sum(sum(self._count_kv_blocks(each)) for each in prompt_lengths)
        needs = {
            f"a max_model_len of {length}": length > runner.max_model_len,
            f"{rows} tokens in a batch": rows > count_recorded_rows(runner.vllm_config),
            "two requests in a batch": len(prompt_lengths) > runner.max_num_reqs,
            f"{kv_blocks} blocks of KV cache": _on_any_rank(
                runner, kv_blocks > num_committable_kv_blocks(runner)
            ),
        }
        return next((need for need, is_lacking in needs.items() if is_lacking), None)

    def _choose_batches(self) -> list[list[int]]:
        if need := self._find_need([_SHORT_PROMPT]):
            raise TooSmall(f"it needs {need}")
        for length in _long_prompts(self._runner):
            if not self._find_need([_SHORT_PROMPT, length]):
                return [[_SHORT_PROMPT, length]]
            if not self._find_need([length]):
                return [[_SHORT_PROMPT], [length]]
        return [[_SHORT_PROMPT]]

    def _draw(self, num_tokens: int) -> list[int]:
        return self._random.choices(range(self._runner.vocab_size), k=num_tokens)

    def _make_requests(self, prompt_lengths: list[int]) -> list[GivenRequest]:
        kv_blocks = count(1)  # Block 0 is the null block.
        requests = []
        for index, length in enumerate(prompt_lengths):
            block_ids = tuple(
                list(islice(kv_blocks, each)) for each in self._count_kv_blocks(length)
            )
            requests.append(GivenRequest(f"_tree_proof_{index}_", self._draw(length), block_ids))
        ensure_kv_cache_blocks(self._runner, next(kv_blocks))
        return requests

    def _path_tokens(self, tokens: list[int]) -> list[int]:
        return [tokens[row] for row in self._tree.path]

    def _run_as_trees(self, requests: list[GivenRequest], rounds: _Rounds) -> list[_Step]:
        runner, tree, path = self._runner, self._layers.tree, self._tree.path
        req_idx = [runner.req_states.req_id_to_index[request.name] for request in requests]
        for index in req_idx:
            tree.parents[index, : self._rows - 1] = torch.tensor(self._tree.parents)
            tree.paths[index, : len(path)] = torch.tensor(path)
        num_sampled = tree.paths.new_full((len(requests),), len(path))
        accepted = [place * self._rows + row for place in range(len(requests)) for row in path]

        recorded = []
        for trees, following in zip(rounds, [*rounds[1:], rounds[0]], strict=True):
            for index, tokens in zip(req_idx, trees, strict=True):
                runner.req_states.draft_tokens[index, : self._rows - 1] = torch.tensor(tokens[1:])
            probe = LayerProbe(self._rows * len(requests))
            self._layers.attach()
            self._layers.watch(probe, runner.block_tables.slot_mappings)
            batch = steps.forward(runner, requests, self._rows, has_drafts=True)
            recorded.append(_Step(probe, batch.positions[accepted].tolist()))
            probe.start_comparing(accepted)
            self._layers.commit(batch, runner.block_tables.slot_mappings, num_sampled)
            sampled = [
                [*self._path_tokens(tokens)[1:], later[0]]
                for tokens, later in zip(trees, following, strict=True)
            ]
            steps.emit(runner, requests, batch, sampled, num_kept=len(path))

        chain = torch.arange(tree.tree_len)
        for index in req_idx:
            tree.parents[index] = chain[:-1]
            tree.paths[index] = chain
        steps.finish(runner, requests)
        return recorded

    def _run_as_prompts(
        self, requests: list[GivenRequest], recorded: list[_Step]
    ) -> Iterator[Difference]:
        runner, rows = self._runner, len(self._tree.path)
        for probe, positions in recorded:
            self._layers.detach()
            self._layers.watch(probe, runner.block_tables.slot_mappings)
            batch = steps.forward(runner, requests, rows)
            wanted = batch.positions[: len(positions)].tolist()
            if misplaced := sum(map(operator.ne, positions, wanted)) / len(wanted):
                yield Difference(misplaced, output_limit(runner.dtype), "its rows' positions")
            yield from self._read_errors(probe, len(requests))
            steps.emit(runner, requests, batch, [[] for _ in requests], num_kept=rows)
        steps.finish(runner, requests)

    def _read_errors(self, probe: LayerProbe, num_reqs: int) -> Iterator[Difference]:
        """Each is a request's median, since rounding may send a lone row to another expert."""
        runner = self._runner
        dtypes = runner.dtype, runner.cache_config.cache_dtype
        if name := probe.find_skipped_layer():
            yield Difference(math.nan, output_limit(runner.dtype), f"{name}, which did not run")
        kinds = [("output", probe.output_errors, output_limit(*dtypes))]
        if not runner.model_config.quantization:  # These show what happens between the layers.
            kinds.append(("input", probe.input_errors, input_limit(*dtypes)))
        for kind, by_layer, limit in kinds:
            for name, errors in by_layer.items():
                nodes = errors.view(num_reqs, -1)[:, 1:]  # The root has no sibling.
                error = float(nodes.quantile(0.5, dim=1).max())
                yield Difference(error, limit, f"the {kind} of {name}")

    def _compare(self, prompt_lengths: list[int]) -> list[Difference]:
        runner, requests = self._runner, self._make_requests(prompt_lengths)
        rounds = [[self._draw(self._rows) for _ in requests] for _ in range(_ROUNDS)]
        for request, tokens in zip(requests, rounds[0], strict=True):
            steps.read_prompt(runner, request, first_token=tokens[0])
        states = [state for each in requests for state in steps.mamba_states(runner, each)]
        after_prompts = [state.clone() for state in states]
        recorded = self._run_as_trees(requests, rounds)

        for state, saved in zip(states, after_prompts, strict=True):
            state.copy_(saved)
        resumed = []
        for place, each in enumerate(requests):  # As after a prefix hit.
            paths = [token for trees in rounds for token in self._path_tokens(trees[place])]
            text = [*each.prompt, *paths]
            resumed.append(GivenRequest(each.name, text, each.block_ids, len(each.prompt)))
        differences = list(self._run_as_prompts(resumed, recorded))
        self._layers.attach()
        return differences

    @torch.inference_mode()
    def measure(self) -> Difference:
        """The one that is largest for its limit."""
        with self._runner.eplb.suppress(), steps.without_connector(self._runner):
            differences = [each for batch in self.batches for each in self._compare(batch)]
        return max(differences, key=lambda difference: difference.share_of_limit)


def _on_any_rank(runner: GPUModelRunner, holds: bool) -> bool:
    """Elastic EP starts ranks one by one, but it runs no check."""
    return on_any_rank(holds, with_data_ranks=runner.parallel_config.data_parallel_size > 1)


def find_fault(runner: GPUModelRunner, layers: TargetLayers) -> str | None:
    """Why this engine must not verify trees. Its ranks all find one, or none does."""
    try:
        worst = TreeCheck(runner, layers).measure()
    except TooSmall as need:
        return f"their check at start-up has no room: {need}"
    reason = layers.unsupported(runner.vllm_config)  # Some reasons show only in a run.
    if _on_any_rank(runner, reason is not None):
        return reason or "another rank's layers cannot verify them"

    difference = f"a tree differs from its chain {worst}"
    if not _on_any_rank(runner, worst.share_of_limit > 1):
        logger.info("dflash-plugin has checked trees on this device: %s.", difference)
    elif tree_check_mode() == "warn":
        logger.warning("dflash-plugin keeps trees as asked, though %s.", difference)
    else:
        logger.warning("dflash-plugin: trees failed their check on this device.")
        return difference if worst.share_of_limit > 1 else "they failed it on another rank"
    layers.tree.is_checked = True
    return None


def check_chains(runner: GPUModelRunner, layers: TargetLayers) -> None:
    """With one recurrent state, the cache has no room for vLLM's own kernels to fall back on."""
    try:
        worst = TreeCheck(runner, layers).measure()
    except TooSmall as need:
        if describe_untested_vllm():
            raise RuntimeError(
                f"dflash-plugin must check one recurrent state on an untested vLLM, and {need}. "
                'Give it that, or set "one_state": false in speculator_options.'
            ) from None
        logger.info("dflash-plugin has no room to check chains on one state: %s.", need)
        return
    difference = f"a chain differs from its prompt {worst}"
    if not _on_any_rank(runner, worst.share_of_limit > 1):
        logger.info("dflash-plugin has checked chains on one state: %s.", difference)
    elif tree_check_mode() == "warn":
        logger.warning("dflash-plugin keeps one state as asked, though %s.", difference)
    else:
        raise RuntimeError(
            f"dflash-plugin: one recurrent state failed its check on this device: {difference}. "
            'Set "one_state": false in speculator_options.'
        )
