"""`doctor` with a whole `vllm serve` line."""

import json
import re
import shlex
import shutil

import pytest
from safetensors.torch import load_file

from dflash_plugin.cli import main
from harness import checkpoints
from harness.engine import dflash, engine
from harness.oracles import assert_greedy
from harness.pairs import SHARED, tiny_pair, wrapped_pair
from harness.tiny_models import prompts
from tests.support.doctor import command_in, examine
from tests.support.real_sizes import GPT_OSS
from tests.support.recipes import vllms_parser
from tests.support.serving import complete, serve

NIXL = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"})
TREES = "it verifies trees of up to 31 nodes. Lookup is on, and the budget is auto"


def parsed(finding):
    return vllms_parser().parse_args(["serve", *command_in(finding)])


@pytest.fixture
def line():
    pair = tiny_pair("hybrid")
    speculative = json.dumps(dflash(pair.draft, None))
    return [
        "vllm",
        "serve",
        str(pair.target),
        "--port",
        "8001",
        "--speculative-config",
        speculative,
    ]


def test_a_line_gives_the_same_however_it_is_written(line, tmp_path):
    wanted = examine("--card", "H100", *line)
    assert "chains of up to 4 tokens" in wanted["verifies"] and TREES in wanted["full"]
    assert "5 recurrent states" in wanted["state_memory"] and "one" in wanted["full_state_memory"]
    full = parsed(wanted["full"])
    assert full.port == 8001
    assert full.speculative_config == json.loads(line[-1]) | {
        "speculator_options": {"preset": "full"}
    }

    dotted = [word for key, x in json.loads(line[-1]).items() for word in (f"-sc.{key}", str(x))]
    config = {"model": line[2], "port": 8001, "speculative-config": json.loads(line[-1])}
    (tmp_path / "serve.yaml").write_text(json.dumps(config))
    for words in (
        [shlex.join(line)],
        ["--", *line],
        ["nohup /opt/bin/" + " \\\r\n  ".join(map(shlex.quote, line)) + "\n"],
        [*line[:-2], *dotted],
        [*line[:-2], f"--speculative_config={line[-1]}"],
        [tmp_path / "serve.yaml"],
    ):
        found = examine("--card", "nvidia h100", *words)
        assert parsed(found.pop("full")).speculative_config == full.speculative_config
        assert found.items() <= wanted.items() and len(found) == len(wanted) - 1


def test_the_lines_variables_count_and_are_kept(line):
    found = examine("--card=H100", "VLLM_BATCH_INVARIANT=1", "NOTE=a b", *line)
    assert "chains of up to 4 tokens, because VLLM_BATCH_INVARIANT is set" in found["full"]
    assert "To serve: VLLM_BATCH_INVARIANT=1 NOTE='a b' vllm serve" in found["full"]
    assert "leaves out dflash_cpu" in examine("VLLM_PLUGINS=dflash", *line)["entry_points"]
    assert TREES in examine("--card=H100", *line)["full"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--enable-sleep-mode", "--kv-transfer-config", NIXL], TREES),
        (["--kv-offloading-size", "4"], TREES),
        (["--use-replayssm"], TREES),
        (["--max-num-batched-tokens", "16", "--max-num-seqs", "2"], "trees of up to 14 nodes"),
        (["-pp", "2"], "because pipeline parallelism is on"),
        (
            [
                "--kv-transfer-config",
                json.dumps(json.loads(NIXL) | {"kv_connector": "ExampleConnector"}),
                "--disable-hybrid-kv-cache-manager",
            ],
            "because the KV connector ExampleConnector is unknown",
        ),
    ],
)
def test_any_flag_reaches_the_verdict(flags, words, line):
    assert words in examine("--card=H100", *line, *flags)["full"]


def test_a_line_with_no_draft_gets_the_targets_own_or_lookup():
    with_mtp, without = wrapped_pair("mtp", "hybrid").target, tiny_pair("dense").target
    found = examine(
        "vllm", "serve", with_mtp, "-sc", '{"method": "ngram", "num_speculative_tokens": 3}'
    )
    assert "no help from the plugin" in found["verifies"]
    assert parsed(found["full"]).speculative_config["method"] == "mtp"
    found = examine("vllm", "serve", without)
    assert "does not speculate" in found["verifies"] and "On the CPU" in found["full"]
    assert parsed(found["full"]).speculative_config["speculator_options"] == {"lookup": True}
    assert "full" not in examine("vllm", "serve", *command_in(found["full"]))


