"""Drafts that vLLM's own DFlash serves are served, and `doctor` says what the server will do."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from dflash_kernels.tree.build_tree import MAX_CANDIDATES
from dflash_plugin.checkpoint import architectures
from dflash_plugin.checkpoint.inspection import MAX_SELECTOR_TOP_K
from dflash_plugin.checkpoint.spec import DFlash2
from dflash_plugin.cli import main
from harness import checkpoints
from harness.checkpoints import random_tensors
from harness.engine import PLAIN, configure, dflash, engine, greedy
from harness.oracles import AuthorsOracle, TorchOracle, assert_greedy, assert_proposals
from harness.pairs import BUNDLED, SMOL, real_prompts, tiny_pair
from harness.tiny_models import DEPTH, DRAFT, MASK, MAX_LENGTH, VOCAB, prompts

ABSENT = object()
PROMPTS = prompts(9, 20)
SMALLER, LARGER = 64, 200  # The tiny language's words lie below both.
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 1.0, "rope_theta": 1e4}}
MUSE = {"architectures": ["MuseGlimmerAssistantModel"], "model_type": "muse_glimmer_assistant"}


@pytest.fixture
def pair():
    return tiny_pair("dense")


def changed(draft, folder, top=(), nested=(), tensors=()):
    """A copy, with its aux layers ascending so that the built-in reads it as we do."""

    def merged(old, new):
        return {key: value for key, value in (old | dict(new)).items() if value is not ABSENT}

    config, stored = checkpoints.load(draft)
    order = sorted(config["dflash_config"]["target_layer_ids"])
    config, stored = checkpoints.with_aux_layers_in_order(config, stored, order)
    config["dflash_config"] = merged(config["dflash_config"], nested)
    return checkpoints.save(folder / "draft", merged(config, top), merged(stored, tensors))


def with_vocabulary(size):
    return {"vocab_size": size, "draft_vocab_size": ABSENT}


def own_tables(pair, size):
    """The target's, cut short or made longer. A row that is added would win if it were ranked."""
    stored = load_file(pair.target / "model.safetensors")
    tables = {
        "embed_tokens.weight": stored["model.embed_tokens.weight"],
        "lm_head.weight": stored["lm_head.weight"],
    }
    return {name: torch.cat([table, 10 * table])[:size].clone() for name, table in tables.items()}


def doctor(capsys, target, draft):
    """Its exit status, and its words for all that is not ok."""
    capsys.readouterr()
    status = main(["doctor", "--json", str(target), str(draft)])
    findings = json.loads(capsys.readouterr().out)["findings"]
    return status, [finding["message"] for finding in findings if finding["level"] != "ok"]


def assert_drafts_as(oracle, pair, running):
    assert running.said("dflash-plugin active")
    for output in running.generate(PROMPTS, greedy(24)):
        assert_greedy(pair.target, output)
        assert_proposals(oracle, output, running.proposals(output))


@pytest.mark.usefixtures("smol_files")
@pytest.mark.slow
def test_the_bundled_draft_with_a_smaller_vocabulary_proposes_the_same(tmp_path):
    size = 49152 - 512
    books = {
        name: x[:size] for name, x in checkpoints.load(BUNDLED)[1].items() if "codebook" in name
    }
    draft = changed(BUNDLED, tmp_path, with_vocabulary(size), tensors=books)
    real = {"dtype": "float32", "max_model_len": 1024, "kv_cache_memory_bytes": 256 << 20}
    oracle = AuthorsOracle(SMOL, BUNDLED)
    with engine(SMOL, dflash(draft, PLAIN, 7), real) as e:
        settings = greedy(48, ignore_eos=False, logprobs=None)
        for output in e.llm.chat(real_prompts(1), settings, use_tqdm=False):
            assert_proposals(oracle, output, e.proposals(output), depth=7)


