"""A recurrent state holds its request's text and nothing else, however that comes and stops."""

import random

import pytest

from harness.engine import PLAIN, TREES, dflash, engine, greedy, no_draft
from harness.pairs import tiny_pair
from harness.tiny_models import FIRST_WORD, WORDS, prompts
from tests.support.clocks import price_steps
from tests.support.gpu_emulation import emulate_gpu
from tests.support.graphs import use_graph_stand_in
from tests.support.marks import slow
from tests.support.traffic import Traffic, assert_as_plain_decoding

SYSTEMS = {"plain": PLAIN, "trees": TREES, "full": {"preset": "full"}, "no draft": None}
FEW_BLOCKS = {"plain": 40, "trees": 28, "full": 28, "no draft": 24}  # So that some are preempted.


@pytest.fixture
def serve(monkeypatch):
    """Runs `drive` on the GPU's path, and compares each turn with plain decoding's."""

    def run(system, drive, **arguments):
        pair = tiny_pair("hybrid")
        speculative = dflash(pair.draft, SYSTEMS[system]) if SYSTEMS[system] else no_draft()
        with monkeypatch.context() as patch:
            emulate_gpu(patch)
            use_graph_stand_in(patch)
            price_steps(patch, free_rows=40, row=0.1, draft=0.1)
            with engine(pair.target, speculative, **arguments) as e:
                drive(traffic := Traffic(e))
                traffic.finish_turns()
        with engine(pair.target, enable_prefix_caching=False, max_num_seqs=16) as plain:
            assert_as_plain_decoding(plain, traffic.turns)
        return traffic.turns

    return run


@pytest.mark.parametrize("system", ["plain", "trees"])
def test_a_prompt_of_one_token_joins_a_decoding_batch(system, serve):
    def drive(traffic):
        traffic.send("long", prompts(9)[0], greedy(200))
        for word in range(8):
            for _ in range(4):
                traffic.step()
            traffic.send(str(word), [FIRST_WORD + word], greedy(8))

    serve(system, drive)


@pytest.mark.parametrize("system", ["plain", "full"])
@pytest.mark.parametrize(("caches", "is_async"), [(True, True), (False, False)])
def test_a_turn_that_stops_inside_an_accepted_run_is_read_on_from_there(
    system, caches, is_async, serve
):
    def drive(traffic):
        for turn, texts in enumerate(prompts(7, 1, 12, seed=seed) for seed in range(4)):
            for session, text in enumerate(texts):
                traffic.send(str(session), text, greedy(7 + turn + session), resumable=True)
            traffic.finish_turns()

    serve(system, drive, enable_prefix_caching=caches, async_scheduling=is_async)


def test_turns_of_one_token_keep_their_state(serve):
    """So a stream of small inputs is not read again for each."""

    def drive(traffic):
        for text in prompts(5, 1, 3, 1, 1, 8):
            traffic.send("session", text, greedy(1), resumable=True)
            traffic.finish_turns()
            kept = traffic.scheduler.requests["session"].num_computed_tokens
            assert kept == len(traffic.latest["session"].text)

    serve("trees", drive, enable_prefix_caching=False)


def draw_params(rng):
    more = {"temperature": 1.0, "seed": rng.randrange(99)} if rng.random() < 0.5 else {}
    if rng.random() < 0.4:
        more["stop_token_ids"] = rng.sample(range(FIRST_WORD, FIRST_WORD + WORDS), 3)
    if rng.random() < 0.15:
        more["extra_args"] = {"dflash": 0}
    return greedy(rng.choice([1, 2, 5, 11, 24, 40]), **more)


def draw_text(rng, traffic):
    if traffic.turns and rng.random() < 0.3:  # The prefix cache may hold its states.
        earlier = rng.choice(traffic.turns)
        return [*earlier.text, *earlier.tokens][: rng.choice([17, 33, 65, 66, 129])]
    return prompts(rng.choice([1, 1, 2, 5, 12, 16, 17, 32, 60]), seed=rng.randrange(999))[0]


@pytest.mark.parametrize("system", SYSTEMS)
@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_random_traffic_gets_plain_decodings_tokens_and_logprobs(system, seed, serve):
    rng, sessions, preempted = random.Random(seed), set(), set()

    def continue_or_close(traffic, name):
        turn = traffic.latest[name]
        if len(turn.text) + len(turn.tokens) > 150 or rng.random() < 0.2:
            sessions.remove(name)
            return traffic.abort(name)
        text = prompts(rng.choice([1, 1, 3, 20]), seed=rng.randrange(999))[0]
        traffic.send(name, text, draw_params(rng), resumable=True)

    def drive(traffic):
        for step in range(800):
            if step >= 160 and preempted:  # When that comes depends on the tiny model's weights.
                break
            running = [name for name, turn in traffic.latest.items() if not turn.is_over]
            if len({*running, *sessions}) < 5 and rng.random() < 0.4:
                # Late in the run, open sessions would keep the reset below from ever coming.
                if is_session := step < 160 and len(sessions) < 2 and rng.random() < 0.4:
                    sessions.add(str(step))
                traffic.send(str(step), draw_text(rng, traffic), draw_params(rng), is_session)
            for name in sorted(sessions):
                if traffic.latest[name].is_over and rng.random() < 0.5:
                    continue_or_close(traffic, name)
            if running and rng.random() < 0.04:
                sessions.discard(name := rng.choice(running))
                traffic.abort(name)
            if step % 40 == 39 and not sessions:  # It preempts all that run.
                traffic.scheduler.reset_prefix_cache(reset_running_requests=True)
            traffic.step()
            preempted.update(k for k, x in traffic.scheduler.requests.items() if x.num_preemptions)
        for name in sessions:
            traffic.abort(name)

    arguments = {"enable_prefix_caching": seed % 3 != 2, "async_scheduling": seed % 2 == 0}
    turns = serve(
        system,
        drive,
        max_num_batched_tokens=64,
        num_gpu_blocks_override=FEW_BLOCKS[system],
        **arguments,
    )
    assert len(turns) > 25 and preempted


@pytest.mark.parametrize("options", [PLAIN, TREES], ids=["plain", "trees"])
def test_a_long_prompt_ends_in_the_smallest_cache_that_vllm_accepts(options):
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    pair = tiny_pair("hybrid")
    with engine(pair.target, dflash(pair.draft, options)) as e:
        cache = e.core.scheduler.kv_cache_config
        needed = cache.num_blocks / get_max_concurrency_for_kv_cache_config(
            e.core.vllm_config, cache
        )
    with engine(
        pair.target, dflash(pair.draft, options), num_gpu_blocks_override=round(needed) + 1
    ) as e:
        traffic = Traffic(e)
        for length in (230, 250, 200, 129):
            traffic.send(str(length), prompts(length, seed=length)[0], greedy(256 - length))
            traffic.finish_turns()
    with engine(pair.target) as plain:
        assert_as_plain_decoding(plain, traffic.turns)
