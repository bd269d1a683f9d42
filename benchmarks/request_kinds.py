"""What trees give penalties, schemas and an fp8 cache: `python -m benchmarks.request_kinds`.

Tokens per step are counted with lookup off and every node verified. A step's time is taken with the
defaults, in one engine, where each prompt is answered with and without a penalty in turn.
"""

import os

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")

import argparse
from collections import Counter
from pathlib import Path

from vllm import RequestOutput, SamplingParams
from vllm.sampling_params import StructuredOutputsParams

from dflash_plugin.cli.prompts import Messages, read_sets
from harness.engine import PLAIN, Engine, dflash, engine
from harness.pairs import BUNDLED, SMOL

DEPTH = 7
BASE = {"kv_cache_memory_bytes": 256 << 20, "enable_prefix_caching": False, "max_num_seqs": 4}
SCHEMA = {
    "type": "object",
    "properties": {"reasoning": {"type": "string"}, "answer": {"type": "string"}},
    "required": ["reasoning", "answer"],
}
REQUESTS = {
    "Ordinary": {},
    "`presence_penalty` 1.5": {"presence_penalty": 1.5},
    "A JSON schema": {"structured_outputs": StructuredOutputsParams(json=SCHEMA)},
}


def settings_of(kind: str) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=128, **REQUESTS[kind])


def tokens_per_step(draft: Path, nodes: int, prompts: list[Messages]) -> dict[str, float]:
    speculative = dflash(draft, PLAIN | {"tree_nodes": nodes}, DEPTH)
    found = {}
    with engine(SMOL, speculative, BASE) as e:
        for kind in REQUESTS:
            found[kind] = e.tokens_per_step(e.llm.chat(prompts, settings_of(kind), use_tqdm=False))
    with engine(SMOL, speculative, BASE, kv_cache_dtype="fp8") as e:
        outputs = e.llm.chat(prompts, settings_of("Ordinary"), use_tqdm=False)
        found["An fp8 cache"] = e.tokens_per_step(outputs)
    return found


def print_tokens_per_step(draft: Path, prompts: list[Messages]) -> None:
    chain, tree = (tokens_per_step(draft, nodes, prompts) for nodes in (0, 31))
    print(f"| Request | A chain of {DEPTH} | A tree of 31 | Gain |\n|---|--:|--:|--:|")
    for kind in chain:
        gain = tree[kind] / chain[kind]
        print(f"| {kind} | {chain[kind]:.2f} | {tree[kind]:.2f} | {gain:.2f}x |", flush=True)


def timed_answer(e: Engine, prompt: Messages, kind: str) -> tuple[RequestOutput, float]:
    """With the seconds from its first token to its last."""
    (output,) = e.llm.chat(prompt, settings_of(kind), use_tqdm=False)
    return output, output.metrics.last_token_ts - output.metrics.first_token_ts


def print_step_times(draft: Path, prompts: list[Messages]) -> None:
    kinds = list(REQUESTS)[:2]
    seconds, steps, nodes = Counter(), Counter(), Counter()
    with engine(SMOL, dflash(draft, None, DEPTH), BASE) as e:
        for kind in kinds:  # The budget learns what a step costs.
            timed_answer(e, prompts[0], kind)
        for prompt in prompts:
            for kind in kinds:
                output, spent = timed_answer(e, prompt, kind)
                count = len(e.step_lengths(output))
                seconds[kind] += spent
                steps[kind] += count
                nodes[kind] += sum(e.widths(output)[:count])
    print("\n| Request | A step with the defaults, ms | Nodes verified |\n|---|--:|--:|")
    for kind in kinds:
        milliseconds = 1000 * seconds[kind] / steps[kind]
        print(f"| {kind} | {milliseconds:.1f} | {nodes[kind] / steps[kind]:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("draft", type=Path, nargs="?", default=BUNDLED, help=f"one for {SMOL}")
    parser.add_argument("--dataset-path", type=Path, nargs="+")
    parser.add_argument("--num-prompts", type=int, help="from each file")
    parser.add_argument("--only", choices=["tokens", "times"])
    arguments = parser.parse_args()
    sets = read_sets(arguments.dataset_path, arguments.num_prompts)
    prompts = [record.request["messages"] for each in sets.values() for record in each]
    if arguments.only != "times":
        print_tokens_per_step(arguments.draft, prompts)
    if arguments.only != "tokens":
        print_step_times(arguments.draft, prompts)


if __name__ == "__main__":
    main()
