"""Prefill on one real server and decode on another, joined by NIXL or Mooncake."""

import re

import pytest

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.processes import kill_session
from harness.engine import PLAIN, TREES, dflash, engine, greedy
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair, weak_draft, wrapped_pair
from harness.tiny_models import prompts
from tests.support.answers import count_branches, logprobs
from tests.support.marks import slow
from tests.support.serving import complete, free_port, together
from tests.support.split import Proxy, mooncake_side, nixl_side, prefill, started

pytestmark = pytest.mark.newer_only
TEXTS = [prompts(length, seed=length)[0] for length in (2, 17, 48, 49, 130)]
CONTEXT_ONLY = {"prefill_context_kv_only": True}
NO_VERIFICATION = {"prefill_skip_draft_verification": True}


def deployment(family, method):
    if method == "dflash":
        return tiny_pair(family), dflash(weak_draft(family), TREES)
    pair = wrapped_pair(method, family)
    return pair, pair.with_key(TREES)


def answer_on_one_server(pair, speculative):
    """The outputs, and the draft tokens that each one's steps accepted."""
    with engine(pair.target, speculative, async_scheduling=False) as e:
        outputs, accepted = [], [0]
        for text in TEXTS:
            outputs += e.generate([text], greedy(40))
            accepted.append(e.metric("spec_decode_num_accepted_tokens"))
        assert count_branches(e, outputs)
    return outputs, accepted[1:]


def assert_serves_on_without(prefiller, decoder, pair):
    (text,) = prompts(70, seed=9)
    params = prefill(prefiller, {"prompt": text})
    kill_session(prefiller.process)
    try:
        assert_greedy(pair.text_model, complete(decoder, text, kv_transfer_params=params))
    except CommandError as error:
        assert "refused a request" in str(error)
    assert_greedy(pair.text_model, complete(decoder, text))


@pytest.mark.parametrize(
    ("family", "method", "prefill_keys"),
    [
        ("dense", "dflash", {}),
        ("hybrid", "dflash", CONTEXT_ONLY | NO_VERIFICATION),
        ("mla", "dflash", CONTEXT_ONLY),
        slow("hybrid", "dflash", {}),
        slow("hybrid", "mtp", NO_VERIFICATION),
        slow("hybrid", "dspark", CONTEXT_ONLY),
        slow("dense", "eagle3", {}),
    ],
)
def test_a_split_gives_one_servers_text_and_tokens_per_step(family, method, prefill_keys):
    pair, speculative = deployment(family, method)
    wanted, accepted = answer_on_one_server(pair, speculative)
    sides = (
        nixl_side(pair.target, speculative | prefill_keys, "kv_producer"),
        nixl_side(pair.target, speculative, "kv_consumer", "--no-async-scheduling"),
    )
    with started(*sides) as (prefiller, decoder), Proxy(prefiller, decoder) as proxy:
        assert "has checked trees" in decoder.log and "falls back" not in prefiller.log
        assert ("keeps one recurrent state" in decoder.log) == (family == "hybrid")
        for text, output, count in zip(TEXTS, wanted, accepted, strict=True):
            (answer,) = complete(proxy, text, 40, logprobs=0).outputs
            assert answer.token_ids == list(output.outputs[0].token_ids)
            assert answer.cumulative_logprob == pytest.approx(sum(logprobs(output)), abs=1e-3)
            assert decoder.metrics("spec_decode_num_accepted_tokens_total") == [count]
        (received,) = decoder.metrics("external_prefix_cache_hits_total")
        assert received >= sum(len(text) - 1 for text in TEXTS)
        assert_serves_on_without(prefiller, decoder, pair)


@pytest.mark.parametrize("enforces_hash", [True, slow(False)])
def test_unlike_sides_are_refused_by_name(enforces_hash):
    pair, (text,) = tiny_pair("hybrid"), prompts(70)
    transfer = {
        "kv_load_failure_policy": "recompute",
        "kv_connector_extra_config": {"enforce_handshake_compat": enforces_hash},
    }
    sides = (
        nixl_side(pair.target, dflash(pair.draft), "kv_producer", **transfer),
        nixl_side(pair.target, dflash(pair.draft, TREES), "kv_consumer", **transfer),
    )
    with started(*sides) as (prefiller, decoder), Proxy(prefiller, decoder) as proxy:
        assert_greedy(pair.target, complete(proxy, text))
        named = "with one_state=True, Remote" if enforces_hash else "same one_state|'conv/q' holds"
        assert re.search(named, decoder.log)


@pytest.mark.slow
@pytest.mark.parametrize("is_alike", [True, False])
def test_mooncake_sends_one_state_only_to_its_like(is_alike):
    """It needs `mooncake-transfer-engine-non-cuda`, and the system's libibverbs."""
    pytest.importorskip("mooncake.engine", exc_type=ImportError)
    pair, port, (text,) = tiny_pair("hybrid"), free_port(), prompts(70)
    sides = (
        mooncake_side(
            pair.target, dflash(pair.draft, TREES if is_alike else PLAIN), "kv_producer", port
        ),
        mooncake_side(pair.target, dflash(pair.draft, TREES), "kv_consumer", port),
    )
    sent = {"transfer_id": "one", "do_remote_decode": True}
    received = {"transfer_id": "one", "do_remote_prefill": True, "remote_engine_id": "kv_producer"}
    received["remote_bootstrap_addr"] = f"http://127.0.0.1:{port}"
    with started(*sides) as (prefiller, decoder):
        _, output = together(
            lambda: complete(prefiller, text, 1, kv_transfer_params=sent),
            lambda: complete(decoder, text, kv_transfer_params=received),
        )
        assert_greedy(pair.target, output)
        assert decoder.metrics("external_prefix_cache_hits_total") == [len(text) - 1]
        assert ("Only one side has dflash-plugin's one_state" in decoder.log) != is_alike
        assert ("pulling kv_caches" in decoder.log) != is_alike  # A failure is recomputed.
