"""Lookup in earlier answers, on the real engine."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from dflash_kernels import checks
from dflash_kernels.matches.branches import DRAFT, HISTORY
from harness.engine import TREES, configure, dflash, engine, greedy, no_draft
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair, weak_draft, wrapped_pair
from harness.tiny_models import load_target, prompts
from tests.support.answers import ERRATIC, assert_same
from tests.support.gpu_emulation import HOST_TENSORS, HostWaits, emulate_gpu
from tests.support.graphs import count_steps_off_graphs, use_graph_stand_in
from tests.support.marks import slow

KEPT = {"history_tokens": 5000}
ALONE = no_draft(11, budget="fixed", **KEPT)
PROMPT, OTHER = prompts(20, 33)


@pytest.fixture(autouse=True)
def a_shortlist_shorter_than_the_tiny_vocabulary(monkeypatch):
    monkeypatch.setattr("dflash_plugin.engine.propose.shortlist._LEAST_SIZE", 64)


def random_answer(seed=1, tokens=48, **more):
    return greedy(tokens, seed=seed, **ERRATIC, **more)


def ask(e, params=None, salt=None, **more):
    prompt = {"prompt_token_ids": PROMPT} | ({"cache_salt": salt} if salt else {})
    return e.generate([prompt], params or random_answer(), **more)[0]


def is_remembered(e, *args, **more):
    rate = e.tokens_per_step([ask(e, *args, **more)])
    assert rate > 7 or rate < 1.5
    return rate > 7


def with_history(method, family):
    if method == "no draft":
        return tiny_pair(family).target, ALONE
    if method == "dflash":
        return tiny_pair(family).target, dflash(tiny_pair(family).draft, TREES | KEPT)
    return (pair := wrapped_pair(method, family)).target, pair.with_key(TREES | KEPT)


@pytest.mark.parametrize(
    ("method", "family"),
    [
        ("no draft", "dense"),
        ("dflash", "hybrid"),
        ("mtp", "mla"),
        *(slow(method, "dense") for method in ("eagle3", "dspark", "draft_model")),
    ],
)
def test_a_repeated_answer_is_proposed_on_graphs_and_its_text_is_plain_decodings(
    method, family, monkeypatch
):
    target, speculative = with_history(method, family)
    params = [random_answer(1), random_answer(2)]
    with engine(target) as e:
        expected = e.generate([PROMPT, OTHER], params)
    emulate_gpu(monkeypatch)
    use_graph_stand_in(monkeypatch)
    with engine(target, speculative) as e:
        assert e.said("keeps 5000 tokens of finished answers, in 1.3 MiB on each rank")
        off_graphs = count_steps_off_graphs(e)
        first = e.generate([PROMPT, OTHER], params)
        assert e.tokens_per_step(first) < 2.5 and not e.own_metric("accepted_history_tokens")
        again = e.generate([PROMPT, OTHER], params)
        assert e.tokens_per_step(again) > 5 and not off_graphs
        assert e.own_metric("accepted_history_tokens") > 70
        for output, wanted in zip(first + again, expected * 2, strict=True):
            assert_same(output, wanted)


def test_the_gpus_kernels_put_two_earlier_answers_and_the_draft_in_one_tree(monkeypatch):
    emulate_gpu(monkeypatch)
    pair, known = tiny_pair("dense"), PROMPT[:8]
    with engine(pair.target, dflash(weak_draft("dense"), TREES | KEPT), enforce_eager=True) as e:
        for op in (*checks.HISTORY_OPS, *checks.TREE_OPS, checks.walk_tree):
            monkeypatch.setattr(op, "implementation", op.triton)
        for second in (71, 72):
            forced = {"logit_bias": {70: 99.0, second: 60.0}, "repetition_penalty": 99.0}
            (earlier,) = e.generate([known], greedy(2, **forced))
            assert list(earlier.outputs[0].token_ids) == [70, second]
        sources = []

        def build_and_note(**arguments):
            checks.build_tree.triton(**arguments)
            sources.extend(arguments["sources"][arguments["draft_idx_mapping"]].tolist())

        monkeypatch.setattr(checks.build_tree, "implementation", build_and_note)
        (output,) = e.generate([known], greedy(3, allowed_token_ids=[70]))
        tree = e.trees(output)[len(known)]
        nodes = set(zip(tree.tokens, tree.parents, sources[0], strict=True))
        assert {(71, 0, HISTORY), (72, 0, HISTORY)} < nodes
        assert DRAFT in {source for _, row, source in nodes if row == 0}

        first, again = (ask(e, random_answer(tokens=16)) for _ in range(2))
        assert_same(again, first)
        assert e.tokens_per_step([again]) >= 5


def test_no_step_waits_for_the_device(monkeypatch):
    emulate_gpu(monkeypatch)
    pair = tiny_pair("dense")
    options = TREES | KEPT | {"draft_head": "shortlist"}
    with engine(pair.target, dflash(pair.draft, options), enforce_eager=True) as e:
        del e.runner.speculator.propose  # The test's own record reads every proposal.
        with HostWaits() as waits:
            for salt in ("a", "a", None):
                ask(e, random_answer(extra_args={"dflash_prediction": [1, 2, 3]}), salt)
            e.llm.reset_prefix_cache()
            ask(e)
        assert e.own_metric("accepted_history_tokens")
    assert waits.functions <= HOST_TENSORS


def save_adapter(folder, target):
    """It changes nothing, so that every adapter's answer is the same."""
    layer = load_target(target).model.layers[0].self_attn.o_proj
    name = "base_model.model.model.layers.0.self_attn.o_proj"
    weights = {
        f"{name}.lora_A.weight": torch.zeros(8, layer.in_features),
        f"{name}.lora_B.weight": torch.zeros(layer.out_features, 8),
    }
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("has_draft", [False, True])
def test_proposals_do_not_depend_on_another_salts_or_adapters_requests(
    has_draft, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "dflash_plugin.engine.propose.tree_builder.update_calibration", lambda **_: None
    )
    pair = tiny_pair("dense")
    save_adapter(tmp_path, pair.target)
    one, two = (LoRARequest(name, n, str(tmp_path)) for n, name in enumerate(("one", "two"), 1))
    scopes = [
        {"salt": "a"},
        {"salt": "b"},
        {"lora_request": one},
        {"lora_request": two},
        {"salt": "a", "lora_request": one},
        {},
    ]
    options = TREES | KEPT | {"draft_head": "shortlist"}
    speculative = dflash(pair.draft, options) if has_draft else ALONE
    with engine(pair.target, speculative, enable_lora=True, max_num_batched_tokens=64) as e:
        first, *later = (ask(e, random_answer(tokens=24), **scope) for scope in scopes)
        for output in later[:-1] if has_draft else later:  # The last feeds the shortlist.
            assert_same(output, first)
            assert e.proposals(output) == e.proposals(first)
        assert all(is_remembered(e, random_answer(tokens=24), **scope) for scope in scopes)


