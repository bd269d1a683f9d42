"""The tree builder, lookup and calibration, against brute force."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_kernels.calibration.calibrate_probs import calibrate_probs
from dflash_kernels.calibration.state import (
    CHAIN,
    INDEPENDENT,
    LATTICE,
    CalibrationState,
)
from dflash_kernels.calibration.update_calibration import update_calibration
from dflash_kernels.matches.branches import HISTORY, OWN_TEXT, PREDICTION, UNIT, Branches
from dflash_kernels.matches.lookup import MAX_MATCH, MAX_OWN_MATCHES, lookup
from dflash_kernels.matches.merge_matches import merge_matches
from dflash_kernels.tree.build_tree import build_tree
from dflash_plugin.engine.propose.candidates import Candidates
from dflash_plugin.engine.propose.request_tokens import RequestTokens
from dflash_plugin.engine.propose.shortlist import Shortlist
from dflash_plugin.engine.propose.tree_builder import TreeBuilder, Trees
from dflash_plugin.options.schema import Options

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def on_the_device():
    with torch.device(DEVICE):
        yield


def merged(matches, nodes, requests=1):
    """Each match is its length and its tokens: a prediction's, the text's, and the history's."""
    token_ids = torch.tensor([[*tokens, *[-1] * nodes][:nodes] for _, tokens in matches])
    branches = Branches.like(token_ids, requests, len(matches), nodes)
    merge_matches.triton(
        branches=branches,
        ngram_token_ids=token_ids[:, None].repeat(1, requests, 1),
        match_lens=torch.tensor([[size] * requests for size, _ in matches]),
        num_own=1,
    )
    return branches


def build(
    cond_probs, nodes, branching=True, matches=((0, ()),), ngram_prob=None, p_min=0.0, n_min=0
):
    """Each node's path of tokens, and its probability. Candidate c is token c."""
    depth, count, _ = cond_probs.shape
    tokens = torch.zeros(1, nodes, dtype=torch.int64)
    parents, probs = tokens.int(), tokens.float()
    branches = merged(matches, nodes)
    build_tree.triton(
        tokens=tokens,
        parents=parents,
        probs=probs,
        sources=tokens.to(torch.int8),
        draft_idx_mapping=torch.tensor([0]),
        branching=torch.tensor([branching]),
        ids=torch.arange(count).repeat(1, depth, 1),
        cond_probs=cond_probs[None],
        branches=branches,
        ngram_probs=ngram_prob * (branches.priors > 0) if ngram_prob else branches.priors / UNIT,
        p_min=p_min,
        n_min=n_min,
        is_chain=False,
    )
    paths = [()]
    for token, parent in zip(tokens[0].tolist(), parents[0].tolist(), strict=True):
        if token >= 0:
            paths.append(
                (*paths[parent], token)
            )  # An IndexError here means that a prefix is no tree.
    return dict(zip(paths[1:], probs[0].tolist(), strict=False))


@settings(max_examples=20)
@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 4), st.integers(1, 40), st.booleans())
def test_the_tree_is_the_best_n_paths_in_order(seed, depth, count, nodes, is_lattice):
    torch.manual_seed(seed)
    cond_probs = (
        torch.randn(depth, count if is_lattice else 1, count + 1)
        .softmax(-1)[..., :-1]
        .expand(-1, count, -1)
    )
    table = cond_probs.tolist()
    every = {
        path: math.prod(table[d][path[d - 1] if d else 0][c] for d, c in enumerate(path))
        for size in range(1, depth + 1)
        for path in itertools.product(range(count), repeat=size)
    }
    best = sorted(every.values(), reverse=True)[:nodes]
    tree = build(cond_probs, nodes)
    assert list(tree.values()) == pytest.approx(best, rel=1e-5)
    assert [every[path] for path in tree] == pytest.approx(best, rel=1e-5)


PROBS = torch.tensor([[0.6, 0.3], [0.2, 0.7], [0.1, 0.05]], device=DEVICE)[:, None].expand(
    -1, 2, -1
)


def test_ties_go_to_the_earlier_parent_then_the_earlier_candidate():
    assert list(build(torch.full((2, 2, 2), 0.5), 6)) == [
        (0,),
        (1,),
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]


