"""The CPU's fixed-point and float products: `python -m benchmarks.product_profile`."""

import time
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dflash_plugin.cpu.native.fixed_point import IS_FASTER, FixedPointLinear
from dflash_plugin.cpu.native.matmul import PackedLinear
from dflash_plugin.cpu.replay.tape import Tape
from harness.pairs import SMOL

KINDS = {"floats": PackedLinear, "fixed point": FixedPointLinear}


def model_with(kind):
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    for linear in linears:
        linear.forward = kind(linear.weight.detach())
    return model, [linear.forward for linear in linears]


def milliseconds(all_products, rows):
    """Of each model's products, back to back. The models take turns."""
    tapes = [Tape() for _ in all_products]
    for tape, products in zip(tapes, all_products, strict=True):
        inputs = [torch.randn(rows, product.depth).bfloat16() for product in products]
        with tape.record():
            for product, x in zip(products, inputs, strict=True):
                product(x)
    times = [[] for _ in tapes]
    for _ in range(21):
        for tape, seen in zip(tapes, times, strict=True):
            started = time.perf_counter()
            tape.replay()
            seen.append(1000 * (time.perf_counter() - started))
    return map(median, times)


def divergences(models):
    """From the float32 model, on the licence's text in passages of 64 tokens."""
    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOL).encode(text)[:1920]).view(-1, 64)
    exact = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)(ids).logits
    exact = exact.log_softmax(-1)
    for model in models:
        found = model(ids).logits.float().log_softmax(-1)
        by_passage = (exact.exp() * (exact - found)).sum(-1).mean(1)
        yield f"{by_passage.mean():.5f} ± {by_passage.std() / len(by_passage) ** 0.5:.5f}"


if __name__ == "__main__":
    if not IS_FASTER:
        raise SystemExit("Fixed point needs AVX2 alone, or AVX-512 with VNNI.")
    torch.set_grad_enabled(False)
    models, all_products = zip(*map(model_with, KINDS.values()), strict=True)
    print("Columns:", ", ".join(KINDS))
    for rows in (1, 6, 12, 24, 64):
        print(f"{rows} rows, ms:", ", ".join(f"{t:.1f}" for t in milliseconds(all_products, rows)))
    print("KL divergence, with its standard error:", ", ".join(divergences(models)))
