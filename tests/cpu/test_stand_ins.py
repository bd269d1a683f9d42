"""Native code that meets an argument that it does not know gives way to vLLM's kernel."""

import random

import pytest
import torch
import triton
import triton.language as tl

from dflash_plugin.cpu.native.stand_ins import sampling
from dflash_plugin.cpu.native.stand_ins.binding import InPlaceOfKernel, in_place_of_launcher
from harness.engine import vllm_log
from harness.lookup import Suffix, use_this_devices_kernels

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its tensors are the host's")


@triton.jit
def _temperature_with_a_floor(
    logits_ptr, logits_stride, expanded_idx_mapping_ptr, temperature_ptr, vocab_size, floor
):
    tokens = tl.arange(0, 4)
    tl.store(logits_ptr + tokens, tl.load(logits_ptr + tokens) / floor)


def test_a_kernel_with_a_new_argument_runs_in_place_of_ours():
    kernel = InPlaceOfKernel(sampling.divide_by_temperature, _temperature_with_a_floor)
    logits, rows = torch.full((1, 4), 8.0), torch.zeros(1, dtype=torch.int32)
    with vllm_log() as log:
        for _ in range(2):
            kernel[(1,)](logits, 4, rows, torch.tensor([0.5]), 4, floor=2.0)
    (warning,) = log
    assert logits.tolist() == [[2.0] * 4]
    assert "_temperature_with_a_floor" in warning and warning.endswith("arguments floor.")


@pytest.mark.parametrize(
    ("given", "runs", "warns"),
    [
        ({}, "ours", False),
        ({"tile": 8, "floor": 0.0}, "ours", False),
        ({"use_fp64": True}, "vLLM's", False),
        ({"floor": 2.0}, "vLLM's", True),
        ({"mask": torch.ones(2)}, "vLLM's", True),
    ],
    ids=str,
)
def test_a_launcher_gives_way_only_to_a_call_that_sets_such_an_argument(given, runs, warns):
    def sample(logits, tile=4, use_fp64=False, floor=0.0, mask=None):
        return "vLLM's"

    launch = in_place_of_launcher(lambda logits: "ours", sample, ["tile"], rare=["use_fp64"])
    with vllm_log() as log:
        assert launch(torch.ones(2), **given) == runs
    assert [line.endswith(f"arguments {', '.join(given)}.") for line in log] == [True] * warns


@pytest.mark.parametrize("corpus_tokens", [50, 4096])
def test_the_stand_ins_of_suffix_give_what_its_own_kernels_do(corpus_tokens):
    from vllm.v1.worker.gpu.spec_decode.suffix import speculator as module

    def run():
        draw, suffix, proposals = random.Random(0), Suffix(64, 3, corpus_tokens), []
        propose = suffix.propose
        for number in range(14):
            prompt, answer = ([draw.randrange(4) for _ in range(size)] for size in (3, 14))
            suffix.propose = lambda: proposals.append(propose()) or proposals[-1]
            suffix.serve(prompt, answer[:8] if number > 9 else answer[:1])
            suffix.text[0, :17], suffix.total_len[0] = torch.tensor(prompt + answer), 17
            suffix.finish(prompt, answer)
        return proposals, suffix.speculator.corpus.tolist(), suffix.speculator.table.tolist()

    use_this_devices_kernels()
    native = run()
    with pytest.MonkeyPatch.context() as patch:
        for name in ("local_scan", "finalize", "ingest"):
            stand_in = getattr(module, name := f"_suffix_{name}_kernel").func
            assert not stand_in.mismatched
            patch.setattr(module, name, stand_in._original)
        assert run() == native
