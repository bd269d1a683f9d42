"""Sleep, wake and new weights, as a trainer uses them."""

import shutil
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file

from harness import checkpoints
from harness.engine import TREES, dflash, engine, greedy, no_draft
from harness.oracles import assert_greedy
from harness.pairs import mla_draft, tiny_pair, weak_draft, wrapped_pair
from harness.tiny_models import prompts
from tests.support.answers import assert_same, count_branches
from tests.support.graphs import count_steps_off_graphs
from tests.support.marks import slow
from tests.support.sleeping import DESTROYED, bytes_of, use_sleep_stand_in
from tests.support.warm import assert_pass_on_the_interpreter

OPTIONS = TREES | {"history_tokens": 1000, "draft_head": "shortlist"}
TEXTS = prompts(9, 70)


def deployment(family, method):
    if method == "dflash":
        return tiny_pair(family).target, dflash(weak_draft(family), OPTIONS)
    if method == "lookup":
        return tiny_pair(family).target, no_draft(budget="fixed")
    pair = wrapped_pair(method, family)
    return pair.target, pair.with_key(TREES)


def answer(e):
    outputs = e.generate(TEXTS, greedy(24))
    return outputs, [e.proposals(output) for output in outputs]


def assert_answers_as(e, outputs, proposals):
    later, proposed = answer(e)
    assert proposed == proposals
    for output, wanted in zip(later, outputs, strict=True):
        assert_same(output, wanted)


def is_destroyed(tensor):
    return bool((bytes_of(tensor.untyped_storage()) == DESTROYED).all())


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("dense", "dflash"),
        ("hybrid", "dflash"),
        ("hybrid", "mtp"),
        slow("dense", "eagle3"),
        slow("hybrid", "dspark"),
        slow("hybrid", "lookup"),
    ],
)
def test_either_level_keeps_the_text_and_the_proposals(family, method, monkeypatch):
    use_sleep_stand_in(monkeypatch)
    target, speculative = deployment(family, method)
    with engine(target, speculative, enable_sleep_mode=True) as e:
        before, speculator = answer(e), e.runner.speculator
        assert count_branches(e, before[0]) or method == "lookup"
        held = [speculator.trees.parents, e.runner.tree_layers.tree.tree_mask]
        held += [speculator.history.state.token_ids] if speculator.history else []
        held += speculator.model.parameters() if speculator.source else []
        weights = load_file(target / "model.safetensors")
        for level in (1, 2):
            e.llm.sleep(level)
            assert all(map(is_destroyed, held))
            e.llm.wake_up(["weights"])
            assert is_destroyed(e.runner.model.lm_head.weight) == (level == 2)
            if level == 2:
                e.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights.items()})
            e.llm.wake_up()
            e.runner.reset_learnt_state()  # So that the same trees are expected.
            assert_answers_as(e, *before)
        off_graphs = count_steps_off_graphs(e)
        e.generate(TEXTS[:1], greedy(12))
        assert not any(off_graphs)


def test_an_mla_target_and_draft(monkeypatch):
    """The CPU's experts cannot be loaded again, so only the draft's weights are at stake."""
    use_sleep_stand_in(monkeypatch)
    kept = {"enable_sleep_mode": True, "sleep_preserve_parameter_names": ["model.*", "lm_head.*"]}
    with engine(tiny_pair("mla").target, dflash(mla_draft(), TREES), **kept) as e:
        before = answer(e)
        e.llm.sleep(2)
        e.llm.wake_up()
        e.runner.reset_learnt_state()
        assert_answers_as(e, *before)


def test_the_cpu_platform_refuses_new_weights():
    with engine(tiny_pair("dense").target) as e:
        with pytest.raises(ValueError, match="Restart the server with the new weights"):
            e.llm.collective_rpc("reload_weights")
        assert_greedy(tiny_pair("dense").target, *e.generate(TEXTS[:1]))


@pytest.mark.slow
@pytest.mark.newer_only
def test_sleep_on_the_interpreter():
    assert_pass_on_the_interpreter([__file__], "either_level and hybrid-dflash", 1)


@pytest.fixture
def send(monkeypatch):
    """Through vLLM's worker, by a transfer engine whose updates name a file."""
    from vllm.distributed.weight_transfer import base, factory
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    @dataclass
    class Update(base.WeightTransferUpdateInfo):
        path: str

    class FromFile(base.WeightTransferEngine):
        init_info_cls, update_info_cls = base.WeightTransferInitInfo, Update
        init_transfer_engine = shutdown = lambda *_: None

        def start_weight_update(self):
            start_reload(self.model)

        def receive_weights(self, update_info):
            self.model.load_weights(load_file(update_info.path).items())

        def finish_weight_update(self):
            finish_reload(self.model, self.model_config, self.device)

    def send(e, folder, start):
        e.llm.collective_rpc(start)
        e.llm.collective_rpc("update_weights", args=({"path": str(folder / "model.safetensors")},))
        e.llm.collective_rpc("finish_weight_update")
        assert e.llm.reset_prefix_cache()

    monkeypatch.setitem(factory.WeightTransferEngineFactory._registry, "nccl", lambda: FromFile)
    return send


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_after_new_weights_it_proposes_as_a_new_engine_does(family, send, monkeypatch, tmp_path):
    use_sleep_stand_in(monkeypatch)
    monkeypatch.setattr("dflash_plugin.engine.propose.shortlist._LEAST_SIZE", 96)
    target, speculative = deployment(family, "dflash")
    generator = torch.Generator().manual_seed(0)

    def disturbed(folder, name):
        shutil.copytree(folder, tmp_path / name)
        config, tensors = checkpoints.load(folder)
        noisy = {
            k: x * (1 + 0.1 * torch.randn(x.shape, generator=generator)) for k, x in tensors.items()
        }
        return checkpoints.save(
            tmp_path / name, config, {k: x.to(tensors[k].dtype) for k, x in noisy.items()}
        )

    new_target, new_draft = disturbed(target, "target"), disturbed(weak_draft(family), "draft")
    expected = []
    for draft in (weak_draft(family), new_draft):
        with engine(new_target, dflash(draft, OPTIONS)) as e:
            expected.append(answer(e))
    assert expected[0][1] != expected[1][1]
    assert_greedy(new_target, expected[0][0][0])

    arguments = {"enable_sleep_mode": True, "weight_transfer_config": {"backend": "nccl"}}
    with engine(target, speculative, **arguments) as e:
        assert answer(e)[1] != expected[0][1]
        e.llm.sleep(2)
        e.llm.wake_up()
        send(e, new_target, "start_weight_update")
        assert_answers_as(e, *expected[0])
        send(e, new_draft, "start_draft_weight_update")
        assert_answers_as(e, *expected[1])
