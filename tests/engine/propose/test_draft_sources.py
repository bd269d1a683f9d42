"""Where a draft's weights and cache come from: quantized files, other hubs, updates, connectors."""

import itertools
import shutil
import sys
from dataclasses import replace
from fnmatch import fnmatch
from unittest import mock

import pytest
import torch

from dflash_plugin.checkpoint.spec import DFlash2, Layer, MLASizes
from harness import checkpoints
from harness.checkpoints import random_tensors
from harness.engine import TREES, configure, dflash, engine, greedy, no_draft, vllm_log
from harness.oracles import TorchOracle, assert_greedy, assert_proposals
from harness.pairs import tiny_pair
from harness.tiny_models import DRAFT, VOCAB, prompts
from tests.support.graphs import use_graph_stand_in

SECOND = replace(DRAFT, dflash2=DFlash2(2, 16, 16, 8))


def assert_drafts_as(oracle, e, texts=None):
    for output in e.generate(texts or prompts(5, 21), greedy(14)):
        assert_greedy(oracle.target_folder, output)
        assert_proposals(oracle, output, e.proposals(output))


def test_a_dflash2_draft_in_w4a16_drafts_as_its_rounded_copy(tmp_path, monkeypatch):
    from tests.support.quantized import W4A16, as_w4a16, use_unpacking_kernel

    use_unpacking_kernel(monkeypatch)
    target, (stored, restored) = tiny_pair("dense").target, as_w4a16(random_tensors(SECOND))
    assert "layers.0.mlp_conv.kernel_projection.weight_packed" in stored
    draft = checkpoints.save(tmp_path, SECOND.to_config() | {"quantization_config": W4A16}, stored)
    with engine(target, dflash(draft), enforce_eager=True) as e:
        assert_drafts_as(TorchOracle(target, draft, SECOND, restored), e)


def test_jetspecs_causal_head_makes_the_block_causal(tmp_path):
    target, config = tiny_pair("dense").target, DRAFT.to_config()
    del config["is_causal"]
    config["dflash_config"]["causal_head"] = True
    draft = checkpoints.save(tmp_path, config, random_tensors(DRAFT))
    with engine(target, dflash(draft)) as e:
        assert not e.said("are ignored")
        assert_drafts_as(
            TorchOracle(target, draft, replace(DRAFT, layers=(Layer(None, True),) * 2)), e
        )


def addresses_in(draft):
    held = {
        f"{path}.{name}": value
        for path, module in draft.named_modules()
        for name, value in (vars(module) | module._parameters | module._buffers).items()
    }
    on_device = {name: x for name, x in held.items() if not name.endswith("_cpu")}
    return {name: x.data_ptr() for name, x in on_device.items() if isinstance(x, torch.Tensor)}


