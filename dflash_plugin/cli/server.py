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
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prometheus_client.parser import text_string_to_metric_families

from dflash_plugin.cli.errors import CommandError
from dflash_plugin.cli.processes import kill_session, start_session

if TYPE_CHECKING:
    import openai  # It takes a second, which every command would wait for.

_ENVIRONMENT = dict(os.environ)  # Before an import of vLLM adds to it.


def without_our_drafting() -> dict[str, str]:
    groups = [g for g in metadata.entry_points().groups if g.startswith("vllm.")]
    names = [name for group in groups for name in metadata.entry_points(group=group).names]
    allowed = _ENVIRONMENT["VLLM_PLUGINS"].split(",") if "VLLM_PLUGINS" in _ENVIRONMENT else names
    return {"VLLM_PLUGINS": ",".join(sorted(set(allowed) - {"dflash"}))}


class Server:
    """A context manager. `builtin` leaves DFlash to vLLM's own."""

    def __init__(
        self,
        model: str,
        speculative: Mapping[str, Any] | None = None,
        arguments: Sequence[str] = (),
        builtin: bool = False,
        environment: Mapping[str, str] | None = None,
        start_seconds: float = 3600,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._start_seconds = f"http://127.0.0.1:{port}", start_seconds
        self._arguments = ["serve", model, *arguments, "--host", "127.0.0.1", "--port", str(port)]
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
        import openai

        self._openai = openai.OpenAI(
            base_url=self.url,
            api_key="none",
            timeout=None,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # No proxy is to be asked.
        )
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
        with contextlib.suppress(CommandError), self._client() as client:
            listing: Any = client.get("/v1/models", cast_to=object, options={"timeout": 2})
            self.model = listing["data"][0]["id"]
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
            self._openai.close()

    @contextlib.contextmanager
    def _client(self) -> Iterator["openai.OpenAI"]:
        import openai

        try:
            yield self._openai
        except openai.APIStatusError as error:
            raise CommandError(f"The server refused a request: {error.response.text}") from None
        except openai.APIError as error:
            raise CommandError(f"The server failed to answer: {error}") from None

    def post(self, path: str, body: Mapping[str, Any]) -> Any:
        with self._client() as client:
            return client.post(path, cast_to=object, body={"model": self.model, **body})

    def stream(self, path: str, body: Mapping[str, Any]) -> Iterator[Any]:
        import openai

        streamed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        with self._client() as client:
            events = client.post(
                path,
                cast_to=object,
                body={**body, **streamed},
                stream=True,
                stream_cls=openai.Stream[object],
            )
            with events:
                yield from events

    def metrics(self, *names: str) -> list[float]:
        """The sum over all labels of each metric. A name with no prefix is one of `vllm:`."""
        with self._client() as client:
            families = text_string_to_metric_families(client.get("/metrics", cast_to=str))
        sums: dict[str, float] = defaultdict(float)
        for family in families:
            for sample in family.samples:
                sums[sample.name] += sample.value
        return [sums[name if ":" in name else f"vllm:{name}"] for name in names]


class StepCounter:
    """What a server's steps have come to since it was made."""

    _NAMES = (
        "spec_decode_num_drafts_total",
        "spec_decode_num_accepted_tokens_total",
        "dflash:step_seconds_total",
        "dflash:plain_seconds_total",
        "dflash:request_steps_total",
    )

    def __init__(self, server: Server) -> None:
        self._server = server
        self._before = server.metrics(*self._NAMES)

    def _counts(self) -> list[float]:
        now = self._server.metrics(*self._NAMES)
        return [after - before for before, after in zip(self._before, now, strict=True)]

    def tokens_per_step(self) -> float:
        drafts, accepted, _, _, steps = self._counts()
        return 1 + accepted / max(steps or drafts, 1)  # vLLM's count leaves out plain steps.

    def estimated_speed_up(self) -> float | None:
        """None unless the plugin's budget timed the steps."""
        _, _, seconds, plain_seconds, _ = self._counts()
        return plain_seconds / seconds if seconds else None
