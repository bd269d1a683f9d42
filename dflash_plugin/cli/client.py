"""Requests to a vLLM server, and its counters."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from dflash_plugin.cli.errors import CommandError

if TYPE_CHECKING:
    import openai  # It takes a second, which every command would wait for.

_REFUSALS = (400, 413, 422, 500, 501)  # vLLM answers 500 where a chat template raises.


class Refusal(CommandError):
    """Of one request. The server may well take others."""


class Client:
    model: str

    def __init__(self, url: str, api_key: str | None = None) -> None:
        import openai

        self.url, self.api_key = url, api_key or "none"
        self._openai = openai.OpenAI(
            base_url=url,
            api_key=self.api_key,
            timeout=None,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # No proxy is to be asked.
        )

    def close(self) -> None:
        self._openai.close()

    def list_models(self, seconds: float) -> list[str]:
        with self._client() as client:
            listing: Any = client.get("/v1/models", cast_to=object, options={"timeout": seconds})
        if not (isinstance(listing, dict) and listing.get("data")):
            raise CommandError(f"{self.url}/v1/models lists no model.")
        return [each["id"] for each in listing["data"]]

    @contextlib.contextmanager
    def _client(self) -> Iterator["openai.OpenAI"]:
        import openai

        try:
            yield self._openai
        except openai.APIStatusError as error:
            kind = Refusal if error.status_code in _REFUSALS else CommandError
            detail = error.body.get("message") if isinstance(error.body, dict) else None
            raise kind(f"The server refused a request: {detail or error.response.text}") from None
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


class StepCounts(NamedTuple):
    """A server's counters, or the difference of two readings."""

    num_drafts: float = 0.0
    num_accepted_tokens: float = 0.0
    num_request_steps: float = 0.0
    seconds: float = 0.0
    plain_seconds: float = 0.0

    @classmethod
    def of(cls, server: Client) -> "StepCounts":
        """All 0 where the server has no metrics."""
        with contextlib.suppress(CommandError):
            counts = server.metrics(
                "spec_decode_num_drafts_total",
                "spec_decode_num_accepted_tokens_total",
                "dflash:request_steps_total",
                "dflash:step_seconds_total",
                "dflash:plain_seconds_total",
            )
            return cls(*counts)
        return cls()

    def plus(self, before: "StepCounts", after: "StepCounts") -> "StepCounts":
        return StepCounts(*(x + z - y for x, y, z in zip(self, before, after, strict=True)))

    @property
    def tokens_per_step(self) -> float:
        steps = self.num_request_steps or self.num_drafts  # vLLM's count leaves out plain steps.
        return 1 + self.num_accepted_tokens / max(steps, 1)

    @property
    def estimated_speed_up(self) -> float | None:
        """None unless the plugin's budget timed the steps."""
        return self.plain_seconds / self.seconds if self.seconds else None


class StepCounter:
    """What a server's steps have come to since it was made."""

    def __init__(self, server: Client) -> None:
        self._server = server
        self._before = StepCounts.of(server)

    def tokens_per_step(self) -> float:
        return StepCounts().plus(self._before, StepCounts.of(self._server)).tokens_per_step
