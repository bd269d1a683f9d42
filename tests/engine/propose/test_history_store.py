"""The history and its search, with no engine."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_kernels.checks import tensors_of
from dflash_kernels.matches.history import (
    CONTEXT,
    MATCHES_PER_SIZE,
    NGRAM_SIZES,
    NUM_MATCHES,
    HistoryState,
)
from dflash_kernels.matches.lookup import MAX_MATCH
from dflash_kernels.matches.search_history import search_history
from dflash_plugin.engine.scheduler.history import Answer
from dflash_plugin.options.history import check_history_fits, count_history_bytes
from harness.lookup import LookupTrees, use_this_devices_kernels

pytestmark = pytest.mark.newer_only
NODES = 5


@pytest.fixture(autouse=True)
def compiled():
    use_this_devices_kernels()


def search(lookup, text):
    lookup.text[0, : len(text)] = torch.tensor(text)
    token_ids = lookup.idx_mapping.new_empty(NUM_MATCHES, 1, NODES)
    search_history.triton(
        ngram_token_ids=token_ids,
        match_lens=(match_lens := token_ids.new_empty(NUM_MATCHES, 1)),
        history=lookup.history.state,
        draft_idx_mapping=lookup.idx_mapping,
        all_token_ids=lookup.text,
        total_len=lookup.total_len.fill_(len(text)),
    )
    found = zip(match_lens[:, 0].tolist(), token_ids[:, 0].tolist(), strict=True)
    return [(size, [token for token in tokens if token >= 0]) for size, tokens in found if size]


def brute_force(answers, text):
    places = [
        (
            answer.prompt_end + answer.token_ids[:step],
            answer.token_ids[step:][:NODES],
            (number, step),
        )
        for number, answer in enumerate(answers)
        for step in range(len(answer.token_ids))
    ]
    found = {}
    for size in NGRAM_SIZES:
        newest_first = [each for each in places[::-1] if each[0][-size:] == text[-size:]]
        for before, after, place in newest_first[:MATCHES_PER_SIZE]:
            lengths = range(min(len(before), len(text), MAX_MATCH) + 1)
            longest = max(n for n in lengths if before[len(before) - n :] == text[len(text) - n :])
            found.setdefault(place, (longest, after))
    return list(found.values())


TOKENS = st.lists(st.integers(0, 2), min_size=1, max_size=40)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([7, 2**61]), TOKENS, TOKENS), max_size=6), TOKENS)
def test_it_finds_the_newest_matches_of_its_own_scope(written, text):
    lookup = LookupTrees(200, NODES, 1000)
    answers = [
        (scope, Answer.of(prompt + answer, len(prompt))) for scope, prompt, answer in written
    ]
    lookup.history.write(answers[:2])
    lookup.history.write(answers[2:])
    lookup.use_scope(7)
    own = [answer for scope, answer in answers if scope == 7]
    for each in (text, *(prompt + answer[:-1] for _, prompt, answer in written[-1:])):
        assert search(lookup, each) == brute_force(own, each)


@pytest.mark.parametrize("at_once", [1, 3, 20])
def test_the_oldest_answers_go_first(at_once):
    lookup = LookupTrees(50, NODES, 5 * (30 + CONTEXT + 1) + 9)
    answers = [Answer([1000 + n], list(range(30 * n, 30 * n + 30))) for n in range(20)]
    for first in range(0, 20, at_once):
        lookup.history.write([(lookup.scope, each) for each in answers[first : first + at_once]])
    found = [search(lookup, answer.prompt_end) for answer in answers]
    assert found == [[]] * 15 + [[(1, answer.token_ids[:NODES])] for answer in answers[15:]]


def test_of_an_answer_longer_than_the_history_the_end_is_kept():
    lookup = LookupTrees(50, NODES, 100)
    lookup.history.write([(lookup.scope, Answer([], list(range(999))))])
    assert search(lookup, [996, 997]) == [(2, [998])] and not search(lookup, [800])


def test_another_scopes_answers_change_no_match_while_there_is_room():
    """They have the same tokens, and fill most of the history."""
    draw = random.Random(0)
    own, others = ([[draw.randrange(40) for _ in range(300)] for _ in range(n)] for n in (3, 24))
    alone, shared = (LookupTrees(300, NODES, 10_000) for _ in range(2))
    for lookup in (alone, shared):
        lookup.history.write([(lookup.scope, Answer([], each)) for each in own])
    shared.history.write([(5 + n % 3, Answer([], each)) for n, each in enumerate(own + others)])
    for text in (each[:end] for each in (own[0], others[0]) for end in range(1, 300, 19)):
        assert search(shared, text) == search(alone, text) != []


@pytest.mark.parametrize("tokens", [1, 1000, 10**6, 10**9])
def test_the_stated_memory_is_what_it_takes(tokens):
    with torch.device("meta"):
        state = HistoryState.allocate(tokens, 4)
    taken = sum(tensor.nbytes for _, tensor in tensors_of(state._asdict()))
    assert taken <= count_history_bytes(tokens) < taken + (2 << 20)


@pytest.mark.parametrize("room", [2 << 20, 10**9])
def test_the_most_that_a_refusal_names_does_fit(room):
    with pytest.raises(ValueError, match=r"history_tokens is 1000000000, .* 55\.88 GiB") as refusal:
        check_history_fits(10**9, room)
    most = int(str(refusal.value).split()[-3])
    assert 0.98 * room < count_history_bytes(most) <= room