@pytest.mark.newer_only
def test_the_printed_line_serves_as_foretold(line):
    found = examine("--card=H100", *line[:3], *line[-2:])
    target, flag, speculative = command_in(found["full"])
    with serve(target, None, flag, speculative) as server:
        nodes = re.search(r"trees of up to (\d+) nodes", found["full"])[1]
        assert f"up to {nodes} verified" in server.log and "has checked trees" in server.log
        assert_greedy(tiny_pair("hybrid").target, complete(server, prompts(9)[0]))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["vllm serve m --tensor-paralel 2"], "unrecognized arguments: --tensor-paralel"),
        (["vllm", "serve", "m", "--card", "H100"], "doctor's own flags go before the line"),
        (["vllm serve m -sc '{"], "Check its quotes"),
        (["docker run vllm/vllm-openai --model m"], "has no `vllm serve`"),
        (["missing.yaml"], "missing.yaml"),
        (["vllm serve m", "--dtype", "half"], "Put them in the line"),
    ],
)
def test_a_bad_line_is_refused_with_its_cause(words, cause, capsys):
    assert main(["doctor", *words]) == 2
    assert cause in capsys.readouterr().err


def test_it_fails_where_the_server_would(line):
    assert "error: The server would not start" in examine(*line, "-tp", "3")["config"]
    misfit = json.dumps(dflash(tiny_pair("dense").draft, {"tree_nodes": -1}))
    assert "tree_nodes is -1" in examine(*line[:-1], misfit)["config"]


def bytes_in(text, label):
    number, unit = re.search(rf"{label} ([\d.]+) (\w)iB", text).groups()
    return float(number) * 1024 ** ("KMG".index(unit) + 1)


@pytest.mark.parametrize("family", ["window", "hybrid", "mla"])
def test_the_sizes_are_the_engines(family):
    """vLLM also rounds each layer up to whole blocks."""
    from dflash_plugin.engine.compat.kv_cache import count_request_bytes

    pair = tiny_pair(family)
    speculative = dflash(pair.draft, {"preset": "full"})
    flags = ["--dtype", "float32", "--max-num-batched-tokens", "64", "--max-num-seqs", "1"]
    said = examine(
        "--card=L4", "vllm", "serve", pair.target, *flags, "-sc", json.dumps(speculative)
    )["fit"]
    stored = load_file(pair.target / "model.safetensors")
    assert bytes_in(said, "weights") == pytest.approx(
        sum(x.nbytes for x in stored.values()), rel=0.05
    )
    with engine(pair.target, speculative, max_num_batched_tokens=64, max_num_seqs=1) as e:
        needed = count_request_bytes(e.core.vllm_config, e.runner.get_kv_cache_layer_configs())
    assert 0.85 * needed < bytes_in(said, "256 tokens") <= needed


