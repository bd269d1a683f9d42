"""Patches to the API server's chat completions."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from dflash_plugin.engine.compat.config import our_options
from dflash_plugin.engine.compat.patch import Patch

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_TAKES_A_PREDICTION = "vLLM's chat request has a prediction, and passes it to the speculator"


@cache
def patch_predictions(read: Callable[..., Any]) -> None:
    """`read` takes the handler and a request, and returns its `PredictionUsage` or None."""

    @Patch(
        "vllm.v1.engine.async_llm.AsyncLLM.__init__",
        cause="Only an API server should import the chat handler, which takes seconds",
        until=_TAKES_A_PREDICTION,
    ).wrap
    def init(
        original: Callable, client: object, vllm_config: VllmConfig, *args: Any, **kwargs: Any
    ) -> None:
        if our_options(vllm_config):
            _patch_chat_handler(read)
        original(client, vllm_config, *args, **kwargs)


@cache
def _patch_chat_handler(read: Callable[..., Any]) -> None:
    @Patch(
        "vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat.render_chat_request",
        cause="vLLM ignores a request's prediction",
        until=_TAKES_A_PREDICTION,
    ).wrap
    async def render(original: Callable, chat: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        rendered = await original(chat, request, *args, **kwargs)
        if isinstance(rendered, tuple) and (usage := await read(chat, request)):
            vars(request).update(_dflash_usage=usage)  # Apart from a client's extra fields.
        return rendered

    @Patch(
        "vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat.chat_completion_full_generator",
        cause="vLLM's usage has no counts for a prediction",
        until=_TAKES_A_PREDICTION,
    ).wrap
    async def respond(
        original: Callable,
        chat: Any,
        request: Any,
        result_generator: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not (usage := vars(request).get("_dflash_usage")):
            return await original(chat, request, result_generator, *args, **kwargs)
        response = await original(chat, request, usage.watch(result_generator), *args, **kwargs)
        return await usage.add_to(response)

    @Patch(
        "vllm.entrypoints.openai.chat_completion.serving.OpenAIServingChat.chat_completion_stream_generator_raw",
        cause="vLLM's usage has no counts for a prediction",
        until=_TAKES_A_PREDICTION,
    ).wrap
    def stream(
        original: Callable,
        chat: Any,
        request: Any,
        result_generator: Any,
        *args: Any,
        **kwargs: Any,
    ) -> AsyncIterator:
        if not (usage := vars(request).get("_dflash_usage")):
            return original(chat, request, result_generator, *args, **kwargs)
        chunks = original(chat, request, usage.watch(result_generator), *args, **kwargs)
        return usage.add_to_stream(chunks)
