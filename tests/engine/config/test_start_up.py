"""What start-up refuses, falls back or warns about."""

import json
import shlex
import shutil

import pytest
from safetensors.torch import save_file

from harness import checkpoints
from harness.checkpoints import random_tensors
from harness.engine import PLAIN, TINY, TREES, configure, dflash, engine, greedy, vllm_log
from harness.oracles import AuthorsOracle, assert_greedy, assert_proposals
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, DRAFT, prompts, train_draft
from tests.support.marks import slow


@pytest.fixture
def pair(tmp_path):
    """With a copy of the draft, to spoil."""
    pair = tiny_pair("dense")
    return pair._replace(draft=shutil.copytree(pair.draft, tmp_path / "my draft"))


def edit(folder, nested=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    config["dflash_config"].update(nested)
    (folder / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tree_node": 3}, "no option 'tree_node'. Did you mean 'tree_nodes'"),
        ({"tree_nodes": 256}, "tree_nodes is 256; it must be a whole number from 0 to 255"),
        ({"preset": "Full"}, 'preset is .Full.; it must be "plain" or "full"'),
        ({"lookup": "yes"}, "lookup is 'yes'; it must be true or false"),
        ({"tree_nodes": True}, "tree_nodes is True; it must be a whole number"),
        ({"p_min": float("nan")}, "p_min is nan; it must be a number from 0 to 1"),
        ({"trees": None}, "no option 'trees'"),
        ({"depth": 3}, "no option 'depth'. Set num_speculative_tokens"),
        ({"n_min": 99}, "n_min is 99, but no proposal is deeper than 31.*Set it to 31 or less"),
        ({"n_min": 8, "tree_nodes": 7}, "n_min is 8, but no proposal is deeper than 7"),
        ({"n_min": 5, "lookup": False}, f"n_min is 5, but no proposal is deeper than {DEPTH}"),
        ({"block_layout": "rows", "draft_window": 8}, "two-sided window"),
    ],
)
def test_bad_options(pair, options, message):
    with pytest.raises(ValueError, match=message):
        configure(pair, dflash(pair.draft, options))


@pytest.mark.parametrize(
    ("nested", "changes", "message"),
    [
        ({"target_layer_ids": [0, 4]}, {}, "reads layer 4, but the target has 4"),
        ({"mask_token_id": 128}, {}, "mask_token_id 128 is outside the target's 128 ids"),
        ({"attention_mode": "mla"}, {}, "kv_lora_rank is missing"),
        ({}, {"intermediate_size": 64}, r"down_proj.weight has shape \[64, 128\]"),
    ],
)
def test_a_draft_that_does_not_fit(pair, nested, changes, message):
    edit(pair.draft, nested, **changes)
    with pytest.raises(ValueError, match=message):
        configure(pair, dflash(pair.draft))


def test_missing_and_truncated_drafts(pair):
    with pytest.raises(ValueError, match="nowhere' does not exist"):
        configure(pair, dflash(pair.draft / "nowhere"))
    weights = pair.draft / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        configure(pair, dflash(pair.draft))
    weights.unlink()
    with (
        pytest.raises(ValueError, match=r"has no model\.safetensors"),
        engine(pair.target, dflash(pair.draft)),
    ):
        pass
    with engine(pair.target, dflash(pair.draft), load_format="dummy") as e:
        assert len(e.generate(prompts(5), greedy(4))[0].outputs[0].token_ids) == 4


def test_a_gguf_is_answered_with_a_command_that_works(pair, tmp_path):
    from dflash_plugin.cli import main

    path = checkpoints.save_gguf(
        tmp_path / "it's a $draft.gguf", *checkpoints.load(pair.draft), "F32"
    )
    with pytest.raises(ValueError, match="is a GGUF file") as caught:
        configure(pair, dflash(path))
    words = shlex.split(caught.value.errors()[0]["msg"].partition("new folder: ")[2])
    assert words[0] == "dflash-plugin" and main(words[1:]) == 0
    with engine(pair.target, dflash(words[-1])) as e:
        (output,) = e.generate(prompts(9))
        assert_proposals(AuthorsOracle(pair.target, pair.draft), output, e.proposals(output))


