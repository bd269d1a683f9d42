"""What one system's step costs in the real engine. Each line of output is all it has so far.

Random weights give a step's time and the KV cache's size, and never an acceptance length. So each
system is given with the tokens per step at which it would equal plain decoding. Requests sample at
temperature 1, so that no text repeats and every step emits about one token. Experts are chosen at
random for each row, which is the dearest case for speculation.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_plugin.cli.gpu_check.deployments import DEPLOYMENTS, Deployment
from dflash_plugin.cli.gpu_check.parts import BASELINE, SYSTEMS
from dflash_plugin.cli.gpu_check.report import Steps
from dflash_plugin.cli.server import without_our_drafting

SETTLING_STEPS, ROUNDS, STEPS_PER_ROUND = 8, 5, 10
SPARE_TOKENS = 256  # Of KV cache for each request: its output and its block.
_QUICK_REQUESTS, _LONG_CONTEXT = (1, 4), 32768


def time_steps(llm: Any, requests: int, context: int) -> list[float] | None:
    """Each round's milliseconds per step, or None if the requests do not fit in the KV cache."""
    from vllm import SamplingParams

    engine, rng = llm.llm_engine, random.Random(0)
    scheduler = engine.engine_core.engine_core.scheduler
    if requests * context > engine.vllm_config.cache_config.kv_cache_size_tokens:
        return None
    vocabulary = range(engine.model_config.get_vocab_size())
    names = [f"{requests} {context} {index}" for index in range(requests)]
    for seed, name in enumerate(names):
        settings = SamplingParams(seed=seed, max_tokens=SPARE_TOKENS, ignore_eos=True)
        engine.add_request(name, {"prompt_token_ids": rng.choices(vocabulary, k=context)}, settings)

    def run(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            engine.step()
        return 1000 * (time.perf_counter() - started) / steps

    budget = engine.vllm_config.scheduler_config.max_num_batched_tokens
    run(int(1.2 * requests * context / budget) + SETTLING_STEPS)
    is_decoding = all(request.num_output_tokens for request in scheduler.running)
    rounds = None
    if is_decoding and len(scheduler.running) == requests:
        rounds = [run(STEPS_PER_ROUND) for _ in range(ROUNDS)]
    if len(scheduler.running) < requests:  # One was preempted.
        rounds = None
    engine.abort_request(names)
    run(3)
    return rounds


def _for_a_quick_start(deployment: Deployment) -> Deployment:
    """Every system then has CUDA graphs for only the timed batches, and nothing from Inductor."""
    length = min(_LONG_CONTEXT + 2 * SPARE_TOKENS, deployment.target["max_position_embeddings"])
    compilation = {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "decode_cudagraph_capture_request_sizes": list(_QUICK_REQUESTS),
    }
    limits = {"max_num_seqs": max(_QUICK_REQUESTS), "max_model_len": length}
    return replace(
        deployment,
        engine=deployment.engine | limits | {"compilation_config": compilation},
        requests=_QUICK_REQUESTS,
        contexts=(deployment.contexts[0], min(_LONG_CONTEXT, length - SPARE_TOKENS)),
    )


def _speculative_config(draft: Path, depth: int, system: str) -> dict[str, Any]:
    config = {"method": "dflash", "model": str(draft), "num_speculative_tokens": depth}
    if (options := SYSTEMS[system]) is None:
        return config
    width = {"tree_nodes": depth} if system == "full as wide as a chain" else {}
    return config | {"speculator_options": options | width}


def _find_fallback(llm: Any, options: dict[str, Any]) -> str | None:
    """Its times would be another system's."""
    from dflash_kernels.checks import ALL_OPS
    from dflash_plugin.engine.propose.speculator import TreeSpeculator

    core = llm.llm_engine.engine_core.engine_core
    runner = core.model_executor.driver_worker.worker.model_runner
    if not isinstance(runner.speculator, TreeSpeculator):
        return "vLLM's own DFlash"
    if faulty := [op.name for op in ALL_OPS if op.implementation is op.reference]:
        return f"the reference of {', '.join(faulty)}"
    has_trees = runner.tree_layers and runner.tree_layers.verifies_trees
    return "chains" if options["preset"] == "full" and not has_trees else None


def measure(deployment: Deployment, system: str, overrides: dict[str, Any]) -> Iterator[Steps]:
    from vllm import LLM

    if "num_experts" in deployment.target:
        from dflash_plugin.cli.gpu_check import routing

        routing.register()
    with tempfile.TemporaryDirectory() as name:
        deployment.save(folder := Path(name))
        speculative = _speculative_config(folder / "draft", deployment.depth, system)
        llm = LLM(
            str(folder / "target"),
            speculative_config=None if system == BASELINE else speculative,
            load_format="dummy",
            skip_tokenizer_init=True,
            **deployment.engine | overrides,
        )
    if (options := SYSTEMS[system]) and (fallback := _find_fallback(llm, options)):
        sys.exit(f"The engine fell back to {fallback}, so it was not timed. Its log says why.")
    steps: Steps = {"kv_tokens": llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens}
    for context in deployment.contexts:
        for requests in deployment.requests:
            steps[f"{requests} x {context}"] = time_steps(llm, requests, context)
            yield steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deployment", choices=DEPLOYMENTS)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--quick", action="store_true", help="few graphs, and no Inductor")
    parser.add_argument("--llm", type=json.loads, default={}, help="JSON of arguments for vllm.LLM")
    arguments = parser.parse_args()
    deployment, system = DEPLOYMENTS[arguments.deployment], arguments.system
    if arguments.quick:
        deployment = _for_a_quick_start(deployment)

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    if SYSTEMS[system] is None:
        os.environ.update(without_our_drafting())
    with os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # All else that is printed belongs to the log.
        for steps in measure(deployment, system, arguments.llm):
            print(json.dumps({system: steps}), file=results, flush=True)


if __name__ == "__main__":
    main()
