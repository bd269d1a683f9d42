"""Trees and one state beside a KV connector."""

import pytest

from dflash_plugin.options.connectors import KNOWN_CONNECTORS
from harness.engine import PLAIN, TREES, configure, dflash, engine, greedy, vllm_log
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair, weak_draft, wrapped_pair
from harness.tiny_models import DEPTH, prompts
from tests.support.answers import assert_same, count_branches
from tests.support.gpu_emulation import emulate_gpu
from tests.support.graphs import use_graph_stand_in
from tests.support.marks import slow
from tests.support.offloading import use_host_copies
from tests.support.warm import assert_pass_on_the_interpreter

IDLE = {"kv_connector": "IdleConnector", "kv_connector_module_path": "tests.support.connector"}
OFFLOADING = {
    "kv_connector": "OffloadingConnector",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 16 << 20, "offload_prompt_only": False},
}
# By default, an engine that speculates offloads only its prompts' states.
EVERY_STATE = {"enable_prefix_caching": True, "prefix_cache_retention_interval": None}
NIXL = {"kv_connector": "NixlConnector"}


def both(connector):
    return {"kv_transfer_config": connector | {"kv_role": "kv_both"}}


def multi(*connectors):
    inner = [each | {"kv_role": "kv_both"} for each in connectors]
    return {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": inner}}


def test_vllm_has_each_known_connector():
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    newer = {"MooncakePullConnector", "PrefillBenchConnector"}
    assert KNOWN_CONNECTORS - KVConnectorFactory._registry.keys() <= newer


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (both(NIXL), None),
        (both({"kv_connector": "MooncakeConnector"}), None),
        (both({"kv_connector": "MooncakeStoreConnector"}), None),
        (both({"kv_connector": "SimpleCPUOffloadConnector"}), None),
        (both(multi(NIXL, multi(OFFLOADING))), None),
        ({"kv_offloading_size": 1}, None),
        (both(IDLE), "tests.support.connector.IdleConnector is unknown"),
        (both(multi(NIXL, IDLE)), "IdleConnector is unknown"),
    ],
)
def test_a_hybrid_keeps_one_state_beside_known_connectors(arguments, cause):
    pair = tiny_pair("hybrid")
    with vllm_log() as log:
        spec = configure(pair, dflash(pair.draft, TREES), **arguments).speculative_config
    assert spec.speculator_options["one_state"] == (cause is None)
    assert spec.num_speculative_tokens == (DEPTH if cause else TREES["tree_nodes"])
    assert [cause in line for line in log if "one_state off" in line] == ([True] if cause else [])


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_lmcache_allows_trees_except_on_recurrent_layers(family):
    from dflash_plugin.engine.config.fallback import reason_for_vllm_layers

    pair = tiny_pair(family)
    config = configure(pair, dflash(pair.draft, TREES))
    config.cache_config.kv_offloading_size, config.cache_config.kv_offloading_backend = 1, "lmcache"
    assert ("LMCacheMPConnector" in (reason_for_vllm_layers(config) or "")) == (family == "hybrid")


def test_an_unknown_connector_keeps_chains():
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(weak_draft("dense"), TREES), **both(IDLE)) as e:
        outputs = e.generate(prompts(9, 40))
        assert e.said("not trees, because the KV connector tests.support.connector.IdleConnector")
        assert not count_branches(e, outputs)
    assert_greedy(pair.target, outputs[0])


def converse(e, openers, turns, tokens):
    """The conversations take turns. Each turn is sent with all that came before it."""
    texts, outputs = list(openers), []
    for turn in range(turns):
        for index, text in enumerate(texts):
            outputs += e.generate([text], greedy(tokens))
            texts[index] = [*text, *outputs[-1].outputs[0].token_ids, *prompts(3, seed=turn)[0]]
        for seed in range(5):  # These evict them from the device.
            e.generate(prompts(240, seed=10 * turn + seed + 10), greedy(1))
    return outputs


@pytest.mark.parametrize(
    ("method", "path", "connector"),
    [
        ("dflash", "cpu", OFFLOADING),
        ("dflash", "gpu", multi(OFFLOADING)),
        slow("mtp", "gpu", OFFLOADING),
    ],
    ids=["cpu", "gpu", "mtp"],
)
def test_a_conversation_comes_back_from_the_offload_store(method, path, connector, monkeypatch):
    pair, speculative = tiny_pair("hybrid"), dflash(weak_draft("hybrid"), TREES)
    if method == "mtp":
        speculative = (pair := wrapped_pair("mtp", "hybrid")).with_key(TREES)
    openers, sizes = prompts(82, 20), {"turns": 3, "tokens": 50}
    use_host_copies(monkeypatch)
    with engine(pair.target, enable_prefix_caching=False) as plain:
        wanted = converse(plain, openers, **sizes)
    if path == "gpu":
        emulate_gpu(monkeypatch)
        use_graph_stand_in(monkeypatch)
    with engine(
        pair.target, speculative, num_gpu_blocks_override=40, **both(connector), **EVERY_STATE
    ) as e:
        outputs = converse(e, openers, **sizes)
        assert e.said("keeps one recurrent state") and count_branches(e, outputs)
        assert e.metric("external_prefix_cache_hits") and not e.metric("prefix_cache_hits")
    for output, expected in zip(outputs, wanted, strict=True):
        assert_same(output, expected)
    # Some of what came back was written by a tree's commit, and not by a prompt's pass.
    pairs = zip(outputs, outputs[len(openers) :], strict=False)
    assert any(later.num_cached_tokens > len(first.prompt_token_ids) for first, later in pairs)


