"""What `doctor` says of the versions, the entry points, the platform and the kernels."""

import ctypes
import os
from collections.abc import Iterator
from importlib import metadata

from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.cpu.activation import cpu_mode, gpu_files, uses_native_kernels
from dflash_plugin.engine.compat.versions import (
    ALLOW_UNTESTED,
    REMEDIES,
    WHILE_INACTIVE,
    allows_untested_vllm,
    describe_untested_vllm,
)
from dflash_plugin.porting.changes import find_changes
from dflash_plugin.porting.vllm_source import SourceError, VllmSource

_REINSTALL = "Install dflash-plugin again, with its dependencies."


def serves_on_cpu() -> bool:
    if cpu_mode() == "auto":
        return not _gpu_count() and not gpu_files()
    return cpu_mode() == "1"


def _gpu_count() -> int:
    """Asks the driver, since importing torch takes seconds."""
    try:
        driver, count = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_uint()
    except OSError:
        return 0
    failed = driver.nvmlInit_v2() or driver.nvmlDeviceGetCount_v2(ctypes.byref(count))
    return 0 if failed else count.value


def install_findings(requires_gpu: bool, runs_kernels: bool) -> Iterator[Finding]:
    try:
        versions = {
            name: metadata.version(name)
            for name in ("dflash-plugin", "vllm", "torch", "triton", "numba")
        }
    except metadata.PackageNotFoundError as missing:
        yield Finding("error", "versions", f"{missing.name} is not installed.", _REINSTALL)
        return
    if untested := describe_untested_vllm():
        yield from _untested_vllm(untested)
    else:
        listed = ", ".join(f"{name} {version}" for name, version in versions.items())
        yield Finding("ok", "versions", listed)

    gpus = 0 if cpu_mode() == "1" else _gpu_count()
    files = gpu_files() if cpu_mode() == "auto" else []
    on_cpu = serves_on_cpu()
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
    elif runs_kernels and (not untested or allows_untested_vllm()):
        yield from _kernels(bool(gpus))
    else:
        kind = "Native code" if on_cpu else "Triton"
        yield Finding(
            "ok", "kernels", f"{kind}, compiled at first start. --run-kernels tests them."
        )


def _untested_vllm(untested: str) -> Iterator[Finding]:
    if allows_untested_vllm():
        message = f"{untested} It runs regardless, because {ALLOW_UNTESTED} is set."
        yield Finding("warning", "versions", message)
    else:
        message = f"{untested} So it is not active. {WHILE_INACTIVE}"
        yield Finding("error", "versions", message, REMEDIES)
    try:
        version, changes = find_changes(VllmSource.installed())
    except SourceError as error:
        yield Finding("warning", "vllm_changes", str(error))
        return
    if not changes:
        message = f"Nothing that the plugin rests on differs from vLLM {version}."
        yield Finding("ok", "vllm_changes", message)
    for change in changes:
        yield Finding("warning", "vllm_changes", f"Since vLLM {version}, {change}.")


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
        from dflash_plugin.cpu.native.ops.registry import use_native_ops

        use_native_ops()
    faults = replace_faulty(ALL_OPS, torch.bfloat16, torch.device("cuda" if on_gpu else "cpu"))
    for op, fault in faults.items():
        yield Finding(
            "error",
            "kernels",
            f"{op} differs from its reference: {fault}",
            "A server will run that reference, without CUDA graphs, which is much slower.",
        )
    if not faults:
        yield Finding("ok", "kernels", f"All {len(ALL_OPS)} equal their references.")