@pytest.mark.parametrize("size", [SMALLER, LARGER])
@pytest.mark.parametrize("has_tables", [False, True], ids=["shared_tables", "own_tables"])
def test_another_vocabulary_gives_the_same_proposals(size, has_tables, pair, tmp_path, capsys):
    tables = own_tables(pair, size) if has_tables else {}
    draft = changed(pair.draft, tmp_path, with_vocabulary(size), tensors=tables)
    status, (warning,) = doctor(capsys, pair.target, draft)
    assert status == 0 and f"is {size} and the target's is {VOCAB}" in warning
    with engine(pair.target, dflash(draft, PLAIN | {"draft_head": "shortlist"})) as e:
        assert e.said(warning)
        assert_drafts_as(AuthorsOracle(pair.target, pair.draft), pair, e)
        (output,) = e.generate(PROMPTS[:1], greedy(6, allowed_token_ids=[VOCAB - 1]))
        assert list(output.outputs[0].token_ids) == [VOCAB - 1] * 6


@pytest.mark.parametrize("size", [SMALLER, LARGER])
def test_sampled_drafts_leave_the_target_all_its_ids(size, pair, tmp_path):
    draft = changed(pair.draft, tmp_path, with_vocabulary(size), tensors=own_tables(pair, size))
    with engine(pair.target, dflash(draft, draft_sample_method="probabilistic")) as e:
        assert_drafts_as(AuthorsOracle(pair.target, pair.draft), pair, e)
        params = greedy(8, temperature=1.0, seed=1, allowed_token_ids=[VOCAB - 1])
        assert list(e.generate(PROMPTS[:1], params)[0].outputs[0].token_ids) == [VOCAB - 1] * 8


@pytest.mark.parametrize("size", [SMALLER, LARGER])
def test_dflash2s_codebooks_follow_the_target(size, pair, tmp_path):
    spec = replace(DRAFT, dflash2=DFlash2(2, 16, 16, 8), vocab_size=size, draft_vocab_size=size)
    tensors = random_tensors(spec)
    draft = checkpoints.save(tmp_path / "draft", spec.to_config(), tensors)
    for name in [name for name in tensors if name.endswith("codebook")]:
        tensors[name] = torch.cat([tensors[name], torch.zeros(VOCAB, 16)])[:VOCAB]
    fitted = replace(spec, vocab_size=VOCAB, draft_vocab_size=VOCAB)
    with engine(pair.target, dflash(draft)) as e:
        assert_drafts_as(TorchOracle(pair.target, draft, fitted, tensors), pair, e)


def test_a_mask_that_only_the_draft_has(pair, tmp_path, capsys):
    table = own_tables(pair, VOCAB)["embed_tokens.weight"]
    table = torch.cat([table, table[MASK, None]])
    table[MASK] = 0
    top, nested = {"vocab_size": VOCAB + 1}, {"mask_token_id": VOCAB}
    draft = changed(pair.draft, tmp_path, top, nested, {"embed_tokens.weight": table})
    assert doctor(capsys, pair.target, draft)[0] == 0
    with engine(pair.target, dflash(draft)) as e:
        assert_drafts_as(AuthorsOracle(pair.target, pair.draft), pair, e)


@pytest.mark.parametrize(
    "top",
    [
        {"max_position_embeddings": 1 << 25},
        {"max_position_embeddings": 16},
        {
            "rope_scaling": {"rope_type": "linear", "factor": 1.0},
            "max_position_embeddings": 1 << 25,
        },
        {"rope_scaling": {"rope_type": "yarn", "factor": 1.0}, "max_position_embeddings": 1 << 25},
    ],
    ids=["long", "short", "linear", "yarn"],
)
def test_the_rotary_table_is_as_long_as_the_engines_texts(top, pair, tmp_path):
    with engine(pair.target, dflash(changed(pair.draft, tmp_path, top))) as e:
        table = e.runner.speculator.model.attentions[0].rotary_emb.cos_sin_cache
        assert len(table) == MAX_LENGTH + DEPTH + 1
        assert_drafts_as(AuthorsOracle(pair.target, pair.draft), pair, e)


