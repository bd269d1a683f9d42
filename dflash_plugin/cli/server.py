"""A `vllm serve` on loopback that never outlives its caller."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from dflash_plugin.cli.client import Client
from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.processes import kill_session, start_session

_ENVIRONMENT = dict(os.environ)  # Before an import of vLLM adds to it.


def without_our_drafting() -> dict[str, str]:
    groups = [g for g in metadata.entry_points().groups if g.startswith("vllm.")]
    names = [name for group in groups for name in metadata.entry_points(group=group).names]
    allowed = _ENVIRONMENT["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in _ENVIRONMENT else names
    return {"VLLM_PLUGINS": ",".join(sorted(set(allowed) - {"dflash"}))}


def reserve_port() -> socket.socket:
    """While it is open, Linux gives its port to no other socket, but a server may listen on it."""
    reservation = socket.socket()
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    return reservation


class Server(Client):
    """A context manager. `builtin` leaves DFlash to vLLM's own."""

    subcommand: tuple[str, ...] = ("serve",)

    def __init__(
        self,
        model: str,
        speculative: Mapping[str, Any] | None = None,
        arguments: Sequence[str] = (),
        builtin: bool = False,
        environment: Mapping[str, str] | None = None,
        start_seconds: float = 3600,
    ) -> None:
        self._reservation = reserve_port()
        port = self._reservation.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{port}")
        self._start_seconds = start_seconds
        address = ["--host", "127.0.0.1", "--port", str(port)]
        self._arguments = [*self.subcommand, model, *arguments, *address]
        if speculative:
            self._arguments += ["--speculative-config", json.dumps(speculative)]
        self._variables = {**(without_our_drafting() if builtin else {}), **(environment or {})}
        self._expects_plugin = bool(
            speculative and speculative["method"] == "dflash" and not builtin
        )

    @property
    def command(self) -> str:
        variables = [f"{name}={shlex.quote(value)}" for name, value in self._variables.items()]
        return " ".join([*variables, shlex.join(["vllm", *self._arguments])])

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def __enter__(self) -> "Server":
        self._log = tempfile.NamedTemporaryFile(prefix="dflash-plugin-", suffix=".log")
        self.process = self._start_process()
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start_process(self) -> subprocess.Popen[bytes]:
        inherited = {k: v for k, v in _ENVIRONMENT.items() if k != "VLLM_API_KEY"}
        return start_session(
            [sys.executable, "-m", "vllm.entrypoints.cli.main", *self._arguments],
            environment={"VLLM_NO_USAGE_STATS": "1", **inherited, **self._variables},
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    def _answers(self) -> bool:
        with contextlib.suppress(CommandError):
            self.model = self.list_models(seconds=2)[0]
            return True
        return False

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._start_seconds
        while not self._answers():
            if self.process.poll() is not None or time.monotonic() > deadline:
                lines = self.log.splitlines()
                causes = [line for line in lines if re.search(r"Error\b|error[:,]", line)]
                tail = "\n".join(causes[:6] or lines[-20:])
                raise CommandError(f"The server did not start: {self.command}\n{tail}")
            time.sleep(0.2)
        logs_info = _ENVIRONMENT.get("VLLM_LOGGING_LEVEL", "INFO").upper() in ("INFO", "DEBUG")
        if (
            self._expects_plugin
            and logs_info
            and not re.search("dflash-plugin (active|falls back)", self.log)
        ):
            raise CommandError("The server started without the plugin. Run `dflash-plugin doctor`.")

    def __exit__(self, *_: object) -> None:
        try:
            self.process.terminate()
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            pass
        finally:
            kill_session(self.process)
            self._log.close()
            self._reservation.close()
            self.close()
