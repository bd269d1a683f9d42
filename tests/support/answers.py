"""Compares an engine's answers with plain decoding's."""

import numpy as np
import pytest

TOLERANCE = 3e-4
# Settings under which neither a draft nor a request's own text predicts a tiny target's answer.
ERRATIC = {"temperature": 2.0, "frequency_penalty": 2.0, "allowed_token_ids": list(range(64, 128))}


def logprobs(output):
    answer = output.outputs[0]
    return [
        step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)
    ]


def assert_same(output, wanted, skipped=0):
    tokens = list(output.outputs[0].token_ids)
    span = slice(skipped, skipped + len(tokens))
    assert tokens and tokens == list(wanted.outputs[0].token_ids[span])
    assert logprobs(output) == pytest.approx(logprobs(wanted)[span], abs=TOLERANCE)


def assert_same_in_fp8(pairs):
    """A tree sums in another order, and now and then that rounds a value to the next fp8."""
    ours, plain = [], []
    for output, wanted in pairs:
        tokens = list(output.outputs[0].token_ids)
        assert tokens and tokens == list(wanted.outputs[0].token_ids[: len(tokens)])
        ours += logprobs(output)
        plain += logprobs(wanted)[: len(tokens)]
    rounded_apart = ~np.isclose(ours, plain, rtol=0, atol=TOLERANCE)
    assert rounded_apart.sum() <= 1 + len(ours) // 500
    assert ours == pytest.approx(plain, abs=0.01)


def count_branches(e, outputs):
    return sum(tree.follows_a_branch for output in outputs for tree in e.trees(output).values())