def test_a_state_that_a_tree_has_left_comes_back(monkeypatch):
    """It is short enough for the interpreter."""
    use_host_copies(monkeypatch)
    emulate_gpu(monkeypatch)
    pair, (prompt,) = tiny_pair("hybrid"), prompts(56)
    speculative = dflash(pair.draft, TREES | {"tree_nodes": 5})
    with engine(pair.target, speculative, **both(OFFLOADING), **EVERY_STATE) as e:
        (first,) = e.generate([prompt], greedy(12))
        while e.core.scheduler.has_requests():  # Its stores are still under way.
            e.core.step_fn()
        assert e.llm.reset_prefix_cache()
        text = [*first.prompt_token_ids, *first.outputs[0].token_ids]
        (second,) = e.generate([text], greedy(2))
        assert second.num_cached_tokens == 64 and max(e.step_lengths(first)) > 1
    assert_greedy(pair.target, second)


@pytest.mark.slow
@pytest.mark.newer_only
def test_offloading_on_the_interpreter():
    assert_pass_on_the_interpreter([__file__], "a_tree_has_left", 1)


def test_a_decode_sides_shortlist_has_the_prompt_that_it_never_read(monkeypatch):
    monkeypatch.setattr("dflash_plugin.engine.propose.shortlist._LEAST_SIZE", 16)
    pair, texts = tiny_pair("dense"), prompts(60)

    def listed_after(prompt, **arguments):
        options = TREES | {"draft_head": "shortlist"}
        with engine(pair.target, dflash(pair.draft, options), **arguments) as e:
            e.generate([prompt], greedy(1))
            return set(e.runner.speculator.source.selector.head.shortlist.vocab_idx.tolist())

    received = both({"kv_connector": "DecodeBenchConnector"})  # It claims to have any prompt.
    assert listed_after(texts[0], **received) == listed_after(texts[0]) != set(range(21))
    salted = {"prompt_token_ids": texts[0], "cache_salt": "private"}
    assert listed_after(salted, **received) == set(range(21))


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_prefill_side_only_stores_the_drafts_context(family, monkeypatch):
    emulate_gpu(monkeypatch)
    use_graph_stand_in(monkeypatch)
    pair, sent = tiny_pair(family), {"kv_connector": "DecodeBenchConnector"}
    speculative = dflash(pair.draft, {"preset": "full"}, prefill_context_kv_only=True)
    with engine(pair.target, speculative, **both(sent)) as e:
        speculator = e.runner.speculator
        assert speculator.options.one_state == (family == "hybrid")
        assert e.said("has freed 0.3 MiB") and speculator.builder is None
        assert not speculator.draft_graphs.graphs
        (output,) = e.generate(prompts(1), greedy(12))
        assert set(e.widths(output)) == {0}
    assert_greedy(pair.text_model, output)


def with_and_without_one_state(connector):
    pair = tiny_pair("hybrid")
    return [configure(pair, dflash(pair.draft, x), **both(connector)) for x in (TREES, PLAIN)]


def test_a_mooncake_store_keeps_the_layouts_apart():
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import worker

    store = {"kv_connector": "MooncakeStoreConnector"}
    configs = with_and_without_one_state(
        store | {"kv_connector_extra_config": {"cache_prefix": "a"}}
    )
    assert list(map(worker._resolve_cache_prefix, configs)) == ["a@one_state", "a"]


def test_an_offload_tier_keeps_the_layouts_apart(monkeypatch):
    from vllm.distributed.kv_transfer.kv_connector.v1 import offloading_connector

    use_host_copies(monkeypatch)
    pair, names = tiny_pair("hybrid"), []
    for options in (TREES, PLAIN):
        with engine(pair.target, dflash(pair.draft, options), **both(OFFLOADING)) as e:
            configs = e.core.vllm_config, e.runner.kv_cache_config
            names.append(offloading_connector.build_offloading_config(*configs).model.name)
    assert names == [f"{pair.target}@one_state", str(pair.target)]