def with_weights(folder, config, nbytes):
    """The file is sparse: only its header is written."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    tensor = {"dtype": "U8", "shape": [nbytes], "data_offsets": [0, nbytes]}
    header = json.dumps({"model.layers.0.mlp.experts.blocks": tensor}).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + nbytes)
    return folder


@pytest.mark.skipif(not SHARED.exists(), reason="needs the published configs")
def test_gpt_oss_slides_in_half_its_layers_and_fits_by_the_card(tmp_path):
    config = GPT_OSS | {"architectures": ["GptOssForCausalLM"], "dtype": "bfloat16"}
    target = with_weights(tmp_path / "target", config, 13 << 30)
    (draft := tmp_path / "draft").mkdir()
    shutil.copy(
        SHARED / "configs" / "abridged" / "z-lab--gpt-oss-20b-DFlash.json", draft / "config.json"
    )
    share = "16.0 KiB for each token (the target's: 24.0 KiB, so 67% more)"
    assert share in examine(target, draft)["draft_memory"]

    found = examine(target, draft, "--card", "H100")
    assert share in found["draft_memory"] and found["fit"].startswith("ok: It fits each H100")
    kibibytes = 131072 * (24 + 16) + (128 + 2 * 8192) * 24  # Two chunks are in flight.
    assert bytes_in(found["fit"], "131072 tokens") == pytest.approx(kibibytes * 1024, rel=0.01)
    short = examine(target, draft, "--card", "20GiB")["fit"]
    length = re.fullmatch(r"error: It does not fit.* Add --max-model-len (\d+),.*", short)[1]
    line = ["vllm", "serve", target, "-sc", json.dumps(dflash(draft, None, 7))]
    assert examine("--card=20GiB", *line, "--max-model-len", length)["fit"].startswith("ok")
    assert examine("--card=20GiB", *line, "--max-model-len", int(length) + 1024)["fit"].startswith(
        "error"
    )
    assert examine("--card=20GiB", *line, "-tp", 2)["fit"].startswith("ok")
    assert "more or larger GPUs" in examine("--card=12GB", *line)["fit"]


@pytest.fixture
def with_own_draft(tmp_path):
    pair = tiny_pair("dense")
    shutil.copytree(pair.target, target := tmp_path / "target")
    shutil.copytree(pair.draft, target / "dflash")
    return target


def loads_a_draft(target, words):
    speculative = vllms_parser().parse_args(["serve", *words]).speculative_config
    with engine(target, speculative) as e:
        assert_greedy(tiny_pair("dense").target, *e.generate(prompts(9)))
        return e.runner.get_draft_model() is not None


def test_a_draft_in_the_targets_folder_is_offered_and_lookup_leaves_it(with_own_draft):
    found = examine(with_own_draft)
    assert found["pair"].startswith("ok: The draft fits")
    assert loads_a_draft(with_own_draft, command_in(found["subfolder"]))
    assert not loads_a_draft(with_own_draft, command_in(found["lookup"]))
    assert command_in(examine("vllm", "serve", with_own_draft)["full"]) == command_in(
        found["subfolder"]
    )


@pytest.mark.parametrize(
    ("settings", "loads"),
    [
        ({"num_speculative_tokens": 4}, True),
        ({"speculator_options": {"preset": "full"}}, True),
        ({"subfolder": "dflash", "speculator_options": {"lookup": True}}, True),
        (
            {"num_speculative_tokens": 4, "speculator_options": {"preset": "full", "lookup": True}},
            False,
        ),
    ],
)
def test_doctor_and_the_server_agree_on_such_a_draft(settings, loads, with_own_draft):
    speculative = json.dumps({"method": "dflash"} | settings)
    ways = (
        [with_own_draft, "--speculative-config", speculative],
        ["vllm", "serve", with_own_draft, "-sc", speculative],
    )
    assert loads_a_draft(with_own_draft, [str(with_own_draft), "-sc", speculative]) == loads
    assert all(("draft_memory" in examine(*way)) == loads for way in ways)

    config, tensors = checkpoints.load(with_own_draft / "dflash")
    config["dflash_config"]["target_layer_ids"] = [2, 9]
    checkpoints.save(with_own_draft / "dflash", config, tensors)
    for way in ways:
        assert any(text.startswith("error") for text in examine(*way).values()) == loads
    assert examine(with_own_draft)["taps"].startswith("error")


def test_each_suggested_command_is_accepted(tmp_path, monkeypatch):
    pair, folder = wrapped_pair("mtp", "hybrid"), tmp_path / "-my 'own' $model"
    shutil.copytree(pair.target, folder)
    monkeypatch.chdir(tmp_path)
    offers = examine("--tensor-parallel-size=2", "--", folder.name)
    pairs = examine("--require-gpu", "--", folder.name + "/config.json", tiny_pair("hybrid").draft)
    for finding in (offers["lookup"], offers["mtp"], pairs["verifies"]):
        found = examine("--card=H100", "vllm", "serve", *command_in(finding))
        assert "it verifies trees" in found["verifies"]
    assert parsed(offers["mtp"]).tensor_parallel_size == 2

    config = json.loads((folder / "config.json").read_text()) | {
        "auto_map": {"AutoConfig": "own.Config"}
    }
    (folder / "config.json").write_text(json.dumps(config))
    offers = examine(folder)
    assert parsed(offers["lookup"]).trust_remote_code and "--trust-remote-code" in offers["distill"]
