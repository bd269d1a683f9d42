"""Reads what `ProbeWorker` and the graphs' stand-in have recorded on each rank."""

import json

from harness.tiny_models import DEPTH

PROBE = ("--worker-cls", "tests.support.probe_worker.ProbeWorker")


def steps_of(folder, rank):
    lines = (folder / rank).read_text().split("\n")[:-1]  # The last may be half written.
    return [json.loads(line) for line in lines]


def assert_oracles_proposals(oracle, steps):
    proposals = [proposal for step in steps for proposal in step["proposals"]]
    assert proposals
    for text, drafted in proposals:
        assert drafted == oracle.propose(tuple(text), len(text) - 1, DEPTH)