def test_chains_and_cuts():
    assert list(build(PROBS, 5, branching=False)) == [(0,), (0, 1), (0, 1, 0)]
    assert list(build(PROBS, 5, branching=False, p_min=0.15)) == [(0,), (0, 1)]
    assert list(build(PROBS, 9, p_min=0.25)) == [(0,), (0, 1), (1,), (1, 1)]
    assert not build(PROBS, 9, p_min=0.25, n_min=3)


def test_a_confident_copy_runs_deeper_than_the_block_and_merges_with_the_draft():
    tree = build(PROBS, 255, matches=[(8, [1, 9, 0, 9, 9])], ngram_prob=0.9)
    assert list(tree)[:5] == [(1, 9, 0, 9, 9)[:size] for size in range(1, 6)]
    assert tree[(0,)] == pytest.approx(0.1 * 0.6 / 0.7)


def test_every_source_joins_the_drafts_tree_and_shares_the_tokens_that_it_has_in_common():
    matches = [(6, [1, 8, 8]), (6, [1, 8, 7]), (6, [9, 9]), (3, [1, 8])]
    assert merged(matches, 4).forks[0].tolist() == [
        [0, 0, PREDICTION], [0, 2, OWN_TEXT], [0, 0, HISTORY], [0, 0, 0]
    ]  # fmt: skip
    tree = build(PROBS, 60, matches=matches)
    first, second, third = 6 / 9, 6 / 9, 8 / 11  # Of a match of 6, 7 and 8, by its bin.
    votes = [2 * 36 + 9, 36]
    assert tree[(1,)] == pytest.approx(first * votes[0] / sum(votes), abs=1e-3)
    assert tree[(9,)] == pytest.approx(first * votes[1] / sum(votes), abs=1e-3)
    assert tree[(0,)] == pytest.approx((1 - first) * 0.6 / 0.7, abs=1e-3)
    shared = tree[(1,)] * second * third * 36 / votes[0]
    assert [tree[1, 8, 8], tree[1, 8, 7]] == pytest.approx([shared, shared], abs=1e-3)
    assert {(9, 9), (9, 1), (1, 1), (1, 8, 0)} < set(tree)


@settings(max_examples=30)
@given(st.one_of(st.lists(st.integers(0, most), min_size=1, max_size=90) for most in (2, 5)))
def test_lookup_continues_the_longest_latest_matches_that_differ_in_their_next_token(text):
    all_token_ids = torch.tensor(
        [[9, 9, *text], [*text, 9, 9], [*text, *text[:1], 9]], dtype=torch.int32
    )
    ngram_token_ids = torch.zeros(MAX_OWN_MATCHES, 1, 6, dtype=torch.int64)
    match_lens = torch.zeros(MAX_OWN_MATCHES, 1, dtype=torch.int64)
    lookup.triton(
        ngram_token_ids,
        match_lens,
        torch.tensor([1]),
        all_token_ids,
        torch.tensor([len(text)] * 3),
        1000,
    )
    found = [
        (n, end)
        for end in range(len(text))
        for n in range(1, min(end, MAX_MATCH) + 1)
        if text[end - n : end] == text[-n:]
    ]
    for match, copy in zip(
        match_lens.flatten().tolist(), ngram_token_ids[:, 0].tolist(), strict=True
    ):
        size, end = max(found, default=(0, 0))
        assert (match, copy) == (size, (text[end:] * 6)[:6] if size else [-1] * 6)
        found = [(n, other) for n, other in found if text[other] != text[end]]


def test_lookup_alone_branches_where_the_text_has_several_continuations():
    text = [7, 1, 2, 30, 31, 8, 1, 2, 40, 41, 9, 1, 2, 40, 42, 2, 50, 5, 1, 2]
    req_tokens = RequestTokens(
        torch.tensor([text]).int(),
        torch.tensor([len(text)]).int(),
        torch.zeros(1),
        torch.zeros(1).long(),
        1000,
    )
    trees = Trees(1, 15, torch.device(DEVICE))
    trees.branching.fill_(True)
    builder = TreeBuilder(trees, req_tokens, Options(lookup=True, depth=15), 1, INDEPENDENT)
    paths = [()]
    tokens = builder.look_up(torch.tensor([0]))[0].tolist()
    for token, parent in zip(tokens, trees.parents[0].tolist(), strict=True):
        paths.append((*paths[parent], token))
    assert paths[1] == (40,) and {(40, 42, 2), (30, 31, 8), (50, 5)} < set(paths)
    assert (trees.sources == OWN_TEXT).all() and trees.probs[0].diff().max() <= 0


