"""What the plugin chooses on a GPU, and how it starts there."""

import pytest

from dflash_kernels.calibration.state import NEVER
from dflash_kernels.tree.build_tree import build_tree
from harness import checkpoints
from harness.engine import TREES, configure, dflash, engine, greedy, vllm_log
from harness.oracles import assert_greedy
from harness.pairs import tiny_pair
from harness.tiny_models import DEPTH, DRAFT, prompts
from tests.support.gpu_emulation import emulate_gpu
from tests.support.graphs import use_graph_stand_in

FULL = {"preset": "full"}
FIXED = FULL | {"budget": "fixed"}
SCHEDULES = [(1, 8, 31), (9, 9, DEPTH)]
FEW = [(1, 1, 31), (2, 2, 31), (3, 4, 31), (5, 8, 31), (9, 16, 31), (17, 32, 31)]
GRAPH_DRAFT_LENS = [*FEW, (33, 64, 15), (65, 128, 7), (129, 256, 3), (257, 512, 1)]


@pytest.fixture
def gpu(monkeypatch):
    emulate_gpu(monkeypatch)


def resolved(options, family="dense", **arguments):
    pair = tiny_pair(family)
    return configure(pair, dflash(pair.draft, options), **arguments)


def features(config):
    options = config.speculative_config.speculator_options
    return [options[key] for key in ("tree_nodes", "lookup", "budget", "draft_head")]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (None, [31, True, "auto", "shortlist"]),
        (FULL, [31, True, "auto", "shortlist"]),
        ({"preset": "plain"}, [0, False, "fixed", "full"]),
        ({"preset": "plain", "lookup": True, "tree_nodes": None}, [0, True, "fixed", "full"]),
    ],
)
def test_presets_on_the_cpu(options, wanted):
    assert features(resolved(options)) == wanted


@pytest.mark.parametrize(
    ("family", "options", "wanted", "schedule"),
    [
        ("dense", None, [0, False, "fixed", "full"], None),
        ("dense", {"preset": "plain"}, [0, False, "fixed", "full"], None),
        ("dense", {"tree_nodes": 31, "lookup": True}, [31, True, "fixed", "full"], None),
        ("dense", FULL, [31, True, "auto", "shortlist"], GRAPH_DRAFT_LENS),
        ("moe", FULL, [31, True, "auto", "shortlist"], GRAPH_DRAFT_LENS),
        ("mla", FULL, [31, True, "auto", "shortlist"], GRAPH_DRAFT_LENS),
        ("hybrid_moe", FULL, [31, True, "auto", "shortlist"], GRAPH_DRAFT_LENS),
        ("dense", FIXED, [31, True, "fixed", "shortlist"], SCHEDULES),
        ("dense", FIXED | {"lookup": False}, [31, False, "fixed", "shortlist"], SCHEDULES),
        ("dense", FIXED | {"tree_nodes": 63}, [63, True, "fixed", "shortlist"], None),
        ("moe", FIXED, [DEPTH, True, "fixed", "shortlist"], None),
        ("mla", FIXED, [DEPTH, True, "fixed", "shortlist"], None),
        ("hybrid", FIXED, [31, True, "fixed", "shortlist"], SCHEDULES),
        ("hybrid_moe", FIXED, [DEPTH, True, "fixed", "shortlist"], None),
    ],
)
def test_presets_on_a_gpu(gpu, family, options, wanted, schedule):
    from vllm.config import replace

    from dflash_plugin.engine.config.resolved import GPU_WORKER

    config = resolved(options, family)
    spec = config.speculative_config
    assert features(config) == wanted
    assert spec.num_speculative_tokens_per_batch_size == schedule
    assert config.parallel_config.worker_cls.endswith("GpuEmulationWorker")

    config.parallel_config.worker_cls = GPU_WORKER  # As on a GPU, where no platform replaces it.
    again = replace(spec, prompt_lookup_min=None, prompt_lookup_max=None)
    assert again.speculator_options == spec.speculator_options
    assert again.num_speculative_tokens_per_batch_size == schedule


def test_a_users_worker_is_kept_and_gets_what_it_can_serve(gpu):
    worker = "tests.support.probe_worker.ProbeWorker"
    with vllm_log() as log:
        config = resolved(FULL, worker_cls=worker)
    assert config.parallel_config.worker_cls == worker
    assert features(config) == [0, False, "fixed", "shortlist"]
    assert any("keeps your worker" in line for line in log)
    with pytest.raises(ValueError, match=r"need the plugin's worker, but worker_cls is .*Probe"):
        resolved(TREES, worker_cls=worker)


@pytest.mark.parametrize(
    ("options", "compilation", "most_requests"),
    [
        ({"preset": "plain"}, {}, 32),
        ({"tree_nodes": 31}, {}, 32),
        ({"tree_nodes": 63}, {}, 32),
        (FIXED, {}, 32),
        (FULL, {}, 256),
        ({"tree_nodes": 31}, {"max_decode_cudagraph_capture_requests": 6}, 6),
        ({"tree_nodes": 31}, {"max_cudagraph_capture_size": 256}, 8),
    ],
)
def test_graphs_reach_as_many_requests_with_trees_as_with_chains(
    gpu, monkeypatch, options, compilation, most_requests
):
    from dflash_plugin.cpu.platform import PortableCpuPlatform

    monkeypatch.setattr(PortableCpuPlatform, "support_static_graph_mode", lambda *_: True)
    pair = tiny_pair("dense")
    config = configure(
        pair,
        dflash(pair.draft, options, depth=15),
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY", **compilation},
    )
    sizes = config.compilation_config
    widths = config.get_decode_cudagraph_query_lens(config.uniform_decode_query_len)
    assert max(sizes.decode_cudagraph_capture_request_sizes) == most_requests
    assert sizes.max_cudagraph_capture_size >= most_requests * min(widths)


