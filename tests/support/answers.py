"""Compares an engine's answers with plain decoding's."""

import pytest


def logprobs(output):
    answer = output.outputs[0]
    return [
        step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)
    ]


def assert_same(output, wanted, skipped=0):
    tokens = list(output.outputs[0].token_ids)
    span = slice(skipped, skipped + len(tokens))
    assert tokens and tokens == list(wanted.outputs[0].token_ids[span])
    assert logprobs(output) == pytest.approx(logprobs(wanted)[span], abs=3e-4)


def count_branches(e, outputs):
    return sum(tree.follows_a_branch for output in outputs for tree in e.trees(output).values())
