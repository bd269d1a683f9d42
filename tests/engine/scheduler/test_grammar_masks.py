"""In each of vLLM's grammar backends, a node's mask is the one that vLLM gives its path."""

import random
import time
from functools import cache

import numpy as np
import pytest
import torch

from dflash_plugin.engine.scheduler.grammar import has_branches, pack_nodes
from harness.engine import dflash
from harness.pairs import BUNDLED, SMOL

NODES = 20
WORDS = ["a", "b", "c", "ab", "d", "<|im_end|>"]
REGEX = "c[cd]{0,2}(ab|a)?"


@cache
def config_for(backend):
    from vllm import EngineArgs

    speculative = dflash(BUNDLED, {"tree_nodes": NODES}, 7)
    arguments = EngineArgs(SMOL, speculative_config=speculative, max_num_seqs=2)
    arguments.structured_outputs_config.backend = backend
    return arguments.create_engine_config()


def start_request(manager, name):
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.request import Request

    config, tokenizer = manager.vllm_config, manager.tokenizer
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex=REGEX))
    params.update_from_generation_config({}, tokenizer.eos_token_id)
    params.verify(config.model_config, None, config.structured_outputs_config, tokenizer)
    request = Request(name, tokenizer.encode("a"), params, None)
    manager.grammar_init(request)
    while request.structured_output_request.grammar is None:
        time.sleep(0.001)
    return request


def masks_of(manager, request, drafts):
    name = request.request_id
    drafts = manager.trim_spec_tokens(request, drafts)
    return manager.grammar_bitmask({name: request}, [name], {name: drafts}).copy()


def allows(mask, token):
    return np.unpackbits(mask.view(np.uint8), bitorder="little")[token]


def reachable_paths(manager, with_trees, with_chains, tokens, parents):
    """By row. Each one's mask is compared on the way."""
    nodes = pack_nodes(torch.tensor([tokens]), torch.tensor([parents]))[0].tolist()
    assert has_branches(nodes)
    masks, paths = masks_of(manager, with_trees, nodes), {0: []}
    assert np.array_equal(masks[0], masks_of(manager, with_chains, [])[0])
    for row, (token, parent) in enumerate(zip(tokens, parents, strict=True), 1):
        is_open = parent in paths and manager.tokenizer.eos_token_id not in paths[parent]
        if is_open and allows(masks[parent], token):
            path = paths[row] = [*paths[parent], token]
            assert np.array_equal(masks[row], masks_of(manager, with_chains, path)[len(path)]), path
    return paths


@pytest.mark.parametrize("parser", [None, "Letters", "LettersOrCall"])
@pytest.mark.parametrize("backend", ["xgrammar", "guidance", "outlines"])
@pytest.mark.usefixtures("smol_files")
def test_on_random_trees_from_a_requests_start_to_its_end(backend, parser, capfd):
    from vllm.v1.structured_output import StructuredOutputManager

    from tests.support import reasoning

    manager, rng = StructuredOutputManager(config_for(backend)), random.Random(0)
    manager.reasoner_cls = parser and getattr(reasoning, parser)
    vocabulary = manager.tokenizer.convert_tokens_to_ids(WORDS)
    end, ended_in_a_tree = manager.tokenizer.eos_token_id, 0
    capfd.readouterr()
    for _ in range(12):
        requests = [start_request(manager, name) for name in ("trees", "chains")]
        path = []
        while end not in path:
            tokens = rng.choices(vocabulary, k=NODES)
            parents = [rng.randint(0, node // 2) for node in range(NODES)]
            path = rng.choice(list(reachable_paths(manager, *requests, tokens, parents).values()))
            for request in requests:
                request.append_output_token_ids(path)
                assert manager.accept_tokens(request, path)
        ended_in_a_tree += len(path) > 1
    assert ended_in_a_tree
    output = "".join(capfd.readouterr())
    assert "ERROR" not in output and "matcher" not in output.lower()
