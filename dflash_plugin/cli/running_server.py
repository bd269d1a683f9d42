"""`bench --base-url`: a server that is already running, with and without speculation."""

import os
from urllib.parse import urlsplit

from dflash_plugin.cli.client import Client
from dflash_plugin.cli.errors import CommandError, UsageError

BASELINE = "speculation off"
LEFT_OUT = (
    f'"{BASELINE}" is this server with "dflash": 0 in each request, which is not quite plain '
    "decoding. The draft still takes its share of the KV cache and still reads each prompt, so a "
    "server without it holds more requests, and is a little faster. Any other traffic slows both "
    "rows, and counts in the last two columns. The requests have a cache_salt of their own, so "
    "they meet nothing of your traffic in the prefix cache or the history. vLLM's own speculators "
    "are not compared."
)
_NO_METRICS = (
    "The server has no dflash: metrics, so it may not run the plugin. If it does not, it ignores "
    "the switch, and both rows measure the same thing."
)


def connect(base_url: str, model: str | None) -> Client:
    parts = urlsplit(base_url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise UsageError(f"--base-url is {base_url!r}. Give one such as http://localhost:8000.")
    if parts.username is not None or parts.query:  # The report would keep them.
        raise UsageError("--base-url has a password or a query. Put a key in VLLM_API_KEY.")
    client = Client(base_url.rstrip("/").removesuffix("/v1"), os.environ.get("VLLM_API_KEY"))
    try:
        models = client.list_models(seconds=10)
    except CommandError as error:
        raise CommandError(
            f"{client.url} does not answer as vLLM does. Check --base-url, and put any key in "
            f"VLLM_API_KEY. {error}"
        ) from None
    if model is not None and model not in models:
        raise UsageError(f"{client.url} does not serve {model!r}. Name one of {models}, or none.")
    client.model = model or models[0]
    return client


def notes_on(client: Client) -> list[str]:
    """Call once it has served a request."""
    try:
        (steps,) = client.metrics("dflash:steps_total")
    except CommandError:
        steps = 0
    return [LEFT_OUT] if steps else [LEFT_OUT, _NO_METRICS]
