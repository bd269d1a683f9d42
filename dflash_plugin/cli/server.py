"""A `vllm serve` on loopback that never outlives its caller."""

import contextlib
import ctypes
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from dflash_plugin.cli.errors import CommandError

_PR_SET_PDEATHSIG = 1
_ENVIRONMENT = dict(os.environ)  # Before an import of vLLM adds to it.
_loopback = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def _without_our_drafting() -> dict[str, str]:
    groups = [g for g in metadata.entry_points().groups if g.startswith("vllm.")]
    names = [name for group in groups for name in metadata.entry_points(group=group).names]
    allowed = _ENVIRONMENT["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in _ENVIRONMENT else names
    return {"VLLM_PLUGINS": ",".join(sorted(set(allowed) - {"dflash"}))}


class Server:
    """A context manager. `built_in` leaves DFlash to vLLM's own."""

    def __init__(
        self,
        model: str,
        speculative: Mapping[str, Any] | None = None,
        arguments: Sequence[str] = (),
        built_in: bool = False,
        environment: Mapping[str, str] | None = None,
        start_seconds: float = 3600,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._start_seconds = f"http://127.0.0.1:{port}", start_seconds
        self._arguments = ["serve", model, *arguments, "--host", "127.0.0.1", "--port", str(port)]
        if speculative:
            self._arguments += ["--speculative-config", json.dumps(speculative)]
        self._variables = {**(_without_our_drafting() if built_in else {}), **(environment or {})}
        self._expects_plugin = bool(
            speculative and speculative["method"] == "dflash" and not built_in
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
        prctl = ctypes.CDLL(None).prctl
        inherited = {k: v for k, v in _ENVIRONMENT.items() if k != "VLLM_API_KEY"}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "vllm.entrypoints.cli.main", *self._arguments],
            env={"VLLM_NO_USAGE_STATS": "1", **inherited, **self._variables},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: prctl(
                _PR_SET_PDEATHSIG, signal.SIGTERM
            ),  # If we are killed outright.
        )
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._start_seconds
        while True:
            with (
                contextlib.suppress(OSError),
                _loopback.open(f"{self.url}/v1/models", timeout=2) as reply,
            ):
                self.model = json.load(reply)["data"][0]["id"]
                break
            if self.process.poll() is not None or time.monotonic() > deadline:
                causes = [
                    line for line in self.log.splitlines() if re.search(r"Error\b|error[:,]", line)
                ]
                tail = "\n".join(causes[:6] or self.log.splitlines()[-20:])
                raise CommandError(f"The server did not start: {self.command}\n{tail}")
            time.sleep(0.2)
        logs_info = _ENVIRONMENT.get("VLLM_LOGGING_LEVEL", "INFO").upper() in ("INFO", "DEBUG")
        if (
            self._expects_plugin
            and logs_info
            and not re.search("dflash-plugin (active|hands over)", self.log)
        ):
            raise CommandError("The server started without the plugin. Run `dflash-plugin doctor`.")

    def __exit__(self, *_: object) -> None:
        try:
            self.process.terminate()
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            pass
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._log.close()

    def _open(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps({"model": self.model, **body}).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        try:
            return _loopback.open(request)
        except urllib.error.HTTPError as error:
            raise CommandError(f"The server refused a request: {error.read().decode()}") from None

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        with self._open(path, body) as reply:
            return json.load(reply)

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        with self._open(
            path, {**body, "stream": True, "stream_options": {"include_usage": True}}
        ) as reply:
            for line in reply:
                if line.startswith(b"data: {"):
                    if "error" in (event := json.loads(line[6:])):
                        raise CommandError(f"The server failed in mid-answer: {event['error']}")
                    yield event

    def metrics(self, *names: str) -> list[float]:
        """The sum over all labels of each metric. A name with no prefix is one of `vllm:`."""
        with self._open("/metrics") as reply:
            text = reply.read().decode()
        in_full = [name if ":" in name else f"vllm:{name}" for name in names]
        return [
            sum(map(float, re.findall(rf"^{name}{{.*}} (\S+)$", text, re.M))) for name in in_full
        ]


class StepCounter:
    """What a server's steps have come to since it was made."""

    _NAMES = (
        "spec_decode_num_drafts_total",
        "spec_decode_num_accepted_tokens_total",
        "dflash:step_seconds_total",
        "dflash:plain_seconds_total",
    )

    def __init__(self, server: Server) -> None:
        self._server = server
        self._before = server.metrics(*self._NAMES)

    def _counts(self) -> list[float]:
        now = self._server.metrics(*self._NAMES)
        return [after - before for before, after in zip(self._before, now, strict=True)]

    def tokens_per_step(self) -> float:
        steps, accepted, _, _ = self._counts()
        return 1 + accepted / max(steps, 1)

    def estimated_speed_up(self) -> float | None:
        """None unless the plugin's budget timed the steps."""
        _, _, seconds, plain_seconds = self._counts()
        return plain_seconds / seconds if seconds else None
