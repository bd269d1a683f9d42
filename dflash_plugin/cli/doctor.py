"""Check the install and, from their configs alone, a target and any draft for it."""

import argparse
import ctypes
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from importlib import metadata

from dflash_plugin.checkpoint import source
from dflash_plugin.checkpoint.errors import DraftError, UnstatedSizes
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.checkpoint.inspection import inspect_draft
from dflash_plugin.checkpoint.pair import Serving, check_pair
from dflash_plugin.checkpoint.spec import DraftSpec
from dflash_plugin.checkpoint.target import read_target
from dflash_plugin.cli.arguments import positive
from dflash_plugin.cli.offers import offers_for
from dflash_plugin.compatibility import vllm_fault
from dflash_plugin.cpu.activation import cpu_mode, gpu_files, uses_native_kernels
from dflash_plugin.drafting.options import MAX_NODES

_REINSTALL = "Install dflash-plugin again, with its dependencies."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name in ("target", "draft"):
        parser.add_argument(name, nargs="?", help="a folder, its config.json, or an id on the hub")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--num-speculative-tokens", type=positive, metavar="K")
    parser.add_argument("--tensor-parallel-size", type=positive, default=1, metavar="N")
    parser.add_argument("--dtype", help="as for vllm serve; the default is the target's")
    parser.add_argument("--revision", help="of the draft")
    parser.add_argument("--require-gpu", action="store_true", help="fail if vLLM would use the CPU")
    parser.add_argument(
        "--run-kernels", action="store_true", help="also run each kernel against its reference"
    )


def run(arguments: argparse.Namespace) -> int:
    findings = list(_install(arguments.require_gpu, arguments.run_kernels))
    if arguments.draft:
        findings += pair_findings(
            arguments.target,
            arguments.draft,
            depth=arguments.num_speculative_tokens,
            ranks=arguments.tensor_parallel_size,
            dtype=arguments.dtype,
            revision=arguments.revision,
        )
    elif arguments.target:
        findings += offers_for(arguments.target)
    will_serve = all(finding.level != "error" for finding in findings)
    if arguments.json:
        print(
            json.dumps(
                {"version": 1, "ok": will_serve, "findings": list(map(asdict, findings))}, indent=2
            )
        )
    else:
        for finding in findings:
            print(f"{finding.level:8}{finding.check}: {finding}")
    return 0 if will_serve else 1


def pair_findings(
    target: str,
    draft: str,
    depth: int | None,
    ranks: int = 1,
    dtype: str | None = None,
    revision: str | None = None,
) -> list[Finding]:
    """The server's own two checks: of the draft alone, then of the pair."""
    try:
        inspection = inspect_draft(draft, revision)
        findings = list(inspection.warnings)
        serving = Serving(depth, ranks, inspection.tables, bool(inspection.built_in_reason))
        findings += _fit(inspection.spec, target, dtype, serving)
    except DraftError as error:
        return [Finding("error", "pair", str(error))]
    if depth and depth > MAX_NODES and not inspection.built_in_reason:
        message = f"num_speculative_tokens is {depth}."
        findings.append(Finding("error", "block", message, f"Set it to {MAX_NODES} or less."))
    if any(finding.level == "error" for finding in findings):
        return findings
    if inspection.built_in_reason or inspection.spec is None:
        message = f"vLLM's own DFlash will serve it, because {inspection.built_in_reason}."
        return [*findings, Finding("warning", "pair", message)]
    depth = inspection.spec.trained_depth
    message = f"The draft fits, and was trained for num_speculative_tokens {depth}."
    return [*findings, Finding("ok", "pair", message)]


def _fit(
    draft: DraftSpec | None, target: str, dtype: str | None, serving: Serving
) -> list[Finding]:
    unchecked = "The server will check the pair as it starts."
    if draft is None:
        source.find_config(target)
        return [Finding("warning", "sizes", "The draft has keys of its own class.", unchecked)]
    try:
        target_spec = read_target(target, vocab_size=draft.vocab_size)
    except UnstatedSizes as why:
        return [Finding("warning", "sizes", str(why), unchecked)]
    if dtype not in (None, "auto"):
        target_spec = replace(target_spec, dtype="float16" if dtype == "half" else dtype)
    return check_pair(draft, target_spec, serving)


