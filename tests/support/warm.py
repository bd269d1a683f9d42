"""Runs `python -m MODULE` as a fork of a process that has imported vLLM, and done nothing else."""

import atexit
import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from unittest import mock

from dflash_plugin.engine.compat import versions

ROOT = Path(__file__).parents[2]
PYTHONPATH = f"{ROOT}:{Path(__file__).with_name('site')}"
ENV = {k: v for k, v in os.environ.items() if k != "VLLM_ENABLE_V1_MULTIPROCESSING"}
ENV |= {"PYTHONPATH": PYTHONPATH, "VLLM_NO_USAGE_STATS": "1"}
ENV["PATH"] = f"{Path(sys.executable).parent}:{ENV['PATH']}"
_STARTING = threading.Lock()  # Threads share os.environ.


def _end_with_the_tests():
    multiprocessing.parent_process().join()
    os.killpg(0, signal.SIGKILL)


def _run_module(module, arguments, variables, log):
    os.setsid()
    threading.Thread(target=_end_with_the_tests, daemon=True).start()
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(variables)
    sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
    versions.can_attach.cache_clear()
    if variables.get("DFLASH_PLUGIN_CPU_PATH") == "gpu":  # The parent has chosen its platform.
        from vllm.platforms import current_platform

        from dflash_plugin.cpu.platform import GpuEmulationPlatform

        current_platform.__class__ = GpuEmulationPlatform
    sys.argv = [module, *arguments]
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would skip them.


class WarmProcess:
    """It leads a session of its own, and has as much of `subprocess.Popen` as a server needs."""

    def __init__(self, module, arguments, variables, log):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.preload"])
        with _STARTING, mock.patch.dict(os.environ, ENV, clear=True):
            multiprocessing.forkserver.ensure_running()
        arguments = [str(argument) for argument in arguments]
        self._process = context.Process(
            target=_run_module, args=(module, arguments, variables, str(log))
        )
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.poll()


def run_warm(module, *arguments, **variables):
    """Its exit status, and all that it printed."""
    with tempfile.NamedTemporaryFile("r") as log:
        process = WarmProcess(module, arguments, variables, log.name)
        try:
            return process.wait(), log.read()
        finally:
            process.terminate()


def assert_pass_on_the_interpreter(files, chosen, count, **variables):
    """A process keeps the kernels that its first engine had."""
    arguments = ("-q", "--tb=short", *files, "-k", chosen)
    status, output = run_warm(
        "pytest", *arguments, DFLASH_PLUGIN_CPU_KERNELS="interpret", **variables
    )
    assert status == 0 and f"{count} passed" in output, output[-6000:]
