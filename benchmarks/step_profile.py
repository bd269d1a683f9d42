"""Where a CPU step's time goes, for the bundled pair: `python -m benchmarks.step_profile`."""

import os

os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")

import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from dflash_plugin.checkpoint.parse import read_draft
from dflash_plugin.checkpoint.stored import StoredDraft, write_draft
from dflash_plugin.cli.prompts import DEFAULT_PROMPTS, read_prompts
from dflash_plugin.cpu.native import launch
from dflash_plugin.cpu.native.ahead import compile_all
from dflash_plugin.cpu.native.matmul import PackedLinear
from dflash_plugin.cpu.native.ops.registry import COMPILED_LOOPS
from dflash_plugin.cpu.replay.tape import Tape
from harness.checkpoints import random_tensors
from harness.engine import PLAIN, dflash, engine, greedy
from harness.pairs import BUNDLED, SMOL

BASE = {"kv_cache_memory_bytes": 256 << 20, "enable_prefix_caching": False}


def answer(e, count, tokens=96):
    for messages in read_prompts(DEFAULT_PROMPTS)[:count]:
        e.llm.chat(messages, greedy(tokens, logprobs=None), use_tqdm=False)


def seconds_of(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def plain_step_over_the_floor():
    """The floor is the step's matrix products alone, back to back. The two take turns."""
    with engine(SMOL, base=BASE) as e:
        answer(e, 1, 4)
        products = [getattr(module, "cpu_linear", None) for module in e.runner.model.modules()]
        with (floor := Tape()).record():
            for product in filter(lambda p: isinstance(p, PackedLinear), products):
                product(torch.empty((1, product.depth), dtype=torch.bfloat16).zero_())
        e.llm.llm_engine.add_request("0", "Once upon a time", greedy(200, logprobs=None))
        pairs = [(seconds_of(e.llm.llm_engine.step), seconds_of(floor.replay)) for _ in range(190)]
    step, least = (1000 * median(times) for times in zip(*pairs, strict=True))
    print(f"A plain step takes {step:.1f} ms, {step / least:.2f}x its products' {least:.1f} ms")


def shares_of_a_default_step():
    spent, run = Counter(), launch._openmp.GOMP_parallel

    def timed(key, function, *arguments):
        started = time.perf_counter()
        function(*arguments)
        spent[key] += time.perf_counter() - started

    compile_all()
    loops = [compiled.entries for compiled in COMPILED_LOOPS.values()]
    for entries in loops:
        entries |= {key: partial(timed, "loops", entry) for key, entry in entries.items()}
    launch._openmp.GOMP_parallel = lambda entry, *others: timed(entry, run, entry, *others)
    with engine(SMOL, dflash(BUNDLED, None, 7), base=BASE) as e:
        answer(e, 2)
        spent.clear()
        total = seconds_of(lambda: answer(e, 6))
    launch._openmp.GOMP_parallel = run
    for entries in loops:
        entries |= {key: entry.args[1] for key, entry in entries.items()}
    shares = Counter({"trees and lookup": spent["loops"] / total})
    for kernel in launch.KERNELS:
        name = kernel._function.__name__.lstrip("_")
        shares["trees and lookup" if name == "move_path" else name] += spent[kernel.entry] / total
    listed = {**dict(shares.most_common(3)), "trees and lookup": shares["trees and lookup"]}
    listed["outside kernels"] = 1 - shares.total()
    print("With the defaults:", ", ".join(f"{name} {share:.1%}" for name, share in listed.items()))


def draft_pass(e, length):
    """Its lower-quartile milliseconds, and the blocks that it holds at the end."""
    source, seen = e.runner.speculator.source, []
    (group,) = source.layout.group_blocks
    manager = e.core.scheduler.kv_cache_manager.coordinator.single_type_managers[group]

    @contextmanager
    def timer():
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        kv_blocks = [
            kv_block for kv_blocks in manager.req_to_blocks.values() for kv_block in kv_blocks
        ]
        seen.append((seconds, sum(not kv_block.is_null for kv_block in kv_blocks)))

    draft = source.draft
    source.draft = lambda step, reqs, _: draft(step, reqs, timer())
    prompt = torch.randint(100, 40000, (length,), generator=torch.manual_seed(0)).tolist()
    e.generate([prompt], greedy(64, logprobs=None, temperature=1.5, seed=0))
    source.draft = draft
    times, held = zip(*seen[-32:], strict=True)
    return 1000 * sorted(times)[8], max(held)


def dflash2_over_dflash():
    spec = replace(read_draft(str(BUNDLED)), dflash2=None)
    with tempfile.TemporaryDirectory() as folder:
        write_draft(StoredDraft(spec, random_tensors(spec)), first := Path(folder) / "draft")
        for name, draft in (("its shape as DFlash", first), ("the bundled DFlash2", BUNDLED)):
            with engine(SMOL, dflash(draft, PLAIN, 7), base=BASE) as e:
                print(f"A draft pass of {name}: {draft_pass(e, 100)[0]:.2f} ms")


def window_at_two_lengths():
    with engine(SMOL, dflash(BUNDLED, PLAIN | {"draft_window": 256}, 7), base=BASE) as e:
        for length in (600, 6000):
            milliseconds, kv_blocks = draft_pass(e, length)
            print(f"draft_window 256 at {length} tokens: {milliseconds:.2f} ms, {kv_blocks} blocks")


if __name__ == "__main__":
    plain_step_over_the_floor()
    shares_of_a_default_step()
    dflash2_over_dflash()
    window_at_two_lengths()
