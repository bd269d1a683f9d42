"""vLLM's benchmark client, for one streamed chat completion."""

from typing import Any, TypeAlias

import aiohttp
from vllm.benchmarks.lib.endpoint_request_func import (
    RequestFuncInput,
    RequestFuncOutput,
    async_request_openai_chat_completions,
)

Reply: TypeAlias = RequestFuncOutput


async def timed_chat(
    session: aiohttp.ClientSession, url: str, model: str, body: dict[str, Any]
) -> Reply:
    request = RequestFuncInput(
        prompt="",
        api_url=f"{url}/v1/chat/completions",
        prompt_len=0,
        output_len=body["max_tokens"],
        model=model,
        extra_body=body,
    )
    return await async_request_openai_chat_completions(request, session)
