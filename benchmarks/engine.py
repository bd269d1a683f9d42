"""What a step costs in the real engine, on random weights: `python -m benchmarks.engine qwen3-8b`.

Random weights give a step's time and the KV cache's size, and never an acceptance length. So each
system is given with the tokens per step at which it would equal plain decoding. Requests sample at
temperature 1, so that no text repeats and every step emits about one token. Experts are chosen at
random for each row, which is the dearest case for speculation.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.shapes import DEPLOYMENTS, Deployment

BASELINE = "plain decoding"
SYSTEMS: dict[str, dict[str, Any] | None] = {
    BASELINE: None,
    "built-in": {},
    "plain": {"speculator_options": {"preset": "plain"}},
    # On random weights, `auto` would verify nothing.
    "full": {"speculator_options": {"preset": "full", "budget": "fixed"}},
}
SETTLING_STEPS, ROUNDS, STEPS_PER_ROUND = 8, 5, 10
SPARE_TOKENS = 256  # Of KV cache for each request: its output and its block.
LEGEND = (
    "Milliseconds per step: the median and half the range. In brackets, the tokens per step at "
    "which a system equals plain decoding."
)

Result = dict[str, Any]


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


def measure(folder: Path, deployment: Deployment, system: str, overrides: Result) -> Result:
    """Runs in a process of its own."""
    from vllm import LLM

    if "num_experts" in deployment.target:
        from benchmarks import routing

        routing.register()
    speculative = SYSTEMS[system]
    if speculative is not None:
        speculative = {
            "method": "dflash",
            "model": str(folder / "draft"),
            "num_speculative_tokens": deployment.depth,
            **speculative,
        }
    llm = LLM(
        str(folder / "target"),
        speculative_config=speculative,
        load_format="dummy",
        skip_tokenizer_init=True,
        **deployment.engine | overrides,
    )
    steps = {
        f"{requests} x {context}": time_steps(llm, requests, context)
        for context in deployment.contexts
        for requests in deployment.requests
    }
    return {"kv_tokens": llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens, **steps}


def run_system(folder: Path, arguments: argparse.Namespace, system: str) -> Result:
    environment = {
        **os.environ,
        "VLLM_PLUGINS": "dflash_cpu" if system == "built-in" else "dflash_cpu,dflash",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    command = [sys.executable, "-m", "benchmarks.engine", arguments.deployment]
    command += ["--llm", json.dumps(arguments.llm), "--systems", system, "--child", str(folder)]
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    result = json.loads((folder / "result.json").read_text())
    print(f"{system}: {result}", file=sys.stderr, flush=True)
    return result


def cell(rounds: list[float] | None, baseline: list[float] | None) -> str:
    if rounds is None:
        return "does not fit"
    median = statistics.median(rounds)
    text = f"{median:.2f} ± {(max(rounds) - min(rounds)) / 2:.2f}"
    return text if baseline is None else f"{text} ({median / statistics.median(baseline):.2f})"


def report(results: dict[str, Result]) -> str:
    loads = [key for key in next(iter(results.values())) if key != "kv_tokens"]
    rows = [["Requests x context", *results], ["---", *["--:"] * len(results)]]
    for load in loads:
        baseline = results.get(BASELINE, {}).get(load)
        cells = [
            cell(result[load], None if system == BASELINE else baseline)
            for system, result in results.items()
        ]
        rows.append([load, *cells])
    rows.append(["KV cache, tokens", *(f"{result['kv_tokens']:,}" for result in results.values())])
    return "\n".join([LEGEND, "", *(f"| {' | '.join(row)} |" for row in rows)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("deployment", choices=DEPLOYMENTS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--llm", type=json.loads, default={}, help="JSON of arguments for vllm.LLM")
    parser.add_argument("--json", action="store_true", help="print the figures, not a table")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    deployment = DEPLOYMENTS[arguments.deployment]
    if arguments.child:
        result = measure(arguments.child, deployment, arguments.systems[0], arguments.llm)
        (arguments.child / "result.json").write_text(json.dumps(result))
        return

    with tempfile.TemporaryDirectory() as name:
        deployment.save(folder := Path(name))
        results = {system: run_system(folder, arguments, system) for system in arguments.systems}
    print(json.dumps(results) if arguments.json else report(results))


if __name__ == "__main__":
    main()
