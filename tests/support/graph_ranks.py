"""A vLLM plugin that puts every rank of a server on the graph stand-in, each with its own clock."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from dflash_plugin.cpu.replay import tape
from tests.support.clocks import plant_usual_prices, price_routes
from tests.support.gpu_emulation import HostWaits
from tests.support.graphs import Graph, use_graph_stand_in
from tests.support.warm import PYTHONPATH


def graph_environment(folder):
    """For `serve`. Each rank writes its steps to a file in `folder`."""
    (metadata := folder / "graph_ranks-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: graph_ranks\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[vllm.general_plugins]\ngraph_ranks = {__name__}:install\n"
    )
    return {
        "PYTHONPATH": f"{PYTHONPATH}:{folder}",
        "PROBE_FOLDER": str(folder),
        "DFLASH_PLUGIN_CPU_PATH": "gpu",
    }


def _on_tapes(collective):
    """A tape would start gloo's work, and not wait for it."""

    def recorded(communicator, tensor, *args):
        if not tape.is_recording():
            return collective(communicator, tensor, *args)
        with tape.paused():
            result = collective(communicator, tensor.clone(), *args)
        tape.launch(lambda: result.copy_(collective(communicator, tensor.clone(), *args)), ())
        return result

    return recorded


def _has_started(runner):
    return bool(runner.cudagraph_manager and runner.cudagraph_manager.graphs)


def describe_routes(runner):
    """With each tiling."""
    from dflash_plugin.engine.verify.layers.attention.routes import Size

    impls = (getattr(layer, "impl", layer) for layer in runner.target_layers().values())
    forwards = (getattr(impl, "forward", None) for impl in impls)
    routes = next((each.routes for each in forwards if hasattr(each, "routes")), None)
    return routes and [routes.choose(Size(rows, n)) for rows in (4, 8) for n in (1, 4)]


def _price_route(choice, size, context):
    """Left to itself, each rank would choose another route. The second one's loss is greater."""
    from vllm.distributed import get_tp_group

    if get_tp_group().rank_in_group == 0:
        return 2 if choice.is_split else 1
    return 1 if choice.is_split else 3 if size.rows > 4 else 1.5


def _record_steps(monkeypatch):
    from dflash_plugin.engine.runner.model_runner import TreeRunner
    from tests.support.clocks import price_steps

    prices = price_steps(monkeypatch, free_rows=16, row=0.5, draft=0.1)
    execute, sample = TreeRunner.execute_model, TreeRunner.sample_tokens
    later_waits = set()  # Of sampling and proposing, in the steps so far.

    def write(runner, record):
        parallel = runner.parallel_config
        name = f"{parallel.data_parallel_index}-{parallel.rank % parallel.tensor_parallel_size}"
        if name != "0-0":  # Left to itself, this rank would verify nothing and never draft.
            prices.free_rows = 1
            prices.row = 3
            prices.draft = 20
        with (Path(os.environ["PROBE_FOLDER"]) / name).open("a") as file:
            print(json.dumps(record), file=file)

    def recorded_execute(runner, *args, **kwargs):
        before = Graph.all_replays
        with HostWaits() as waits:
            output = execute(runner, *args, **kwargs)
        if runner.execute_model_state and _has_started(runner):
            batch = runner.execute_model_state.input_batch
            record = {
                "idle": kwargs.get("dummy_run", False),
                "prefills": bool(batch.has_prefill),
                "rows": batch.num_scheduled_tokens.tolist(),
                "on_graph": Graph.all_replays > before,
                "routes": describe_routes(runner),
                "drafts": runner.speculator.plan.runs_draft,
                "waits": sorted(waits.functions | later_waits),
            }
            write(runner, record)
        return output

    def recorded_sample(runner, *args):
        with HostWaits() as waits:
            output = sample(runner, *args)
        if _has_started(runner):
            later_waits.update(waits.functions)
        return output

    monkeypatch.setattr(TreeRunner, "execute_model", recorded_execute)
    monkeypatch.setattr(TreeRunner, "sample_tokens", recorded_sample)


@cache
def install():
    monkeypatch = pytest.MonkeyPatch()
    use_graph_stand_in(monkeypatch)
    monkeypatch.setattr("dflash_kernels.checks.replace_faulty", lambda *_: {})

    from vllm import forward_context

    from dflash_plugin.cpu.communicator import GlooCommunicator

    # The ranks' sizes are in the host's memory on a GPU too, and a graph bakes them in.
    for owner, name in (
        (forward_context.DPMetadata, "make"),
        (forward_context, "_compute_sp_num_tokens"),
    ):
        monkeypatch.setattr(owner, name, tape.paused()(getattr(owner, name)))
    for name in ("all_reduce", "all_gather"):
        monkeypatch.setattr(GlooCommunicator, name, _on_tapes(getattr(GlooCommunicator, name)))
    _record_steps(monkeypatch)
    plant_usual_prices()  # It may be loaded after this plugin.
    price_routes(monkeypatch, _price_route)