def _gpu_count() -> int:
    """Asks the driver, since importing torch takes seconds."""
    try:
        driver, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
    except OSError:
        return 0
    failed = driver.nvmlInit_v2() or driver.nvmlDeviceGetCount_v2(ctypes.byref(count))
    return 0 if failed else count.value


def _install(requires_gpu: bool, runs_kernels: bool) -> Iterator[Finding]:
    try:
        versions = {
            name: metadata.version(name)
            for name in ("dflash-plugin", "vllm", "torch", "triton", "numba")
        }
    except metadata.PackageNotFoundError as missing:
        yield Finding("error", "versions", f"{missing.name} is not installed.", _REINSTALL)
        return
    fault = vllm_fault()
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    yield Finding("error" if fault else "ok", "versions", fault or listed)

    gpus = 0 if cpu_mode() == "1" else _gpu_count()
    files = gpu_files() if cpu_mode() == "auto" else []
    on_cpu = not gpus and not files and cpu_mode() != "0"
    yield from _entry_points(on_cpu)
    if gpus:
        yield Finding("ok", "platform", f"{gpus} CUDA device(s).")
    elif "/dev/kfd" in files:
        yield Finding("warning", "platform", "An AMD GPU: vLLM's own DFlash will serve.")
    elif not on_cpu:
        why = f"{files[0]} exists" if files else "DFLASH_PLUGIN_CPU is 0"
        fix = "Mend the driver, or set DFLASH_PLUGIN_CPU=1 to serve on the CPU."
        yield Finding("error", "platform", f"No GPU answers, and {why}.", fix)
    elif requires_gpu:
        yield Finding("error", "platform", "There is no GPU.", "Run this where there is one.")
    else:
        yield Finding("ok", "platform", "The CPU, as there is no GPU.")

    if on_cpu and not uses_native_kernels():
        fix = "Unset DFLASH_PLUGIN_CPU_KERNELS."
        yield Finding("warning", "kernels", "They run on Triton's interpreter, which is slow.", fix)
    elif runs_kernels and not fault:
        yield from _kernels(bool(gpus))
    else:
        kind = "Native code" if on_cpu else "Triton"
        yield Finding(
            "ok", "kernels", f"{kind}, compiled at first start. --run-kernels tests them."
        )


def _entry_points(on_cpu: bool) -> Iterator[Finding]:
    needed = {"dflash": "vllm.general_plugins"} | (
        {"dflash_cpu": "vllm.platform_plugins"} if on_cpu else {}
    )
    allowed = os.environ.get("VLLM_PLUGINS")
    for name, group in needed.items():
        if name not in metadata.entry_points(group=group).names:
            yield Finding("error", "entry_points", f"{group} has no {name}.", _REINSTALL)
        elif allowed is not None and name not in allowed.split(","):
            message = f"VLLM_PLUGINS is {allowed!r}, which leaves out {name}."
            yield Finding("error", "entry_points", message, "Add it, or unset VLLM_PLUGINS.")
        else:
            yield Finding("ok", "entry_points", f"vLLM will load {name}.")


def _kernels(on_gpu: bool) -> Iterator[Finding]:
    import torch

    from dflash_kernels.checks import ALL_OPS, replace_faulty

    if not on_gpu:
        from dflash_plugin.cpu.native.ops import use_native_ops

        use_native_ops()
    faults = replace_faulty(ALL_OPS, torch.bfloat16, torch.device("cuda" if on_gpu else "cpu"))
    for op, fault in faults.items():
        yield Finding(
            "error", "kernels", f"{op} differs from its reference: {fault}", "Please report this."
        )
    if not faults:
        yield Finding("ok", "kernels", f"All {len(ALL_OPS)} equal their references.")
