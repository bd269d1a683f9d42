"""Prints what each family answers and proposes, for a test that runs on another vLLM."""

import json
import os

from harness.caches import keep_vllms_cache_apart
from harness.engine import PLAIN, TREES, dflash, engine, greedy, no_draft
from harness.pairs import tiny_pair
from harness.tiny_models import prompts


def record(target, speculative, **arguments):
    with engine(target, speculative, **arguments) as e:
        outputs = e.generate(
            prompts(3, 17, 45), [greedy(), greedy(), greedy(temperature=1, seed=3)]
        )
        return [
            {
                "text": list(output.outputs[0].token_ids),
                "trees": [
                    [anchor, tree.tokens, tree.parents[: len(tree.tokens)]]
                    for anchor, tree in e.trees(output).items()
                ],
            }
            for output in outputs
        ]


def record_families():
    records = {}
    for family in ("dense", "moe", "hybrid", "mla"):
        pair = tiny_pair(family)
        for name, options in (("chains", PLAIN), ("trees", TREES)):
            records[f"{family}, {name}"] = record(pair.target, dflash(pair.draft, options))
    records["hybrid in bfloat16, lookup"] = record(
        tiny_pair("hybrid").target, no_draft(budget="fixed"), dtype="bfloat16"
    )
    return records


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    keep_vllms_cache_apart()
    print(json.dumps(record_families()))
