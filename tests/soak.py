"""Mixed requests against a loopback server whose cache is small enough to preempt: `make soak`.

Each answer must equal the same request's on a server without speculation.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from dflash_plugin.cli.client import StepCounter
from dflash_plugin.cli.errors import CommandError
from harness.engine import PLAIN, TREES, dflash
from harness.pairs import tiny_pair
from harness.tiny_models import prompts
from tests.support.serving import complete, serve

OPTIONS = {"plain": PLAIN, "trees": TREES, "defaults": {}}
SETTINGS = [
    {},
    {"temperature": 0.9},
    {"temperature": 1.2, "top_k": 6},
    {"temperature": 0.8, "top_p": 0.85},
    {"repetition_penalty": 1.3},
    {"temperature": 1.0, "structured_outputs": {"regex": "([a-w][a-zA-N]{3}){99}"}},
    {"vllm_xargs": {"dflash": 0}},
    {"logprobs": 2},
]


def distinct_requests(count):
    rng, prefixes = random.Random(0), prompts(16, 32, 50, seed=9)
    for seed in range(count):
        prompt = rng.choice([[], *prefixes]) + prompts(rng.randint(1, 70), seed=seed)[0]
        yield prompt, rng.choice([1, 5, 30, 80, 130]), rng.choice(SETTINGS) | {"seed": seed}


def memory(server):
    parent = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in (parent, *parent.children(True))) / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", default="dense")
    parser.add_argument("--options", choices=OPTIONS, default="defaults")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--pages", default="30")
    arguments = parser.parse_args()
    pair, requests = tiny_pair(arguments.family), list(distinct_requests(250))

    def answer(server, index):
        prompt, tokens, settings = requests[index % len(requests)]
        return complete(server, prompt, tokens, **settings).outputs[0].token_ids

    def is_right(index):
        if index % 9:
            return answer(server, index) == expected[index % len(requests)]
        body = {"prompt": requests[index % len(requests)][0], "max_tokens": 120, "ignore_eos": True}
        next(events := server.stream("/v1/completions", body))
        events.close()  # Hanging up aborts it.
        return True

    with serve(pair.target, None) as server, ThreadPoolExecutor(8) as pool:
        expected = list(pool.map(lambda index: answer(server, index), range(len(requests))))
    speculative = dflash(pair.draft, OPTIONS[arguments.options])
    flags = ("--num-gpu-blocks-override", arguments.kv_blocks, "--max-num-batched-tokens", "128")
    with serve(pair.target, speculative, *flags) as server, ThreadPoolExecutor(12) as pool:
        counter, wrong, sizes = StepCounter(server), 0, []
        for part in range(4):
            indices = range(part * arguments.requests // 4, (part + 1) * arguments.requests // 4)
            wrong += sum(not right for right in pool.map(is_right, indices, timeout=1800))
            sizes.append(round(memory(server)))
        time.sleep(1)
        preemptions, usage, running = server.metrics(
            "num_preemptions_total", "kv_cache_usage_perc", "num_requests_running"
        )
        print(
            f"{wrong} wrong of {arguments.requests}; {preemptions:.0f} preemptions; "
            f"cache in use at the end {usage:.1%}"
        )
        print(f"{counter.tokens_per_step():.2f} tokens per step; MiB after each quarter: {sizes}")
        assert (
            not wrong and preemptions and not usage and not running and sizes[-1] < 1.03 * sizes[1]
        )

        next(
            p
            for p in psutil.Process(server.process.pid).children(True)
            if "EngineCore" in " ".join(p.cmdline())
        ).kill()
        try:
            answer(server, 0)
        except (CommandError, OSError):
            server.process.wait(60)
            print("A killed worker failed the next request and ended the server.")
        else:
            raise AssertionError("a request was answered with the worker dead")


if __name__ == "__main__":
    main()