def test_a_sharded_draft_with_a_config_as_people_save_it(pair):
    oracle = AuthorsOracle(pair.target, tiny_pair("dense").draft)
    config, tensors = checkpoints.load(pair.draft)
    files = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file(
            {name: x for name, x in tensors.items() if files[name] == file}, pair.draft / file
        )
    (pair.draft / "model.safetensors").unlink()
    (pair.draft / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (pair.draft / "code.py").write_text("raise SystemExit('code in a checkpoint ran')")
    config |= {"rope_scaling": None, "hidden_act": None, "auto_map": {"AutoConfig": "code.Config"}}
    text = json.dumps(config, indent=1).replace("\n", "\r\n")
    (pair.draft / "config.json").write_bytes(text.encode("utf-8-sig"))
    with engine(pair.target, dflash(pair.draft / "config.json"), trust_remote_code=True) as e:
        (output,) = e.generate(prompts(9))
        assert_proposals(oracle, output, e.proposals(output))


def test_method_and_depth_may_be_left_out(pair):
    with engine(pair.target, {"model": str(pair.draft), "speculator_options": PLAIN}) as e:
        assert e.said(f"dflash-plugin active: DFlash, {DEPTH} draft tokens")
        (output,) = e.generate(prompts(9))
        assert_proposals(AuthorsOracle(pair.target, pair.draft), output, e.proposals(output))


def test_settling_the_options_twice_changes_nothing(pair):
    from vllm.config import replace

    first = configure(pair, dflash(pair.draft, {})).speculative_config
    second = replace(first, prompt_lookup_min=None, prompt_lookup_max=None)
    assert (second.num_speculative_tokens, second.speculator_config.num_query_tokens) == (
        31,
        DEPTH + 1,
    )
    assert second.speculator_options == first.speculator_options


@pytest.mark.parametrize(
    ("arguments", "nodes", "cause"),
    [
        ({"enable_lora": True, "max_num_seqs": 128, "max_num_batched_tokens": 2048}, 15, "LoRA"),
        ({"enable_lora": True, "max_num_seqs": 102}, DEPTH, "LoRA"),
        ({"max_num_batched_tokens": 16}, 14, "--max-num-batched-tokens is 16"),
        ({"max_model_len": 24}, 22, "--max-model-len is 24"),
    ],
)
def test_our_draft_tokens_give_way_to_the_engines_limits(pair, arguments, nodes, cause):
    with vllm_log() as log:
        spec = configure(pair, dflash(pair.draft, None), **arguments).speculative_config
    assert spec.num_speculative_tokens == spec.speculator_options["tree_nodes"] == nodes
    (warning,) = [line for line in log if f"up to {nodes} nodes for a request, not 31" in line]
    assert cause in warning


def test_data_parallel_servers_keep_no_request_waiting_for_our_draft_tokens():
    limits = {"data_parallel_size": 2, "max_num_seqs": 64}
    experts, dense = (
        configure(pair, dflash(pair.draft, None), **limits).speculative_config
        for pair in map(tiny_pair, ("moe", "dense"))
    )
    assert experts.num_speculative_tokens == 512 // 64 - 1
    assert (33, 64, 512 // 64 - 1) in dense.num_speculative_tokens_per_batch_size


def test_a_block_larger_than_trained_is_only_a_warning(pair):
    with engine(pair.target, dflash(pair.draft, depth=DEPTH + 3)) as e:
        assert e.said(f"trained for {DEPTH}")
        (output,) = e.generate(prompts(9))
        oracle = AuthorsOracle(pair.target, pair.draft)
        assert_proposals(oracle, output, e.proposals(output), depth=DEPTH + 3)


@pytest.mark.parametrize(
    ("settings", "arguments", "reason"),
    [
        ({}, {"decode_context_parallel_size": 2, "tensor_parallel_size": 4}, "context parallelism"),
        ({"enable_adaptive_verification": True}, {}, "enable_adaptive_verification"),
    ],
)
def test_settings_that_are_left_to_vllm(pair, settings, arguments, reason):
    from vllm import EngineArgs
    from vllm.config import ParallelConfig

    edit(pair.draft, {"target_layer_ids": [0, 2]})
    engine_arguments = EngineArgs(
        str(pair.target), speculative_config=dflash(pair.draft, **settings), **TINY
    )
    with vllm_log() as log:
        spec = engine_arguments.create_speculative_config(
            engine_arguments.create_model_config(), ParallelConfig(**arguments)
        )
    assert type(spec.speculator_config).__name__ == "DFlashSpeculatorConfig"
    assert [reason in line for line in log if "falls back" in line] == [True]


def test_a_checkpoint_that_only_the_builtin_serves(pair):
    edit(
        pair.draft,
        {"target_layer_ids": [0, 2]},
        rope_parameters={"rope_type": "dynamic", "factor": 1.0, "rope_theta": 1e4},
    )
    with engine(pair.target, dflash(pair.draft, TREES | {"draft_window": 64})) as e:
        assert e.said("wraps vLLM's own DFlash, because the draft's rope_type is 'dynamic'")
        assert_greedy(pair.target, output := e.generate(prompts(9))[0])
        assert max(e.widths(output)) == 11
    with engine(pair.target, dflash(pair.draft, None)) as e:
        assert (
            len(
                e.said(
                    "falls back to vLLM's own DFlash, because the draft's rope_type is 'dynamic'"
                )
            )
            == 1
        )
        assert type(e.runner.speculator).__name__ == "DFlashSpeculator"
        assert_greedy(pair.target, e.generate(prompts(9))[0])


def test_relatives_keep_their_own_classes():
    from vllm import ModelRegistry
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    ours = {
        name
        for name, entry in ModelRegistry.models.items()
        if "dflash_plugin" in getattr(entry, "module_name", "")
    }
    assert ours == {"DFlashDraftModel", "DFlash2DraftModel"}


def test_watermarking_keeps_plain_chains(pair):
    watermark = {"key": 7, "allow_target_only_watermarking": True}
    speculative = dflash(pair.draft, {}, draft_sample_method="probabilistic")
    with engine(pair.target, speculative, watermark_config=watermark) as e:
        assert e.said("tree_nodes=0, lookup=false")
        outputs = e.generate(prompts(9, 9), [greedy(12), greedy(12, temperature=0.7, seed=1)])
        assert_greedy(pair.target, outputs[0])
        assert e.tokens_per_step(outputs) > 1.5


@pytest.mark.parametrize("fault", [None, "another_target", slow("anchor_first")])
@pytest.mark.parametrize("options", [PLAIN, {}], ids=["plain", "defaults"])
def test_the_monitor_warns_once_for_a_wrong_draft_and_never_for_a_right_one(pair, fault, options):
    if fault == "anchor_first":  # Trained so, and saved without saying it.
        shutil.rmtree(pair.draft)
        train_draft(pair.target, pair.draft, {"sample_from_anchor": True}, 60)
        edit(pair.draft, {"sample_from_anchor": False})
    elif fault:
        checkpoints.save(pair.draft, checkpoints.load(pair.draft)[0], random_tensors(DRAFT))
    with engine(pair.target, dflash(pair.draft, options)) as e:
        e.generate(prompts(*range(8, 24)), [greedy(60, temperature=0.8, seed=i) for i in range(16)])
        warnings = e.said("acceptance is near zero")
        assert len(warnings) == bool(fault)
        assert all("chat template" in line and "thinking mode" in line for line in warnings)