def test_the_warm_up_teaches_nothing_and_uses_up_no_message(monkeypatch, tmp_path):
    """The draft is useless, so that the warm-up's requests alone would raise the warning."""
    from dflash_plugin.engine.propose.dflash.speculator import DFlashTreeSpeculator
    from dflash_plugin.engine.runner.worker import TreeWorker

    emulate_gpu(monkeypatch, checks_kernels=True)
    pair, calls = tiny_pair("dense"), []
    config, _ = checkpoints.load(pair.draft)
    draft = checkpoints.save(tmp_path / "draft", config, checkpoints.random_tensors(DRAFT))
    propose, reset_state = DFlashTreeSpeculator.propose, DFlashTreeSpeculator.reset_state

    def noting_propose(speculator, *args, **kwargs):
        calls.append("profile" if kwargs.get("skip_attn_for_dummy_run") else "propose")
        return propose(speculator, *args, **kwargs)

    def noting_reset(speculator):
        calibration = speculator.builder.calibration
        calls.append("forget" if calibration.hit_counts.any() else "reset")
        reset_state(speculator)
        assert not calibration.hit_counts.any() and (calibration.predicted_at == NEVER).all()

    monkeypatch.setattr(DFlashTreeSpeculator, "propose", noting_propose)
    monkeypatch.setattr(DFlashTreeSpeculator, "reset_state", noting_reset)
    large = {"max_num_seqs": 160, "max_num_batched_tokens": 2048}
    with engine(pair.target, dflash(draft, FULL | {"tree_nodes": 7}), **large) as e:
        assert isinstance(e.core.model_executor.driver_worker.worker, TreeWorker)
        assert calls[0] == "profile" and calls.count("forget") == 2
        assert e.said("has checked trees") and not e.said("failed its check")
        assert not e.said("acceptance is near zero") and not e.said("chains for requests")

        settings = [greedy(30, temperature=0.8, seed=seed) for seed in range(15)]
        outputs = e.generate(
            prompts(*range(8, 25)), [greedy(30), greedy(9, presence_penalty=1), *settings]
        )
        assert_greedy(pair.target, outputs[0])
        assert len(e.said("acceptance is near zero")) == 1
        assert not e.said("chains for requests")


def test_a_kernel_that_fails_only_on_branches_gives_way_to_its_reference(monkeypatch):
    from dflash_plugin.cpu import overrides

    overrides.install()
    right = build_tree.implementation

    def sees_one_candidate(ids, cond_probs, **arguments):
        right(ids=ids[..., :1].contiguous(), cond_probs=cond_probs[:, :, :1, :1], **arguments)

    pair = tiny_pair("dense")
    emulate_gpu(monkeypatch, checks_kernels=True)
    monkeypatch.setattr(build_tree, "implementation", sees_one_candidate)
    with engine(pair.target, dflash(pair.draft, FULL)) as e:
        (warning,) = e.said("failed its check")
        assert "kernel build_tree" in warning
        (output,) = e.generate(prompts(9), greedy(12))
        assert_greedy(pair.target, output)
        assert any(tree.parents.count(0) > 1 for tree in e.trees(output).values())


def test_a_dummy_batch_is_no_larger_than_the_draft_was_compiled_for(gpu, monkeypatch):
    from vllm.v1.worker.gpu.input_batch import InputBatch

    make_dummy = InputBatch.make_dummy

    def a_request_for_each_token(num_reqs, num_tokens, *args, **kwargs):
        """As a graph of variable lengths has it."""
        return make_dummy(num_tokens, num_tokens, *args, **kwargs)

    pair, sizes = tiny_pair("dense"), []
    with engine(pair.target, dflash(pair.draft), max_num_seqs=32, max_num_batched_tokens=64) as e:
        model = e.runner.speculator.model
        model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        monkeypatch.setattr(InputBatch, "make_dummy", a_request_for_each_token)
        e.runner._dummy_run(32)
    assert sizes == [12 * (DEPTH + 1)]


@pytest.mark.parametrize(
    "arguments",
    [{"enforce_eager": True}, {"enable_lora": True}, {}],
    ids=["eager", "lora", "graphs"],
)
def test_the_budget_needs_no_more_than_a_fixed_length_does(gpu, monkeypatch, arguments):
    from vllm.v1.attention.backend import AttentionCGSupport

    from dflash_plugin.cpu.layers.attention import PagedBuilder

    if not arguments:  # The stand-in cannot replay vLLM's LoRA layers for the CPU.
        use_graph_stand_in(monkeypatch)
    # As FlashAttention 2 and Hopper's MLA kernels are.
    monkeypatch.setattr(PagedBuilder, "_cudagraph_support", AttentionCGSupport.UNIFORM_BATCH)
    pair = tiny_pair("dense")
    with engine(pair.target, dflash(pair.draft, TREES | {"budget": "auto"}), **arguments) as e:
        assert e.said("budget=auto") and e.said("has checked trees")
        (output,) = e.generate(prompts(9), greedy(80))
        assert_greedy(pair.target, output)
        assert {0, 1, 3} < set(e.widths(output)) <= {0, 1, 3, 7, TREES["tree_nodes"]}