def test_calibration_learns_the_true_rates_and_distrusts_one_request():
    """The draft claims 0.8. It is right half the time on seven requests, never on the eighth."""
    torch.manual_seed(0)
    req_tokens = RequestTokens(
        torch.zeros(8, 600, dtype=torch.int32),
        torch.ones(8, dtype=torch.int32),
        torch.zeros(8),
        torch.zeros(8).long(),
        1000,
    )
    calibration, everyone = CalibrationState.allocate(8, 1, 1, 1, 1, INDEPENDENT), torch.arange(8)
    cond_probs, probs = torch.zeros(8, 1, 1, 1), torch.zeros(8, 1, 1)
    predicted_ids = torch.ones(8, 1, 1, dtype=torch.int64)
    branches = merged([(9, [2])], nodes=1, requests=8)
    for step in range(1, 500):
        update_calibration.reference(
            calibration=calibration,
            draft_idx_mapping=everyone,
            all_token_ids=req_tokens.all_token_ids,
            total_len=req_tokens.total_len,
        )
        calibrate_probs.reference(
            calibrated_probs=cond_probs,
            ngram_probs=probs,
            calibration=calibration,
            draft_idx_mapping=everyone,
            ids=predicted_ids,
            cond_probs=torch.full((8, 1, 1, 1), 0.8),
            branches=branches,
            total_len=req_tokens.total_len,
            temperatures=req_tokens.temperatures,
        )
        draw = torch.rand(8)
        req_tokens.all_token_ids[:, step] = torch.where(
            draw < 0.2, 2, (draw > 0.5) & (everyone < 7)
        )
        req_tokens.total_len.add_(1)
    assert cond_probs[:7].mean() == pytest.approx(0.44, abs=0.04) and cond_probs[7] < 0.1
    assert probs.mean() == pytest.approx(0.2, abs=0.03)


def test_the_shortlist_admits_any_token_of_its_shard():
    head, hidden = torch.randn(3000, 32), torch.randn(2, 32)
    shortlist = Shortlist(head, 3000, 3000, 9000)
    assert len(shortlist.vocab_idx) == 500 and 2999 not in shortlist.vocab_idx
    shortlist.admit(torch.tensor([5, 3001, 5999, 4321, 8000, 10**6]))
    assert {1, 2999, 1321} <= set(shortlist.vocab_idx.tolist()) and len(
        shortlist.vocab_idx.unique()
    ) == 500
    torch.testing.assert_close(
        shortlist.logits(hidden), hidden @ head[shortlist.vocab_idx].T, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("form", [CHAIN, LATTICE])
def test_calibration_learns_each_depths_rate_given_the_tokens_before(form):
    """The draft claims 0.6 throughout. After a miss, its later tokens say nothing."""
    torch.manual_seed(0)
    rates, everyone = torch.tensor([0.5, 0.9, 0.2]), torch.arange(32)
    req_tokens = RequestTokens(
        torch.zeros(32, 400).int(), torch.ones(32).int(), torch.zeros(32), everyone, 1000
    )
    trees = Trees(32, 3, torch.device("cpu"))
    builder = TreeBuilder(trees, req_tokens, Options(tree_nodes=3, depth=3), 1, form)
    drafted = Candidates(torch.ones(32, 3, 1).long(), torch.full((32, 3, 1, 1), 0.6))
    with pytest.MonkeyPatch.context() as patch:
        for op in (update_calibration, calibrate_probs, build_tree):
            patch.setattr(op, "implementation", op.reference)
        for start in range(1, 180, 3):
            builder.build(torch.empty(32, 3).long(), everyone, drafted)
            req_tokens.all_token_ids[:, start : start + 3] = (torch.rand(32, 3) < rates).cumprod(1)
            req_tokens.total_len.add_(3)
    assert trees.probs.mean(0).tolist() == pytest.approx(rates.cumprod(0).tolist(), rel=0.15)