def test_doubts_are_named_by_the_server_and_by_doctor(pair, tmp_path, capsys):
    top = {"num_target_layers": 5, "head_dim": ABSENT, "gate_mode": "soft", "num_anchors": 512}
    top |= {"_trainer": "x", "layer_types": ["linear_attention", "full_attention"]}
    nested = {"projector_type": "domino", "shift_label": True, "loss_decay_gamma": 7.0}
    gain = "layers.1.self_attn.q_norm.weight"
    draft = changed(pair.draft, tmp_path, top, nested, {"fc.bias": torch.ones(64), gain: ABSENT})
    status, warnings = doctor(capsys, pair.target, draft)
    assert status == 0
    assert warnings == [
        "These keys of the draft's config are ignored: projector_type ('domino'), layer_types "
        "('linear_attention', taken as full_attention), gate_mode ('soft'), "
        "dflash_config.shift_label (True).",
        "Biases that the config does not call for are left out, such as fc.bias.",
        f"Missing gains are taken as ones, such as {gain}.",
        "The draft is for 5 layers; the target has 4.",
    ]
    tensors = checkpoints.load(pair.draft)[1] | {gain: torch.ones(16)}
    tensors = {name: tensor.float() for name, tensor in tensors.items()}
    with engine(pair.target, dflash(draft)) as e:
        assert [len(e.said(warning)) for warning in warnings] == [1] * 4
        assert_drafts_as(TorchOracle(pair.target, pair.draft, tensors=tensors), pair, e)


@pytest.mark.parametrize(
    ("top", "nested", "least"),
    [
        (MUSE | {"sliding_window": 64}, {}, 4),
        ({}, {"use_aux_hidden_state": False, "target_layer_ids": [2]}, 1),
    ],
    ids=["muse_glimmer", "no_fc"],
)
def test_doctor_passes_what_the_builtin_serves(top, nested, least, pair, tmp_path, capsys):
    draft = changed(pair.draft, tmp_path, top, nested)
    status, (warning,) = doctor(capsys, pair.target, draft)
    assert status == 0 and "own DFlash will serve it" in warning
    with engine(pair.target, dflash(draft, None)) as e:
        assert type(e.runner.speculator).__name__ == "DFlashSpeculator"
        assert e.tokens_per_step(e.generate(PROMPTS, greedy(24))) >= least


@pytest.mark.parametrize(
    ("top", "nested", "tensors", "cause"),
    [
        ({}, {"projector_type": "domino"}, {"prefix_gru.weight": torch.ones(2)}, "a Domino head"),
        ({}, {"use_aux_hidden_state": False}, {}, "can read only one layer"),
        (DYNAMIC | {"model_type": ABSENT}, {}, {}, "model_type is None"),
        (DYNAMIC | with_vocabulary(LARGER), {}, {}, "is 200 and the target's is 128"),
        (DYNAMIC, {"target_layer_ids": [0, 4]}, {}, "reads layer 4"),
        ({"vocab_size": LARGER}, {"mask_token_id": VOCAB}, {}, "mask_token_id 128 is outside"),
    ],
)
def test_both_refuse_in_the_same_words(top, nested, tensors, cause, pair, tmp_path, capsys):
    draft = changed(pair.draft, tmp_path, top, nested, tensors)
    status, messages = doctor(capsys, pair.target, draft)
    (message,) = [message for message in messages if cause in message]
    with pytest.raises(ValueError) as caught:
        configure(pair, dflash(draft, None))
    assert status == 1 and message in str(caught.value)


def test_a_language_model_as_the_draft(pair, capsys):
    status, (message,) = doctor(capsys, pair.target, pair.target)
    assert status == 1 and "describes Qwen3ForCausalLM, not DFlashDraftModel" in message
    with pytest.raises(ValueError) as caught:
        configure(pair, dflash(pair.target, None))
    assert message in str(caught.value)
    without_method = {"model": str(pair.target), "num_speculative_tokens": 2}
    assert configure(pair, without_method).speculative_config.method == "draft_model"


def test_what_doctor_assumes_of_the_engine():
    from vllm import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    registered = set(ModelRegistry.get_supported_archs())
    known = {architectures.DFLASH, architectures.DFLASH2}
    known |= {*architectures.BUILTIN_ALIASES, *architectures.RELATIVES}
    assert {name for name in registered if "DFlash" in name} <= known <= registered
    assert MAX_SELECTOR_TOP_K == MAX_CANDIDATES