def test_only_public_requests_feed_the_shortlist_even_with_no_history():
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, TREES | {"draft_head": "shortlist"})) as e:
        shortlist = e.runner.speculator.source.selector.head.shortlist
        before = set(shortlist.vocab_idx.tolist())
        unlisted = sorted(set(range(e.runner.vocab_size)) - before)
        secret, public = unlisted[:10], unlisted[10:20]
        batch = [{"prompt_token_ids": secret, "cache_salt": "a"}, public]
        e.generate(batch, greedy(5, allowed_token_ids=[3]))
        e.generate([secret], greedy(5, allowed_token_ids=[3], extra_args={"dflash": 0}))
        assert set(shortlist.vocab_idx.tolist()) - before == set(public)


@pytest.mark.parametrize("options", [{"lookup": True}, {"preset": "full"}])
def test_no_preset_remembers(options):
    with engine(tiny_pair("dense").target, no_draft(11, budget="fixed", **options)) as e:
        assert not is_remembered(e) and not is_remembered(e)
        assert e.runner.speculator.history is None


def test_what_empties_it_and_what_it_never_keeps():
    with engine(tiny_pair("dense").target, ALONE) as e:
        assert not is_remembered(e) and is_remembered(e)
        for empty in (
            e.llm.reset_prefix_cache,
            lambda: e.llm.collective_rpc("reset_history"),
            e.runner.on_target_weights_replaced,
        ):
            empty()
            assert not is_remembered(e) and is_remembered(e)

        ask(e, random_answer(2, extra_args={"dflash": 0}))
        assert not is_remembered(e, random_answer(2))

        core = e.llm.llm_engine  # An answer that was begun before the reset.
        core.add_request("running", {"prompt_token_ids": PROMPT}, random_answer(3))
        core.step(), core.step(), core.step()
        e.llm.reset_prefix_cache(reset_running_requests=True)
        while core.has_unfinished_requests():
            core.step()
        assert not is_remembered(e, random_answer(3))


