"""For each recipe and published config, `doctor` foretells what the engine's config decides."""

import json
import re

import pytest

from dflash_plugin.checkpoint.parse import read_draft
from harness.engine import configure, no_draft
from harness.pairs import SHARED, Pair
from tests.support.doctor import examine
from tests.support.gpu_emulation import emulate_gpu
from tests.support.recipe_memory import configure_recipe
from tests.support.recipes import RECIPES, dry_run, header_lines

pytestmark = pytest.mark.newer_only
NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
FULL = {"speculator_options": {"preset": "full"}}
CHAINS = {"deepseek-v4-flash", "glm-5.3", "kimi-k2.5-two-nodes", "kimi-k3"}


def assert_foretells(found, config):
    """Returns whether it verifies trees."""
    from dflash_plugin.engine.config.fallback import reason_for_vllm_layers
    from dflash_plugin.engine.config.resolved import deployment_of, options_of
    from dflash_plugin.options.support import reason_for_chains

    spec = config.speculative_config
    options, deployment = options_of(spec), deployment_of(spec)
    reason = reason_for_chains(deployment, config.cache_config.cache_dtype)
    has_trees = bool(options.tree_nodes) and not (reason or reason_for_vllm_layers(config))
    shape, count, lookup, budget = re.search(
        r"verifies (\w+) of up to (\d+) .* Lookup is (\w+), and the budget is (\w+)",
        found["verifies"],
    ).groups()
    assert (shape == "trees", int(count)) == (has_trees, spec.num_speculative_tokens)
    assert (lookup == "on", budget) == (options.lookup, options.budget)
    assert ("holds one recurrent state" in found.get("state_memory", "")) == options.one_state
    return has_trees


@pytest.mark.parametrize("has_connector", [False, True])
@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"cpu"}))
def test_a_recipe(name, has_connector, monkeypatch, tmp_path):
    flags = ["-sc", json.dumps(FULL), *["--kv-transfer-config", json.dumps(NIXL)] * has_connector]
    gigabytes = int(re.search(r"x (\d+) GB", header_lines(name, "Hardware")[0])[1])
    with monkeypatch.context() as patch:
        emulate_gpu(patch)
        _, config = configure_recipe(name, flags, gigabytes, tmp_path)
        patch.undo()  # `doctor` must find its own way to a GPU's config.
        models = {"TARGET": str(tmp_path / "target")}
        models |= {"DRAFT": str(tmp_path / "draft")} if config.speculative_config.model else {}
        line = dry_run(name, *flags, "--skip-tokenizer-init", "--reasoning-parser=", **models)[1]
        found = examine(f"--card={gigabytes}GB", *line)
        assert found["config"].startswith(("ok", "warning")), found["config"]
        emulate_gpu(patch)
        assert assert_foretells(found, config) == (name not in CHAINS)


def published(*kinds):
    paths = (path for kind in kinds for path in (SHARED / "configs" / kind).glob("*.json"))
    return [pytest.param(path, id=path.stem) for path in sorted(paths)]


def saved(folder, config):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_both_forms_foretell(target, speculative, monkeypatch):
    """From the configs alone, and from a line with a connector and without."""
    text = json.dumps(speculative)
    line = ["vllm", "serve", target, "-sc", text, "--skip-tokenizer-init", "--language-model-only"]
    forecasts = [
        (None, examine("--require-gpu", target, "--speculative-config", text)),
        (None, examine("--card=H200", *line)),
        (NIXL, examine("--card=H200", *line, "--kv-transfer-config", json.dumps(NIXL))),
    ]
    emulate_gpu(monkeypatch)
    for connector, found in forecasts:
        assert "verifies" in found, found
        config = configure(
            Pair(target, None, None),
            dict(speculative),
            dtype="auto",
            skip_tokenizer_init=True,
            language_model_only=True,
            kv_transfer_config=connector,
        )
        assert_foretells(found, config)


@pytest.mark.parametrize("path", published("targets"))
def test_a_published_target(path, monkeypatch, tmp_path):
    target = saved(tmp_path / "target", json.loads(path.read_text()))
    assert_both_forms_foretell(target, no_draft(15), monkeypatch)


@pytest.mark.parametrize("path", published("drafts", "abridged"))
def test_a_published_draft(path, monkeypatch, tmp_path):
    """On a dense target of the sizes that it was trained for."""
    config = json.loads(path.read_text())
    if "transformer_layer_config" not in config:
        config.setdefault("intermediate_size", 64)  # An abridged one may lack it.
    spec = read_draft(str(draft := saved(tmp_path / "draft", config)))
    sizes = {
        "hidden_size": spec.hidden_size,
        "vocab_size": spec.vocab_size,
        "num_hidden_layers": spec.target_layers or max(spec.aux_layer_ids) + 2,
    }
    dense = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "dtype": "bfloat16"}
    target = saved(
        tmp_path / "target", dense | sizes | {"num_attention_heads": 32, "head_dim": 128}
    )
    speculative = {"method": "dflash", "model": str(draft)} | FULL
    assert_both_forms_foretell(target, speculative, monkeypatch)
