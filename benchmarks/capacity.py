"""How many requests fit in a hybrid target's cache: `python -m benchmarks.capacity`.

It needs no GPU. The real engine loads each pair with its published layers and heads, but too narrow
to need any memory. vLLM's own planner then shares out the cache, less our records.
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

from dflash_plugin.cli.gpu_check.deployments import DEPLOYMENTS, Deployment
from harness.engine import Engine, dflash, engine

MEMORY, TOKENS = 20 << 30, 4096
PAIRS = ("qwen3.6-35b-a3b", "qwen3.8-27b")
SYSTEMS = ("no draft", "built-in", "ReplaySSM", "full")
REPLAYSSM_DEPTH = 7  # The most draft tokens that `--use-replayssm` takes on Gated DeltaNet.
# The plugin treats all its known connectors alike, and this one needs no other process.
_CONNECTOR = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
_WIDTHS = (
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "shared_expert_intermediate_size",
    "vocab_size",
)
_ENGINE = dict(
    load_format="dummy",
    skip_tokenizer_init=True,
    enforce_eager=True,
    block_size=16,  # A GPU's least; vLLM raises it to fit a state.
    max_model_len=TOKENS,
    max_num_seqs=256,
    max_num_batched_tokens=8192,
    num_gpu_blocks_override=80,
)


def slim(deployment: Deployment) -> Deployment:
    """With the same cache."""
    target = deployment.target | {key: 64 for key in _WIDTHS if key in deployment.target}
    if "num_experts" in target:
        target["num_experts"] = target["num_experts_per_tok"]
    return replace(deployment, target=target, draft=deployment.draft | {"intermediate_size": 64})


@contextmanager
def started(deployment: Deployment, system: str, **arguments: Any) -> Iterator[Engine]:
    with tempfile.TemporaryDirectory() as name:
        slim(deployment).save(folder := Path(name))
        speculative = None
        if system != "no draft":
            options = {"preset": "full"} if system == "full" else None
            speculative = dflash(folder / "draft", options, deployment.depth)
        if system in ("built-in", "ReplaySSM"):
            config = json.loads((folder / "draft" / "config.json").read_text())
            config["architectures"][0] += "BuiltIn"
            (folder / "draft" / "config.json").write_text(json.dumps(config))
        with engine(folder / "target", speculative, _ENGINE, **arguments) as running:
            yield running


@contextmanager
def _as_on_a_gpu() -> Iterator[None]:
    """There, a prompt's pass can leave a state for the prefix cache, in a block of its own.

    No step runs here, so it does not matter that the CPU has no kernels for ReplaySSM.
    """
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import (
        FLA_CHUNK_SIZE,
        QwenGatedDeltaNetAttention,
    )

    method = "get_cache_checkpoint_alignment"
    with (
        mock.patch.object(QwenGatedDeltaNetAttention, method, return_value=FLA_CHUNK_SIZE),
        mock.patch("dflash_plugin.cpu.platform.PortableCpuPlatform.refuse_replayssm"),
    ):
        yield


def has_replayssm() -> bool:
    """For draft tokens on Gated DeltaNet."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn

    return hasattr(qwen_gdn_linear_attn, "gdn_replayssm_verify")


def _plan_cache(config: Any, layers: dict[str, Any], memory: int) -> Any:
    from vllm.v1.core import kv_cache_planning as planning

    arguments = (config, [layers], [memory], planning.get_global_kv_cache_groups(config, [layers]))
    if hasattr(planning, "plan_kv_cache"):
        return planning.plan_kv_cache(*arguments)[1][0]
    return planning.get_kv_cache_configs(*arguments)[0]


def count_requests(
    deployment: Deployment, system: str, prefix_caching: bool, has_connector: bool = False
) -> float:
    from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

    arguments: dict[str, Any] = {
        "enable_prefix_caching": prefix_caching,
        "use_replayssm": system == "ReplaySSM",
    }
    if has_connector:
        arguments["kv_transfer_config"] = _CONNECTOR
    if system == "ReplaySSM":
        deployment = replace(deployment, depth=min(deployment.depth, REPLAYSSM_DEPTH))
    with _as_on_a_gpu(), started(deployment, system, **arguments) as running:
        config, runner = running.core.vllm_config, running.runner
        records = runner.tree_layers.nbytes if system == "full" else 0
        config.cache_config.num_gpu_blocks_override = None
        cache = _plan_cache(config, runner.get_kv_cache_layer_configs(), MEMORY - records)
        return get_max_concurrency_for_kv_cache_config(config, cache)


def main() -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    systems = [each for each in SYSTEMS if each != "ReplaySSM" or has_replayssm()]
    peers = systems[1:-1]
    print(f"Requests of {TOKENS:,} tokens in {MEMORY >> 30} GiB.")
    if has_replayssm():
        print(f"ReplaySSM is the built-in with --use-replayssm and {REPLAYSSM_DEPTH} draft tokens.")
    else:
        print("This vLLM's --use-replayssm takes no draft tokens on these targets.")
    figures = [*systems, *(f"Over {peer}" for peer in peers)]
    print(f"\n| Target | Draft tokens | Prefix caching | {' | '.join(figures)} |")
    print("|---|--:|---|" + "--:|" * len(figures))
    for name in PAIRS:
        for prefix_caching in (True, False):
            deployment = DEPLOYMENTS[name]
            counts = {each: count_requests(deployment, each, prefix_caching) for each in systems}
            cells = [name, str(deployment.depth), "on" if prefix_caching else "off"]
            cells += [f"{count:.1f}" for count in counts.values()]
            cells += [f"{counts['full'] / counts[peer]:.2f}x" for peer in peers]
            print(f"| {' | '.join(cells)} |", flush=True)
    _print_with_connector()


def _print_with_connector() -> None:
    """vLLM refuses ReplaySSM beside one. With fewer draft tokens, the built-in holds more."""
    print("\nWith a KV connector and prefix caching.")
    print("\n| Target | Draft tokens | built-in | full | Over built-in |\n|---|--:|--:|--:|--:|")
    for name in PAIRS:
        for depth in sorted({DEPLOYMENTS[name].depth, REPLAYSSM_DEPTH, 3}, reverse=True):
            deployment = replace(DEPLOYMENTS[name], depth=depth)
            peer, ours = (count_requests(deployment, x, True, True) for x in ("built-in", "full"))
            print(
                f"| {name} | {depth} | {peer:.1f} | {ours:.1f} | {ours / peer:.2f}x |", flush=True
            )


if __name__ == "__main__":
    main()