def test_it_keeps_an_answer_up_to_its_stop_and_of_the_prompt_only_the_end():
    with engine(tiny_pair("dense").target, ALONE) as e:
        whole = list(ask(e).outputs[0].token_ids)
        stop = next(place for place in range(20, 48) if whole[place] not in whole[:place])
        ask(e, random_answer(stop_token_ids=[whole[stop]]))  # Inside an accepted run.
        ask(e, greedy(1, extra_args={"dflash": 0}))
        state = e.runner.speculator.history.state
        kept = state.token_ids[slice(*state.newest.tolist())].tolist()
    assert kept == [-1, *PROMPT[-16:], *whole[: stop + 1]]


def test_preempted_requests_are_kept_once_and_whole():
    pair, texts = tiny_pair("dense"), prompts(30, 31, 32, 33)
    with engine(pair.target, ALONE, num_gpu_blocks_override=20, max_model_len=200) as e:
        outputs = e.generate(texts, greedy(90))
        assert e.metric("num_preemptions")
        ask(e, greedy(1, extra_args={"dflash": 0}))
        assert e.runner.speculator.history.state.newest[1] == 4 * (17 + 90)
    for output in outputs:
        assert_greedy(pair.target, output)


def test_a_gpus_worker_takes_it_from_the_kv_cache_or_names_the_most_that_fits(monkeypatch):
    from vllm.v1.worker.gpu_worker import Worker

    from dflash_plugin.engine.runner.worker import TreeWorker
    from dflash_plugin.options.history import count_history_bytes

    def profiled(worker):
        worker.total_consumed, worker.available_kv_cache_memory_bytes = 0, 9 << 20
        return 9 << 20

    def start(tokens):
        speculative = no_draft(history_tokens=tokens)
        return engine(tiny_pair("dense").target, speculative, kv_cache_memory_bytes=None)

    emulate_gpu(monkeypatch)
    monkeypatch.setattr(Worker, "determine_available_memory", profiled)
    monkeypatch.setattr(
        "dflash_plugin.cpu.gpu_emulation.GpuEmulationWorker.determine_available_memory",
        TreeWorker.determine_available_memory,
    )
    with pytest.raises(ValueError, match="history_tokens is 1000000, ") as refusal, start(10**6):
        pass
    most = int(re.search(r"Set it to (\d+) or less", str(refusal.value))[1])
    with start(most) as e:
        taken = sum(cache.nbytes for cache in e.runner.kv_caches) + count_history_bytes(most)
        assert 0.98 * (9 << 20) < taken <= 9 << 20
        assert_greedy(tiny_pair("dense").target, ask(e, greedy()))
    with pytest.raises(ValueError, match="or less"), start(int(1.03 * most)):
        pass


def test_the_option_turns_lookup_on_and_bad_values_are_named():
    pair = tiny_pair("dense")
    for speculative in (
        dflash(pair.draft, KEPT | {"preset": "plain"}),
        no_draft(lookup=None, **KEPT),
    ):
        assert configure(pair, speculative).speculative_config.speculator_options["lookup"]
    for options, cause in (
        (KEPT | {"lookup": False}, "history_tokens is 5000, but lookup is false"),
        ({"history_tokens": "1M"}, "history_tokens is '1M'; it must be a whole number from 0"),
        ({"history_tokens": -1}, "history_tokens is -1"),
    ):
        with pytest.raises(ValueError, match=cause):
            configure(pair, dflash(pair.draft, options))