def update(e, tensors, bucket_size):
    """As vLLM's transfer engines do."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.reload import finish_reload, start_reload

    draft, config, items = e.runner.get_draft_model(), e.core.vllm_config, sorted(tensors.items())
    with set_current_vllm_config(config), torch.no_grad():
        start_reload(draft)
        for first in range(0, len(items), bucket_size):
            draft.load_weights(items[first : first + bucket_size])
        finish_reload(draft, config.speculative_config.draft_model_config, draft.device)


@pytest.fixture
def reloadable(monkeypatch):
    """The CPU's packed layers cannot be reloaded. Its graphs keep addresses, as a GPU's do."""
    use_graph_stand_in(monkeypatch)
    monkeypatch.setattr("dflash_plugin.cpu.layers.modules.make_native", lambda *_, **__: None)


UPDATED = {
    "dflash2": ("dense", SECOND),
    "own tables": (
        "dense",
        replace(DRAFT, draft_vocab_size=64, vocab_size=VOCAB + 8, mask_id=VOCAB),
    ),
    "mla": ("mla", replace(DRAFT, mla=MLASizes(48, 32, 16, 24), head_size=8, kv_heads=4)),
}


@pytest.mark.usefixtures("reloadable")
@pytest.mark.parametrize("kind", UPDATED)
def test_new_weights_may_arrive_a_few_at_a_time(kind, tmp_path):
    family, spec = UPDATED[kind]
    target, (old, new) = tiny_pair(family).target, (random_tensors(spec, seed) for seed in (0, 1))
    if kind == "own tables":
        for seed, tensors in enumerate((old, new)):
            generator = torch.Generator().manual_seed(seed)
            tensors["embed_tokens.weight"] = torch.randn(spec.vocab_size, 64, generator=generator)
            tensors["d2t"] = torch.full((64,), 1 + seed)
    draft = checkpoints.save(tmp_path, spec.to_config(), old)
    with engine(target, dflash(draft), enable_prefix_caching=False) as e:
        assert_drafts_as(TorchOracle(target, draft, spec, old), e)
        before = addresses_in(e.runner.get_draft_model())
        update(e, new, bucket_size=3)
        assert addresses_in(e.runner.get_draft_model()) == before
        assert_drafts_as(TorchOracle(target, draft, spec, new), e)
        assert any(graph.replays for graph in e.runner.speculator.source.graphs.graphs.values())


@pytest.mark.usefixtures("reloadable")
def test_an_update_of_the_draft_leaves_the_targets_tables_alone(tmp_path):
    target, tensors = tiny_pair("dense").target, random_tensors(DRAFT)
    draft = checkpoints.save(tmp_path, DRAFT.to_config(), tensors)
    tables = dict.fromkeys(("embed_tokens.weight", "lm_head.weight"), torch.ones(VOCAB, 64))
    with engine(target, dflash(draft)) as e:
        update(e, tensors | tables, bucket_size=5)
        assert e.said("ignores the draft's lm_head.weight")
        assert_drafts_as(TorchOracle(target, draft), e)


@pytest.fixture(params=["s3://bucket/draft", "someone/draft"])
def publish(request, monkeypatch, tmp_path):
    """Stands in for the clients of an object store and of ModelScope, which serve one folder."""
    from vllm.transformers_utils import runai_utils

    published, name = tmp_path / "published", request.param

    def pull(address, folder, patterns, _=None):
        assert address.rstrip("/") == name
        for path in published.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in patterns):
                shutil.copy(path, folder)

    def snapshot_download(model_id, allow_patterns=(), **_):
        (folder := tmp_path / "modelscope").mkdir(exist_ok=True)
        pull(model_id, folder, allow_patterns)
        return str(folder)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("VLLM_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(runai_utils, "runai_pull_files", pull)
    if "://" not in name:
        client = mock.Mock(snapshot_download=snapshot_download)
        client.HubApi().get_model_files.return_value = [{"Path": "config.json", "Type": "blob"}]
        for module in ("", ".hub", ".hub.api", ".hub.snapshot_download"):
            monkeypatch.setitem(sys.modules, f"modelscope{module}", client)
        monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")
    yield lambda config: (checkpoints.save(published, config, random_tensors(DRAFT)), name)[1]
    from dflash_plugin.engine.config.remote_drafts import fetch_config

    fetch_config.cache_clear()


def test_a_remote_draft_goes_through_our_parser_and_the_pair_check(publish):
    from dflash_plugin.engine.config.resolved import draft_of

    pair, config = tiny_pair("dense"), checkpoints.as_speculators(DRAFT.to_config(), new_head=1)
    name = publish(config)
    with vllm_log() as log:
        spec = configure(pair, dflash(name)).speculative_config
    assert (
        draft_of(spec).layers == DRAFT.layers
        and draft_of(spec).aux_layer_ids == DRAFT.aux_layer_ids
    )
    assert any("are ignored: new_head (1)" in line for line in log)
    assert not any("has no weights" in line for line in log)


def test_a_remote_draft_that_does_not_fit_is_refused(publish):
    config = checkpoints.as_speculators(replace(DRAFT, aux_layer_ids=(0, 9)).to_config())
    with pytest.raises(ValueError, match=r"does not fit .* reads layer 9"):
        configure(tiny_pair("dense"), dflash(publish(config)))


@pytest.mark.parametrize("first", ["opted out", "drafted"])
@pytest.mark.parametrize("path", ["cpu", "graphs"])
def test_a_layer_wise_connector_saves_the_drafts_layers_in_any_step(
    first, path, tmp_path, monkeypatch
):
    if path == "graphs":
        use_graph_stand_in(monkeypatch)
    pair, texts = tiny_pair("dense"), prompts(40)
    connector = {
        "kv_connector": "ExampleConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"shared_storage_path": str(tmp_path)},
    }
    saved = greedy(3, extra_args={"dflash": int(first == "drafted")})
    with engine(
        pair.target, dflash(pair.draft), kv_transfer_config=connector, enable_prefix_caching=False
    ) as e:
        e.generate(texts, saved)
        assert len(list(tmp_path.rglob("*.safetensors"))) == 4 + len(DRAFT.layers)
        assert_drafts_as(TorchOracle(pair.target, pair.draft), e, texts)
        assert e.said("Inject KV cache of 32 tokens")


@pytest.mark.parametrize("has_draft", [True, False])
@pytest.mark.parametrize("kernel", ["native", "triton"])
def test_lookup_proposes_no_id_that_the_target_cannot_embed(has_draft, kernel, monkeypatch):
    """An image's placeholder may lie past the vocabulary, so here one is put in the history."""
    from dflash_kernels.matches.lookup import lookup

    pair, (prompt,) = tiny_pair("dense"), prompts(120)
    with engine(pair.target, dflash(pair.draft, TREES) if has_draft else no_draft()) as e:
        if kernel == "triton":
            monkeypatch.setattr(lookup, "implementation", lookup.triton)
        history, steps = e.runner.req_states.all_token_ids.gpu, itertools.count()
        e.before_each_step(lambda: next(steps) == 1 and history[:, 3:118:4].fill_(VOCAB + 5))
        (output,) = e.generate([prompt], greedy(20))
        proposed = [token for tokens in e.proposals(output).values() for token in tokens]
        assert (history == VOCAB + 5).any() and e.own_metric("accepted_lookup_tokens")
    assert max(proposed) < VOCAB
    assert_greedy(pair.target, output)
