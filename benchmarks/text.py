"""Whether the text and the drafts are right on this device: `python -m benchmarks.text`.

It trains a tiny target of each family, with a draft that predicts it, and serves them in bfloat16.
Rounding may then change a token, so each system's log-probabilities are compared with those that
transformers gives its text in float32. They must be about as close as plain decoding's own.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any

from dflash_plugin.cli.gpu_check.parts import BASELINE
from harness.engine import TINY, dflash, engine, greedy
from harness.oracles import AuthorsOracle, logprobs_of
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, prompts

# A GPU's kernels need a real model's head sizes.
FAMILIES = ["dense_wide", "window", "moe", "hybrid_wide", "mla_wide"]
SYSTEMS = [BASELINE, "plain", "full"]
ENGINE = TINY | {
    "dtype": "bfloat16",
    "max_num_seqs": 12,
    "max_num_batched_tokens": 400,  # So that prompts share steps with trees.
    "block_size": None,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.02,
}
MOST_ERROR = 2.0  # Times plain decoding's.
LEAST_AGREEMENT = 0.9  # With the authors' draft in float32.
LEAST_TOKENS_PER_STEP = 1.5  # A draft that predicts nothing gives 1.

Result = dict[str, Any]


def measure(family: str, system: str, overrides: Result) -> Result:
    """Runs in a process of its own."""
    pair = tiny_pair(family)
    speculative = None if system == BASELINE else dflash(pair.draft, {"preset": system})
    texts = prompts(*range(3, 170, 9))
    settings = [
        greedy(20 + 3 * index, temperature=0.8 if index % 2 else 0, seed=index, logprobs=1)
        for index in range(len(texts))
    ]
    with engine(pair.target, speculative, base=ENGINE | overrides) as e:
        outputs = e.generate(texts, settings)
        result: Result = {
            "error": mean(error for output in outputs for error in errors_of(pair.target, output)),
            "is_greedy": all(is_greedy(output) for output in outputs[::2]),
            "warnings": e.said("failed its check") + e.said("verifies chains, not trees"),
            "trees": "".join(e.said("has checked trees")),
        }
        if speculative:
            result["tokens_per_step"] = e.tokens_per_step(outputs)
        if system == "plain":
            oracle = AuthorsOracle(pair.target, pair.draft)
            result["agreement"] = mean(agreement(oracle, o, e.proposals(o)) for o in outputs[:6])
    return result


def errors_of(target: Path, output: Any) -> list[float]:
    (answer,) = output.outputs
    exact = logprobs_of(target, output)
    steps = zip(answer.token_ids, answer.logprobs, exact, strict=True)
    return [abs(served[token].logprob - float(wanted[token])) for token, served, wanted in steps]


def is_greedy(output: Any) -> bool:
    (answer,) = output.outputs
    steps = zip(answer.token_ids, answer.logprobs, strict=True)
    return all(served[token].logprob == best_logprob(served) for token, served in steps)


def best_logprob(served: dict[int, Any]) -> float:
    return max(entry.logprob for entry in served.values())


def agreement(oracle: AuthorsOracle, output: Any, proposals: dict[int, list[int]]) -> float:
    text = (*output.prompt_token_ids, *output.outputs[0].token_ids)
    return mean(
        ours == theirs
        for anchor, tokens in proposals.items()
        if anchor < len(text)
        for ours, theirs in zip(tokens, oracle.propose(text, anchor, DEPTH), strict=True)
    )


def run(folder: Path, family: str, system: str, overrides: Result) -> Result:
    path = folder / f"{family}-{system}.json"
    command = [sys.executable, "-m", "benchmarks.text", "--families", family, "--systems", system]
    command += ["--llm", json.dumps(overrides), "--child", str(path)]
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": "1"}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        print(child.stdout[-3000:], child.stderr[-6000:], file=sys.stderr)
        return {"crash": child.stderr.strip().rpartition("\n")[2]}
    result = json.loads(path.read_text())
    print(f"{family}, {system}: {result}", file=sys.stderr, flush=True)
    return result


def faults_of(result: Result, baseline: Result) -> list[str]:
    if "crash" in result:
        return [f"it crashed: {result['crash']}"]
    faults = list(result["warnings"])
    if "error" not in baseline:
        faults.append("plain decoding gave nothing to compare with")
    elif result["error"] > MOST_ERROR * baseline["error"]:
        faults.append("its log-probabilities are off")
    if not result["is_greedy"]:
        faults.append("a greedy request got a token that was not the best")
    if result.get("agreement", 1) < LEAST_AGREEMENT:
        faults.append("its proposals are not the draft's")
    if result.get("tokens_per_step", LEAST_TOKENS_PER_STEP) < LEAST_TOKENS_PER_STEP:
        faults.append("too little is accepted")
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=SYSTEMS)
    parser.add_argument("--llm", type=json.loads, default={}, help="JSON of arguments for vllm.LLM")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="engines at a time")
    parser.add_argument("--child", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        result = measure(arguments.families[0], arguments.systems[0], arguments.llm)
        arguments.child.write_text(json.dumps(result))
        return

    systems = dict.fromkeys([BASELINE, *arguments.systems])
    runs = [(family, system) for family in arguments.families for system in systems]
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(arguments.jobs) as pool:
        outcomes = pool.map(lambda each: run(Path(name), *each, arguments.llm), runs)
        results = dict(zip(runs, outcomes, strict=True))
    print("| Family | System | Mean error | As the authors' draft | Tokens per step | Verdict |")
    print("|---|---|--:|--:|--:|---|")
    has_faults = False
    for (family, system), result in results.items():
        faults = faults_of(result, results[family, BASELINE])
        has_faults |= bool(faults)
        formats = {"error": ".4f", "agreement": ".1%", "tokens_per_step": ".2f"}
        figures = [format(result[key], x) if key in result else "" for key, x in formats.items()]
        verdict = "; ".join(faults) or f"Right. {result['trees']}"
        print(f"| {family} | {system} | {' | '.join(figures)} | {verdict} |")
    sys.exit(has_faults)


if __name__ == "__main__":
    main()
