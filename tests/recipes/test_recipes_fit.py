"""Each GPU recipe fits the hardware in its header, with one request of its full length."""

import json
import re
import shlex

import pytest

from harness.pairs import SHARED
from tests.support.gpu_emulation import emulate_gpu
from tests.support.real_sizes import MODELS
from tests.support.recipe_memory import budget_of, configure_recipe, count_parameters
from tests.support.recipes import RECIPES, header_lines


@pytest.fixture
def size(monkeypatch, tmp_path):
    emulate_gpu(monkeypatch)

    def size(name, hardware, preset):
        count, card, more = re.fullmatch(r"(\d+) x (\d+) GB(?:\.|, with (.*))", hardware).groups()
        flags = [*shlex.split(more or ""), "-sc.speculator_options.preset", preset]
        if preset == "plain":  # A recipe with no draft asks for lookup.
            flags += ["-sc.speculator_options.lookup", json.dumps(name == "deepseek-v3")]
        model, config = configure_recipe(name, flags, int(card), tmp_path)
        assert config.parallel_config.world_size_across_dp == int(count)
        return budget_of(model, config, int(card))

    return size


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"cpu"}))
def test_a_recipe_fits_its_hardware_and_full_keeps_its_cache(name, size):
    lines = header_lines(name, "Hardware")
    assert lines
    for hardware in lines:
        plain, full = (size(name, hardware, preset) for preset in ("plain", "full"))
        print(f"{name}: {plain.kv_cache / 2**30:.1f} GiB, {full.kv_cache / plain.kv_cache:.1%}")
        assert plain.request <= plain.kv_cache and full.request <= full.kv_cache
        assert full.kv_cache >= 0.95 * plain.kv_cache


@pytest.mark.parametrize(
    ("name", "hardware"),
    [("qwen3-8b", "1 x 24 GB."), ("kimi-k2.5-tp", "8 x 80 GB."), ("kimi-k3", "8 x 192 GB.")],
)
def test_the_arithmetic_can_fail(name, hardware, size):
    plain = size(name, hardware, "plain")
    assert plain.request > plain.kv_cache


@pytest.mark.parametrize("name", MODELS)
def test_the_sizes_are_the_published_ones(name):
    model = MODELS[name]
    assert sum(count_parameters(name)) / 1e9 == pytest.approx(model.billions, rel=0.02)
    if model.config_file and SHARED.exists():
        path = SHARED / "configs" / "targets" / f"{model.config_file}.json"
        published = json.loads(path.read_text())
        published = published.get("text_config", published) | {
            "model_type": model.config["model_type"]
        }
        assert model.config.items() <= published.items()
